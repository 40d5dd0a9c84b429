/* Pooling. A row's variant is the number of spatial axes. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

/* Where the pooled axes begin. */
static int first_spatial(Call *call) {
    int first = rank_of(arg_self(call)) - call->variant;
    if (first != 1 && first != 2)
        reject("its input has %d dimensions", rank_of(arg_self(call)));
    return first;
}

static Attributes read_window(Call *call) {
    Attributes at = {.pool = {.ceil_mode = arg_bool(call, "ceil_mode", false)}};
    int rank = call->variant;
    bool has_stride = arg_shape(call, "stride").rank;
    arg_ints(call, "kernel_size", rank, 1, at.pool.size);
    arg_ints(call, has_stride ? "stride" : "kernel_size", rank, 1, at.pool.window.stride);
    arg_ints(call, "dilation", rank, 1, at.pool.window.dilation);
    arg_ints(call, "padding", rank, 0, at.pool.window.before);
    arg_ints(call, "padding", rank, 0, at.pool.window.after);
    return at;
}

static Node *pool(Call *call, Op op, Attributes at) {
    Node *x = arg_self(call);
    if (first_spatial(call) == 2)
        return op_make(op, at, x);
    return op_squeeze(op_make(op, at, op_unsqueeze(x, 0)), 0);
}

static Node *avg_pool(Call *call) {
    Attributes at = read_window(call);
    at.pool.counts_padding = arg_bool(call, "count_include_pad", true);
    at.pool.divisor = arg_int(call, "divisor_override", 0);
    if (!is_float(dtype_of(arg_self(call))))
        unsupported("averages of integers are not supported");
    return pool(call, OP_avg_pool, at);
}

/* places[i] is [outputs, taps]: the input positions that each window reads along spatial axis i.
 * Gives the outputs' axes, and last of all one axis for all the taps. */
static Node *windows_of(Node *x, int rank, Node *const *places) {
    int first = rank_of(x) - rank;
    for (int i = 0; i < rank; i++)
        x = op_move_axis(op_take(x, first + i, places[i], false), first + i + 1, rank_of(x));
    return join_axes(x, first + rank, rank_of(x));
}

/* Where each window's greatest element lies among all the spatial positions. */
static Node *positions_of_maxima(Node *x, int rank, Node *const *places) {
    Shape spatial = shape_part(&x->type.shape, rank_of(x) - rank, rank_of(x));
    Node *numbered = op_reshape(op_iota(x->graph, shape_count(&spatial)), spatial);
    Node *values = windows_of(x, rank, places), *positions = windows_of(numbered, rank, places);
    int last = rank_of(values) - 1;
    Node *tap = op_iota(x->graph, extent_of(values, last));
    Node *is_best = op_binary(OP_eq, tap, op_on_axis(OP_argmax, values, last));
    Node *position = op_where(is_best, positions, op_like(positions, 0));
    return op_squeeze(op_reduce(OP_max, position, AXIS(last)), last);
}

/* A tap in the padding reads the window's nearest real element, which changes no maximum. */
static Node *window_places(Node *x, Node *y, int axis, const Attributes *at, int i) {
    Graph *graph = x->graph;
    const Window *window = &at->pool.window;
    Node *step = op_integer(graph, I64, window->dilation[i]);
    Node *last = op_extent(graph, expr_plus(extent_of(x, axis), -1));
    Node *start = op_mul(op_unsqueeze(op_iota(graph, extent_of(y, axis)), 1),
                         op_integer(graph, I64, window->stride[i]));
    start = op_sub(start, op_integer(graph, I64, window->before[i]));
    Node *place = op_add(start, op_mul(op_iota(graph, fixed(at->pool.size[i])), step));
    place = op_binary(OP_maximum, place, floor_remainder(start, step));
    place = op_binary(OP_minimum, place, op_sub(last, floor_remainder(op_sub(last, start), step)));
    return op_binary(OP_maximum, place, op_like(place, 0));
}

static Node *max_pool(Call *call) {
    return pool(call, OP_max_pool, read_window(call));
}

static Node *max_pool_with_indices(Call *call) {
    Attributes at = read_window(call);
    Node *x = arg_self(call), *y = pool(call, OP_max_pool, at), *places[MAX_SPATIAL] = {0};
    for (int i = 0; i < call->variant; i++)
        places[i] = window_places(x, y, first_spatial(call) + i, &at, i);
    give(call, y);
    return positions_of_maxima(x, call->variant, places);
}

