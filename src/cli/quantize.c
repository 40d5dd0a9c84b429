/* taper quantize */
#include "train/quantize.h"
#include "base/file.h"
#include "cli/bar.h"
#include "cli/classes.h"
#include "cli/outcome.h"
#include "cli/outputs.h"
#include "cli/stop.h"
#include "cli/team.h"
#include "cli/train.h"
#include "graph/rewrite.h"
#include "passes/passes.h"
#include "pt2/export.h"
#include "train/costs.h"
#include "train/judge.h"

#include <inttypes.h>
#include <math.h>

typedef struct {
    TrainingRun run; /* without a loop, unless it trains */
    bool trains;
    Outcome outcome;
    Trial trial;
    const Conversion *calibrated; /* for training to beat, or NULL */
} Quantizing;

static QuantOptions quant_options(const QuantizeFlags *given, bool trains) {
    QuantOptions options = default_quant_options(trains);
    if (given->preset >= 0)
        options.preset = (Preset)given->preset;
    if (given->observer >= 0)
        options.observer = (ObserverKind)given->observer;
    if (given->freeze_norms_after >= 0)
        options.freeze_norms_after = given->freeze_norms_after;
    if (given->freeze_observers_after >= 0)
        options.freeze_observers_after = given->freeze_observers_after;
    options.weight_bits = given->has_4_bits ? 4 : 8;
    options.per_tensor = given->per_tensor;
    options.weights_only = given->weights_only;
    options.like_torchao = given->like_torchao;
    options.skip_count = given->skip.count;
    options.skip = given->skip.items;
    options.checks = !given->no_check;
    options.max_drop = given->max_drop;
    options.min_snr = given->min_snr;
    return options;
}

/* A model that cannot be written is refused before any time is spent on it. */
static const Model *load_model(Job *job) {
    const Model *model = job_load(job, true);
    Arena *scratch = arena_create(job->arena);
    Blame *blame = &job->blame;
    blame_pop(blame);
    pt2_as_exported(scratch, model, pass_eval_mode(graph_copy(scratch, model->graph, NULL, NULL)));
    blame_push(blame, NULL, job->options.model);
    arena_free(scratch);
    return model;
}

static void show_progress(void *context, const char *doing, int64_t done, int64_t total) {
    const Job *job = context;
    if (stop_is_requested())
        reject("stopped by a signal");
    if (!total && !done)
        job_note(job, "%s", doing);
    if (total)
        bar_show(job->bar, (double)done / (double)total, done, NAN, "%s %" PRId64 "/%" PRId64,
                 doing, done, total);
}

/* Ranks may have a static export's batch each, and then their batch together is none that it takes.
 */
static int64_t whole_batch(const Job *job, const Data *data) {
    const Graph *graph = job->model->graph;
    int64_t exported = job->options.resize ? 0 : graph_exported_batch(graph);
    bool fits = exported ? data->batch <= exported
                         : batch_fits(job->arena, graph, data->dataset, data->batch);
    return fits ? data->batch : team_shard_rows(job, data->batch);
}

/* Settles what the model will be judged on, and returns what to calibrate on. */
static Samples plan_trial(Quantizing *quantizing) {
    const TrainingRun *run = &quantizing->run;
    Job *job = run->job;
    Trial *trial = &quantizing->trial;
    *trial = (Trial){run->quantizer,      job_compile_options(job), .loss = run->task.loss,
                     .names_flags = true, .show = show_progress,    .context = job};
    const Data *data = &run->data, *validation = &run->validation;
    Split split = {0};
    if (data->dataset)
        split = split_samples(job->arena, run->quantizer, &trial->compile,
                              &(SplitRequest){data->dataset, whole_batch(job, data),
                                              team_shard_rows(job, data->batch),
                                              job->options.quantize.samples, quantizing->trains,
                                              validation->dataset});
    trial->samples = validation->dataset
                         ? samples_of_dataset(validation->dataset, 0, validation->samples,
                                              team_shard_rows(job, validation->batch), false)
                         : split.judged;
    const Tensor *output = &(validation->dataset ? validation : data)->fit.output;
    trial->has_classes = output->rank > 1 && class_count(output) > 1;
    require_evidence(trial);
    Outcome *outcome = &quantizing->outcome;
    outcome->data = trial->samples.dataset ? trial->samples.dataset->path : NULL;
    outcome->is_validation = validation->dataset;
    outcome->held_out = outcome->is_validation || split.is_held_out;
    return split.calibration;
}

static void calibrate(Quantizing *quantizing, const Samples *samples) {
    Job *job = quantizing->run.job;
    Arena *scratch = arena_create(job->arena);
    Calibration *calibration =
        calibration_start(scratch, quantizing->run.quantizer, &quantizing->trial.compile, samples);
    bar_start(job, 0);
    for (bool more = true; more;) {
        more = calibration_advance(calibration);
        show_progress(job, "calibrating", calibration_progress(calibration), samples->count);
    }
    bar_erase(job->bar);
    quantizing->outcome.calibration_samples = samples->count;
    arena_free(scratch);
}

