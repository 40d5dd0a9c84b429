/* Reads the text that graph_print writes; docs/graph.md describes it. */
#ifndef TAPER_TESTS_GRAPH_PARSE_H
#define TAPER_TESTS_GRAPH_PARSE_H

#include "graph/graph.h"

/* Makes exactly the nodes that the text lists, without simplifying. A failure names the line. */
Graph *graph_parse(Arena *arena, const char *text);

#endif
