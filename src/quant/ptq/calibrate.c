#include "quant/ptq/calibrate.h"

#include "base/integer.h"
#include "data/array_file.h"
#include "evaluate/data_checks.h"
#include "quant/ptq/layerwise.h"

#include <inttypes.h>

/* How many samples a calibration takes by default, and is expected to where it cannot know. */
enum { USUAL_SAMPLES = 256, EXPECTED_SAMPLES = 128 };
/* By default one sample in four is kept from it, if that makes enough to judge by. */
enum { HELD_OUT_SHARE = 4, LEAST_HELD_OUT = 32, MOST_JUDGED = 1024 };
/* A language model is judged on each token, so it can spare fewer samples, and needs no more. */
enum { HELD_OUT_TEXT_SHARE = 8, LEAST_HELD_OUT_TOKENS = 1024, MOST_JUDGED_TOKENS = 8192 };
enum { VALUES_AT_ONCE = 1 << 16 };

bool enough_are_held_out(int64_t count) {
    return count >= LEAST_HELD_OUT;
}

int64_t samples_to_observe(const SplitRequest *request, int64_t count, bool streams) {
    int64_t spare = count / HELD_OUT_SHARE;
    if (request->limit)
        return min_int(count, request->limit);
    if (streams) /* whose state may grow to the end */
        return count;
    if (!request->has_validation && enough_are_held_out(spare))
        count -= spare;
    return min_int(count, USUAL_SAMPLES);
}

/* Of one sample of a language model; else 0. */
static int64_t count_tokens(Arena *arena, const Quantizer *quantizer, const Dataset *dataset) {
    const Tensor *sample = &dataset->columns.items->sample;
    return is_language_model(arena, quantizer_graph(quantizer)) && !is_float(sample->dtype)
               ? tensor_count(sample)
               : 0;
}

Split split_samples(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile,
                    const SplitRequest *request) {
    const Dataset *dataset = request->dataset;
    bool streams = is_stream(arena, quantizer, compile);
    int64_t observed = quantizer_uses_data(quantizer, request->trains)
                           ? samples_to_observe(request, dataset->count, streams)
                           : 0;
    int64_t tokens = count_tokens(arena, quantizer, dataset),
            spare = dataset->count / HELD_OUT_TEXT_SHARE;
    if (observed && !streams && !request->limit && !request->has_validation &&
        spare * tokens >= LEAST_HELD_OUT_TOKENS)
        observed = min_int(dataset->count - spare, USUAL_SAMPLES);
    int64_t rest = dataset->count - observed;
    bool is_enough = enough_are_held_out(rest) || rest * tokens >= LEAST_HELD_OUT_TOKENS;
    bool is_held_out = !observed || (is_enough && !streams);
    Dataset judged = *dataset;
    if (!streams)
        judged.count = min_int(is_held_out ? rest : dataset->count,
                               tokens ? min_int(ceil_div(MOST_JUDGED_TOKENS, tokens), MOST_JUDGED)
                                      : MOST_JUDGED);
    int64_t count = samples_that_fit(arena, request->objective, &judged, request->rows, MODE_EVAL);
    count = count ? count : judged.count;
    /* The end of the order is also what a short training has not seen. */
    bool is_all = judged.count == dataset->count;
    bool spreads = !streams && !request->keeps_order;
    Split split = {samples_of_dataset(dataset, 0, observed, request->batch, spreads),
                   samples_of_dataset(dataset, is_all ? 0 : dataset->count - count, count,
                                      request->rows, !is_all && spreads),
                   is_held_out};
    if (tokens) /* A batch's scores may be larger than the weights. */
        split.judged.rows = rows_that_fit(arena, quantizer, compile, &split.judged, &(int64_t){0});
    return split;
}

struct Calibration {
    Arena *arena, *program_arena;
    Quantizer *quantizer;
    CompileOptions compile;
    int64_t expected; /* samples */
    Probe probe;
    Runner *runner;  /* NULL until a program is ready */
    Samples samples; /* of a data set */
    BatchIterator *iterator;
    Layerwise *layerwise; /* or NULL for one pass, with those */
};

Calibration *calibration_create(Arena *arena, Quantizer *quantizer, const CompileOptions *compile,
                                int64_t expected) {
    Calibration *calibration = NEW(arena, Calibration);
    *calibration = (Calibration){arena, .quantizer = quantizer, .compile = *compile,
                                 .expected = expected ? expected : EXPECTED_SAMPLES};
    return calibration;
}