/* Window i of an adaptive pool runs from floor(i * in / out) up to ceil((i + 1) * in / out). */
typedef struct {
    Node *places; /* [out, taps]; a short window repeats its last element */
    Node *is_own; /* false for those repeats */
    Node *count;  /* [out] */
} Adaptive;

static Adaptive adaptive_windows(Graph *graph, Expr in, Expr out) {
    Node *size = op_extent(graph, in), *parts = op_extent(graph, out);
    Node *scaled = op_mul(op_unsqueeze(op_iota(graph, out), 1), size);
    Node *start = op_div(scaled, parts);
    Node *last = op_div(op_add(scaled, op_extent(graph, expr_plus(in, -1))), parts);
    Expr taps = expr_min(expr_plus(expr_ceil_div(in, out), 1), in);
    Node *place = op_add(start, op_iota(graph, taps));
    return (Adaptive){op_binary(OP_minimum, place, last), op_binary(OP_le, place, last),
                      op_squeeze(op_add(op_sub(last, start), op_like(last, 1)), 1)};
}

static Shape adaptive_sizes(Call *call) {
    Shape sizes = arg_shape(call, "output_size");
    while (sizes.rank && sizes.rank < call->variant)
        shape_push(&sizes, sizes.dim[0]);
    if (sizes.rank != call->variant)
        reject("it is given %d output sizes", sizes.rank);
    return sizes;
}

/* A reduction or an ordinary pool where one does the job, and otherwise NULL. */
static Node *regular_pool(Call *call, const Shape *sizes, Op reduction, Op pooling) {
    Node *x = arg_self(call);
    int first = first_spatial(call);
    Axes whole = 0;
    bool reduces = true, divides = true;
    Attributes at = {.pool = {.counts_padding = pooling == OP_avg_pool}};
    for (int i = 0; i < sizes->rank; i++) {
        Expr in = extent_of(x, first + i), out = sizes->dim[i];
        whole |= expr_is(out, 1) ? AXIS(first + i) : 0;
        reduces &= expr_is(out, 1) || expr_same(in, out);
        divides &= expr_is_fixed(in) && expr_is_fixed(out) && out.constant > 0 &&
                   in.constant % out.constant == 0;
        at.pool.size[i] = at.pool.window.stride[i] = divides ? in.constant / out.constant : 0;
        at.pool.window.dilation[i] = 1;
    }
    if (reduces)
        return (reduction == OP_max ? op_reduce_to_first : op_reduce)(reduction, x, whole);
    return divides ? pool(call, pooling, at) : NULL;
}

static Node *adaptive_avg_pool(Call *call) {
    Shape sizes = adaptive_sizes(call);
    Node *regular = regular_pool(call, &sizes, OP_mean, OP_avg_pool);
    if (regular)
        return regular;
    Node *x = widened(arg_self(call));
    int rank = rank_of(x);
    for (int i = 0; i < sizes.rank; i++) {
        int axis = first_spatial(call) + i;
        Adaptive windows = adaptive_windows(call->graph, extent_of(x, axis), sizes.dim[i]);
        Node *taps = op_take(op_move_axis(x, axis, rank - 1), rank - 1, windows.places, false);
        Node *sum = op_reduce(OP_sum, op_where(windows.is_own, taps, op_like(x, 0)), AXIS(rank));
        x = op_div(op_squeeze(sum, rank), op_cast(windows.count, dtype_of(x)));
        x = op_move_axis(x, rank - 1, axis);
    }
    return op_cast(x, dtype_of(arg_self(call)));
}

static Node *adaptive_max_pool(Call *call) {
    Shape sizes = adaptive_sizes(call);
    Node *x = arg_self(call), *places[MAX_SPATIAL];
    for (int i = 0; i < sizes.rank; i++) {
        Expr in = extent_of(x, first_spatial(call) + i);
        places[i] = adaptive_windows(call->graph, in, sizes.dim[i]).places;
    }
    Node *y = regular_pool(call, &sizes, OP_max, OP_max_pool);
    if (!y)
        y = op_squeeze(
            op_reduce_to_first(OP_max, windows_of(x, sizes.rank, places), AXIS(rank_of(x))),
            rank_of(x));
    give(call, y);
    return positions_of_maxima(x, sizes.rank, places);
}

