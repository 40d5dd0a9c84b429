/* A step works on the whole matrix under a mask, so that nothing is cut up and joined again. */
#include "pt2/ops/matrices.h"

#include "pt2/assertions.h"

enum { MOST_STEPS = 64 };

Node *require_matrix(Node *x) {
    last_axes(2, rank_of(x));
    if (!is_float(dtype_of(x)))
        reject("it takes only floats");
    return x;
}

Node *require_square(Node *x) {
    require_matrix(x);
    if (!graph_assume_eq(x->graph, extent_of(x, -2), extent_of(x, -1)))
        reject("its matrix is not square");
    return x;
}

static int count_steps(Call *call, Expr size) {
    int64_t steps = pin_size(call, size);
    if (steps > MOST_STEPS)
        unsupported("matrices of an order above %d are not supported", MOST_STEPS);
    return (int)steps;
}

static Expr shorter_side(const Node *x) {
    return expr_min(extent_of(x, -2), extent_of(x, -1));
}

static Node *rows_of(Node *x) {
    return op_unsqueeze(op_iota(x->graph, extent_of(x, -2)), 1);
}

static Node *columns_of(Node *x) {
    return op_iota(x->graph, extent_of(x, -1));
}

static Node *row_at(Node *x, int k) {
    return op_slice(x, rank_of(x) - 2, fixed(k), fixed(1), 1);
}

static Node *column_at(Node *x, int k) {
    return op_slice(x, rank_of(x) - 1, fixed(k), fixed(1), 1);
}

static Node *is_at(Node *places, int k) {
    return is_equal(places, op_like(places, k));
}

static Node *is_after(Node *places, int k) {
    return is_less(op_like(places, k), places);
}

static Node *sum_of_rows(Node *x) {
    return op_reduce(OP_sum, x, AXIS(rank_of(x) - 2));
}

static Node *one_for_zero(Node *x) {
    return op_where(truth_of(x), x, op_like(x, 1));
}

/* x, with the batch axes of both. */
static Node *with_batch_of(Node *x, const Node *other) {
    Shape own = shape_part(&x->type.shape, 0, rank_of(x) - 2);
    Shape more = shape_part(&other->type.shape, 0, rank_of(other) - 2);
    return op_broadcast(x, shape_join(shape_broadcast(x->graph, &own, &more),
                                      SHAPE(extent_of(x, -2), extent_of(x, -1))));
}

static void require_same_rows(const Node *a, const Node *b) {
    if (!graph_assume_eq(a->graph, extent_of(a, -2), extent_of(b, -2)))
        reject("its matrices do not fit each other");
}

Node *transposed(Node *x) {
    return op_transpose(require_matrix(x), rank_of(x) - 2, rank_of(x) - 1);
}

Node *identity_matrix(Node *like, Expr rows, Expr columns) {
    Node *row = op_unsqueeze(op_iota(like->graph, rows), 1);
    return op_cast(is_equal(row, op_iota(like->graph, columns)), dtype_of(like));
}

Node *lower_triangle(Node *x, bool strict) {
    return zero_unless(op_binary(strict ? OP_lt : OP_le, columns_of(x), rows_of(x)), x);
}

Node *upper_triangle(Node *x, bool strict) {
    return zero_unless(op_binary(strict ? OP_lt : OP_le, rows_of(x), columns_of(x)), x);
}

Node *first_rows(Node *x, Expr count) {
    return op_slice(x, rank_of(x) - 2, fixed(0), count, 1);
}

Node *first_columns(Node *x, Expr count) {
    return op_slice(x, rank_of(x) - 1, fixed(0), count, 1);
}

Node *matrix_diagonal(Node *x) {
    Node *square = first_columns(first_rows(x, shorter_side(x)), shorter_side(x));
    return sum_along(zero_unless(is_equal(rows_of(square), columns_of(square)), square),
                     AXIS(rank_of(x) - 2));
}

