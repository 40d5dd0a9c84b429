/* taper quantize */
#include "workflow/quantize.h"

#include "base/file.h"
#include "graph/rewrite.h"
#include "passes/caches.h"
#include "passes/passes.h"
#include "pt2/export.h"
#include "quant/ptq/costs.h"
#include "quant/ptq/judge.h"
#include "train/agreement.h"
#include "train/checkpoint.h"
#include "workflow/outputs.h"

#include <math.h>

/* One graph for each of the models that will be written. */
static const Graph **graphs_to_write(Arena *arena, const Quantizing *quantizing,
                                     const Graph *graph) {
    return quantizing->chain ? chain_cut(arena, quantizing->chain, graph)
                             : arena_copy(arena, &graph, 1, sizeof(Graph *));
}

static void join_models(Quantizing *quantizing, const Methods *methods) {
    Job *job = quantizing->run.job;
    if (quantizing->trains)
        unsupported("several models cannot be trained together; choose one with %s, or leave out "
                    "%s and %s",
                    SPELT(&job->options, model_name), SPELT(&job->options, epochs),
                    SPELT(&job->options, steps));
    FOR_EACH (method, methods->each) /* state that passes between models belongs to one sample */
        job->options.state |= method->shares_state && !HAS(&job->options, state);
    methods_compare_twins(job->arena, methods);
    quantizing->chain = chain_join(job, methods);
    job->model = quantizing->chain->whole;
    require_same_model(job->arena, job->ranks, "their models", job->model);
}

/* A model that cannot be written is refused before any time is spent on it. */
static const Model *load_model(Quantizing *quantizing) {
    Job *job = quantizing->run.job;
    Methods methods = job_load_methods(job);
    FOR_EACH (method, methods.each)
        PUSH(job->arena, quantizing->models, method->model);
    if (methods.each.count > 1)
        join_models(quantizing, &methods);
    bool has_cache = graph_has_cache(job->arena, job->model->graph);
    /* Each sample is a text of its own, and together they would overflow the cache. */
    job->options.state |= has_cache && !HAS(&job->options, state);
    if (!has_cache && HAS(&job->options, kv_bits))
        job_note(job,
                 "%s changes nothing: it is for a KV cache that one model alone fills, by index "
                 "and from its start, and none was found",
                 SPELT(&job->options, kv_bits));
    Arena *scratch = arena_create(job->arena);
    const Graph **graphs = graphs_to_write(
        scratch, quantizing, pass_eval_mode(graph_copy(scratch, job->model->graph, NULL, NULL)));
    blame_pop(&job->blame);
    for (int i = 0; i < quantizing->models.count; i++)
        pt2_as_exported(scratch, quantizing->models.items[i], graphs[i]);
    blame_push(&job->blame, NULL, job->path);
    arena_free(scratch);
    return job->model;
}

/* A chain is no file's model, so it is measured as it is. */
static const Model *as_written(const Quantizing *quantizing, const Graph *graph) {
    const Job *job = quantizing->run.job;
    if (!quantizing->chain)
        return pt2_as_exported(job->arena, job->model, graph);
    Model *model = arena_copy(job->arena, job->model, 1, sizeof *model);
    model->graph = graph_copy(job->arena, graph, NULL, NULL);
    return model;
}

static void measure(Quantizing *quantizing, const Quantized *result) {
    const TrainingRun *run = &quantizing->run;
    QuantSummary *summary = &quantizing->summary;
    Job *job = run->job;
    const Difference *difference = &result->difference;
    summary->layers = result->layers;
    if (quantizing->testbed.samples.count)
        summary->layer_samples =
            measure_layers(job->arena, &quantizing->testbed, result->candidate, result->layers);
    summary->steps = run->loop ? loop_progress(run->loop)->step : 0;
    summary->warning = result->setback;
    summary->keeps_calibration = result->setback;
    summary->agreement = difference->agreement;
    summary->cosine = difference->cosine;
    summary->divergence = difference->divergence;
    summary->attempts = result->attempts;
    summary->snr = difference->first_parts ? decibels(difference->parts.items->fidelity) : NAN;
    summary->weakest = weakest_part(difference);
    if (summary->data && !summary->options.checks)
        summary->warning = find_fault(job->arena, &quantizing->testbed, difference, run->loop);
    summary->before = (Side){job->model, "float", .score = difference->reference};
    summary->after =
        (Side){as_written(quantizing, result->graph),
               summary->options.weight_bits == 4 ? "int4" : "int8", .score = difference->other};
    const Data *data = summary->is_validation ? &run->validation : &run->data;
    summary_measure(summary, job, data->dataset ? data : NULL);
}

