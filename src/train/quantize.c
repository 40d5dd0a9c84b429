/* Runs the programs that a quantizer needs: to calibrate, and to measure what it has lost. */
#include "train/quantize.h"

#include "base/integer.h"
#include "data/array_file.h"
#include "data/loader.h"
#include "graph/rewrite.h"
#include "graph/signature.h"
#include "passes/passes.h"
#include "train/agreement.h"
#include "train/fitting.h"
#include "train/runner.h"
#include "train/settings.h"

#include <inttypes.h>
#include <string.h>

/* Every layer's result is an output here, so a large model takes fewer rows at a time. */
enum { MOST_OUTPUT_BYTES = 64 << 20 };
enum { SNR_SAMPLES = 32, VALUES_AT_ONCE = 1 << 16 };

Optimizer default_qat_optimizer(OptimizerKind kind) {
    Optimizer optimizer = default_optimizer(kind);
    optimizer.momentum = 0.9;
    optimizer.weight_decay = 0;
    return optimizer;
}

/* A tenth of the rates of float training. They fall to zero, so that weights stop flipping between
 * two codes before the end. */
RateSchedule default_qat_schedule(OptimizerKind kind) {
    return (RateSchedule){RATE_COSINE, kind == OPTIMIZER_SGD ? 1e-3 : 1e-4, 0};
}

/* Samples from all over a data set, which may be sorted by class. */
typedef struct {
    Sampling sampling;
    Loader *loader;
    Tensor *columns;
    int64_t batches, samples; /* so far */
} Feed;

static void feed_start(Arena *arena, Feed *feed, const Dataset *dataset, int64_t rows,
                       int64_t limit, int threads, const Ranks *ranks) {
    Dealing dealing = {ranks_own(ranks), ranks_count(ranks), true};
    *feed = (Feed){{dataset, rows * dealing.ranks, min_int(limit, dataset->count), .shuffle = true,
                    .dealing = dealing},
                   .columns = NEW_ARRAY(arena, Tensor, dataset->columns.count)};
    feed->loader = loader_start(arena, &feed->sampling, 0,
                                sampling_batches_per_epoch(&feed->sampling), threads);
}

static const Tensor *feed_next(Feed *feed, Runner *runner) {
    int count = feed->sampling.dataset->input_count;
    memcpy(feed->columns, loader_next(feed->loader), (size_t)count * sizeof(Tensor));
    feed->samples += sampling_rows(&feed->sampling, feed->batches++);
    runner_fill(runner, feed->columns, count, sampling_widest_shard(&feed->sampling));
    return feed->columns;
}

static bool feed_has_more(const Feed *feed) {
    return feed->samples < feed->sampling.per_epoch;
}

/* `graph` is a copy that the caller may change. */
static Graph *copy_for(Arena *arena, const Quantizer *quantizer, int count, const Tensor *inputs) {
    const Graph *graph = pass_relax(arena, quantizer_graph(quantizer), count, inputs);
    signature_match(arena, graph, count, inputs, NEW_ARRAY(arena, int64_t, graph->symbols.count));
    return graph_copy(arena, graph, NULL, NULL);
}

/* At most `rows`, unless the model takes no such number. */
static int64_t rows_that_fit(Arena *arena, const Quantizer *quantizer, const Dataset *dataset,
                             int64_t rows) {
    const Graph *graph = quantizer_graph(quantizer);
    Arena *scratch = arena_create(arena);
    rows = choose_batch(scratch, graph, dataset, rows);
    Fit fit = fit_batch(scratch, graph, dataset, rows);
    Graph *copy = graph_copy(scratch, fit.graph, fit.sizes, NULL);
    quantizer_expose_results(quantizer, copy);
    int64_t bytes = 0;
    FOR_EACH (output, copy->outputs) {
        Tensor tensor = type_resolve(&output->node->type, NULL);
        bytes = checked_add(bytes, tensor_bytes(&tensor));
    }
    int64_t fewer = max_int(rows / ceil_div(max_int(bytes, 1), MOST_OUTPUT_BYTES), 1);
    rows = fewer < rows && batch_fits(scratch, graph, dataset, fewer) ? fewer : rows;
    arena_free(scratch);
    return rows;
}

