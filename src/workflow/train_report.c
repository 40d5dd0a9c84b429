/* What came of a training run. */
#include "workflow/train.h"

#include "base/integer.h"
#include "workflow/page.h"
#include "workflow/timing.h"

#include <inttypes.h>
#include <math.h>

static void report_profile(const TrainingRun *run) {
    const Progress *progress = loop_progress(run->loop);
    const Build *build = loop_build(run->loop);
    double *launch_ms = NEW_ARRAY(run->job->arena, double, build->launches.count);
    for (int i = 0; i < build->launches.count; i++)
        launch_ms[i] =
            1e3 * progress->launch_seconds[i] / (double)max_int(progress->batches_profiled, 1);
    report_launches(run->job, build, launch_ms, true);
}

static double median_step_ms(Arena *arena, const Progress *progress) {
    int count = progress->step_seconds.count;
    double *sorted = arena_copy(arena, progress->step_seconds.items, (size_t)count, sizeof(double));
    sort_reals(sorted, count);
    return count ? 1e3 * quantile(sorted, count, 0.5) : NAN;
}

static void report_json(const TrainingRun *run, const Progress *progress, const Scaling *scaling,
                        const Score *validation) {
    Job *job = run->job;
    Text *json = &job->json;
    json_add_string(json, "output", job->options.output);
    json_add_integer(json, "steps", progress->step);
    json_add_integer(json, "epochs", progress->epoch);
    json_add_integer(json, "batch", run->data.batch);
    json_add_real(json, "loss", progress->epoch_loss);
    json_add_score(json, "val_", validation);
    if (progress->best_step)
        json_add_integer(json, "best_step", progress->best_step);
    else
        json_add_string(json, "best_step", NULL);
    json_add_bool(json, "stopped_early", progress->stopped_early);
    json_classes(json, &run->task.metadata);
    json_add_real(json, "loss_scale", scaling->scale ? *scaling->scale : NAN);
    json_add_integer(json, "skipped_batches", scaling->scale ? *scaling->skipped : 0);
    json_add_real(json, "step_ms", median_step_ms(job->arena, progress));
    json_add_real(json, "samples_per_s", (double)progress->samples / run->seconds);
    json_add_real(json, "compile_ms", 1e3 * run->compile_seconds);
    json_add_integer(json, "threads", job_compile_options(job).threads);
    json_add_integer(json, "ranks", ranks_count(job->ranks));
    json_add_integer(json, "exchanged_bytes", progress->exchanged_bytes);
    json_add_integer(json, "peak_resident_bytes", peak_resident_bytes());
}

static void report_text(const TrainingRun *run, const Progress *progress, const Scaling *scaling) {
    Arena *arena = run->job->arena;
    Text *text = &run->job->text;
    text_add(text, "loss        %.4g (the last epoch's mean)\n", progress->epoch_loss);
    if (progress->validation.samples && !run->quantizer) /* whose table has the written model's */
        text_add(text, "validation  %s\n", describe_score(arena, &progress->validation));
    if (progress->stopped_early)
        text_add(
            text,
            "stopped     after step %" PRId64 ", as the last %" PRId64 " validation%s no better\n",
            progress->step, run->options.patience, run->options.patience == 1 ? " was" : "s were");
    if (progress->best_step)
        text_add(text, "kept        step %" PRId64 ", which had the best %s\n", progress->best_step,
                 metric_info[run->options.metric].title);
    if (scaling->scale)
        text_add(text, "loss scale  %g (%" PRId64 " of %" PRId64 " batches skipped)\n",
                 *scaling->scale, *scaling->skipped, progress->batch);
    if (progress->step_seconds.count)
        text_add(text, "%-12s%s (the median step %.4g ms, %.0f samples/s)\n",
                 run->quantizer ? "training" : "time", describe_duration(arena, run->seconds),
                 median_step_ms(arena, progress), (double)progress->samples / run->seconds);
}

void training_report(const TrainingRun *run, Score validation) {
    static const Progress no_steps = {.epoch_loss = NAN};
    const Progress *progress = run->loop ? loop_progress(run->loop) : &no_steps;
    const Scaling *scaling = run->loop ? trainer_scaling(loop_trainer(run->loop)) : &(Scaling){0};
    report_json(run, progress, scaling, &validation);
    if (run->job->options.profile)
        report_profile(run);
    if (run->loop)
        report_text(run, progress, scaling);
}

