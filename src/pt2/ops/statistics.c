/* Composite reductions, differences and histograms. */
#include "pt2/assertions.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <math.h>

static Node *logsumexp(Call *call) {
    Node *x = operand_at(call, 0);
    Axes axes = arg_axes(call, "dim", rank_of(x));
    Node *peak = op_reduce(OP_max, x, axes);
    peak = zero_unless(negated(is_infinite(peak)), peak);
    Node *total = op_reduce(OP_sum, op_unary(OP_exp, op_sub(x, peak)), axes);
    return finish_reduction(call, op_add(op_unary(OP_log, total), peak), axes);
}

/* Each round doubles the span that an element covers. One shift for the whole row would be cheaper,
 * but would lose the elements before a much greater one. */
static Node *logcumsumexp(Call *call) {
    Node *x = with_an_axis(arg_self(call));
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    Expr extent = extent_of(x, axis);
    int rounds = count_halvings(call->graph, expr_plus(extent, -1));
    for (int i = 0; i < rounds; i++) {
        Expr span = expr_min(fixed((int64_t)1 << i), extent);
        Node *earlier = op_slice(x, axis, fixed(0), expr_sub(extent, span), 1);
        x = log_add_exp(x, padded_along(earlier, axis, span, fixed(0), -INFINITY));
    }
    return op_reshape(x, arg_self(call)->type.shape);
}

/* The variant divides by the count. */
static Node *sum_of_numbers(Call *call) {
    Node *is_number = negated(is_nan(arg_self(call)));
    Node *x = op_cast(zero_unless(is_number, arg_self(call)), recorded_dtype(call));
    arg_ignore(call, "dtype");
    Axes axes = arg_axes(call, "dim", rank_of(x));
    Node *y = op_reduce(dtype_of(x) == BOOL ? OP_max : OP_sum, widened(x), axes);
    if (call->variant)
        y = op_div(y, op_reduce(OP_sum, op_cast(is_number, dtype_of(y)), axes));
    return finish_reduction(call, y, axes);
}

static Node *count_nonzero(Call *call) {
    Node *x = op_cast(truth_of(arg_self(call)), I64);
    return sum_along(x, arg_axes(call, "dim", rank_of(x)));
}

static Node *aminmax(Call *call) {
    Node *x = arg_self(call);
    Axes axes = arg_axes(call, "dim", rank_of(x));
    give(call, finish_reduction(call, op_reduce(OP_min, x, axes), axes));
    return finish_reduction(call, op_reduce(OP_max, x, axes), axes);
}

static Node *sum_to_size(Call *call) {
    Node *x = op_cast(arg_self(call), recorded_dtype(call));
    Shape shape = arg_shape(call, "size");
    Axes axes = all_axes(rank_of(x)) & ~last_axes(shape.rank, rank_of(x));
    for (int i = 1; i <= shape.rank; i++)
        axes |= expr_is(shape.dim[shape.rank - i], 1) ? AXIS(rank_of(x) - i) : 0;
    call->copies = !shape_same(&shape, &x->type.shape);
    return call->copies ? op_reshape(sum_along(x, axes), shape) : arg_self(call);
}

/* Combines each element with the one before it. */
static Node *with_previous(Op op, Node *x, int axis) {
    last_axes(1, rank_of(x));
    Expr count = expr_max(expr_plus(extent_of(x, axis), -1), fixed(0));
    Node *later = op_slice(x, axis, expr_sub(extent_of(x, axis), count), count, 1);
    return op_binary(op, later, op_slice(x, axis, fixed(0), count, 1));
}

static Node *diff(Call *call) {
    enum { MAX_ORDER = 1000 };
    static const char *const names[] = {"prepend", "self", "append"};
    int64_t order = arg_int(call, "n", 1);
    int axis = arg_axis(call, "dim", -1, rank_of(arg_self(call))), count = 0;
    Node *pieces[3];
    for (int i = 0; i < 3; i++)
        if (arg_is_given(call, names[i]) && (order || i == 1))
            pieces[count++] = arg_as(call, names[i], recorded_dtype(call));
    if (order > MAX_ORDER)
        unsupported("an order above %d is not supported", MAX_ORDER);
    Node *x = op_concat(count, pieces, axis);
    for (; order > 0; order--)
        x = with_previous(dtype_of(x) == BOOL ? OP_bit_xor : OP_sub, x, axis);
    return x;
}

/* The variant gives the running integral. */
static Node *trapezoid(Call *call) {
    Node *y = arg_self(call), *x = arg_optional_tensor(call, "x");
    int axis = arg_axis(call, "dim", -1, rank_of(y));
    Axes axes = AXIS(axis);
    Node *areas = with_previous(OP_add, y, axis);
    if (x) {
        x = rank_of(x) == 1 ? op_along(x, axis, rank_of(y)) : x;
        while (rank_of(x) < rank_of(y))
            x = op_unsqueeze(x, 0);
        DType dtype = promote_types(dtype_of(x), dtype_of(y));
        areas = op_mul(op_cast(areas, dtype), op_cast(with_previous(OP_sub, x, axis), dtype));
    }
    areas = times(op_cast(areas, working_dtype(call)), arg_real(call, "dx", 1) / 2);
    return call->variant ? op_scan(areas, axis, COMBINE_ADD) : sum_along(areas, axes);
}