static Runner *runner_for(Arena *arena, const Graph *graph, const CompileOptions *compile) {
    CompileOptions options = *compile;
    options.sizes = NULL;
    const Build *build = build_create(arena, graph, &options);
    return runner_create(arena, build, program_create(arena, build));
}

struct Calibration {
    Arena *arena, *program_arena;
    Quantizer *quantizer;
    CompileOptions compile;
    Probe probe;
    Runner *runner; /* NULL until a program is ready */
    Feed feed;
};

Calibration *calibration_create(Arena *arena, Quantizer *quantizer, const CompileOptions *compile) {
    Calibration *calibration = NEW(arena, Calibration);
    *calibration = (Calibration){arena, .quantizer = quantizer, .compile = *compile};
    return calibration;
}

static void prepare_probe(Calibration *calibration, int count, const Tensor *inputs) {
    if (!quantizer_needs_data(calibration->quantizer, false))
        reject("weights alone are quantized without calibration");
    if (calibration->runner && runner_takes(calibration->runner, count, inputs))
        return;
    calibration->runner = NULL;
    arena_free(calibration->program_arena);
    Arena *arena = calibration->program_arena = arena_create(calibration->arena);
    calibration->probe = quantizer_probe(calibration->quantizer,
                                         copy_for(arena, calibration->quantizer, count, inputs));
    calibration->runner = runner_for(arena, calibration->probe.graph, &calibration->compile);
}

void calibration_add(Calibration *calibration, int count, const Tensor *inputs) {
    prepare_probe(calibration, count, inputs);
    quantizer_observe(calibration->quantizer, &calibration->probe,
                      runner_run(calibration->runner, inputs), NULL);
}

/* All of them, and not only those that are observed, so that the verdict is not left to chance. */
static void require_finite_samples(Arena *arena, const Dataset *dataset) {
    Arena *scratch = arena_create(arena);
    Tensor values = tensor_create(scratch, F32, 1, &(int64_t){VALUES_AT_ONCE});
    for (int i = 0; i < dataset->input_count; i++) {
        const Column *column = &dataset->columns.items[i];
        bool has_floats = column->array && is_float(column->array->tensor.dtype);
        int64_t total = has_floats ? tensor_count(&column->array->tensor) : 0;
        for (int64_t first = 0; first < total; first += VALUES_AT_ONCE) {
            values.shape[0] = min_int(total - first, VALUES_AT_ONCE);
            array_read(scratch, column->array, first, values.shape[0], F32, values.data);
            const float *floats = values.data;
            for (int64_t at = 0; at < values.shape[0]; at++)
                if (isnan(floats[at]))
                    reject("%s: sample %" PRId64 " of '%.300s' holds a NaN", dataset->path,
                           (first + at) / tensor_count(&column->sample), column->array->name);
        }
    }
    arena_free(scratch);
}

Calibration *calibration_start(Arena *arena, Quantizer *quantizer, const CompileOptions *compile,
                               const Dataset *dataset, int64_t rows, int64_t limit) {
    if (!dataset->count)
        reject("%s: there is no sample to calibrate on", dataset->path);
    require_finite_samples(arena, dataset);
    Calibration *calibration = calibration_create(arena, quantizer, compile);
    rows = rows_that_fit(arena, quantizer, dataset, rows);
    prepare_probe(calibration, dataset->input_count, dataset_shapes(arena, dataset, rows));
    feed_start(arena, &calibration->feed, dataset, rows, limit ? limit : CALIBRATION_SAMPLES,
               compile->threads, compile->ranks);
    return calibration;
}

bool calibration_advance(Calibration *calibration) {
    Feed *feed = &calibration->feed;
    Ranks *ranks = calibration->compile.ranks;
    bool is_idle = sampling_shard(&feed->sampling, feed->batches).is_idle;
    const Tensor *inputs = feed_next(feed, calibration->runner);
    Blame blame;
    blame_push(&blame, NULL, feed->sampling.dataset->path);
    quantizer_observe(calibration->quantizer, &calibration->probe,
                      is_idle ? NULL : runner_run(calibration->runner, inputs), ranks);
    if (!feed_has_more(feed)) {
        quantizer_gather(calibration->quantizer, ranks);
        quantizer_settle(calibration->quantizer);
        arena_free(calibration->program_arena);
        calibration->program_arena = NULL;
        calibration->runner = NULL;
    }
    blame_pop(&blame);
    return feed_has_more(feed);
}

