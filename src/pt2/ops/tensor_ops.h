/* Short compositions that several families need, with PyTorch's meaning. */
#ifndef TAPER_PT2_OPS_TENSOR_OPS_H
#define TAPER_PT2_OPS_TENSOR_OPS_H

#include "graph/norms.h"
#include "pt2/call.h"

Node *truth_of(Node *x); /* x != 0 */
Node *negated(Node *condition);
Node *both(Node *a, Node *b);
Node *either(Node *a, Node *b);
Node *is_nan(Node *x);
/* The maximum or minimum, but an element that equals the bound keeps its whole gradient. */
Node *clamped(Op extreme, Node *x, Node *bound);
/* As Python's // and %. */
Node *floor_quotient(Node *a, Node *b);
Node *floor_remainder(Node *a, Node *b);

Node *size_as(Graph *graph, Expr size, DType dtype);
Node *filled(Graph *graph, DType dtype, Shape shape, double value);
/* Joins the axes from `first` up to, and not including, `end`. */
Node *join_axes(Node *x, int first, int end);
/* A tensor of rank 0 as a vector of one, for operators that give it the axis 0. */
Node *with_an_axis(Node *x);
/* A negative index counts from the end. Guards on the sign if it is symbolic. */
Expr wrap_index(Graph *graph, Expr index, Expr extent);
/* x[start:end:step] along one axis, as in Python. */
Node *python_slice(Node *x, int axis, Expr start, Expr end, int64_t step);
/* What x reverses along the axis, or NULL if it is no flip. */
Node *unflipped(Node *x, int axis);
/* As torch.matmul, vectors included. */
Node *matrix_product(Node *a, Node *b);
/* x * weight' + bias over x's last axis; the bias may be NULL. */
Node *linear_layer(Node *x, Node *weight, Node *bias);
/* The variance, with the axes kept: the sum of squared deviations over (count - correction). */
Node *variance_of(Node *x, Axes axes, double correction);

#endif
