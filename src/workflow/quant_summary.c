/* Measures the quantized model's size and speed against the float one's. */
#include "workflow/quant_summary.h"

#include "base/clock.h"
#include "graph/rewrite.h"
#include "quant/relay.h"
#include "workflow/inputs.h"

#include <math.h>
#include <sys/stat.h>

/* The two take turns, so that a busy machine slows both alike. */
enum { TURNS = 5, TURNS_OF_A_SEGMENT = 3 };
#define SECONDS_A_TURN 0.06

typedef struct {
    Instance *instance;
    const Tensor *inputs, *outputs;
} Timed;

typedef LIST(double) Times; /* in milliseconds */

static const Graph *graph_to_time(Arena *arena, const Side *side, const Tensor *inputs) {
    const Graph *graph = graph_without_assertions(arena, side->model->graph);
    graph = fit_rows(arena, graph, graph->inputs.count, inputs, false).graph;
    return graph_copy(arena, graph, NULL, NULL);
}

static Timed prepare_timing(Arena *arena, const Program *program, const Graph *graph,
                            const Tensor *inputs) {
    Instance *instance = instance_create(arena, program);
    return (Timed){instance, inputs, bind_outputs(arena, instance, graph, inputs)};
}

static double run_once(const Timed *timed) {
    return time_one_run(timed->instance, timed->inputs, timed->outputs, NULL);
}

/* The first run of a turn only brings the weights back into the caches. The rest of a model would
 * push a segment's out, so it runs only once a turn, and the quantized model does that instead. */
static void take_turn(Arena *arena, const Timed *timed, bool is_cut, Times *times) {
    if (!is_cut)
        run_once(timed);
    double end = clock_seconds() + SECONDS_A_TURN;
    do
        PUSH(arena, *times, run_once(timed));
    while (!is_cut && clock_seconds() < end);
}

static double median_of(Times times) {
    sort_reals(times.items, times.count);
    return quantile(times.items, times.count, 0.5);
}

/* A large float model's time is the sum of its segments'. The quantized program is made after each,
 * since a large weight is in memory twice while it is packed. */
static void time_models(Arena *arena, QuantSummary *summary, const Tensor *inputs) {
    const Job *job = summary->job;
    const Graph *exact = graph_to_time(arena, &summary->before, inputs),
                *rounded = graph_to_time(arena, &summary->after, inputs);
    const Build *build = job_build(job, arena, rounded, NULL);
    Cuts cuts = cuts_for_weights(arena, exact, (Workload){inputs, .batches = 1});
    double total_ms = 0;
    Times quantized_ms = {0};
    for (Relay *relay = relay_start(arena, cuts); relay_open(relay); relay_close(relay)) {
        Arena *room = relay->segment_arena;
        const Graph *graph = relay->segment.graph;
        Timed own = prepare_timing(room, program_create(room, job_build(job, room, graph, NULL)),
                                   graph, relay_inputs(relay, inputs));
        Timed quantized = prepare_timing(
            room, relay->index ? program_create(room, build) : job_program(job, room, build),
            rounded, inputs);
        Times own_ms = {0};
        bool is_cut = relay_is_cut(relay);
        for (int turn = 0; turn < (is_cut ? TURNS_OF_A_SEGMENT : TURNS); turn++) {
            if (turn || !is_cut)
                take_turn(arena, &quantized, is_cut, &quantized_ms);
            take_turn(room, &own, is_cut, &own_ms);
        }
        total_ms += median_of(own_ms);
        relay_keep(relay, own.outputs);
    }
    summary->before.median_ms = total_ms;
    summary->after.median_ms = median_of(quantized_ms);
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
    time_models(scratch, summary, inputs);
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