/* What lies outside the range goes to one more bin at the end. */
static Node *fill_bins(Node *x, Node *low, Node *high, Node *bin, Node *weights, Expr count) {
    Node *spare = op_extent(x->graph, count);
    Node *is_inside = both(op_binary(OP_le, low, x), op_binary(OP_le, x, high));
    bin = op_where(is_inside, lesser_of(bin, plus(spare, -1)), spare);
    Node *zeros = filled(x->graph, dtype_of(weights), SHAPE(expr_plus(count, 1)), 0);
    return op_slice(op_scatter(zeros, weights, 1, &bin, false, COMBINE_ADD), 0, fixed(0), count, 1);
}

typedef struct {
    Node *low, *high;
} Range;

/* The range of the data, unless one is given. One without width gains `margin` on each side. */
static Range range_of(Call *call, Node *x, bool is_given, double low, double high, double margin) {
    Range range = {op_like(x, low), op_like(x, high)};
    if (!is_given && !expr_is(extent_of(x, 0), 0)) {
        Range own = {op_reduce(OP_min, x, AXIS(0)), op_reduce(OP_max, x, AXIS(0))};
        Node *has_any = truth_of(op_extent(x->graph, extent_of(x, 0)));
        range = expr_low(extent_of(x, 0)) > 0 ? own
                                              : (Range){op_where(has_any, own.low, range.low),
                                                        op_where(has_any, own.high, range.high)};
    }
    call_forbid(call, is_nan(op_add(times(range.low, 0), times(range.high, 0))),
                "a histogram's range must be finite");
    Node *room = zero_unless(is_equal(range.low, range.high), op_like(x, margin));
    return (Range){op_sub(range.low, room), op_add(range.high, room)};
}

static Node *histc(Call *call) {
    Node *x = flattened(arg_self(call));
    Expr count = arg_size(call, "bins", fixed(100));
    double least = arg_real(call, "min", 0), greatest = arg_real(call, "max", 0);
    Range range = range_of(call, x, least != greatest, least, greatest, 1);
    Node *low = range.low, *high = range.high;
    Node *scaled = op_mul(op_sub(x, low), size_as(call->graph, count, dtype_of(x)));
    Node *bin = op_cast(op_div(scaled, op_sub(high, low)), I64);
    return fill_bins(x, low, high, bin, op_like(x, 1), count);
}

/* `bins` is the edges, or the number of bins. The range has two ends for each axis, or none. */
static Node *bin_edges(Call *call, Node *x, const Value *bins, int axis) {
    if (bins->kind == VALUE_TENSOR)
        return require_rank(bins->node, 1);
    const Value *ends = arg(call, "range");
    int first = 2 * axis;
    Range range = ends->count > first + 1
                      ? range_of(call, x, true, value_real(call, &ends->items[first]),
                                 value_real(call, &ends->items[first + 1]), 0.5)
                      : range_of(call, x, false, 0, 1, 0.5);
    Expr count = bins->kind == VALUE_NONE ? fixed(100) : value_size(call, bins);
    return op_cast(evenly_spaced(range.low, range.high, expr_plus(count, 1)), dtype_of(x));
}

static Node *histogram(Call *call) {
    Node *x = flattened(arg_self(call)), *edges = bin_edges(call, x, arg(call, "bins"), 0);
    Expr count = expr_plus(extent_of(edges, 0), -1);
    Node *weights = flattened(arg_as_or(call, "weight", dtype_of(x), 1));
    Node *bins = fill_bins(x, op_select(edges, 0, fixed(0)), op_select(edges, 0, count),
                           plus(bisect(edges, x, true), -1), weights, count);
    if (arg_bool(call, "density", false))
        bins = op_div(op_div(bins, sum_along(bins, AXIS(0))), with_previous(OP_sub, edges, 0));
    give(call, bins);
    return edges;
}

enum { GIVES_COUNTS = 1, GIVES_EDGES = 2 };