Node *first_failure(Node *failed) {
    Axes last = last_axes(1, rank_of(failed));
    Node *place = op_cast(plus(columns_of(failed), 1), I32), *never = op_like(place, INT32_MAX);
    Node *first = op_drop_axes(op_reduce(OP_min, op_where(failed, place, never), last), last);
    return zero_unless(is_less(first, never), first);
}

Node *solve_triangular(Call *call, Node *a, Node *b, bool upper, bool unit) {
    require_same_rows(require_square(a), require_matrix(b));
    int steps = count_steps(call, extent_of(a, -1));
    Node *row = rows_of(b), *beside = (upper ? upper_triangle : lower_triangle)(a, true);
    b = with_batch_of(b, a);
    for (int i = 0; i < steps; i++) {
        int k = upper ? steps - 1 - i : i;
        Node *x = unit ? row_at(b, k) : op_div(row_at(b, k), row_at(column_at(a, k), k));
        Node *is_open = upper ? is_less(row, op_like(row, k)) : is_after(row, k);
        b = op_where(is_open, op_sub(b, op_mul(column_at(beside, k), x)),
                     op_where(is_at(row, k), x, b));
    }
    return b;
}

Node *cholesky_factor(Call *call, Node *a) {
    int steps = count_steps(call, extent_of(require_square(a), -1));
    Node *row = rows_of(a), *column = columns_of(a);
    for (int k = 0; k < steps; k++) {
        Node *below = zero_unless(is_after(row, k - 1), column_at(a, k));
        Node *l = op_div(below, op_unary(OP_sqrt, row_at(column_at(a, k), k)));
        a = op_where(is_after(column, k), op_sub(a, op_mul(l, transposed(l))),
                     op_where(is_at(column, k), l, a));
    }
    return lower_triangle(a, false);
}

/* `other` is [..., 1, 1]. */
static Node *exchange_rows(Node *x, int k, Node *other) {
    Node *row = rows_of(x), *is_other = is_equal(row, other);
    return op_where(is_at(row, k), sum_of_rows(zero_unless(is_other, x)),
                    op_where(is_other, row_at(x, k), x));
}

Lu lu_factor(Call *call, Node *a) {
    int steps = count_steps(call, shorter_side(require_matrix(a))), axis = rank_of(a) - 2;
    Node *row = rows_of(a), *column = columns_of(a), *pivots[MOST_STEPS + 1];
    for (int k = 0; k < steps; k++) {
        Node *sizes =
            op_where(is_after(row, k - 1), op_unary(OP_abs, column_at(a, k)), op_like(a, -1));
        Node *pivot = op_on_axis(OP_argmax, sizes, axis);
        pivots[k] = op_squeeze(pivot, axis);
        a = exchange_rows(a, k, pivot);
        Node *l = op_div(column_at(a, k), one_for_zero(row_at(column_at(a, k), k)));
        Node *eliminated = op_where(is_after(column, k), op_sub(a, op_mul(l, row_at(a, k))),
                                    op_where(is_at(column, k), l, a));
        a = op_where(is_after(row, k), eliminated, a);
    }
    Shape batch = shape_part(&a->type.shape, 0, axis);
    pivots[steps] = filled(call->graph, I64, shape_with(&batch, axis, fixed(0)), 0);
    return (Lu){a, op_concat(steps + 1, pivots, axis)};
}

Lu lu_of_arguments(Call *call, const char *packed, const char *pivots) {
    Lu lu = {require_matrix(arg_tensor(call, packed)), plus(arg_as(call, pivots, I64), -1)};
    Node *is_inside = is_less(lu.pivots, op_extent(call->graph, extent_of(lu.packed, -2)));
    call_forbid(call, negated(both(is_after(lu.pivots, -1), is_inside)), "a pivot is out of range");
    return lu;
}

void give_lu(Call *call, Lu lu) {
    give(call, lu.packed);
    give(call, op_cast(plus(lu.pivots, 1), I32));
}

Node *lu_failure(Lu lu) {
    return first_failure(negated(truth_of(matrix_diagonal(lu.packed))));
}

