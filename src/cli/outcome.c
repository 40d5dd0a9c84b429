/* Measures the quantized model against the float one. */
#include "cli/outcome.h"

#include "base/clock.h"
#include "base/integer.h"
#include "cli/bar.h"
#include "cli/classes.h"
#include "cli/team.h"
#include "cli/timing.h"
#include "passes/passes.h"

#include <inttypes.h>
#include <math.h>
#include <sys/stat.h>

/* Without --val, no more samples than this are compared. */
enum { SAMPLES_COMPARED = 1024 };
/* The two take turns, so that a busy machine slows both alike. */
enum { TURNS = 5 };
#define SECONDS_A_TURN 0.06
/* Beyond these the user is warned. A tenth of the power is noise at 10 dB. */
#define NOTABLE_ACCURACY_DROP 0.02
#define LEAST_FAIR_SNR 10.0

static void measure_size(Arena *arena, Side *side) {
    const Graph *graph = side->model->graph;
    const bool *live = graph_live_nodes(arena, graph);
    side->weight_bytes = 0;
    FOR_EACH (node, graph->nodes)
        if (live[(*node)->id] && (*node)->op == OP_weight)
            side->weight_bytes += (double)expr_hint(shape_count(&(*node)->type.shape)) *
                                  dtype_info[dtype_of(*node)].bytes;
    struct stat status;
    bool is_file = stat(side->model->path, &status) == 0 && S_ISREG(status.st_mode);
    side->file_bytes = is_file ? (double)status.st_size : NAN;
}

static Evaluation *start_evaluation(const Job *job, Arena *arena, const Side *side,
                                    const Sampling *sampling, const Loss *loss) {
    Fit fit = fit_batch(arena, side->model->graph, sampling->dataset,
                        team_shard_rows(job, sampling->batch));
    const Build *build = job_build(job, arena, fit.graph, fit.sizes);
    return evaluation_of_samples(arena, build, program_create(arena, build), sampling, loss);
}

static void compare(Outcome *outcome, Job *job, const Task *task, const Data *data) {
    Arena *scratch = arena_create(job->arena);
    const Dataset *dataset = data->dataset;
    int64_t count = outcome->held_out ? data->samples : min_int(data->samples, SAMPLES_COMPARED);
    Sampling sampling = {dataset, data->batch, count, .shuffle = count < dataset->count};
    bool has_classes = dataset->unlabelled
                           ? data->fit.output.rank > 1 && class_count(&data->fit.output) > 1
                           : task->loss.kind == LOSS_CROSS_ENTROPY;
    Evaluation *before = start_evaluation(job, scratch, &outcome->before, &sampling, &task->loss);
    Evaluation *after = start_evaluation(job, scratch, &outcome->after, &sampling, &task->loss);
    Comparison *comparison = comparison_start(scratch, before, after, has_classes);
    Bar *bar = bar_start(job, 0);
    while (comparison_advance(comparison)) {
        int64_t done = evaluation_score(after).samples;
        bar_show(bar, (double)done / (double)count, done, NAN, "comparing %" PRId64 "/%" PRId64,
                 done, count);
    }
    bar_erase(bar);
    Difference difference = comparison_result(comparison, job->ranks);
    outcome->data = dataset->path;
    outcome->before.score = difference.reference;
    outcome->after.score = difference.other;
    outcome->agreement = difference.agreement;
    outcome->snr = difference.snr;
    arena_free(scratch);
}

typedef struct {
    Instance *instance;
    const Tensor *outputs;
    LIST(double) run_ms;
} Timed;

static Timed prepare_timing(const Job *job, Arena *arena, const Side *side, const Tensor *inputs,
                            bool shows_notes) {
    const Graph *graph = side->model->graph;
    graph = pass_relax(arena, graph, graph->inputs.count, inputs);
    const Build *build = job_build(job, arena, graph, NULL);
    const Program *program =
        shows_notes ? job_program(job, arena, build) : program_create(arena, build);
    Instance *instance = instance_create(arena, program);
    return (Timed){.instance = instance, .outputs = bind_outputs(arena, instance, graph, inputs)};
}

/* The first run of a turn only brings the weights back into the caches. */
static void take_turn(Arena *arena, Timed *timed, const Tensor *inputs) {
    time_one_run(timed->instance, inputs, timed->outputs, NULL);
    double end = clock_seconds() + SECONDS_A_TURN;
    do
        PUSH(arena, timed->run_ms, time_one_run(timed->instance, inputs, timed->outputs, NULL));
    while (clock_seconds() < end);
}

