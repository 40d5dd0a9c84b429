/* The windows of a pool, as a view. Its gradient and its lowering both take them from here. */
#ifndef TAPER_GRAPH_WINDOWS_H
#define TAPER_GRAPH_WINDOWS_H

#include "graph/graph.h"

/* Pads x [N, C, ...] along its spatial axes. A negative amount crops. */
Node *pad_spatial(Node *x, const int64_t *before, const int64_t *after, Scalar value);

/* [N, C, windows..., taps...] of x, which stands for the pool's input. */
Node *pool_windows(const Node *pool, Node *x, Scalar padding);
/* The axes of those taps. */
Axes pool_taps(const Node *pool);
/* What an average pool divides each window's sum by. It broadcasts to the pool's shape. */
Node *pool_divisor(const Node *pool, Node *x);

#endif
