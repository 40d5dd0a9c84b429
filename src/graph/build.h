/* Constructors of nodes. They broadcast as NumPy does but never convert a dtype, skip what would
 * change nothing, and reject operands that do not fit. Axes are not negative. Operators that have
 * no function here are made with op_make. */
#ifndef TAPER_GRAPH_BUILD_H
#define TAPER_GRAPH_BUILD_H

#include "graph/graph.h"

/* op_make(OP_conv, (Attributes){.conv = ...}, x, w, bias); the first input is never NULL. */
#define op_make(op, attributes, ...) \
    op_make_from(op, &(attributes), COUNT_OF(((Node *[]){__VA_ARGS__})), (Node *[]){__VA_ARGS__})
Node *op_make_from(Op op, const Attributes *attributes, int input_count, Node *const *inputs);

Node *op_weight(Graph *graph, const Weight *weight);
Node *op_constant(Graph *graph, DType dtype, Scalar value);
Node *op_real(Graph *graph, DType dtype, double value);     /* converted to dtype */
Node *op_integer(Graph *graph, DType dtype, int64_t value); /* converted to dtype */
Node *op_like(Node *x, double value);                       /* a scalar of x's dtype */
Node *op_extent(Graph *graph, Expr value);
Node *op_iota(Graph *graph, Expr count);
/* The i64 tensor of this shape whose elements are their own index along `axis`. */
Node *op_position(Graph *graph, Shape shape, int axis);
/* True if every element is one constant, as after broadcasting one; then sets *value. */
bool node_is_constant(const Node *node, Scalar *value);

Node *op_cast(Node *x, DType dtype);
/* x, which may be NULL, with the values that it would have in `dtype` if that is 16-bit. */
Node *op_round_to(Node *x, DType dtype);
/* x, which may be NULL, in float32 if it is 16-bit. */
Node *widened(Node *x);
Node *op_detach(Node *x);
/* `value`, but differentiated as if it were `stand_in`. */
Node *op_surrogate(Node *value, Node *stand_in);
Node *op_unary(Op op, Node *x);
Node *op_binary(Op op, Node *a, Node *b);
Node *op_add(Node *a, Node *b);
Node *op_sub(Node *a, Node *b);
Node *op_mul(Node *a, Node *b);
Node *op_div(Node *a, Node *b);
Node *op_where(Node *condition, Node *a, Node *b);
Node *op_clamp(Node *x, double low, double high);

Shape shape_broadcast(Graph *graph, const Shape *a, const Shape *b);
Node *op_broadcast(Node *x, Shape shape); /* may add leading axes */
Node *op_reshape(Node *x, Shape shape);
Node *op_squeeze(Node *x, int axis);
Node *op_unsqueeze(Node *x, int axis);
/* A vector as a tensor of `rank` axes that lies along `axis`. */
Node *op_along(Node *vector, int axis, int rank);
Node *op_permute(Node *x, const int *order);
Node *op_transpose(Node *x, int first, int second);
Node *op_move_axis(Node *x, int from, int to);
Node *op_slice(Node *x, int axis, Expr start, Expr count, int64_t step);
Node *op_select(Node *x, int axis, Expr index); /* drops the axis */
/* The last element, with the axis kept. Unlike a slice there, it stays the last if the axis is
 * resized. */
Node *op_last(Node *x, int axis);
Node *op_flip(Node *x, int axis);
Node *op_unfold(Node *x, int axis, Expr size, int64_t stride, int64_t dilation);
/* One entry for each axis. A negative amount crops. */
Node *op_pad(Node *x, const Expr *before, const Expr *after, Scalar value);
Node *op_pad_axis(Node *x, int axis, Expr before, Expr after); /* with zeros */
/* x's elements at the places that `slice` takes its own from, and zeros elsewhere. */
Node *op_undo_slice(const Node *slice, Node *x);
Node *op_concat(int count, Node *const *pieces, int axis);

Node *op_gather(Node *x, int count, Node *const *indices, bool wraps); /* indices broadcast */
Node *op_scatter(Node *x, Node *updates, int count, Node *const *indices, bool wraps,
                 Combine combine); /* indices and updates broadcast */
/* x with `axis` replaced by the axes of `index`. */
Node *op_take(Node *x, int axis, Node *index, bool wraps);

Node *op_reduce(Op op, Node *x, Axes axes);
/* OP_max or OP_min, whose whole gradient goes to the first of equal elements. */
Node *op_reduce_to_first(Op op, Node *x, Axes axes);
Node *op_scan(Node *x, int axis, Combine combine);
Node *op_drop_axes(Node *x, Axes axes);     /* which have extent 1 */
Node *op_on_axis(Op op, Node *x, int axis); /* argmax, argmin, softmax, log_softmax */
Node *op_matmul(Node *a, Node *b);          /* ranks of 2 or more; batch axes broadcast */

#endif
