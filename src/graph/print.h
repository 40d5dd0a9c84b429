/* The graph's text form, which docs/graph.md describes. */
#ifndef TAPER_GRAPH_PRINT_H
#define TAPER_GRAPH_PRINT_H

#include "graph/graph.h"

/* Prints the inputs and the nodes in use. Reads no weight, and escapes every name. */
void graph_print(Text *text, const Graph *graph);
/* " stride=[2, 2] groups=4" */
void attributes_print(Text *text, const Node *node);

#endif
