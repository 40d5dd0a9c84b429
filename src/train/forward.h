/* The model's graph for one batch size, from which a step is made. */
#ifndef TAPER_TRAIN_FORWARD_H
#define TAPER_TRAIN_FORWARD_H

#include "data/sampling.h"

/* The batch size is fixed, since long sums are cut up by it. Other dynamic sizes stay dynamic, and
 * are scheduled for the file's example, so that the bits never depend on which batch came first.
 * Only the first `outputs` are sure to stay. */
const Graph *forward_graph(Arena *arena, const Graph *graph, int outputs, const Batch *batch);
/* The same for the whole batch that this one is a shard of; NULL if the model cannot take that. */
const Graph *whole_forward_graph(Arena *arena, const Graph *graph, int outputs, const Batch *batch);

#endif
