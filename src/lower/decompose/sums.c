/* Sums, means and variances. A long one goes in two stages: threads can then share it, each part is
 * read while it is in cache, and rounding errors stay small. */
#include "lower/decompose/decomposer.h"

#include "graph/norms.h"

#include <math.h>

enum {
    LONGEST_NARROW_SUM = 16384, /* beyond it a float32 sum drifts further than PyTorch's does */
    LONGEST_COLUMN = 1024,      /* for one stage, where the lanes run across the sums */
    ROW_PART = 4096,
    COLUMN_PART = 256,
};

static bool sums_columns(Decomposer *d, const Node *x, Axes axes) {
    int innermost = innermost_axis(&x->type.shape, traits_of(d->analysis, x)->strides);
    return innermost >= 0 && !(axes & AXIS(innermost));
}

/* A row's terms are spread over many running sums, and a column's all go into one. */
static bool is_long(Decomposer *d, const Node *x, Axes axes) {
    return expr_high(count_along_axes(x, axes)) >
           (sums_columns(d, x, axes) ? LONGEST_COLUMN : LONGEST_NARROW_SUM);
}

/* Memory for the parts of such a sum would have to be planned for the bounds. */
static bool has_only_counts(const Node *x, Axes axes) {
    for (int axis = 0; axis < rank_of(x); axis++)
        if ((axes & AXIS(axis)) && !expr_has_count(extent_of(x, axis)))
            return false;
    return true;
}

/* The axes of the first stage: all of them, if there is only one. */
static Axes first_stage(Decomposer *d, const Node *x, Axes axes) {
    if (!is_long(d, x, axes) || has_only_counts(x, axes))
        return axes;
    bool columns = sums_columns(d, x, axes);
    int order[MAX_RANK];
    order_by_strides(rank_of(x), traits_of(d->analysis, x)->strides, order);
    Axes part = 0;
    for (int i = rank_of(x) - 1; i >= 0; i--) {
        Axes wider = part | (axes & AXIS(order[i]));
        if (!expr_is(count_along_axes(x, part), 1) &&
            expr_hint(count_along_axes(x, wider)) > (columns ? COLUMN_PART : ROW_PART))
            break;
        part = wider;
    }
    return expr_is(count_along_axes(x, axes & ~part), 1) ? axes : part;
}

static Node *sum_at_once(Node *x, Axes axes, bool wide) {
    return op_cast(op_reduce(OP_sum, wide && dtype_of(x) == F32 ? op_cast(x, F64) : x, axes),
                   dtype_of(x));
}

static Node *count_of(const Node *x, Axes axes) {
    return op_cast(op_extent(x->graph, count_along_axes(x, axes)), dtype_of(x));
}

Node *decompose_sum(Decomposer *d, Node *x, Axes axes) {
    Axes part = first_stage(d, x, axes);
    Node *sums = sum_at_once(x, part, is_long(d, x, part));
    return part == axes ? sums : sum_at_once(sums, axes & ~part, true);
}

/* A batch norm takes some elements of the first sample off every sample. They get a copy, so that
 * one band of samples need not read another. */
Node *decompose_difference(Node *a, Node *b) {
    const Node *source = b->op == OP_broadcast ? b->inputs[0] : b;
    bool of_one_sample = false;
    for (; source != a && source->op == OP_slice; source = source->inputs[0])
        of_one_sample |= source->at->slice.axis == 0;
    if (b->op == OP_broadcast && source == a && of_one_sample && rank_of(a) > 1)
        b = op_broadcast(arranged(b->inputs[0], NULL), b->type.shape);
    return graph_make(a->graph, OP_sub, 2, (Node *[]){a, b}, NULL);
}

/* x is `terms` plus `offsets`, which is the same throughout a part, or is NULL. */
typedef struct {
    Node *terms, *offsets;
} Parts;

/* Where such a copy was taken off, each part takes off its own first element instead, and so need
 * not wait for the first sample. */
static Parts parts_of(Node *x, Axes axes, Axes part) {
    Node *taken =
        x->op == OP_sub && x->inputs[1]->op == OP_broadcast ? x->inputs[1]->inputs[0] : NULL;
    bool is_copy = taken && taken->op == OP_arrange && expr_is(count_along_axes(taken, axes), 1);
    Node *first = is_copy && part != axes ? first_along_axes(x->inputs[0], part) : NULL;
    if (!first)
        return (Parts){x, NULL};
    Node *is_finite = op_binary(OP_lt, op_unary(OP_abs, first), op_like(x, INFINITY));
    first = op_where(is_finite, first, op_like(x, 0));
    return (Parts){op_sub(x->inputs[0], first), op_sub(first, taken)};
}

Node *decompose_mean(Decomposer *d, Node *x, Axes axes) {
    Axes part = first_stage(d, x, axes);
    Parts parts = parts_of(x, axes, part);
    if (!parts.offsets)
        return op_div(decompose_sum(d, x, axes), count_of(x, axes));
    Node *sums = sum_at_once(parts.terms, part, is_long(d, x, part));
    sums = op_add(sums, op_mul(parts.offsets, count_of(x, part)));
    return op_div(sum_at_once(sums, axes & ~part, true), count_of(x, axes));
}

/* The spread within each part and that between the parts add up, so x is not read twice. */
Node *decompose_variance(Decomposer *d, Node *x, Axes axes) {
    Axes part = first_stage(d, x, axes);
    Parts parts = parts_of(x, axes, part);
    Node *sums = sum_at_once(parts.terms, part, is_long(d, x, part)), *count = count_of(x, part);
    /* A product is cheap enough to be done in both of its users, and so is not stored. */
    Node *means = part == axes ? op_div(sums, count) : op_mul(sums, op_div(op_like(x, 1), count));
    Node *within = op_sub(parts.terms, means),
         *squares = sum_at_once(op_mul(within, within), part, is_long(d, x, part));
    if (part != axes) {
        means = parts.offsets ? op_add(means, parts.offsets) : means;
        Node *between = op_sub(means, decompose_mean(d, x, axes));
        squares = op_add(squares, op_mul(op_mul(between, between), count));
        squares = sum_at_once(squares, axes & ~part, true);
    }
    return op_div(squares, count_of(x, axes));
}

const Node *variance_operand(const Node *mean) {
    const Node *square = mean->inputs[0];
    if (is_half(dtype_of(mean)) || square->op != OP_mul || square->inputs[0] != square->inputs[1] ||
        square->inputs[0]->op != OP_sub)
        return NULL;
    const Node *x = square->inputs[0]->inputs[0], *center = square->inputs[0]->inputs[1];
    center = center->op == OP_broadcast ? center->inputs[0] : center;
    return center->op == OP_mean && center->inputs[0] == x && center->at->axes == mean->at->axes
               ? x
               : NULL;
}
