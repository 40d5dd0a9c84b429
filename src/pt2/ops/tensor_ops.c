#include "pt2/ops/tensor_ops.h"

#include <math.h>

Node *truth_of(Node *x) {
    return dtype_of(x) == BOOL ? x : op_binary(OP_ne, x, op_like(x, 0));
}

Node *negated(Node *condition) {
    return op_unary(OP_bit_not, condition);
}

Node *both(Node *a, Node *b) {
    return op_binary(OP_bit_and, a, b);
}

Node *either(Node *a, Node *b) {
    return op_binary(OP_bit_or, a, b);
}

Node *is_nan(Node *x) {
    return op_binary(OP_ne, x, x);
}

static Node *is_negative(Node *x) {
    return op_binary(OP_lt, x, op_like(x, 0));
}

Node *clamped(Op extreme, Node *x, Node *bound) {
    if (!is_float(dtype_of(x)))
        return op_binary(extreme, x, bound);
    Scalar known;
    Node *beyond = extreme == OP_maximum ? op_binary(OP_lt, x, bound) : op_binary(OP_lt, bound, x);
    bool is_number = node_is_constant(bound, &known) && !isnan(known.real);
    return op_where(is_number ? beyond : either(beyond, is_nan(bound)), bound, x);
}

/* Where division toward zero, which left `rest`, rounded up. */
static Node *rounded_up(Node *rest, Node *divisor) {
    return both(truth_of(rest), op_binary(OP_ne, is_negative(rest), is_negative(divisor)));
}

Node *floor_remainder(Node *a, Node *b) {
    Node *rest = op_binary(OP_fmod, a, b);
    return op_where(rounded_up(rest, b), op_add(rest, b), rest);
}

Node *floor_quotient(Node *a, Node *b) {
    Node *rest = op_binary(OP_fmod, a, b), *quotient = op_div(a, b);
    Node *excess = op_cast(rounded_up(rest, b), dtype_of(a));
    if (!is_float(dtype_of(a)))
        return op_sub(quotient, excess);
    /* floor(a / b) would be one too high wherever the division rounds up to an integer. */
    Node *whole = op_unary(OP_rint, op_sub(op_div(op_sub(a, rest), b), excess));
    whole = op_where(truth_of(whole), whole, op_binary(OP_copysign, whole, quotient));
    return op_where(truth_of(b), whole, quotient);
}

Node *size_as(Graph *graph, Expr size, DType dtype) {
    return op_cast(op_extent(graph, size), dtype);
}

Node *filled(Graph *graph, DType dtype, Shape shape, double value) {
    return op_broadcast(op_real(graph, dtype, value), shape);
}

Node *join_axes(Node *x, int first, int end) {
    if (first < 0 || first > end || end > rank_of(x))
        reject("%s has too few dimensions", type_describe(x->graph->arena, &x->type));
    const Shape *shape = &x->type.shape;
    Shape joined = shape_part(shape, 0, first);
    shape_push(&joined, count_along_axes(x, all_axes(end) & ~all_axes(first)));
    return op_reshape(x, shape_join(joined, shape_part(shape, end, shape->rank)));
}

Node *with_an_axis(Node *x) {
    return rank_of(x) ? x : op_unsqueeze(x, 0);
}

Expr wrap_index(Graph *graph, Expr index, Expr extent) {
    if (expr_has_count(index)) {
        Expr is_negative = expr_min(expr_max(expr_times(index, -1), fixed(0)), fixed(1));
        return expr_add(index, expr_mul(is_negative, extent));
    }
    return graph_decide_le(graph, fixed(0), index) ? index : expr_add(index, extent);
}

static Expr slice_bound(Graph *graph, Expr bound, Expr extent) {
    if (expr_is(bound, INT64_MAX))
        return extent;
    if (expr_is_fixed(bound) && bound.constant <= -INT64_MAX)
        return fixed(0);
    return expr_min(expr_max(wrap_index(graph, bound, extent), fixed(0)), extent);
}

Node *python_slice(Node *x, int axis, Expr start, Expr end, int64_t step) {
    if (step < 1 || axis >= rank_of(x))
        reject("a slice needs a dimension and a positive step");
    start = slice_bound(x->graph, start, extent_of(x, axis));
    end = slice_bound(x->graph, end, extent_of(x, axis));
    Expr span = expr_max(expr_sub(end, start), fixed(0));
    Expr count = expr_plus(expr_div(expr_plus(span, -1), fixed(step)), 1);
    return op_slice(x, axis, start, count, step);
}

Node *unflipped(Node *x, int axis) {
    bool flips = x->op == OP_slice && x->at->slice.axis == axis && x->at->slice.step == -1 &&
                 expr_same(extent_of(x, axis), extent_of(x->inputs[0], axis));
    return flips ? x->inputs[0] : NULL;
}

Node *matrix_product(Node *a, Node *b) {
    if (!rank_of(a) || !rank_of(b))
        reject("a matrix product takes no scalars");
    if (rank_of(b) == 1) {
        Node *product = matrix_product(a, op_unsqueeze(b, 1));
        return op_squeeze(product, rank_of(product) - 1);
    }
    if (rank_of(b) == 2) { /* one tall product, and not many short ones */
        Shape shape = a->type.shape;
        shape.dim[shape.rank - 1] = extent_of(b, 1);
        return op_reshape(op_matmul(join_axes(a, 0, rank_of(a) - 1), b), shape);
    }
    if (rank_of(a) == 1)
        return op_squeeze(op_matmul(op_unsqueeze(a, 0), b), rank_of(b) - 2);
    return op_matmul(a, b);
}

Node *linear_layer(Node *x, Node *weight, Node *bias) {
    if (rank_of(weight) != 2 || !rank_of(x) || (bias && rank_of(bias) > 1)) {
        Node *y = matrix_product(x, rank_of(weight) == 2 ? op_transpose(weight, 0, 1) : weight);
        return bias ? op_add(y, bias) : y;
    }
    /* The bias is added to the matrix, as in the decomposed form, so that both give one graph. */
    Shape shape = x->type.shape;
    shape.dim[shape.rank - 1] = extent_of(weight, 0);
    Node *y = op_matmul(join_axes(x, 0, rank_of(x) - 1), op_transpose(weight, 0, 1));
    return op_reshape(bias ? op_add(y, bias) : y, shape);
}

Node *variance_of(Node *x, Axes axes, double correction) {
    Node *deviation = op_sub(x, op_reduce(OP_mean, x, axes));
    Node *squares = op_mul(deviation, deviation);
    if (correction == 0)
        return op_reduce(OP_mean, squares, axes);
    Node *count = size_as(x->graph, count_along_axes(x, axes), dtype_of(x));
    Node *freedom = op_binary(OP_maximum, op_sub(count, op_like(x, correction)), op_like(x, 0));
    return op_div(op_reduce(OP_sum, squares, axes), freedom);
}
