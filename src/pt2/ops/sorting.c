/* Sorting, order statistics and searching. Sorts are stable, so among equal values the first wins
 * wherever PyTorch leaves that open. */
#include "pt2/assertions.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <math.h>

static Node *order_of(Node *x, int axis, bool descending) {
    return op_make(OP_argsort, ((Attributes){.sort = {axis, descending}}), x);
}

/* The input as rows along one axis: all of it as one row if `dim` is optional and absent. */
typedef struct {
    Node *x;
    int axis;
    Axes axes; /* of the input, that the rows run along */
} Rows;

static Rows read_rows(Call *call, int default_axis) {
    Node *x = arg_self(call);
    int axis = arg_axis(call, "dim", default_axis, rank_of(x));
    return (Rows){with_an_axis(x), axis, AXIS(axis) & all_axes(rank_of(x))};
}

static Rows read_rows_or_all(Call *call) {
    Node *x = arg_self(call);
    return arg_is_given(call, "dim") ? read_rows(call, 0)
                                     : (Rows){flattened(x), 0, all_axes(rank_of(x))};
}

static Node *scalar_as_given(Call *call, Node *y) {
    return rank_of(arg_self(call)) ? y : op_reshape(y, (Shape){0});
}

static Node *give_picked(Call *call, const Rows *rows, Node *index) {
    give(call, scalar_as_given(call, gather_along(rows->x, rows->axis, index)));
    return scalar_as_given(call, index);
}

static Node *argsort(Call *call) {
    Rows rows = read_rows(call, -1);
    arg_ignore(call, "stable");
    return scalar_as_given(call, order_of(rows.x, rows.axis, arg_bool(call, "descending", false)));
}

/* The variant is the default axis. */
static Node *sort(Call *call) {
    Rows rows = read_rows(call, call->variant);
    arg_ignore(call, "stable");
    return give_picked(call, &rows,
                       order_of(rows.x, rows.axis, arg_bool(call, "descending", false)));
}

static Node *topk(Call *call) {
    Rows rows = read_rows(call, -1);
    arg_ignore(call, "sorted");
    Node *order = order_of(rows.x, rows.axis, arg_bool(call, "largest", true));
    Expr count = rows.axes ? arg_size(call, "k", fixed(1)) : fixed(1);
    arg_ignore(call, "k");
    return give_picked(call, &rows, op_slice(order, rows.axis, fixed(0), count, 1));
}

/* The input's shape, with extent 1 along the rows if the call keeps those axes. */
static Shape reduced_shape(Call *call, const Rows *rows) {
    Node *x = arg_self(call);
    bool keeps = arg_bool(call, "keepdim", false);
    Shape shape = {0};
    for (int i = 0; i < rank_of(x); i++)
        if (keeps || !(rows->axes & AXIS(i)))
            shape_push(&shape, rows->axes & AXIS(i) ? fixed(1) : extent_of(x, i));
    return shape;
}

/* Gives the value and index of each row's element that has this place in ascending order. */
static Node *give_ranked(Call *call, const Rows *rows, Node *place) {
    Shape shape = rows->x->type.shape;
    shape.dim[rows->axis] = fixed(1);
    Node *order = order_of(rows->x, rows->axis, false);
    Node *index = gather_along(order, rows->axis, op_broadcast(place, shape));
    give(call, op_reshape(gather_along(rows->x, rows->axis, index), reduced_shape(call, rows)));
    return op_reshape(index, reduced_shape(call, rows));
}

static Node *kthvalue(Call *call) {
    Rows rows = read_rows(call, -1);
    return give_ranked(call, &rows, plus(arg_as(call, "k", I64), -1));
}

static Node *count_numbers(const Rows *rows) {
    return op_reduce(OP_sum, op_cast(is_equal(rows->x, rows->x), I64), AXIS(rows->axis));
}

static Node *has_nan(const Rows *rows) {
    return op_reduce(OP_max, is_nan(rows->x), AXIS(rows->axis));
}

static Node *ascending(const Rows *rows) {
    return gather_along(rows->x, rows->axis, order_of(rows->x, rows->axis, false));
}

/* NaNs sort last, so the count of numbers is the first one's place. The variant ignores them. */
static Node *median(Call *call) {
    Rows rows = read_rows_or_all(call);
    if (!arg_is_given(call, "dim") && expr_is(extent_of(rows.x, 0), 0))
        return op_like(rows.x, NAN);
    Node *count = count_numbers(&rows);
    Node *middle = op_div(at_least(plus(count, -1), 0), op_like(count, 2));
    middle = call->variant ? middle : op_where(has_nan(&rows), count, middle);
    if (arg_is_given(call, "dim"))
        return give_ranked(call, &rows, middle);
    /* Without an index to give, equal elements share the gradient. */
    Node *sorted = ascending(&rows);
    if (expr_low(extent_of(sorted, 0)) < 1) /* the median of nothing is NaN */
        sorted = padded_along(sorted, 0, fixed(0), fixed(1), NAN);
    Node *y = gather_along(sorted, 0, middle);
    Node *equals = either(is_equal(rows.x, y), both(is_nan(rows.x), is_nan(y)));
    if (is_float(dtype_of(y)))
        y = op_surrogate(
            y, op_reduce(OP_max, op_where(equals, rows.x, op_like(y, -INFINITY)), AXIS(0)));
    return op_squeeze(y, 0);
}