Node *lu_row_order(Call *call, Lu lu) {
    last_axes(1, rank_of(lu.pivots));
    int steps = count_steps(call, extent_of(lu.pivots, -1));
    Node *pivots = op_unsqueeze(lu.pivots, rank_of(lu.pivots));
    Node *order = with_batch_of(rows_of(require_matrix(lu.packed)), pivots);
    for (int k = 0; k < steps; k++)
        order = exchange_rows(order, k, row_at(pivots, k));
    return order;
}

Node *lu_solve(Call *call, Lu lu, Node *b, bool transposes) {
    require_same_rows(require_square(lu.packed), require_matrix(b));
    Node *order = lu_row_order(call, lu), *a = lu.packed;
    b = with_batch_of(b, a);
    int axis = rank_of(b) - 2;
    if (!transposes) {
        b = gather_along(b, axis, op_broadcast(order, b->type.shape));
        return solve_triangular(call, a, solve_triangular(call, a, b, false, true), true, false);
    }
    a = transposed(a);
    b = solve_triangular(call, a, solve_triangular(call, a, b, false, false), true, true);
    order = op_make(OP_argsort, ((Attributes){.sort = {rank_of(order) - 2, false}}), order);
    return gather_along(b, axis, op_broadcast(order, b->type.shape));
}

/* (I - scale v v') b, where v is `column` below row k, 1 there, and 0 above. */
static Node *reflect(Node *b, Node *column, int k, Node *scale) {
    Node *row = rows_of(column);
    Node *v = op_where(is_after(row, k), column, op_cast(is_at(row, k), dtype_of(b)));
    return op_sub(b, op_mul(v, op_mul(scale, sum_of_rows(op_mul(v, b)))));
}

/* A column that has nothing below its diagonal is not reflected. */
Qr qr_factor(Call *call, Node *a) {
    int steps = count_steps(call, shorter_side(require_matrix(a))), axis = rank_of(a) - 2;
    Node *row = rows_of(a), *column = columns_of(a), *scales[MOST_STEPS + 1];
    for (int k = 0; k < steps; k++) {
        Node *x = column_at(a, k), *head = row_at(x, k), *tail = zero_unless(is_after(row, k), x);
        Node *longest = op_reduce(OP_max, op_unary(OP_abs, tail), AXIS(axis));
        Node *reflects = truth_of(longest), *unit = one_for_zero(longest);
        Node *length = op_mul(op_unary(OP_sqrt, sum_of_rows(squared(op_div(tail, unit)))), unit);
        Node *norm = op_binary(OP_copysign, op_binary(OP_hypot, head, length), head);
        Node *scale = zero_unless(reflects, op_div(op_add(norm, head), norm));
        Node *v = op_div(x, op_where(reflects, op_add(norm, head), unit));
        Node *diagonal = op_where(reflects, op_unary(OP_neg, norm), head);
        Node *packed = op_where(is_after(row, k), v, op_where(is_at(row, k), diagonal, x));
        a = op_where(is_after(column, k), reflect(a, v, k, scale),
                     op_where(is_at(column, k), packed, a));
        scales[k] = op_squeeze(scale, axis);
    }
    Shape batch = shape_part(&a->type.shape, 0, axis);
    scales[steps] = filled(call->graph, dtype_of(a), shape_with(&batch, axis, fixed(0)), 0);
    return (Qr){a, op_concat(steps + 1, scales, axis)};
}

Node *qr_multiply(Call *call, Qr qr, Node *b, bool transposes) {
    require_same_rows(require_matrix(qr.packed), require_matrix(b));
    last_axes(1, rank_of(qr.scales));
    int steps = count_steps(call, extent_of(qr.scales, -1));
    Node *scales = op_unsqueeze(qr.scales, rank_of(qr.scales));
    b = with_batch_of(b, qr.packed);
    for (int i = 0; i < steps; i++) {
        int k = transposes ? i : steps - 1 - i;
        b = reflect(b, column_at(qr.packed, k), k, row_at(scales, k));
    }
    return b;
}
