#include "pt2/ops/composite.h"

#include "base/integer.h"
#include "pt2/assertions.h"

#include <math.h>

DType working_dtype(const Call *call) {
    return is_half(recorded_dtype(call)) ? F32 : recorded_dtype(call);
}

Node *operand_at(Call *call, int position) {
    return value_as(call, arg_at(call, position), working_dtype(call));
}

Node *operands_combined(Call *call, Op op, int first, int second) {
    const Value *a = arg_at(call, first), *b = arg_at(call, second);
    DType dtype = RESULT_TYPE(call, a, b);
    dtype = dtype == BOOL ? U8 : dtype;
    return op_cast(op_binary(op, value_as(call, a, dtype), value_as(call, b, dtype)),
                   working_dtype(call));
}

Node *finish_reduction(Call *call, Node *reduced, Axes axes) {
    return arg_bool(call, "keepdim", false) ? reduced : op_drop_axes(reduced, axes);
}

int arg_choice(Call *call, const char *name, int count, const char *const *choices) {
    const char *given = arg_string(call, name, choices[0]);
    for (int i = 0; i < count; i++)
        if (string_equal(given, choices[i]))
            return i;
    unsupported("%s='%.50s' is not supported", name, given);
}

Node **arg_tensors_as(Call *call, const char *name, DType dtype, int *count) {
    Node **tensors = arg_tensors(call, name, count);
    if (!*count)
        reject("it is given no tensors");
    for (int i = 0; i < *count; i++)
        tensors[i] = op_cast(value_tensor(&arg(call, name)->items[i]), dtype);
    return tensors;
}

Node *require_rank(Node *x, int rank) {
    if (rank_of(x) != rank)
        reject("%s should have %d dimensions", type_describe(x->graph->arena, &x->type), rank);
    return x;
}

void require_counts(Call *call, Node *counts, int axis, Expr total) {
    Node *sums = op_reduce(OP_sum, counts, AXIS(axis));
    call_forbid(call, is_less(counts, op_like(counts, 0)), "a count is negative");
    call_forbid(call, op_binary(OP_ne, sums, op_extent(call->graph, total)),
                "its counts do not add up to the size that they divide");
}

Node *is_equal(Node *a, Node *b) {
    return op_binary(OP_eq, a, b);
}

Node *is_less(Node *a, Node *b) {
    return op_binary(OP_lt, a, b);
}

Node *is_infinite(Node *x) {
    return is_equal(op_unary(OP_abs, x), op_like(x, INFINITY));
}

Node *is_outside(Node *x, double low, double high) {
    return negated(
        both(op_binary(OP_le, op_like(x, low), x), op_binary(OP_le, x, op_like(x, high))));
}

Node *greater_of(Node *a, Node *b) {
    return op_binary(OP_maximum, a, b);
}

Node *lesser_of(Node *a, Node *b) {
    return op_binary(OP_minimum, a, b);
}

Node *at_least(Node *x, double low) {
    return greater_of(x, op_like(x, low));
}

Node *zero_unless(Node *condition, Node *x) {
    return op_where(condition, x, op_like(x, 0));
}

Node *plus(Node *x, double number) {
    return op_add(x, op_like(x, number));
}

Node *times(Node *x, double number) {
    return op_mul(x, op_like(x, number));
}

Node *one_minus(Node *x) {
    return op_sub(op_like(x, 1), x);
}

Node *squared(Node *x) {
    return op_mul(x, x);
}

Node *sum_of(Node *a, Node *b) {
    return op_binary(dtype_of(a) == BOOL ? OP_bit_or : OP_add, a, b);
}

Node *product_of(Node *a, Node *b) {
    return op_binary(dtype_of(a) == BOOL ? OP_bit_and : OP_mul, a, b);
}

Node *sloped(Node *x, Node *slope) {
    return op_mul(x, op_detach(slope));
}

Node *rows_of_table(Node *table, Node *index, bool by_frequency) {
    Node *rows = op_take(table, 0, index, false);
    if (!by_frequency)
        return rows;
    Node *counts = filled(table->graph, I32, SHAPE(extent_of(table, 0), fixed(1)), 0);
    counts = op_scatter(counts, op_like(counts, 1), 1, &index, false, COMBINE_ADD);
    Node *count = op_cast(op_take(counts, 0, index, false), dtype_of(widened(rows)));
    return op_surrogate(rows, op_cast(op_div(widened(rows), count), dtype_of(rows)));
}

/* Without a maximum or an absolute value, whose slopes at a tie would not add up to the true one.
 */
Node *log_add_exp(Node *a, Node *b) {
    Node *rises = is_less(a, b), *high = op_where(rises, b, a), *low = op_where(rises, a, b);
    Node *has_gap = negated(both(is_equal(a, b), is_infinite(a)));
    Node *gap = zero_unless(has_gap, op_sub(low, high));
    return op_add(high, op_unary(OP_log1p, op_unary(OP_exp, gap)));
}

Node *log_sigmoid_of(Node *x) {
    Node *is_low = is_less(x, op_like(x, 0)), *gap = op_where(is_low, x, op_unary(OP_neg, x));
    return op_sub(zero_unless(is_low, x), op_unary(OP_log1p, op_unary(OP_exp, gap)));
}

Node *times_logarithm(Node *x, Op logarithm, Node *y) {
    Node *factor = op_unary(logarithm, y), *product = op_mul(x, factor);
    Node *has_slope = either(truth_of(x), is_less(op_like(y, -INFINITY), factor));
    return op_surrogate(zero_unless(either(truth_of(x), is_nan(y)), product),
                        op_mul(x, zero_unless(has_slope, factor)));
}

