/* Takes batches through a graph a segment at a time, and keeps their activations at the cut. Each
 * segment must be given the same batches, in the same order.
 *
 *     for (Relay *relay = relay_start(arena, cuts); relay_open(relay); relay_close(relay))
 *         ... a runner for relay->segment.graph in relay->segment_arena, and relay_run for each
 * batch
 */
#ifndef TAPER_QUANT_RELAY_H
#define TAPER_QUANT_RELAY_H

#include "evaluate/samples.h"
#include "quant/segments.h"

typedef struct {
    Arena *arena;
    Cuts cuts;
    struct Kept *kept; /* by id */
    /* The segment in hand, unless `segment_arena` is NULL; and the batches that it has had. */
    Arena *segment_arena;
    Segment segment;
    int index, batches;
    Tensor *inputs;
} Relay;

Relay *relay_start(Arena *arena, Cuts cuts);
/* False after the last segment. */
bool relay_open(Relay *relay);
/* Frees the segment's arena, and the activations that no later one takes. */
void relay_close(Relay *relay);

static inline bool relay_is_cut(const Relay *relay) {
    return relay->cuts.ends.count > 1;
}

static inline bool relay_is_last(const Relay *relay) {
    return relay->index == relay->cuts.ends.count - 1;
}

/* The segment's inputs for the next batch, given the whole graph's. They last until the next call.
 */
const Tensor *relay_inputs(Relay *relay, const Tensor *inputs);
/* Ends that batch, given the segment's outputs. */
void relay_keep(Relay *relay, const Tensor *outputs);
/* Both, around a run of the iterator's batch, which is filled up as by iterator_run. */
const Tensor *relay_run(Relay *relay, Runner *runner, BatchIterator *iterator);

/* glibc keeps what was freed amid its heap, and a program's pages cannot make use of that. */
void return_freed_memory(void);

#endif