static void measure(Quantizing *quantizing, const Quantized *result) {
    const TrainingRun *run = &quantizing->run;
    Outcome *outcome = &quantizing->outcome;
    Job *job = run->job;
    const Difference *difference = &result->difference;
    outcome->layers = result->layers;
    if (quantizing->trial.samples.count)
        outcome->layer_samples =
            measure_layers(job->arena, &quantizing->trial, result->candidate, result->layers);
    outcome->steps = run->loop ? loop_progress(run->loop)->steps : 0;
    outcome->warning = result->setback;
    outcome->keeps_calibration = result->setback;
    outcome->agreement = difference->agreement;
    outcome->snr = difference->first_parts ? decibels(difference->parts.items->fidelity) : NAN;
    outcome->weakest = weakest_part(difference);
    if (outcome->data && !outcome->options.checks)
        outcome->warning = find_fault(job->arena, &quantizing->trial, difference, run->loop);
    outcome->before = (Side){job->model, "float", .score = difference->reference};
    outcome->after =
        (Side){pt2_as_exported(job->arena, job->model, result->graph),
               outcome->options.weight_bits == 4 ? "int4" : "int8", .score = difference->other};
    const Data *data = outcome->is_validation ? &run->validation : &run->data;
    outcome_measure(outcome, job, data->dataset ? data : NULL);
}

static void add_report(const Quantizing *quantizing) {
    const Outcome *outcome = &quantizing->outcome;
    Job *job = quantizing->run.job;
    Text *out = &job->out;
    const char *page = job->options.quantize.report;
    if (job->options.json) {
        training_report(&quantizing->run,
                        outcome->is_validation ? outcome->after.score : (Score){0, NAN, NAN});
        outcome_add_json(out, outcome);
        if (outcome->warning)
            job_note(job, "%s", outcome->warning);
        return;
    }
    outcome_add_table(out, outcome);
    training_report(&quantizing->run, (Score){0});
    text_add(out, "wrote       %s%s%s\n", string_printable(job->arena, job->options.output),
             page ? " and " : "", page ? string_printable(job->arena, page) : "");
    if (outcome->warning)
        text_add(out, "warning     %s\n", outcome->warning);
}

/* The model gets its name only after this, so that a file means success. */
static void report(void *context, int64_t file_bytes) {
    Quantizing *quantizing = context;
    Job *job = quantizing->run.job;
    quantizing->outcome.after.file_bytes =
        is_special_file(job->options.output) ? NAN : (double)file_bytes;
    if (job->options.quantize.report) {
        Text page = outcome_page(job->arena, &quantizing->outcome);
        file_write(job->arena, job->options.quantize.report, page.chars, page.length);
    }
    if (quantizing->run.keeps_checkpoint) /* which might fail if it came later */
        loop_checkpoint_finished(quantizing->run.loop);
    add_report(quantizing);
    job_finish(job);
}

static void judge_and_write(TrainingRun *run) {
    Quantizing *quantizing = run->context;
    Job *job = run->job;
    Blame blame;
    blame_push(&blame, NULL, job->options.model);
    bar_start(job, 0);
    Quantized result =
        quantize_finish(job->arena, &quantizing->trial, run->loop ? loop_trainer(run->loop) : NULL,
                        quantizing->calibrated);
    bar_erase(job->bar);
    if (!run->loop) /* whose trainer has shown them */
        job_show_notes(job, result.graph);
    ranks_meet(job->ranks);
    blame_pop(&blame);
    if (!ranks_leads(job->ranks))
        return;
    /* A run that was long enough for a checkpoint is not thrown away. */
    if (result.setback && loop_progress(run->loop)->saved_step >= 0) {
        run->keeps_checkpoint = true;
        result.setback = string_format(
            job->arena, "%s; --resume --no-check writes what was trained", result.setback);
    }
    measure(quantizing, &result);
    pt2_export_with(job->arena, job->options.output, run->task.model, result.graph,
                    &run->task.facts, (LastStep){report, quantizing});
}

void command_quantize(Job *job) {
    const Training *given = &job->options.training;
    Quantizing quantizing = {.trains = given->epochs || given->steps, .outcome = {.job = job}};
    TrainingRun *run = &quantizing.run;
    *run = (TrainingRun){.job = job, .save = judge_and_write, .context = &quantizing};
    training_check_paths(run, quantizing.trains);
    run->task = task_start(job, load_model(job));
    run->task.labels_are_optional = !quantizing.trains;
    quantizing.outcome.options = quant_options(&job->options.quantize, quantizing.trains);
    run->quantizer = quantizer_create(job->arena, job->model, &quantizing.outcome.options);
    training_open_data(run);
    Samples samples = plan_trial(&quantizing);
    if (quantizer_needs_data(run->quantizer, quantizing.trains))
        calibrate(&quantizing, &samples);
    if (quantizing.trains) {
        quantizing.calibrated = convert_before_training(job->arena, run->quantizer);
        training_carry_out(run);
    } else {
        blame_pop(&job->blame);
        judge_and_write(run);
    }
}
