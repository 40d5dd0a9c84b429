/* Measures the quantized model's size and speed against the float one's. */
#include "workflow/quant_summary.h"

#include "base/clock.h"
#include "workflow/inputs.h"

#include <math.h>
#include <sys/stat.h>

/* The two take turns, so that a busy machine slows both alike. */
enum { TURNS = 5 };
#define SECONDS_A_TURN 0.06

typedef struct {
    Instance *instance;
    const Tensor *outputs;
    LIST(double) run_ms;
} Timed;

static Timed prepare_timing(const Job *job, Arena *arena, const Side *side, const Tensor *inputs,
                            bool shows_notes) {
    const Graph *graph = graph_without_assertions(arena, side->model->graph);
    graph = fit_rows(arena, graph, graph->inputs.count, inputs, false).graph;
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
    QuantSummary *summary;
    const Data *data; /* or NULL */
} Timing;

/* At the size of --batch, and without it as `taper bench` does when it is given no inputs. */
static void measure_speed(void *argument) {
    const Timing *timing = argument;
    QuantSummary *summary = timing->summary;
    const Job *job = summary->job;
    const Graph *graph = summary->before.model->graph;
    Arena *scratch = arena_create(job->arena);
    const Tensor *inputs = timing->data && !timing->data->batches && job->options.batch
                               ? first_batch(scratch, timing->data->dataset, timing->data->rows)
                               : inputs_make_up(scratch, graph);
    Side *sides[] = {&summary->before, &summary->after};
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
    summary->timed_inputs = types.chars;
    summary->threads = job_compile_options(job).threads;
    arena_free(scratch);
}

void summary_measure(QuantSummary *summary, Job *job, const Data *data) {
    Side *sides[] = {&summary->before, &summary->after};
    for (int i = 0; i < 2; i++) {
        sides[i]->median_ms = NAN;
        sides[i]->weight_bytes = graph_weight_bytes(job->arena, sides[i]->model->graph);
    }
    struct stat status;
    bool is_file = stat(summary->before.model->path, &status) == 0 && S_ISREG(status.st_mode);
    summary->before.file_bytes = is_file ? (double)status.st_size : NAN;
    Error error;
    if (attempt(measure_speed, &(Timing){summary, data}, &error))
        return;
    if (error.kind != ERROR_INVALID)
        fail_again(&error);
    job_note(job, "speed is not measured: %s", error_cause(&error));
}
