/* taper eval */
#include "base/clock.h"
#include "cli/bar.h"
#include "cli/data.h"
#include "train/evaluate.h"

#include <inttypes.h>
#include <math.h>

static void report(Job *job, const Task *task, Score score, double seconds) {
    Text *out = &job->out;
    if (job->options.json) {
        json_add_real(out, "loss", score.loss);
        json_add_real(out, "accuracy", score.accuracy);
        json_add_integer(out, "samples", score.samples);
        json_add_real(out, "samples_per_s", (double)score.samples / seconds);
        json_classes(out, &task->facts);
        return;
    }
    text_add(out, "samples   %" PRId64 "\nloss      %.6g\n", score.samples, score.loss);
    if (!isnan(score.accuracy))
        text_add(out, "accuracy  %.2f%%\n", 100 * score.accuracy);
}

void command_eval(Job *job) {
    Task task = task_start(job, job_load(job, true));
    Data data = task_open(job, &task, job->options.training.data);
    task_note_leftover(job, &data);
    Arena *scratch = arena_create(job->arena);
    const Build *build = job_build(job, scratch, data.fit.graph, data.fit.sizes);
    Evaluation *evaluation = evaluation_start(scratch, build, job_program(job, scratch, build),
                                              data.dataset, &task.loss, data.batch, data.samples);
    Bar *bar = bar_start(job, 0);
    int64_t count = data.samples;
    while (evaluation_advance(evaluation)) {
        Score score = evaluation_score(evaluation);
        bar_show(bar, (double)score.samples / (double)count, score.samples, score.loss,
                 "%" PRId64 "/%" PRId64, score.samples, count);
    }
    bar_erase(bar);
    Score score = evaluation_score(evaluation);
    if (!isfinite(score.loss))
        job_note(job, "the loss is %g: look for a NaN or an infinity in the data or the weights",
                 fabs(score.loss));
    report(job, &task, score, clock_seconds() - bar->started);
    arena_free(scratch);
}