/* Of points whose coordinates lie along the last axis. Those outside go to one more bin. */
static Node *histogram_of_points(Call *call) {
    Node *points = arg_self(call), *edges[MAX_RANK];
    last_axes(2, rank_of(points));
    points = join_axes(points, 0, rank_of(points) - 1);
    const Value *bins = arg(call, "bins");
    Node *bin = op_integer(call->graph, I64, 0), *is_inside = op_integer(call->graph, BOOL, 1);
    int64_t rank = pin_size(call, extent_of(points, 1));
    if (bins->kind == VALUE_LIST && bins->count != rank)
        reject("it needs bins for each coordinate");
    Shape shape = {0};
    for (int i = 0; i < rank; i++) {
        Node *x = op_select(points, 1, fixed(i));
        Node *own = bin_edges(call, x, bins->kind == VALUE_LIST ? &bins->items[i] : bins, i);
        Expr count = expr_plus(extent_of(own, 0), -1);
        shape_push(&shape, count);
        edges[i] = own;
        is_inside = both(is_inside, both(op_binary(OP_le, op_select(own, 0, fixed(0)), x),
                                         op_binary(OP_le, x, op_select(own, 0, count))));
        Node *size = op_extent(call->graph, count);
        bin = op_add(op_mul(bin, size), plus(lesser_of(bisect(own, x, true), size), -1));
    }
    Expr total = shape_count(&shape);
    bin = op_where(is_inside, bin, op_extent(call->graph, total));
    Node *counts = filled(call->graph, dtype_of(points), SHAPE(expr_plus(total, 1)), 0);
    counts = op_scatter(counts, flattened(arg_as_or(call, "weight", dtype_of(points), 1)), 1, &bin,
                        false, COMBINE_ADD);
    counts = op_reshape(op_slice(counts, 0, fixed(0), total, 1), shape);
    if (arg_bool(call, "density", false)) {
        counts = op_div(counts, sum_along(counts, all_axes(shape.rank)));
        for (int i = 0; i < rank; i++)
            counts = op_div(counts, op_along(with_previous(OP_sub, edges[i], 0), i, shape.rank));
    }
    if (call->variant & GIVES_COUNTS)
        give(call, counts);
    for (int i = 0; call->variant & GIVES_EDGES && i < rank; i++)
        give(call, edges[i]);
    return NULL;
}

/* Each element's slope is that of the parabola through it and its neighbours. An end takes its
 * neighbour's parabola, or at the first order the chord. */
static Node *slopes_along(Call *call, Node *y, int axis, Node *spacing, bool is_second_order) {
    Expr count = extent_of(y, axis), inner = expr_plus(count, -2);
    if (!call_assume_le(call, fixed(2 + is_second_order), count, "it has too few elements"))
        reject("it has too few elements");
    Node *rises = with_previous(OP_sub, y, axis);
    Node *gaps = rank_of(spacing) ? with_previous(OP_sub, spacing, 0)
                                  : op_broadcast(spacing, SHAPE(expr_plus(count, -1)));
    gaps = op_along(gaps, axis, rank_of(y));
    Node *chords = op_div(rises, gaps), *parts[3];
    Node *bends = op_div(with_previous(OP_sub, chords, axis), with_previous(OP_add, gaps, axis));
    parts[0] = op_slice(chords, axis, fixed(0), fixed(1), 1);
    parts[1] = op_add(op_slice(chords, axis, fixed(0), inner, 1),
                      op_mul(bends, op_slice(gaps, axis, fixed(0), inner, 1)));
    parts[2] = op_last(chords, axis);
    if (is_second_order) {
        parts[0] = op_sub(parts[0], op_mul(op_slice(bends, axis, fixed(0), fixed(1), 1),
                                           op_slice(gaps, axis, fixed(0), fixed(1), 1)));
        parts[2] = op_add(parts[2], op_mul(op_last(bends, axis), op_last(gaps, axis)));
    }
    return op_concat(3, parts, axis);
}

static Node *finite_differences(Call *call) {
    Node *y = operand_at(call, 0);
    const Value *spacings = arg(call, "spacing");
    Shape axes = arg_shape(call, "dim");
    for (int i = 0; !arg_is_given(call, "dim") && i < rank_of(y); i++)
        shape_push(&axes, fixed(i));
    if (spacings->kind == VALUE_LIST && spacings->count != axes.rank)
        reject("it needs a spacing for each dimension");
    for (int i = 0; i < axes.rank; i++) {
        Node *spacing = spacings->kind == VALUE_LIST
                            ? value_as(call, &spacings->items[i], dtype_of(y))
                            : arg_as_or(call, "spacing", dtype_of(y), 1);
        give(call, slopes_along(call, y, wrap_axis(pin_size(call, axes.dim[i]), rank_of(y)),
                                spacing, arg_int(call, "edge_order", 1) == 2));
    }
    return NULL;
}

const Operator statistics_operators[] = {
    {"logsumexp special_logsumexp", logsumexp, 0, IN_FLOAT},
    {"logcumsumexp", logcumsumexp, 0, IN_FLOAT},
    {"nansum", sum_of_numbers, false, IN_FLOAT},
    {"nanmean", sum_of_numbers, true, IN_FLOAT},
    {"count_nonzero", count_nonzero, 0, 0},
    {"aminmax", aminmax, 0, 0},
    {"sum_to_size", sum_to_size, 0, VIEW},
    {"diff", diff, 0, 0},
    {"trapezoid trapz", trapezoid, false, IN_FLOAT},
    {"cumulative_trapezoid", trapezoid, true, IN_FLOAT},
    {"histc", histc, 0, 0},
    {"histogram", histogram, 0, 0},
    {"histogramdd", histogram_of_points, GIVES_COUNTS | GIVES_EDGES, 0},
    {"_histogramdd_from_bin_cts _histogramdd_from_bin_tensors", histogram_of_points, GIVES_COUNTS,
     0},
    {"_histogramdd_bin_edges", histogram_of_points, GIVES_EDGES, 0},
    {"gradient", finite_differences, 0, IN_FLOAT},
    {0},
};