/* The end of the first of the longest runs of equal values. */
static Node *mode(Call *call) {
    Rows rows = read_rows(call, -1);
    Node *sorted = ascending(&rows), *position = positions_along(sorted, rows.axis);
    Node *previous = padded_along(sorted, rows.axis, fixed(1), fixed(-1), 0);
    Node *start = zero_unless(op_binary(OP_ne, sorted, previous), position);
    Node *length = op_sub(position, op_scan(start, rows.axis, COMBINE_MAX));
    return give_ranked(call, &rows, op_on_axis(OP_argmax, length, rows.axis));
}

static Node *quantile(Call *call) {
    enum { LINEAR, MIDPOINT, LOWER, HIGHER, NEAREST };
    static const char *const names[] = {"linear", "midpoint", "lower", "higher", "nearest"};
    static const Op roundings[] = {OP_floor, OP_floor, OP_floor, OP_ceil, OP_rint};
    int method = arg_choice(call, "interpolation", COUNT_OF(names), names);
    Rows rows = read_rows_or_all(call);
    Node *sorted = ascending(&rows), *shares = arg_as(call, "q", dtype_of(sorted));
    call_forbid(call, is_outside(shares, 0, 1), "a quantile must be between 0 and 1");
    Node *last = op_cast(at_least(plus(count_numbers(&rows), -1), 0), dtype_of(sorted));
    Node *place = op_mul(op_along(shares, rows.axis, rank_of(sorted)), last);
    Node *below = op_unary(roundings[method], place);
    Node *y = gather_along(sorted, rows.axis, op_cast(below, I64));
    if (method == LINEAR || method == MIDPOINT) {
        Node *above = gather_along(sorted, rows.axis, op_cast(op_unary(OP_ceil, place), I64));
        Node *weight = method == LINEAR ? op_sub(place, below) : op_like(y, 0.5);
        y = op_add(y, op_mul(weight, op_sub(above, y)));
    }
    if (!call->variant)
        y = op_where(has_nan(&rows), op_like(y, NAN), y);
    return op_reshape(op_move_axis(y, rows.axis, 0),
                      shape_join(shares->type.shape, reduced_shape(call, &rows)));
}

/* The index is the last place that equals the running extreme. */
static Node *running_extreme(Call *call) {
    Rows rows = read_rows(call, 0);
    Node *values = op_scan(rows.x, rows.axis, (Combine)call->variant);
    Node *leads = either(is_equal(rows.x, values), is_nan(rows.x));
    Node *index = zero_unless(leads, positions_along(rows.x, rows.axis));
    give(call, scalar_as_given(call, values));
    return scalar_as_given(call, op_scan(index, rows.axis, COMBINE_MAX));
}

static Node *search(Call *call) {
    const Value *boundaries = arg(call, "sorted_sequence|boundaries");
    DType dtype = RESULT_TYPE(call, boundaries, arg(call, "self"));
    Node *sorted = with_an_axis(value_as(call, boundaries, dtype));
    if (arg_is_given(call, "sorter"))
        sorted = gather_along(sorted, rank_of(sorted) - 1, arg_as(call, "sorter", I64));
    bool right = arg_bool(call, "right", false);
    right |= string_equal(arg_string(call, "side", "left"), "right");
    arg_ignore(call, "out_int32");
    return op_cast(bisect(sorted, arg_as(call, "self", dtype), right), recorded_dtype(call));
}

static Node *isin(Call *call) {
    DType dtype = RESULT_TYPE(call, arg_at(call, 0), arg_at(call, 1));
    Node *x = value_as(call, arg_at(call, 0), dtype);
    Node *set = flattened(value_as(call, arg_at(call, 1), dtype));
    Node *found = sum_along(is_equal(op_unsqueeze(x, rank_of(x)), set), AXIS(rank_of(x)));
    arg_ignore(call, "assume_unique");
    return arg_bool(call, "invert", false) ? negated(found) : found;
}

const Operator sorting_operators[] = {
    {"argsort", argsort, 0, 0},
    {"sort", sort, -1, 0},
    {"msort", sort, 0, 0},
    {"topk", topk, 0, 0},
    {"kthvalue", kthvalue, 0, 0},
    {"median", median, false, 0},
    {"nanmedian", median, true, 0},
    {"mode", mode, 0, 0},
    {"quantile", quantile, false, 0},
    {"nanquantile", quantile, true, 0},
    {"cummax", running_extreme, COMBINE_MAX, 0},
    {"cummin", running_extreme, COMBINE_MIN, 0},
    {"searchsorted bucketize", search, 0, 0},
    {"isin", isin, 0, 0},
    {0},
};
