/* KV caches: the buffers that a model writes new keys or values into, and that attention reads. */
#ifndef TAPER_PASSES_CACHES_H
#define TAPER_PASSES_CACHES_H

#include "graph/graph.h"

/* Whether it has one that fills up, unlike a ring. The graph is only read. */
bool graph_has_cache(Arena *arena, const Graph *graph);

/* Starts each run with an assertion that the caches have room, so that a full one changes no state.
 * Where kernels go on after a fault, `spares_state` makes them write nothing new. */
Graph *pass_check_caches(Graph *graph, bool spares_state);

/* Stores float32 caches in float16, or in int8 with a scale for each token and head. 16-bit ones
 * are only made int8. One that cannot be narrowed stays, with a note. */
Graph *pass_narrow_caches(Graph *graph, int bits);

#endif
