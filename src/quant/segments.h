/* Cuts a graph into segments, so that a large model is calibrated, rounded and checked a few layers
 * at a time. Only their float weights and Hessians are in memory then, with the activations at one
 * cut. Each run of a graph that is cut must start from the file's state. */
#ifndef TAPER_QUANT_SEGMENTS_H
#define TAPER_QUANT_SEGMENTS_H

#include "quant/quantizer.h"

typedef LIST(int) NodeIds; /* of the whole graph */

typedef struct {
    const Graph *graph;
    int *due;     /* by output: an id in the segment that gives it */
    NodeIds ends; /* the id at which each segment ends */
} Cuts;

/* One segment. */
Cuts cuts_none(Arena *arena, const Graph *graph);
/* There is one segment if the Hessians are small enough to keep. */
Cuts cuts_for_hessians(Arena *arena, const Probe *probe);

typedef struct {
    const Tensor *shapes; /* of a batch's inputs */
    int64_t batches;      /* whose activations must be kept at a cut */
    bool gives_early;     /* each output as it is made; or else the last segment gives them all */
} Workload;

/* There is one segment if the weights are small, or no larger than what a cut would keep. */
Cuts cuts_for_weights(Arena *arena, const Graph *graph, Workload workload);
/* For another graph with as many outputs, such that each segment gives those that the leader's
 * does. */
Cuts cuts_in_step(Arena *arena, const Graph *graph, const Cuts *leader);

typedef struct {
    /* Its inputs are the whole graph's and then those that it `takes` from earlier segments. Its
     * outputs are those that it `gives`, and then those that it `leaves` for later ones. */
    const Graph *graph;
    int first, end;
    LIST(int) gives; /* their places among the whole graph's outputs */
    NodeIds takes, leaves;
    NodeIds spent; /* that no later one takes */
} Segment;

Segment segment_at(Arena *arena, const Cuts *cuts, int index);
/* Of a segment of the probe's graph. */
Probe segment_probe(Arena *arena, const Segment *segment, const Probe *whole);

#endif
