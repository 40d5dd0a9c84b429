/* Which axes of a node's operands run along an axis of its result. */
#ifndef TAPER_PASSES_RESIZE_AXES_H
#define TAPER_PASSES_RESIZE_AXES_H

#include "graph/graph.h"

/* Where a size lies in a tensor: the axis's extent is some outer factor * size * inner. */
typedef struct {
    int axis;
    Expr inner;
} Place;

enum {
    LINK_NONE = -1,     /* each position along the axis reads the same of this operand */
    LINK_POSITION = -2, /* an index that holds its own position along the axis */
};

/* Whether each position along `axis` of the result is computed alike, from that position of the
 * operands; an RNN's steps count too. If so, links[i] is the axis of operand i, or one of the
 * above. `first_axis` is where the first operand is known to have the size, or -1. Not for
 * reshapes. */
bool axes_link(const Node *node, int axis, int first_axis, int *links);

/* Moves the place of `size` across a reshape. False if the reshape cuts it in two. */
bool place_reshape(const Shape *from, const Shape *to, int64_t size, Place *place);

/* Moves the place from one node of the note to the other. False if its axis is used up. */
bool place_follow(const AxisNote *note, Place *place);

/* resize_wildcards.c. A view whose -1 might take the size that changes, with no later layer to rule
 * that out; or NULL. By node id, `axes` has the axis that the size was taken to have, or -1. */
const AxisNote *find_open_wildcard(Arena *arena, const Graph *graph, const int *axes);

#endif
