/* A file has only numbers, so x.view(1, -1) and x.view(len(x), -1) are one file at a batch of 1.
 * At another batch, the first gives its -1 the rows. */
#ifndef TAPER_PASSES_RESIZE_WILDCARDS_H
#define TAPER_PASSES_RESIZE_WILDCARDS_H

#include "graph/graph.h"

/* A view whose -1 might take the size that changes, with no later layer to rule that out; or NULL.
 * By node id, `axes` has the axis that the size was taken to have, or -1. */
const AxisNote *find_open_wildcard(Arena *arena, const Graph *graph, const int *axes);

#endif