int64_t calibration_progress(const Calibration *calibration, int64_t *total) {
    *total = calibration->feed.sampling.per_epoch;
    return calibration->feed.samples;
}

static void compare(Fidelity *fidelity, const Tensor *exact, const Tensor *rounded) {
    const float *floats[] = {exact->data, rounded->data};
    double signal = 0, noise = 0;
    for (int64_t i = 0, count = tensor_count(exact); i < count; i++) {
        double value = exact->dtype == F32 ? floats[0][i] : tensor_get(exact, i);
        double error = (exact->dtype == F32 ? floats[1][i] : tensor_get(rounded, i)) - value;
        if (!isfinite(value)) /* masked */
            continue;
        signal += value * value;
        noise += error * error;
    }
    fidelity->signal += signal;
    fidelity->noise += noise;
}

typedef struct {
    const Quantizer *quantizer;
    const Trainer *trainer;
    const Conversion *conversion;
} Outcome;

static Graph *with_final_weights(Arena *arena, const Trainer *trainer, const Graph *graph) {
    return graph_copy(arena, trainer ? trainer_graph(arena, trainer, graph) : graph, NULL, NULL);
}

static void measure(Arena *arena, const Outcome *outcome, const CompileOptions *compile,
                    const Dataset *dataset, Quantized *result) {
    const Quantizer *quantizer = outcome->quantizer;
    int64_t rows = rows_that_fit(arena, quantizer, dataset, SNR_SAMPLES);
    Graph *exact = with_final_weights(
        arena, outcome->trainer,
        copy_for(arena, quantizer, dataset->input_count, dataset_shapes(arena, dataset, rows)));
    Graph *rounded = conversion_apply(outcome->conversion, exact);
    quantizer_expose_results(quantizer, exact);
    quantizer_expose_results(quantizer, rounded);
    Runner *runners[] = {runner_for(arena, exact, compile), runner_for(arena, rounded, compile)};
    Fidelity *fidelities = NEW_ARRAY(arena, Fidelity, exact->outputs.count);
    Feed *feed = NEW(arena, Feed);
    feed_start(arena, feed, dataset, rows, SNR_SAMPLES, compile->threads, NULL);
    while (feed_has_more(feed)) {
        const Tensor *inputs = feed_next(feed, runners[0]);
        const Tensor *expected = runner_run(runners[0], inputs),
                     *found = runner_run(runners[1], inputs);
        for (int i = 0; i < exact->outputs.count; i++)
            compare(&fidelities[i], &expected[i], &found[i]);
    }
    result->snr_samples = feed->samples;
    result->output_snr = decibels(fidelities[0]);
    for (int i = 0; i < result->layers.count; i++)
        result->layers.items[i].result_snr = decibels(fidelities[i + 1]);
}

Quantized quantize_finish(Arena *arena, Quantizer *quantizer, const Trainer *trainer,
                          const CompileOptions *compile, const Dataset *dataset) {
    if (trainer)
        trainer_require_finite(trainer);
    quantizer_settle(quantizer);
    const Graph *graph = with_final_weights(arena, trainer, quantizer_graph(quantizer));
    Outcome outcome = {quantizer, trainer, conversion_create(arena, quantizer, graph)};
    Quantized result = {conversion_apply(outcome.conversion, graph),
                        conversion_records(outcome.conversion), NAN, 0};
    Ranks *ranks = compile ? compile->ranks : NULL;
    require_same_weights(arena, ranks, "their quantized models", result.graph);
    if (dataset && dataset->count && compile && ranks_leads(ranks)) {
        Arena *scratch = arena_create(arena);
        measure(scratch, &outcome, compile, dataset, &result);
        arena_free(scratch);
    }
    return result;
}
