#include "quant/ptq/layerwise.h"

#include "passes/fit.h"
#include "quant/products.h"
#include "quant/round.h"
#include "quant/segments.h"

#include <string.h>

/* A node's value for each of this rank's batches. */
typedef struct {
    Arena *arena;
    LIST(Tensor) batches;
} Kept;

struct Layerwise {
    Arena *arena, *segment_arena;
    Quantizer *quantizer;
    CompileOptions compile;
    const Samples *samples;
    Gemm *gemm;
    Probe whole;
    NodeIds ends;
    Kept *kept; /* by id */
    /* The segment in hand, unless `segment_arena` is NULL. */
    int index, batches;
    Segment segment;
    Runner *runner;
    BatchIterator *iterator;
};

Layerwise *layerwise_start(Arena *arena, Quantizer *quantizer, const CompileOptions *compile,
                           const Samples *samples) {
    if (is_stream(arena, quantizer, compile) ||
        (!compile->resets_state && quantizer_graph(quantizer)->updates.count) ||
        !statistics_let_pass(quantizer))
        return NULL;
    Graph *graph =
        graph_for_inputs(arena, quantizer, samples->input_count, samples_shapes(arena, samples));
    Layerwise *layerwise = NEW(arena, Layerwise);
    *layerwise = (Layerwise){arena,
                             NULL,
                             quantizer,
                             *compile,
                             samples,
                             gemm_create(arena, compile),
                             .whole = quantizer_probe(quantizer, graph, samples->count)};
    layerwise->ends = segment_ends(arena, &layerwise->whole);
    layerwise->kept = NEW_ARRAY(arena, Kept, layerwise->whole.graph->nodes.count);
    return layerwise;
}

static void open_segment(Layerwise *layerwise) {
    Arena *arena = layerwise->segment_arena = arena_create(layerwise->arena);
    const int *end = &layerwise->ends.items[layerwise->index];
    layerwise->segment =
        segment_between(arena, &layerwise->whole, layerwise->index ? end[-1] : 0, *end);
    layerwise->runner = runner_for(arena, layerwise->segment.probe.graph, &layerwise->compile);
    layerwise->iterator = iterator_start(arena, layerwise->samples, layerwise->compile.threads,
                                         layerwise->compile.ranks);
    layerwise->batches = 0;
    FOR_EACH (id, layerwise->segment.leaves)
        layerwise->kept[*id].arena = arena_create(layerwise->arena);
}

static void close_segment(Layerwise *layerwise) {
    FOR_EACH (id, layerwise->segment.spent)
        arena_free(layerwise->kept[*id].arena);
    arena_free(layerwise->segment_arena);
    layerwise->segment_arena = NULL;
    layerwise->index++;
    round_early(layerwise->quantizer, layerwise->gemm, layerwise->compile.ranks);
}

typedef struct {
    Arena *scratch;
    const Layerwise *layerwise;
} Fitting;

static void fit_batch(void *argument) {
    const Fitting *fitting = argument;
    const Layerwise *layerwise = fitting->layerwise;
    sizes_of_inputs(fitting->scratch, layerwise->whole.graph, layerwise->samples->input_count,
                    layerwise->iterator->columns);
}

static const Tensor *run_batch(Arena *scratch, Layerwise *layerwise) {
    const Segment *segment = &layerwise->segment;
    int count = layerwise->samples->input_count;
    Error error;
    if (!accepts(fit_batch, &(Fitting){scratch, layerwise}, &error))
        iterator_fill(layerwise->iterator);
    Tensor *inputs = NEW_ARRAY(scratch, Tensor, count + segment->takes.count);
    memcpy(inputs, layerwise->iterator->columns, (size_t)count * sizeof *inputs);
    FOR_EACH (id, segment->takes)
        inputs[count++] = layerwise->kept[*id].batches.items[layerwise->batches];
    layerwise->batches++;
    const Tensor *outputs = runner_run(layerwise->runner, inputs);
    const Tensor *left = outputs + segment->probe.graph->outputs.count - segment->leaves.count;
    FOR_EACH (id, segment->leaves) {
        Kept *kept = &layerwise->kept[*id];
        Tensor copy = *left++;
        copy.data = arena_copy(kept->arena, copy.data, (size_t)tensor_bytes(&copy), 1);
        PUSH(kept->arena, kept->batches, copy);
    }
    return outputs;
}

bool layerwise_advance(Layerwise *layerwise) {
    if (!layerwise->segment_arena)
        open_segment(layerwise);
    BatchIterator *iterator = layerwise->iterator;
    iterator_next(iterator);
    Arena *scratch = arena_create(layerwise->segment_arena);
    quantizer_observe(layerwise->quantizer, &layerwise->segment.probe,
                      iterator->shard.is_idle ? NULL : run_batch(scratch, layerwise),
                      layerwise->compile.ranks);
    arena_free(scratch);
    if (iterator->done == layerwise->samples->count)
        close_segment(layerwise);
    return layerwise->index < layerwise->ends.count;
}

int64_t layerwise_progress(const Layerwise *layerwise) {
    int64_t done = layerwise->segment_arena ? layerwise->iterator->done : 0;
    return (layerwise->index * layerwise->samples->count + done) / layerwise->ends.count;
}
