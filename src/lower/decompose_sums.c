/* Sums, means and variances. A long one goes in two stages: threads can then share it, each part is
 * read while it is in cache, and rounding errors stay small. */
#include "lower/decomposer.h"

#include "graph/norms.h"

#include <math.h>

enum {
    LONGEST_NARROW_SUM = 16384, /* beyond it a float32 sum drifts further than PyTorch's does */
    LONGEST_COLUMN = 1024,      /* for one stage, where the lanes run across the sums */
    ROW_PART = 4096,
    COLUMN_PART = 256,
};

static bool sums_columns(Decomposer *d, const Node *x, Axes axes) {
    int innermost = innermost_axis(&x->type.shape, fact_of(d->facts, x)->strides);
    return innermost >= 0 && !(axes & AXIS(innermost));
}

/* A row's terms are spread over many running sums, and a column's all go into one. */
static bool is_long(Decomposer *d, const Node *x, Axes axes) {
    return expr_high(count_along_axes(x, axes)) >
           (sums_columns(d, x, axes) ? LONGEST_COLUMN : LONGEST_NARROW_SUM);
}

/* The axes of the first stage: all of them, if there is only one. */
static Axes first_stage(Decomposer *d, const Node *x, Axes axes) {
    if (!is_long(d, x, axes))
        return axes;
    bool columns = sums_columns(d, x, axes);
    int order[MAX_RANK];
    order_by_strides(rank_of(x), fact_of(d->facts, x)->strides, order);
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

Node *decompose_mean(Decomposer *d, Node *x, Axes axes) {
    return op_div(decompose_sum(d, x, axes), count_of(x, axes));
}

/* The means of the first stage's parts. */
static Node *part_means(Decomposer *d, Node *x, Axes axes) {
    Axes part = first_stage(d, x, axes);
    Node *first = spans_batch(x, axes) ? first_along_axes(x, part) : NULL;
    if (first) /* see `center` in graph/norms.c */
        first = op_where(op_binary(OP_lt, op_unary(OP_abs, first), op_like(x, INFINITY)), first,
                         op_like(x, 0));
    Node *sums = sum_at_once(first ? op_sub(x, first) : x, part, is_long(d, x, part));
    /* A product is cheap enough to be done in both of its users, and so is not stored. */
    Node *count = count_of(x, part);
    Node *means = part == axes ? op_div(sums, count) : op_mul(sums, op_div(op_like(x, 1), count));
    return first ? op_add(means, first) : means;
}

Node *decompose_center(Decomposer *d, Node *x, Axes axes) {
    if (!spans_batch(x, axes))
        return decompose_mean(d, x, axes);
    Node *means = part_means(d, x, axes);
    if (first_stage(d, x, axes) == axes)
        return means;
    means = op_cast(means, F64);
    return op_cast(op_div(op_reduce(OP_sum, means, axes), count_of(means, axes)), dtype_of(x));
}

/* The spread within each part and that between the parts add up, so x is not read twice. */
Node *decompose_variance(Decomposer *d, Node *x, Axes axes) {
    Axes part = first_stage(d, x, axes);
    Node *means = part_means(d, x, axes), *within = op_sub(x, means);
    Node *squares = sum_at_once(op_mul(within, within), part, is_long(d, x, part));
    if (part != axes) {
        Node *between = op_sub(means, decompose_center(d, x, axes));
        squares = op_add(squares, op_mul(op_mul(between, between), count_of(x, part)));
        squares = sum_at_once(squares, axes & ~part, true);
    }
    return op_div(squares, count_of(x, axes));
}

const Node *variance_center(const Node *mean) {
    const Node *square = mean->op == OP_mean ? mean->inputs[0] : NULL;
    if (!square || is_half(dtype_of(mean)) || square->op != OP_mul ||
        square->inputs[0] != square->inputs[1] || square->inputs[0]->op != OP_sub)
        return NULL;
    const Node *x = square->inputs[0]->inputs[0], *center = square->inputs[0]->inputs[1];
    center = center->op == OP_broadcast ? center->inputs[0] : center;
    return center->op == OP_mean && center->inputs[0] == x && center->at->axes == mean->at->axes
               ? center
               : NULL;
}
