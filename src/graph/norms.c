#include "graph/norms.h"

#include "graph/build.h"
#include "graph/exchange.h"

Expr count_along_axes(const Node *x, Axes axes) {
    Expr count = fixed(1);
    for (int axis = 0; axis < rank_of(x); axis++)
        if (axes & AXIS(axis))
            count = expr_mul(count, extent_of(x, axis));
    return count;
}

Node *first_along_axes(Node *x, Axes axes) {
    for (int axis = 0; axis < rank_of(x); axis++) {
        if (!(axes & AXIS(axis)) || !expr_hint(extent_of(x, axis)))
            continue;
        Expr count = expr_min(extent_of(x, axis), fixed(1));
        x = op_slice(x, axis, fixed(0), count, 1);
        x = op_pad_axis(x, axis, fixed(0), expr_sub(fixed(1), count));
    }
    return expr_is(count_along_axes(x, axes), 1) ? x : NULL;
}

/* Taking one element off first keeps the spread of a row whose mean is far greater. */
static Node *center(Node *x, Norm *norm) {
    Node *first = first_along_axes(x, norm->axes);
    x = first ? op_sub(x, first) : x;
    Node *rest = op_reduce(OP_mean, x, norm->axes);
    norm->mean = first ? op_add(rest, first) : rest;
    return op_sub(x, rest);
}

/* One exchange serves both statistics, since float64 has room for the squares of float32 means. */
static void span_ranks(Norm *norm) {
    DType dtype = dtype_of(norm->mean);
    Node *mean = op_cast(norm->mean, F64), *share = op_like(mean, norm->share);
    Node *squares = op_add(op_cast(norm->variance, F64), op_mul(mean, mean));
    Node *moments[] = {op_mul(mean, share), op_mul(squares, share)};
    exchange_now(COMBINE_ADD, COUNT_OF(moments), moments);
    Node *variance = op_sub(moments[1], op_mul(moments[0], moments[0]));
    norm->mean = op_cast(moments[0], dtype);
    norm->variance = op_cast(op_binary(OP_maximum, variance, op_like(mean, 0)), dtype);
}

Axes norm_training_axes(const Node *norm) {
    return (AXIS(rank_of(norm)) - 1) & ~AXIS(1) & ~(norm->at->batch_norm.per_sample ? AXIS(0) : 0);
}

Norm norm_of(const Node *node, Node *const *inputs) {
    Node *x = widened(inputs[0]);
    bool by_channel = node->op == OP_batch_norm;
    Norm norm = {.axes = by_channel ? norm_training_axes(node) : node->at->normalize.axes};
    if (by_channel && !node->at->batch_norm.training) {
        norm.mean = op_along(op_cast(inputs[3], dtype_of(x)), 1, rank_of(x));
        norm.variance = op_along(op_cast(inputs[4], dtype_of(x)), 1, rank_of(x));
        x = op_sub(x, norm.mean);
    } else {
        x = by_channel || node->at->normalize.centered ? center(x, &norm) : x;
        norm.variance = op_reduce(OP_mean, op_mul(x, x), norm.axes);
    }
    if (by_channel && node->at->batch_norm.training && node->at->batch_norm.share > 0) {
        norm.share = node->at->batch_norm.share;
        span_ranks(&norm);
        x = op_sub(widened(inputs[0]), norm.mean);
    }
    double epsilon = by_channel ? node->at->batch_norm.epsilon : node->at->normalize.epsilon;
    norm.scale =
        op_div(op_like(x, 1), op_unary(OP_sqrt, op_add(norm.variance, op_like(x, epsilon))));
    norm.centered = x;
    norm.gain = by_channel
                    ? op_mul(norm.scale, op_along(op_cast(inputs[1], dtype_of(x)), 1, rank_of(x)))
                    : norm.scale;
    return norm;
}
