/* Checks a graph's invariants. Constructors keep them, so this is for tests of importers and
 * passes. */
#ifndef TAPER_TESTS_GRAPH_VERIFY_H
#define TAPER_TESTS_GRAPH_VERIFY_H

#include "graph/graph.h"

/* Fails with ERROR_INTERNAL, naming the node and what is wrong. The graph is not touched. */
void graph_verify(Arena *arena, const Graph *graph);

#endif
