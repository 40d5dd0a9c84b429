/* Which samples a quantizer observes, and which it is judged by. */
#include "workflow/quantize.h"

#include "base/integer.h"
#include "quant/ptq/judge.h"
#include "workflow/classes.h"

#include <math.h>

static void show_progress(void *context, const char *doing, int64_t done, int64_t total) {
    const Job *job = context;
    job_progress(job, doing, done, total, NAN);
}

/* Ranks may have a static export's batch each, and then their batch together is none that it takes.
 */
static int64_t whole_batch(const Job *job, const Data *data) {
    const Graph *graph = job->model->graph;
    int64_t exported = job->options.resize ? 0 : graph_exported_batch(graph);
    bool fits = exported ? data->batch <= exported
                         : batch_fits(job->arena, graph, data->dataset, data->batch);
    return fits ? data->batch : job_shard_rows(job, data->batch);
}

static SplitRequest split_request(const Quantizing *quantizing) {
    const TrainingRun *run = &quantizing->run;
    const Data *data = &run->data;
    const Options *options = &run->job->options;
    return (SplitRequest){&data->objective,
                          data->dataset,
                          data->batches ? data->batch : whole_batch(run->job, data),
                          data->rows,
                          options->calibration_samples,
                          quantizing->trains,
                          run->validation.dataset,
                          !quantizing->trains && HAS(options, shuffle) && !options->shuffle};
}

static void start_testbed(Quantizing *quantizing) {
    const TrainingRun *run = &quantizing->run;
    Job *job = run->job;
    const Data *data = run->validation.dataset ? &run->validation : &run->data;
    Testbed *testbed = &quantizing->testbed;
    *testbed = (Testbed){run->quantizer,
                         job_compile_options(job),
                         .objective = data->dataset ? data->objective : run->task.objective,
                         .metric = (Metric)job->options.metric,
                         .names_flags = job->options.by_flags,
                         .watcher = {show_progress, job}};
    if (testbed->objective.teacher.model == job->model) /* which the comparison itself measures */
        testbed->objective.teacher = (Distillation){0};
    testbed->has_classes = data->dataset && data->outputs->rank > 1 &&
                           class_count_of(data->fit.graph, data->outputs) > 1;
    QuantSummary *summary = &quantizing->summary;
    summary->data = data->dataset ? data->dataset->path : NULL;
    summary->held_out = summary->is_validation = run->validation.dataset;
}

static void calibrate_on_dataset(Quantizing *quantizing) {
    const TrainingRun *run = &quantizing->run;
    Job *job = run->job;
    Testbed *testbed = &quantizing->testbed;
    SplitRequest request = split_request(quantizing);
    Split split = split_samples(job->arena, run->quantizer, &testbed->compile, &request);
    if (!run->validation.dataset)
        testbed->samples = split.judged;
    quantizing->summary.held_out |= split.is_held_out;
    require_evidence(testbed);
    if (!quantizer_uses_data(run->quantizer, quantizing->trains))
        return;
    Arena *scratch = arena_create(job->arena);
    Calibration *calibration =
        calibration_start(scratch, run->quantizer, &testbed->compile, &split.calibration);
    for (bool more = true; more;) {
        more = calibration_advance(calibration);
        show_progress(job, "calibrating", calibration_progress(calibration),
                      split.calibration.count);
    }
    quantizing->summary.calibration_samples = split.calibration.count;
    arena_free(scratch);
}

static Source *start_batches(const Job *job, const Data *data) {
    Dealing dealing = {ranks_own(job->ranks), ranks_count(job->ranks), true};
    Source *source = batches_source(job->arena, data->batches, dealing);
    source->check = require_short_batch;
    source->context = (void *)data;
    source->seek(source, 0, 0);
    return source;
}

static Samples none_kept(const Data *data) {
    return (Samples){.rows = data->rows, .input_count = data->dataset->input_count};
}

