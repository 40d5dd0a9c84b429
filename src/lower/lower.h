/* From a graph to kernels. docs/architecture.md gives the rules of fusion and placement. */
#ifndef TAPER_LOWER_LOWER_H
#define TAPER_LOWER_LOWER_H

#include "lower/kernel.h"

/* The graph must hold no dropout that trains. The result lives in the graph's arena. */
Lowered *lower(const Graph *graph, Target target);

#endif