/* [..., out]: where each window starts, from a plane's random number [..., 1]. */
static Node *fractional_starts(Node *sample, Expr room, Expr out) {
    Graph *graph = sample->graph;
    DType dtype = dtype_of(sample);
    Node *step = op_div(size_as(graph, room, dtype),
                        size_as(graph, expr_max(expr_plus(out, -1), fixed(1)), dtype));
    Node *window = op_iota(graph, out);
    Node *start = op_sub(op_cast(op_mul(op_add(op_cast(window, dtype), sample), step), I64),
                         op_cast(op_mul(sample, step), I64));
    return op_where(op_binary(OP_lt, window, op_extent(graph, expr_plus(out, -1))), start,
                    op_extent(graph, room));
}

/* A plane's random numbers are for its width and height, or for its depth, height and width. */
static Node *fractional_max_pool(Call *call) {
    Graph *graph = call->graph;
    int rank = call->variant, first = first_spatial(call);
    Node *x = arg_self(call), *samples = require_rank(arg_tensor(call, "random_samples"), 3);
    Shape sizes = adaptive_sizes(call), planes = shape_part(&x->type.shape, 0, first);
    samples = op_slice(samples, 0, fixed(0), first == 2 ? extent_of(x, 0) : fixed(1), 1);
    samples = join_axes(samples, 0, 2);
    int64_t window[MAX_SPATIAL];
    arg_ints(call, "kernel_size", rank, 1, window);
    Node *places = filled(graph, I64, SHAPE(shape_count(&planes), fixed(1), fixed(1)), 0);
    for (int i = 0; i < rank; i++) {
        Expr extent = extent_of(x, first + i), room = expr_plus(extent, -window[i]);
        if (!graph_assume_le(graph, sizes.dim[i], expr_plus(room, 1)))
            reject("its windows do not fit its input");
        Node *sample = op_slice(samples, 1, fixed(rank == 2 ? 1 - i : i), fixed(1), 1);
        Node *own = op_add(op_unsqueeze(fractional_starts(sample, room, sizes.dim[i]), 2),
                           op_iota(graph, fixed(window[i])));
        places = op_unsqueeze(op_unsqueeze(op_mul(places, op_extent(graph, extent)), 2), 4);
        places = op_add(places, op_unsqueeze(op_unsqueeze(own, 1), 3));
        places = join_axes(join_axes(places, 3, 5), 1, 3);
    }
    Node *flat = join_axes(join_axes(x, first, rank_of(x)), 0, first);
    Node *taps = op_gather(flat, 2, (Node *[]){positions_along(places, 0), places}, false);
    Node *best = op_squeeze(gather_along(places, 2, op_on_axis(OP_argmax, taps, 2)), 2);
    give(call, op_reshape(gather_along(flat, 1, best), shape_join(planes, sizes)));
    return op_reshape(best, shape_join(planes, sizes));
}

const Operator pooling_operators[] = {
    {"avg_pool1d", avg_pool, 1, 0},
    {"avg_pool2d", avg_pool, 2, 0},
    {"avg_pool3d", avg_pool, 3, 0},
    {"max_pool1d", max_pool, 1, 0},
    {"max_pool2d", max_pool, 2, 0},
    {"max_pool3d", max_pool, 3, 0},
    {"max_pool1d_with_indices", max_pool_with_indices, 1, 0},
    {"max_pool2d_with_indices", max_pool_with_indices, 2, 0},
    {"max_pool3d_with_indices", max_pool_with_indices, 3, 0},
    {"adaptive_avg_pool1d", adaptive_avg_pool, 1, 0},
    {"adaptive_avg_pool2d _adaptive_avg_pool2d", adaptive_avg_pool, 2, 0},
    {"adaptive_avg_pool3d _adaptive_avg_pool3d", adaptive_avg_pool, 3, 0},
    {"adaptive_max_pool1d", adaptive_max_pool, 1, 0},
    {"adaptive_max_pool2d", adaptive_max_pool, 2, 0},
    {"adaptive_max_pool3d", adaptive_max_pool, 3, 0},
    {"fractional_max_pool2d", fractional_max_pool, 2, 0},
    {"fractional_max_pool3d", fractional_max_pool, 3, 0},
    {0},
};