static void prepare_probe(Calibration *calibration, int count, const Tensor *inputs) {
    if (!quantizer_uses_data(calibration->quantizer, false))
        reject("these weights alone are quantized without calibration");
    if (calibration->runner && runner_takes(calibration->runner, count, inputs))
        return;
    calibration->runner = NULL;
    arena_free(calibration->program_arena);
    Arena *arena = calibration->program_arena = arena_create(calibration->arena);
    calibration->probe = quantizer_probe(
        calibration->quantizer, graph_for_inputs(arena, calibration->quantizer, count, inputs),
        calibration->expected);
    calibration->runner = runner_for(arena, calibration->probe.graph, &calibration->compile);
}

typedef struct {
    Arena *scratch;
    Calibration *calibration;
    int count;
    const Tensor *inputs;
} Addition;

static void check_shapes(void *argument) {
    const Addition *addition = argument;
    graph_for_inputs(addition->scratch, addition->calibration->quantizer, addition->count,
                     addition->inputs);
}

/* A short batch is filled up if the model cannot take it, or if another program would lose the
 * state of a stream. */
void calibration_add(Arena *scratch, Calibration *calibration, const Batch *batch,
                     int64_t full_rows) {
    Quantizer *quantizer = calibration->quantizer;
    int count = batch->input_count;
    const Tensor *inputs = batch->inputs;
    Samples one = {.rows = full_rows, .input_count = count};
    Error error;
    if (inputs->rank && inputs->shape[0] > 0 && inputs->shape[0] < one.rows &&
        !(calibration->runner && runner_takes(calibration->runner, count, inputs)) &&
        (is_stream(scratch, quantizer, &calibration->compile) ||
         !accepts(check_shapes, &(Addition){scratch, calibration, count, inputs}, &error))) {
        samples_offer(scratch, &one, &(Batch){count, .inputs = inputs});
        samples_accept(&one);
        BatchIterator *iterator = iterator_start(scratch, &one, 1, NULL);
        iterator_next(iterator);
        inputs = iterator_fill(iterator);
    }
    prepare_probe(calibration, count, inputs);
    quantizer_observe(quantizer, &calibration->probe,
                      batch->shard.is_idle ? NULL : runner_run(calibration->runner, inputs),
                      calibration->compile.ranks);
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
                               const Samples *samples) {
    const Dataset *dataset = samples->dataset;
    if (!dataset->count)
        reject("%s: there is no sample to calibrate on", dataset->path);
    require_finite_samples(arena, dataset);
    Calibration *calibration = calibration_create(arena, quantizer, compile, samples->count);
    calibration->samples = *samples;
    calibration->samples.rows = rows_that_fit(arena, quantizer, compile, samples, &(int64_t){0});
    calibration->layerwise = layerwise_start(arena, quantizer, compile, &calibration->samples);
    if (calibration->layerwise)
        return calibration;
    prepare_probe(calibration, dataset->input_count, samples_shapes(arena, &calibration->samples));
    if (is_stream(arena, quantizer, compile)) /* so each rank runs every batch */
        calibration->compile.ranks = NULL;
    calibration->iterator =
        iterator_start(arena, &calibration->samples, compile->threads, calibration->compile.ranks);
    return calibration;
}

static bool observe_next(Calibration *calibration) {
    BatchIterator *iterator = calibration->iterator;
    iterator_next(iterator);
    quantizer_observe(calibration->quantizer, &calibration->probe,
                      iterator->shard.is_idle ? NULL : iterator_run(iterator, calibration->runner),
                      calibration->compile.ranks);
    return iterator->done < calibration->samples.count;
}

bool calibration_advance(Calibration *calibration) {
    Ranks *ranks = calibration->compile.ranks;
    Blame blame;
    blame_push(&blame, NULL, calibration->samples.dataset->path);
    bool has_more = calibration->layerwise ? layerwise_advance(calibration->layerwise)
                                           : observe_next(calibration);
    if (!has_more) {
        quantizer_gather(calibration->quantizer, ranks);
        quantizer_settle(calibration->quantizer);
        arena_free(calibration->program_arena);
        calibration->program_arena = NULL;
        calibration->runner = NULL;
    }
    blame_pop(&blame);
    return has_more;
}

int64_t calibration_progress(const Calibration *calibration) {
    return calibration->layerwise ? layerwise_progress(calibration->layerwise)
                                  : calibration->iterator->done;
}
