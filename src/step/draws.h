/* Writes out the layers that draw random numbers. A draw is a hash of an element's position and of
 * a key, which is an input: equal keys give equal draws, whatever the threads or the layout. */
#ifndef TAPER_STEP_DRAWS_H
#define TAPER_STEP_DRAWS_H

#include "autograd/gradients.h"
#include "step/sharing.h"

/* Each site of random nodes, and then each dropout in training mode, adds an int32[2] input after
 * the others. Attention is written out too, if it has dropout or a gradient that takes its stored
 * scores. With `sharing`, a shard draws what the whole batch would have for its rows, and each key
 * has a third element: the shard's first row. */
Graph *write_out_draws(const Graph *graph, const GradientRequest *request, const Sharing *sharing);
/* Dropout for inference: each key is a buffer, which starts from the seed and moves on with each
 * run. */
Graph *write_out_seeded_draws(const Graph *graph, uint64_t seed);
/* The same for the random nodes alone, which draw in every mode. Each rank has its own numbers. */
Graph *write_out_random_nodes(const Graph *graph, uint64_t seed, int rank);

/* The key of one dropout layer for one batch. */
void draw_key(uint64_t seed, uint64_t batch, uint64_t layer, int32_t key[2]);

#endif
