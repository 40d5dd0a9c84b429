#include "quant/ptq/layerwise.h"

#include "quant/products.h"
#include "quant/relay.h"
#include "quant/round.h"

struct Layerwise {
    Quantizer *quantizer;
    CompileOptions compile;
    const Samples *samples;
    Gemm *gemm;
    Probe whole;
    Relay *relay;
    /* Of the segment in hand. */
    Probe probe;
    Runner *runner;
    BatchIterator *iterator;
};

Layerwise *layerwise_start(Arena *arena, Quantizer *quantizer, const CompileOptions *compile,
                           const Samples *samples) {
    if (!runs_start_afresh(arena, quantizer, compile) || !statistics_let_pass(quantizer))
        return NULL;
    Graph *graph =
        graph_for_inputs(arena, quantizer, samples->input_count, samples_shapes(arena, samples));
    Layerwise *layerwise = NEW(arena, Layerwise);
    *layerwise = (Layerwise){quantizer, *compile, samples, gemm_create(arena, compile),
                             .whole = quantizer_probe(quantizer, graph, samples->count)};
    layerwise->relay = relay_start(arena, cuts_for_hessians(arena, &layerwise->whole));
    return layerwise;
}

static void open_segment(Layerwise *layerwise) {
    Relay *relay = layerwise->relay;
    relay_open(relay);
    Arena *arena = relay->segment_arena;
    layerwise->probe = segment_probe(arena, &relay->segment, &layerwise->whole);
    layerwise->runner = runner_for(arena, relay->segment.graph, &layerwise->compile);
    layerwise->iterator = iterator_start(arena, layerwise->samples, layerwise->compile.threads,
                                         layerwise->compile.ranks);
}

bool layerwise_advance(Layerwise *layerwise) {
    Relay *relay = layerwise->relay;
    if (!relay->segment_arena)
        open_segment(layerwise);
    BatchIterator *iterator = layerwise->iterator;
    iterator_next(iterator);
    quantizer_observe(layerwise->quantizer, &layerwise->probe,
                      iterator->shard.is_idle ? NULL
                                              : relay_run(relay, layerwise->runner, iterator),
                      layerwise->compile.ranks);
    if (iterator->done == layerwise->samples->count) {
        relay_close(relay);
        round_early(layerwise->quantizer, layerwise->gemm, layerwise->compile.ranks);
    }
    return relay->index < relay->cuts.ends.count;
}

int64_t layerwise_progress(const Layerwise *layerwise) {
    const Relay *relay = layerwise->relay;
    int64_t done = relay->segment_arena ? layerwise->iterator->done : 0;
    return (relay->index * layerwise->samples->count + done) / relay->cuts.ends.count;
}
