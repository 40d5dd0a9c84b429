/* From a graph to kernels. docs/architecture.md gives the rules of fusion and placement. */
#ifndef TAPER_LOWER_LOWER_H
#define TAPER_LOWER_LOWER_H

#include "device/device.h"
#include "lower/kernel.h"

/* The graph must be in eval mode. The result lives in the graph's arena. */
Lowered *lower(const Graph *graph, const Device *device);

#endif