static void add_report(const Quantizing *quantizing) {
    const QuantSummary *summary = &quantizing->summary;
    Job *job = quantizing->run.job;
    Text *text = &job->text;
    const char *page = job->options.report;
    summary_add_table(text, summary);
    training_report(&quantizing->run, summary->is_validation ? summary->after.score : no_score());
    summary_add_json(&job->json, summary);
    text_add(text, "wrote       %s%s%s\n", string_printable(job->arena, job->options.output),
             page ? " and " : "", page ? string_printable(job->arena, page) : "");
    if (!summary->warning)
        return;
    text_add(text, "warning     %s\n", summary->warning);
    job_note(job, "%s", summary->warning);
}

/* The model gets its name only after this, so that a file means success. */
static void report(void *context, int64_t file_bytes) {
    Quantizing *quantizing = context;
    Job *job = quantizing->run.job;
    quantizing->summary.after.file_bytes =
        is_special_file(job->options.output) ? NAN : (double)file_bytes;
    job->page = summary_page(job->arena, &quantizing->summary);
    if (job->options.report)
        file_write(job->arena, job->options.report, job->page.chars, job->page.length);
    if (quantizing->run.keeps_checkpoint) /* which might fail if it came later */
        loop_checkpoint_finished(quantizing->run.loop);
    add_report(quantizing);
    job_finish(job);
}

static void judge_and_write(TrainingRun *run) {
    Quantizing *quantizing = run->context;
    Job *job = run->job;
    Blame blame;
    blame_push(&blame, NULL, job->path);
    const Trainer *trainer = run->loop ? loop_trainer(run->loop) : NULL;
    if (trainer)
        trainer_require_finite(trainer);
    Quantized result = quantize_finish(job->arena, &quantizing->testbed,
                                       trainer ? trainer_snapshots(trainer) : NULL,
                                       trainer ? &quantizing->start : NULL);
    if (!run->loop) /* whose trainer has shown them */
        job_show_notes(job, result.graph);
    ranks_meet(job->ranks);
    blame_pop(&blame);
    if (!ranks_leads(job->ranks))
        return;
    /* A run that was long enough for a checkpoint is not thrown away. */
    if (result.setback && loop_progress(run->loop)->saved_step >= 0) {
        run->keeps_checkpoint = true;
        result.setback = string_format(job->arena, "%s; %s writes what was trained", result.setback,
                                       job->options.by_flags ? "--resume --no-check"
                                                             : "resume=true with check=false");
    }
    measure(quantizing, &result);
    training_save_loss(run);
    pt2_export_all(job->arena, job->options.output, quantizing->models,
                   graphs_to_write(job->arena, quantizing, result.graph), &run->task.metadata,
                   (LastStep){report, quantizing});
}

/* The command prints them in its table, which a program may never look at. */
static void note_float_layers(const Job *job, const Quantizer *quantizer) {
    LayerRecords records = quantizer_records(job->arena, quantizer);
    LIST(Note) notes = {0};
    FOR_EACH (record, records)
        if (record->reason && !job->options.by_flags)
            PUSH(job->arena, notes,
                 (Note){record->name, string_format(job->arena, "this %s stays in float, since %s",
                                                    record->kind, record->reason)});
    job_show_note_list(job, notes.items, notes.count);
}

/* Calibration need not come to the same plan again, as on another machine. A run that does not name
 * its method goes on with the checkpoint's. */
static const char *plan_to_resume(Job *job, const char *path) {
    Arena *scratch = arena_create(job->arena);
    Checkpoint saved = checkpoint_read(scratch, path);
    const char *plan = string_copy(job->arena, checkpoint_text(&saved, "plan"));
    if (!plan[0] && !HAS(&job->options, method))
        job->options.method = METHOD_PLAIN;
    arena_free(scratch);
    return plan[0] ? plan : NULL;
}

void workflow_quantize(Job *job) {
    Quantizing quantizing = {.trains = job->options.epochs || job->options.steps};
    TrainingRun *run = &quantizing.run;
    *run = (TrainingRun){.job = job, .save = judge_and_write, .context = &quantizing};
    training_check_paths(run, quantizing.trains);
    const char *plan = job->options.resume ? plan_to_resume(job, run->options.checkpoint) : NULL;
    quantizing.summary =
        (QuantSummary){job, run, .options = quant_options(&job->options, quantizing.trains)};
    run->task = task_start(job, load_model(&quantizing));
    run->task.drops_labels |= !quantizing.trains;
    run->task.teaches_itself = quantizing.trains;
    run->quantizer = quantizer_create(job->arena, job->model, &quantizing.summary.options);
    note_float_layers(job, run->quantizer);
    training_open_data(run);
    quantizing_calibrate(&quantizing);
    if (quantizing.trains) {
        quantizing.start = qat_start(job->arena, &quantizing.testbed, plan);
        run->quantizer = quantizing.start.quantizer;
        training_carry_out(run);
    } else {
        blame_pop(&job->blame);
        judge_and_write(run);
    }
}