/* The chart, in its own units. */
enum { WIDTH = 1080, HEIGHT = 270, LEFT = 64, RIGHT = 16, TOP = 30, BOTTOM = 40, LINES = 4 };
enum { MOST_POINTS = 400 };

typedef struct {
    double first, last, low, high;
} Frame;

/* Neighbouring steps become their mean, so that a long run's page stays small. */
static Curve thinned(Arena *arena, Curve curve) {
    Curve result = {0};
    int width = (int)ceil_div(max_int(curve.count, 1), MOST_POINTS);
    for (int first = 0; first < curve.count; first += width) {
        int end = (int)min_int(first + width, curve.count), count = 0;
        double sum = 0;
        for (const Point *point = curve.items + first; point < curve.items + end; point++) {
            sum += isfinite(point->value) ? point->value : 0;
            count += isfinite(point->value) != 0;
        }
        if (count)
            PUSH(arena, result, (Point){curve.items[end - 1].step, sum / count});
    }
    return result;
}

static double x_of(const Frame *frame, double step) {
    return LEFT +
           (WIDTH - LEFT - RIGHT) * (step - frame->first) / fmax(frame->last - frame->first, 1);
}

static double y_of(const Frame *frame, double value) {
    double span = frame->high > frame->low ? frame->high - frame->low : 1;
    return HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (value - frame->low) / span;
}

static void add_axes(Text *page, const Frame *frame) {
    for (int i = 0; i <= LINES; i++) {
        double value = frame->low + (frame->high - frame->low) * i / LINES;
        double step = round(frame->first + (frame->last - frame->first) * i / LINES);
        text_add(page,
                 "<path class=grid d='M%d %.1fH%d' /><text x=%d y=%.1f text-anchor=end>%.3g</text>"
                 "<text x=%.1f y=%d text-anchor=middle>%.0f</text>\n",
                 LEFT, y_of(frame, value), WIDTH - RIGHT, LEFT - 8, y_of(frame, value) + 4, value,
                 x_of(frame, step), HEIGHT - BOTTOM + 17, step);
    }
    text_add(page, "<text x=%d y=%d text-anchor=middle>Step</text>\n", (LEFT + WIDTH) / 2,
             HEIGHT - 4);
}

static void add_curve(Text *page, const Frame *frame, Curve curve, bool is_validation) {
    const char *style = is_validation ? "second" : "after";
    int key = LEFT + 4 + 90 * is_validation;
    text_add(page, "<circle class=%s cx=%d cy=10 r=4 /><text class=value x=%d y=14>%s</text>\n",
             style, key, key + 10, is_validation ? "Validation" : "Training");
    text_add(page, "<polyline%s points='", is_validation ? " class=second" : "");
    FOR_EACH (point, curve)
        text_add(page, "%.1f,%.1f ", x_of(frame, (double)point->step), y_of(frame, point->value));
    text_add(page, "' />\n");
    for (const Point *point = curve.items; is_validation && point < curve.items + curve.count;
         point++)
        text_add(page,
                 "<circle class=second cx=%.1f cy=%.1f r=3><title>Step %" PRId64
                 ": %.4g</title></circle>\n",
                 x_of(frame, (double)point->step), y_of(frame, point->value), point->step,
                 point->value);
}

void page_add_curves(Text *page, const TrainingRun *run) {
    Curve curves[] = {thinned(page->arena, run->losses), thinned(page->arena, run->validations)};
    if (!curves[0].count)
        return;
    Frame frame = {INFINITY, 0, 0, -INFINITY};
    for (int i = 0; i < COUNT_OF(curves); i++)
        FOR_EACH (point, curves[i])
            frame = (Frame){fmin(frame.first, (double)point->step),
                            fmax(frame.last, (double)point->step), fmin(frame.low, point->value),
                            fmax(frame.high, point->value)};
    text_add(page,
             "<section><h2>Loss</h2>\n<div class=scroll><svg viewBox='0 0 %d %d' role=img "
             "aria-label='The loss of each step'>\n",
             WIDTH, HEIGHT);
    add_axes(page, &frame);
    for (int i = 0; i < COUNT_OF(curves); i++)
        if (curves[i].count)
            add_curve(page, &frame, curves[i], i);
    text_add(page, "</svg></div></section>\n");
}
