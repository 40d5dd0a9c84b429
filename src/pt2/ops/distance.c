/* Norms and distances. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <math.h>

static Node *norm(Call *call) {
    Node *x = operand_at(call, 0);
    arg_ignore(call, "dtype");
    Axes axes = arg_axes(call, "dim", rank_of(x));
    return finish_reduction(call, vector_norm(x, axes, arg_real(call, "p|ord", 2)), axes);
}

/* The orders 1 and infinity are the extreme sum of a column and of a row. */
static Node *matrix_norm(Call *call) {
    Node *x = operand_at(call, 0);
    arg_ignore(call, "dtype");
    int64_t plane[] = {-2, -1};
    if (arg_is_given(call, "dim"))
        arg_ints(call, "dim", 2, 0, plane);
    last_axes(2, rank_of(x));
    Axes rows = AXIS(wrap_axis(plane[0], rank_of(x))), axes = AXIS(wrap_axis(plane[1], rank_of(x)));
    axes |= rows;
    bool is_named = !arg_is_given(call, "ord") || arg(call, "ord")->kind == VALUE_STRING;
    if (is_named && string_equal(arg_string(call, "ord", "fro"), "fro"))
        return finish_reduction(call, vector_norm(x, axes, 2), axes);
    double order = is_named ? 0 : arg_real(call, "ord", 0);
    if (fabs(order) != 1 && !isinf(order))
        unsupported("norms that need singular values are not supported");
    Node *sums = vector_norm(x, isinf(order) ? axes & ~rows : rows, 1);
    return finish_reduction(call, at_least(op_reduce(order > 0 ? OP_max : OP_min, sums, axes), 0),
                            axes);
}

static Node *either_norm(Call *call) {
    int count = arg_is_given(call, "dim") ? arg_shape(call, "dim").rank : rank_of(arg_self(call));
    bool is_named = arg(call, "ord")->kind == VALUE_STRING;
    return is_named || (count == 2 && arg_is_given(call, "ord")) ? matrix_norm(call) : norm(call);
}

static Node *dist(Call *call) {
    Node *gap = operands_combined(call, OP_sub, 0, 1);
    Axes axes = all_axes(rank_of(gap));
    return op_drop_axes(vector_norm(gap, axes, arg_real(call, "p", 2)), axes);
}

static Node *pairwise_distance(Call *call) {
    Node *gap = plus(operands_combined(call, OP_sub, 0, 1), arg_real(call, "eps", 1e-6));
    Axes axes = rank_of(gap) ? AXIS(rank_of(gap) - 1) : 0;
    return finish_reduction(call, vector_norm(gap, axes, arg_real(call, "p", 2)), axes);
}

static Node *distances_between_rows(Node *a, Node *b, double order) {
    Node *gap = op_sub(op_unsqueeze(a, rank_of(a) - 1), op_unsqueeze(b, rank_of(b) - 2));
    int last = rank_of(gap) - 1;
    Node *y = vector_norm(gap, AXIS(last), order), *size = op_unary(OP_abs, gap);
    if (isinf(order)) /* unlike a norm's, each of equal gaps gets the whole gradient */
        y = op_surrogate(y, op_reduce(OP_sum, zero_unless(is_equal(size, y), size), AXIS(last)));
    return op_squeeze(y, last);
}

/* Always from the differences: PyTorch's shortcut through a matrix product loses small ones. */
static Node *cdist(Call *call) {
    arg_ignore(call, "compute_mode");
    return distances_between_rows(operand_at(call, 0), operand_at(call, 1), arg_real(call, "p", 2));
}

static Node *pdist(Call *call) {
    Node *x = require_rank(arg_self(call), 2);
    Node *all = distances_between_rows(x, x, arg_real(call, "p", 2));
    Node *is_above = flattened(is_less(positions_along(all, 0), positions_along(all, 1)));
    Expr rows = extent_of(x, 0), pairs = expr_div(expr_mul(rows, expr_plus(rows, -1)), fixed(2));
    return op_take(flattened(all), 0, places_of_true(is_above, pairs), false);
}

static Node *cosine_similarity(Call *call) {
    Node *pair[] = {operand_at(call, 0), operand_at(call, 1)};
    Shape shape = shape_broadcast(call->graph, &pair[0]->type.shape, &pair[1]->type.shape);
    int axis = arg_axis(call, "dim", 1, shape.rank);
    Axes axes = AXIS(axis) & all_axes(shape.rank);
    for (int i = 0; i < 2; i++) {
        Shape own = pair[i]->type.shape; /* only the summed axis needs its full extent */
        while (own.rank < shape.rank)
            own = shape_with(&own, 0, fixed(1));
        own.dim[axis] = shape.dim[axis];
        Node *x = op_broadcast(pair[i], own);
        Node *size = vector_norm(x, axes, 2); /* PyTorch bounds it under no_grad */
        pair[i] = op_div(x, op_surrogate(at_least(size, arg_real(call, "eps", 1e-8)), size));
    }
    return sum_along(op_mul(pair[0], pair[1]), axes);
}

static Node *renorm(Call *call) {
    Node *x = arg_self(call), *limit = arg_as(call, "maxnorm", dtype_of(x));
    Axes others = all_axes(rank_of(x)) & ~AXIS(arg_axis(call, "dim", 0, rank_of(x)));
    Node *size = vector_norm(x, others, arg_real(call, "p", 2));
    return op_where(is_less(limit, size), op_mul(x, op_div(limit, plus(size, 1e-7))), x);
}

/* Here a `dim` of -1 means none. */
static Node *norm_except(Call *call, double order) {
    int rank = rank_of(arg_self(call));
    Axes kept = arg_int(call, "dim", 0) == -1 ? 0 : AXIS(arg_axis(call, "dim", 0, rank));
    Node *size = vector_norm(arg_self(call), all_axes(rank) & ~kept, order);
    return kept ? size : op_reshape(size, (Shape){0});
}

static Node *norm_except_dim(Call *call) {
    return norm_except(call, arg_real(call, "pow", 2));
}

static Node *weight_norm(Call *call) {
    Node *size = norm_except(call, 2);
    give(call, op_mul(arg_self(call), op_div(arg_tensor(call, "g"), size)));
    return size;
}

const Operator distance_operators[] = {
    {"norm linalg_vector_norm frobenius_norm", norm, 0, IN_FLOAT},
    {"linalg_matrix_norm", matrix_norm, 0, IN_FLOAT},
    {"linalg_norm", either_norm, 0, IN_FLOAT},
    {"dist", dist, 0, IN_FLOAT},
    {"pairwise_distance", pairwise_distance, 0, IN_FLOAT},
    {"cdist _cdist_forward", cdist, 0, IN_FLOAT},
    {"pdist _pdist_forward", pdist, 0, IN_FLOAT},
    {"cosine_similarity", cosine_similarity, 0, IN_FLOAT},
    {"renorm", renorm, 0, IN_FLOAT},
    {"norm_except_dim", norm_except_dim, 0, IN_FLOAT},
    {"_weight_norm _weight_norm_interface", weight_norm, 0, IN_FLOAT},
    {0},
};
