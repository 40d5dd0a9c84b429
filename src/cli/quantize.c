/* taper quantize */
#include "train/quantize.h"
#include "base/file.h"
#include "cli/bar.h"
#include "cli/outcome.h"
#include "cli/outputs.h"
#include "cli/train.h"
#include "graph/rewrite.h"
#include "passes/passes.h"
#include "pt2/export.h"
#include "pt2/pt2.h"

#include <inttypes.h>
#include <math.h>

typedef struct {
    TrainingRun run; /* without a loop, unless it trains */
    bool trains;
    Outcome outcome;
    const Graph *graph; /* the quantized one */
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

static void calibrate(Quantizing *quantizing) {
    const TrainingRun *run = &quantizing->run;
    Job *job = run->job;
    Arena *scratch = arena_create(job->arena);
    CompileOptions compile = job_compile_options(job);
    int64_t limit = job->options.quantize.samples, done, total;
    if (!limit)
        limit = quantizing->trains ? CALIBRATION_SAMPLES_FOR_TRAINING : CALIBRATION_SAMPLES;
    Calibration *calibration = calibration_start(scratch, run->quantizer, &compile,
                                                 run->data.dataset, run->data.batch, limit);
    Bar *bar = bar_start(job, 0);
    for (bool more = true; more;) {
        more = calibration_advance(calibration);
        done = calibration_progress(calibration, &total);
        bar_show(bar, (double)done / (double)total, done, NAN, "calibrating %" PRId64 "/%" PRId64,
                 done, total);
    }
    bar_erase(bar);
    quantizing->outcome.calibration_samples = done;
    arena_free(scratch);
}

static void convert_and_write(TrainingRun *run) {
    Quantizing *quantizing = run->context;
    Job *job = run->job;
    CompileOptions compile = job_compile_options(job);
    Blame blame;
    blame_push(&blame, NULL, job->options.model);
    Quantized result =
        quantize_finish(job->arena, run->quantizer, run->loop ? loop_trainer(run->loop) : NULL,
                        &compile, run->data.dataset);
    blame_pop(&blame);
    if (!run->loop) /* whose trainer has shown them */
        job_show_notes(job, result.graph);
    if (ranks_leads(job->ranks))
        pt2_export(job->arena, job->options.output, run->task.model, result.graph,
                   &run->task.facts);
    quantizing->graph = result.graph;
    quantizing->outcome.layers = result.layers;
    quantizing->outcome.layer_samples = result.snr_samples;
    quantizing->outcome.steps = run->loop ? loop_progress(run->loop)->steps : 0;
}

/* It is the file that is judged, wherever that can be read again. */
static const Model *written_model(const Quantizing *quantizing) {
    const Job *job = quantizing->run.job;
    if (ranks_leads(job->ranks) && !is_special_file(job->options.output))
        return pt2_load(job->arena, job->options.output);
    Model *model = pt2_as_exported(job->arena, job->model, quantizing->graph);
    model->path = job->options.output;
    return model;
}

static void measure(void *argument) {
    Quantizing *quantizing = argument;
    const TrainingRun *run = &quantizing->run;
    Outcome *outcome = &quantizing->outcome;
    Job *job = run->job;
    outcome->before = (Side){.model = job->model, .label = "float"};
    outcome->after = (Side){.model = written_model(quantizing),
                            .label = outcome->options.weight_bits == 4 ? "int4" : "int8"};
    outcome->held_out = run->validation.dataset;
    const Data *data = outcome->held_out ? &run->validation : &run->data;
    outcome_measure(outcome, job, &run->task, data->dataset ? data : NULL);
    if (job->options.quantize.report && ranks_leads(job->ranks)) {
        Text page = outcome_page(job->arena, outcome);
        file_write(job->arena, job->options.quantize.report, page.chars, page.length);
    }
}

static void report(const Quantizing *quantizing) {
    const Outcome *outcome = &quantizing->outcome;
    Job *job = quantizing->run.job;
    Text *out = &job->out;
    const char *page = job->options.quantize.report;
    if (job->options.json) {
        training_report(&quantizing->run,
                        outcome->held_out ? outcome->after.score : (Score){0, NAN, NAN});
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

void command_quantize(Job *job) {
    const Training *given = &job->options.training;
    Quantizing quantizing = {.trains = given->epochs || given->steps, .outcome = {.job = job}};
    TrainingRun *run = &quantizing.run;
    *run = (TrainingRun){.job = job, .save = convert_and_write, .context = &quantizing};
    training_check_paths(run, quantizing.trains);
    run->task = task_start(job, load_model(job));
    run->task.labels_are_optional = !quantizing.trains;
    quantizing.outcome.options = quant_options(&job->options.quantize, quantizing.trains);
    run->quantizer = quantizer_create(job->arena, job->model, &quantizing.outcome.options);
    training_open_data(run);
    if (quantizer_needs_data(run->quantizer, quantizing.trains))
        calibrate(&quantizing);
    if (quantizing.trains) {
        training_carry_out(run);
    } else {
        blame_pop(&job->blame);
        convert_and_write(run);
    }
    Error error;
    if (!attempt(measure, &quantizing, &error))
        fail_with(error.kind, "%s\n%s is written, but its report is not", error.message,
                  job->options.output);
    if (ranks_leads(job->ranks))
        report(&quantizing);
}
