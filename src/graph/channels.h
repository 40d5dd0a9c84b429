/* NumPy's and TensorFlow's pictures have their channels last, and PyTorch's have them first. */
#ifndef TAPER_GRAPH_CHANNELS_H
#define TAPER_GRAPH_CHANNELS_H

#include "graph/graph.h"

/* Says how to transpose a tensor that would have the type's shape, its batch aside, if its channels
 * were at the other end. NULL for any other. */
const char *channels_advice(Arena *arena, const Type *type, const Tensor *given);

#endif