Node *scaled_less_half(Node *x, Node *factor) {
    Scalar known;
    int exponent;
    bool is_exact = node_is_constant(factor, &known) && frexp(known.real, &exponent) == 0.5;
    DType wide = is_exact ? dtype_of(x) : F64;
    return op_cast(plus(op_mul(op_cast(x, wide), op_cast(factor, wide)), -0.5), dtype_of(x));
}

Node *cubic_weight(Node *distance, double a) {
    Node *near = plus(op_mul(plus(times(distance, a + 2), -(a + 3)), squared(distance)), 1);
    Node *far = plus(op_mul(plus(op_mul(plus(distance, -5), distance), 8), distance), -4);
    return op_where(is_less(distance, op_like(distance, 1)), near, times(far, a));
}

Node *vector_norm(Node *x, Axes axes, double order) {
    Node *size = op_unary(OP_abs, x);
    if (order == 0)
        return op_reduce(OP_sum, op_cast(truth_of(x), dtype_of(x)), axes);
    if (expr_is(count_along_axes(x, axes), 1))
        return size;
    if (isinf(order))
        return at_least(op_reduce(order > 0 ? OP_max : OP_min, size, axes), 0);
    if (order == 1)
        return op_reduce(OP_sum, size, axes);
    if (order == 2)
        return op_unary(OP_sqrt, op_reduce(OP_sum, squared(x), axes));
    Node *total = op_reduce(OP_sum, op_binary(OP_pow, size, op_like(x, order)), axes);
    return op_binary(OP_pow, total, op_like(x, 1 / order));
}

/* Each half counts from its own end. */
Node *evenly_spaced(Node *start, Node *end, Expr count) {
    Graph *graph = start->graph;
    Expr last = expr_plus(count, -1), half = expr_max(expr_div(count, fixed(2)), fixed(1));
    Node *step =
        op_div(op_sub(end, start), size_as(graph, expr_max(last, fixed(1)), dtype_of(end)));
    Node *position = op_iota(graph, count), *is_early = is_less(position, op_extent(graph, half));
    Node *steps = op_where(is_early, position, op_sub(position, op_extent(graph, last)));
    return op_add(op_cast(op_where(is_early, start, end), F64),
                  op_mul(op_cast(step, F64), op_cast(steps, F64)));
}

Node *flattened(Node *x) {
    return join_axes(x, 0, rank_of(x));
}

Node *sum_along(Node *x, Axes axes) {
    return op_drop_axes(op_reduce(dtype_of(x) == BOOL ? OP_max : OP_sum, x, axes), axes);
}

Node *positions_along(Node *x, int axis) {
    return op_along(op_iota(x->graph, extent_of(x, axis)), axis, rank_of(x));
}

Node *gather_along(Node *x, int axis, Node *index) {
    Node *indices[MAX_RANK];
    require_rank(index, rank_of(x));
    for (int i = 0; i < rank_of(x); i++)
        indices[i] = i == axis ? index : positions_along(index, i);
    return op_gather(x, rank_of(x), indices, false);
}

Node *padded_along(Node *x, int axis, Expr before, Expr after, double value) {
    Expr befores[MAX_RANK] = {0}, afters[MAX_RANK] = {0};
    befores[axis] = before;
    afters[axis] = after;
    return op_pad(x, befores, afters, scalar_convert((Scalar){.real = value}, F64, dtype_of(x)));
}

/* What is not wanted goes to one more slot at the end. */
Node *places_of_true(Node *mask, Expr count) {
    Node *spare = op_extent(mask->graph, count);
    Node *slot = plus(op_scan(op_cast(mask, I64), 0, COMBINE_ADD), -1);
    slot = op_where(mask, lesser_of(slot, spare), spare);
    Node *unset = filled(mask->graph, I64, SHAPE(expr_plus(count, 1)), -1);
    Node *places = op_scatter(unset, positions_along(mask, 0), 1, &slot, false, COMBINE_REPLACE);
    return op_slice(places, 0, fixed(0), count, 1);
}

int count_halvings(Graph *graph, Expr size) {
    int64_t greatest = max_int(min_int(expr_high(size), INT32_MAX), expr_hint(size));
    graph_assume_le(graph, size, fixed(greatest));
    int count = 0;
    for (; greatest > 0; greatest /= 2)
        count++;
    return count;
}

/* It probes where PyTorch does, so the two agree even on rows that hold NaN. */
Node *bisect(Node *sorted, Node *values, bool right) {
    Graph *graph = sorted->graph;
    last_axes(1, rank_of(sorted));
    int axis = rank_of(sorted) - 1;
    Expr count = extent_of(sorted, axis);
    Node *low = filled(graph, I64, values->type.shape, 0), *high = op_extent(graph, count);
    sorted = padded_along(sorted, axis, fixed(0), fixed(expr_low(count) < 1), 0);
    for (int steps = count_halvings(graph, count); steps; steps--) {
        Node *is_open = is_less(low, high);
        Node *middle = op_binary(OP_shift_right, op_add(low, high), op_like(low, 1));
        Node *place = zero_unless(is_open, middle);
        Node *probe = axis ? gather_along(sorted, axis, place) : op_take(sorted, 0, place, false);
        Node *rises = both(is_open, negated(op_binary(right ? OP_lt : OP_le, values, probe)));
        low = op_where(rises, plus(middle, 1), low);
        high = op_where(rises, high, middle);
    }
    return low;
}