static bool has_room(const Job *job, const Samples *samples) {
    return !ranks_any(job->ranks, samples_suffice(samples));
}

static void keep(const Job *job, Samples *samples, const Batch *batch) {
    samples_offer(job->arena, samples, batch);
    samples_accept(samples);
}

static void keep_next_batches(const Job *job, Source *source, Samples *samples) {
    for (Batch batch; has_room(job, samples) && source->next(source, &batch);)
        keep(job, samples, &batch);
}

/* Returns copies of the first of the batches that it has observed. */
static Samples observe_batches(Quantizing *quantizing, Source *source, bool streams) {
    const TrainingRun *run = &quantizing->run;
    Job *job = run->job;
    const Data *data = &run->data;
    SplitRequest request = split_request(quantizing);
    int64_t known = evaluation_length(data), *done = &quantizing->summary.calibration_samples;
    int64_t wanted = samples_to_observe(&request, known ? known : INT64_MAX, streams && known);
    if (!request.limit && wanted < known) /* so that whole batches are held out */
        wanted = max_int(wanted / data->batch, 1) * data->batch;
    Samples observed = none_kept(data);
    Arena *scratch = arena_create(job->arena);
    Calibration *calibration =
        calibration_create(scratch, run->quantizer, &quantizing->testbed.compile, wanted);
    for (Batch batch; *done < wanted && source->next(source, &batch);) {
        Arena *step = arena_create(scratch);
        calibration_add(step, calibration, &batch, data->rows);
        arena_free(step);
        if (streams || has_room(job, &observed))
            keep(job, &observed, &batch);
        *done += batch.shard.all_rows;
        show_progress(job, "calibrating", *done, max_int(wanted, *done));
    }
    quantizer_gather(run->quantizer, job->ranks);
    quantizer_settle(run->quantizer);
    arena_free(scratch);
    return observed;
}

/* The first batches are observed, and those that follow judge the model if they are enough.
 * Training that can read its batches only once has those itself, and keeps copies. */
static void calibrate_on_batches(Quantizing *quantizing) {
    TrainingRun *run = &quantizing->run;
    const Job *job = run->job;
    Testbed *testbed = &quantizing->testbed;
    bool streams = is_stream(job->arena, run->quantizer, &testbed->compile);
    if (streams && job->ranks)
        unsupported("the model carries state from batch to batch, so ranks can quantize it only on "
                    "arrays; or give --state reset");
    Source *source = start_batches(job, &run->data);
    Samples observed = quantizer_uses_data(run->quantizer, quantizing->trains)
                           ? observe_batches(quantizing, source, streams)
                           : none_kept(&run->data);
    if (run->validation.dataset)
        return;
    testbed->samples = none_kept(&run->data);
    if (quantizing->trains && !source->repeats) {
        testbed->samples = job->options.resume ? observed : testbed->samples;
        run->options.first_batches = &testbed->samples;
        return;
    }
    keep_next_batches(job, source, &testbed->samples);
    Samples rest = testbed->samples;
    quantizing->summary.held_out = !observed.count || (enough_are_held_out(rest.count) && !streams);
    if (!quantizing->summary.held_out)
        testbed->samples = samples_joined(job->arena, &observed, &rest);
    require_evidence(testbed);
}

void quantizing_calibrate(Quantizing *quantizing) {
    const TrainingRun *run = &quantizing->run;
    const Data *validation = &run->validation;
    Testbed *testbed = &quantizing->testbed;
    start_testbed(quantizing);
    if (validation->batches) {
        testbed->samples = none_kept(validation);
        keep_next_batches(run->job, start_batches(run->job, validation), &testbed->samples);
    } else if (validation->dataset) {
        testbed->samples = samples_of_dataset(validation->dataset, 0, validation->samples,
                                              validation->rows, false);
    }
    if (run->data.dataset)
        (run->data.batches ? calibrate_on_batches : calibrate_on_dataset)(quantizing);
    else
        require_evidence(testbed);
}
