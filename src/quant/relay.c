#include "quant/relay.h"

#include "passes/fit.h"

#include <malloc.h>

/* A node's value for each batch. */
typedef struct Kept {
    Arena *arena;
    LIST(Tensor) batches;
} Kept;

Relay *relay_start(Arena *arena, Cuts cuts) {
    Relay *relay = NEW(arena, Relay);
    *relay = (Relay){arena, cuts, .kept = NEW_ARRAY(arena, Kept, cuts.graph->nodes.count)};
    return relay;
}

void return_freed_memory(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

bool relay_open(Relay *relay) {
    if (relay->index == relay->cuts.ends.count)
        return false;
    Arena *arena = relay->segment_arena = arena_create(relay->arena);
    relay->segment = segment_at(arena, &relay->cuts, relay->index);
    relay->inputs = NEW_ARRAY(arena, Tensor, relay->segment.graph->inputs.count);
    relay->batches = 0;
    if (relay_is_cut(relay))
        return_freed_memory();
    FOR_EACH (id, relay->segment.leaves)
        relay->kept[*id].arena = arena_create(relay->arena);
    return true;
}

void relay_close(Relay *relay) {
    FOR_EACH (id, relay->segment.spent)
        arena_free(relay->kept[*id].arena);
    arena_free(relay->segment_arena);
    relay->segment_arena = NULL;
    relay->index++;
}

const Tensor *relay_inputs(Relay *relay, const Tensor *inputs) {
    int count = 0;
    for (; count < relay->cuts.graph->inputs.count; count++)
        relay->inputs[count] = inputs[count];
    FOR_EACH (id, relay->segment.takes) {
        ensure(relay->batches < relay->kept[*id].batches.count);
        relay->inputs[count++] = relay->kept[*id].batches.items[relay->batches];
    }
    return relay->inputs;
}

void relay_keep(Relay *relay, const Tensor *outputs) {
    const Tensor *left = outputs + relay->segment.gives.count;
    FOR_EACH (id, relay->segment.leaves) {
        Kept *kept = &relay->kept[*id];
        Tensor copy = *left++;
        copy.data = arena_copy(kept->arena, copy.data, (size_t)tensor_bytes(&copy), 1);
        PUSH(kept->arena, kept->batches, copy);
    }
    relay->batches++;
}

typedef struct {
    Arena *scratch;
    const Graph *graph;
    const Tensor *inputs;
} Fitting;

static void fit_batch(void *argument) {
    const Fitting *fitting = argument;
    sizes_of_inputs(fitting->scratch, fitting->graph, fitting->graph->inputs.count,
                    fitting->inputs);
}

/* The whole graph says whether a batch is filled up, so that all segments agree. */
const Tensor *relay_run(Relay *relay, Runner *runner, BatchIterator *iterator) {
    if (!relay_is_cut(relay))
        return iterator_run(iterator, runner);
    Fitting fitting = {arena_create(relay->segment_arena), relay->cuts.graph, iterator->columns};
    Error error;
    if (!accepts(fit_batch, &fitting, &error))
        iterator_fill(iterator);
    arena_free(fitting.scratch);
    const Tensor *outputs = runner_run(runner, relay_inputs(relay, iterator->columns));
    relay_keep(relay, outputs);
    return outputs;
}
