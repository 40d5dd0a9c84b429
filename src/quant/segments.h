/* Cuts a probe into segments, so that a large model is calibrated and rounded a few layers at a
 * time. Only their float weights and Hessians are in memory then, with the activations at one cut.
 */
#ifndef TAPER_QUANT_SEGMENTS_H
#define TAPER_QUANT_SEGMENTS_H

#include "quant/quantizer.h"

typedef LIST(int) NodeIds; /* of the whole probe's graph */

typedef struct {
    /* Its inputs are the model's and then those that it `takes` from earlier segments. Its outputs
     * end with those that it `leaves` for later ones. */
    Probe probe;
    NodeIds takes, leaves;
    NodeIds spent; /* that no later one takes */
} Segment;

/* The id at which each segment ends. There is one if the Hessians are small enough to keep. */
NodeIds segment_ends(Arena *arena, const Probe *probe);
/* The nodes from `first` up to `end`. Each run must start from the file's state. */
Segment segment_between(Arena *arena, const Probe *probe, int first, int end);

#endif
