/* A quantized model may select other rows than the float one, and those cannot be compared. */
#ifndef TAPER_QUANT_PTQ_CHOICES_H
#define TAPER_QUANT_PTQ_CHOICES_H

#include "graph/graph.h"

/* For each node by id, whether rounding may change which rows it has. None is so in a graph without
 * counts. */
bool *find_unlike(Arena *arena, const Graph *graph);
/* Whether such a node is a layer with weights, and none of the `compared` outputs reads it. */
bool hides_a_layer(Arena *arena, const Graph *graph, const bool *unlike, const bool *compared);
/* The graph with its masks and indices made by a copy of itself that is not tracked, and that no
 * conversion or training changes. Its rows are then the float model's. */
Graph *with_float_choices(const Graph *graph);

#endif
