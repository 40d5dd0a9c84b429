/* The pieces that composite operators are decomposed into, beyond tensor_ops.h. */
#ifndef TAPER_PT2_OPS_COMPOSITE_H
#define TAPER_PT2_OPS_COMPOSITE_H

#include "pt2/ops/tensor_ops.h"

/* The first result's dtype, or f32 for f16 and bf16: what an IN_FLOAT handler computes in. */
DType working_dtype(const Call *call);
/* A tensor or a number, in that dtype. */
Node *operand_at(Call *call, int position);
/* Two arguments combined in their own common dtype, where integers wrap, and then converted. */
Node *operands_combined(Call *call, Op op, int first, int second);
/* Drops the reduced axes, unless the call keeps them. */
Node *finish_reduction(Call *call, Node *reduced, Axes axes);
/* The place of a string argument among `count` names; the first if it is absent. */
int arg_choice(Call *call, const char *name, int count, const char *const *choices);
/* A list of tensors without Nones, all in one dtype. */
Node **arg_tensors_as(Call *call, const char *name, DType dtype, int *count);
/* Returns x. */
Node *require_rank(Node *x, int rank);

/* Fails a run in which a count is negative, or those along the axis do not add up to `total`. */
void require_counts(Call *call, Node *counts, int axis, Expr total);

Node *is_equal(Node *a, Node *b);
Node *is_less(Node *a, Node *b);
Node *is_infinite(Node *x);
Node *is_outside(Node *x, double low, double high); /* NaN is */
Node *greater_of(Node *a, Node *b);
Node *lesser_of(Node *a, Node *b);
Node *at_least(Node *x, double low);
Node *zero_unless(Node *condition, Node *x);
Node *plus(Node *x, double number);
Node *times(Node *x, double number);
Node *one_minus(Node *x);
Node *squared(Node *x);
/* Sum and product, which for bool are `or` and `and`. */
Node *sum_of(Node *a, Node *b);
Node *product_of(Node *a, Node *b);

/* A stand-in for op_surrogate, through which x gets the gradient times `slope`. */
Node *sloped(Node *x, Node *slope);
/* The table's rows. With `by_frequency`, a row's gradient is divided by the times it is taken. */
Node *rows_of_table(Node *table, Node *index, bool by_frequency);

Node *log_add_exp(Node *a, Node *b);
Node *log_sigmoid_of(Node *x);
/* x * logarithm, and 0 where x is 0, unless the logarithm's argument is NaN. */
Node *times_logarithm(Node *x, Op logarithm, Node *y);
/* x * factor - 0.5, rounded once, as PyTorch's kernels find a pixel's position. In a large picture,
 * a second rounding would move it by enough to show. */
Node *scaled_less_half(Node *x, Node *factor);
/* Keys' cubic convolution, at a distance of at most 2. */
Node *cubic_weight(Node *distance, double a);
/* With the axes kept. */
Node *vector_norm(Node *x, Axes axes, double order);

/* As torch.linspace, in f64. The step is rounded to the ends' dtype, as PyTorch's is, which matters
 * to whoever truncates the values to indices. */
Node *evenly_spaced(Node *start, Node *end, Expr count);

Node *flattened(Node *x);
/* Drops the axes. */
Node *sum_along(Node *x, Axes axes);
/* Each element's index along the axis, in a shape that broadcasts with x's. */
Node *positions_along(Node *x, int axis);
/* As torch.gather. */
Node *gather_along(Node *x, int axis, Node *index);
Node *padded_along(Node *x, int axis, Expr before, Expr after, double value);
/* The places of a vector's first `count` true elements, and then -1. */
Node *places_of_true(Node *mask, Expr count);
/* How many halvings leave nothing of `size`. A dynamic size is guarded below 2 to that power. */
int count_halvings(Graph *graph, Expr size);
/* For each value, how many elements of its row of `sorted` are less, or with `right` not greater.
 * `sorted` is a vector, or has the values' leading axes. */
Node *bisect(Node *sorted, Node *values, bool right);

#endif