/* Samples from the start of the data, which are repeated if there are too few. */
static Tensor *first_batch(Arena *arena, const Dataset *dataset, int64_t rows) {
    Tensor *columns = dataset_shapes(arena, dataset, rows);
    for (Tensor *column = columns; column < columns + dataset->columns.count; column++)
        *column = tensor_create(arena, column->dtype, column->rank, column->shape);
    for (int64_t row = 0; row < rows; row++)
        dataset_read(arena, dataset, row % dataset->count, (Augmentation){0}, 0, columns, row);
    return columns;
}

typedef struct {
    Outcome *outcome;
    const Data *data; /* or NULL */
} Timing;

/* At the size of --batch, and without it as `taper bench` does when it is given no inputs. */
static void measure_speed(void *argument) {
    const Timing *timing = argument;
    Outcome *outcome = timing->outcome;
    const Job *job = outcome->job;
    const Graph *graph = outcome->before.model->graph;
    Arena *scratch = arena_create(job->arena);
    const Tensor *inputs =
        timing->data && job->options.training.batch
            ? first_batch(scratch, timing->data->dataset, team_shard_rows(job, timing->data->batch))
            : inputs_make_up(scratch, graph);
    Side *sides[] = {&outcome->before, &outcome->after};
    Timed timed[2];
    for (int i = 0; i < 2; i++)
        timed[i] = prepare_timing(job, scratch, sides[i], inputs, i == 1);
    for (int turn = 0; turn < 2 * TURNS; turn++)
        take_turn(scratch, &timed[turn % 2], inputs);
    for (int i = 0; i < 2; i++) {
        sort_reals(timed[i].run_ms.items, timed[i].run_ms.count);
        sides[i]->median_ms = quantile(timed[i].run_ms.items, timed[i].run_ms.count, 0.5);
    }
    Text types = text_start(job->arena);
    for (int i = 0; i < graph->inputs.count; i++)
        text_add(&types, "%s%s", i ? ", " : "", tensor_describe(scratch, &inputs[i]));
    outcome->timed_inputs = types.chars;
    outcome->threads = job_compile_options(job).threads;
    arena_free(scratch);
}

static const char *find_warning(Arena *arena, const Outcome *outcome) {
    const char *advice = outcome->steps ? "try more steps, another --lr, or --skip"
                                        : "try training with --epochs, or --skip";
    advice =
        string_format(arena, "%s for the layers where the signal-to-noise ratio falls", advice);
    double drop = outcome->before.score.accuracy - outcome->after.score.accuracy;
    if (drop > NOTABLE_ACCURACY_DROP)
        return string_format(arena, "accuracy fell by %.1f points; %s", 100 * drop, advice);
    bool has_learnt = outcome->steps && outcome->after.score.loss <= outcome->before.score.loss;
    if (outcome->snr < LEAST_FAIR_SNR && !has_learnt)
        return string_format(arena, "the output is far from the float model's; %s", advice);
    if (outcome->data && isnan(outcome->snr) &&
        is_float(dtype_of(outcome->after.model->graph->outputs.items[0].node)))
        return "the outputs cannot be compared, since they are all zero or not all numbers";
    FOR_EACH (layer, outcome->layers)
        if (!outcome->data && layer->weight_snr < LEAST_FAIR_SNR)
            return string_format(arena,
                                 "rounding loses most of the weights of layer '%.300s'; try --skip",
                                 string_printable(arena, layer_name(layer)));
    return NULL;
}

void outcome_measure(Outcome *outcome, Job *job, const Task *task, const Data *data) {
    Side *sides[] = {&outcome->before, &outcome->after};
    for (int i = 0; i < 2; i++) {
        sides[i]->score = (Score){0, NAN, NAN};
        sides[i]->median_ms = NAN;
        measure_size(job->arena, sides[i]);
    }
    outcome->agreement = outcome->snr = NAN;
    if (data)
        compare(outcome, job, task, data);
    if (!ranks_leads(job->ranks))
        return;
    Error error;
    if (!attempt(measure_speed, &(Timing){outcome, data}, &error)) {
        if (error.kind != ERROR_INVALID)
            fail_again(&error);
        job_note(job, "speed is not measured: %s", error_cause(&error));
    }
    outcome->warning = find_warning(job->arena, outcome);
}
