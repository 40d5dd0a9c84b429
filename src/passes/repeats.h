/* Finds where a chain of views repeats elements, however its broadcast is hidden by reshapes. */
#ifndef TAPER_PASSES_REPEATS_H
#define TAPER_PASSES_REPEATS_H

#include "graph/graph.h"

/* True only if each `run` neighbours along the axis are one element. `run` divides the extent. */
bool repeats_along(const Node *node, int axis, Expr run);
/* The node with extent 1 on each axis along which it is constant: it broadcasts back to itself. */
Node *without_repeats(Node *node);

#endif
