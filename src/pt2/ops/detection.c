/* torchvision's operators. Those that sample pictures gather whole pixels, so that the lanes run
 * along the channels, and their gradients are those of the gathers. */
#include "pt2/assertions.h"
#include "pt2/counts.h"
#include "pt2/importer.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <float.h>
#include <math.h>

static Node *nms(Call *call) {
    Node *boxes = require_rank(op_detach(arg_tensor(call, "dets")), 2);
    Node *scores = require_rank(arg_tensor(call, "scores"), 1);
    if (!graph_assume_eq(call->graph, extent_of(boxes, 0), extent_of(scores, 0)))
        reject("the boxes and the scores differ in number");
    Node *order = op_make(OP_argsort, ((Attributes){.sort = {0, true}}), scores);
    Attributes at = {.threshold = arg_real(call, "iou_threshold", 0)};
    Node *kept = call_places_of(call, op_make(OP_nms, at, op_take(boxes, 0, order, false)), true);
    counts_doubt_two(call, extent_of(kept, 0));
    return op_take(order, 0, kept, false);
}

/* The pixels that each result takes along one axis of the picture. They lie along the last axis. */
typedef struct {
    Node *index, *is_taken, *weight;
} Taps;

enum { ROWS, COLUMNS };

/* [..., taps], as it broadcasts with [..., rows' taps, columns' taps]. */
static Node *crossed(Node *taps, int side) {
    return op_unsqueeze(taps, rank_of(taps) - side);
}

/* The same for each element of `pixels`, so that what is made of both sides is never stored. */
static Node *for_each_of(const Node *pixels, Node *taps, int side) {
    taps = crossed(taps, side);
    return op_broadcast(op_unsqueeze(taps, rank_of(taps)), pixels->type.shape);
}

/* [..., rows' taps, columns' taps, channels], from `count` leading indices and the taps' own. */
static Node *pixels_at(Node *picture, int count, Node *const *leading, Node *rows, Node *columns) {
    Node *indices[MAX_RANK] = {0};
    for (int i = 0; i < count; i++)
        indices[i] = op_unsqueeze(op_unsqueeze(leading[i], rank_of(leading[i])), rank_of(rows));
    indices[count] = crossed(rows, ROWS);
    indices[count + 1] = crossed(columns, COLUMNS);
    return op_gather(picture, count + 2, indices, false);
}

static Node *over_taps(Op reduction, Node *pixels) {
    Axes axes = AXIS(rank_of(pixels) - 3) | AXIS(rank_of(pixels) - 2);
    return op_drop_axes(op_reduce(reduction, pixels, axes), axes);
}

static Node *weighted_sum(Node *picture, int count, Node *const *leading, const Taps *taps) {
    Node *pixels = pixels_at(picture, count, leading, taps[ROWS].index, taps[COLUMNS].index);
    Node *is_taken = both(for_each_of(pixels, taps[ROWS].is_taken, ROWS),
                          for_each_of(pixels, taps[COLUMNS].is_taken, COLUMNS));
    Node *weight = op_mul(for_each_of(pixels, taps[ROWS].weight, ROWS),
                          for_each_of(pixels, taps[COLUMNS].weight, COLUMNS));
    return over_taps(OP_sum, op_mul(zero_unless(is_taken, pixels), weight));
}

static Node *counting(const Node *like, Expr count) {
    return op_cast(op_iota(like->graph, count), dtype_of(like));
}

static Node *between(Node *x, Node *low, Node *high) {
    return lesser_of(greater_of(x, low), high);
}

static Node *is_at_most(Node *a, Node *b) {
    return op_binary(OP_le, a, b);
}

/* The cast changes nothing, but keeps autocast from narrowing the positions that come of it. */
static Node *arg_coordinates(Call *call, const char *name) {
    Node *x = arg_tensor(call, name);
    if (is_half(recorded_dtype(call)) && !call->importer->autocast.is_on)
        unsupported("coordinates of 16 bits are not supported");
    return op_make(OP_cast, (Attributes){.cast = dtype_of(x)}, x);
}

/* One side of each box, and its bins, in a shape that broadcasts to [box, row, column, taps]. */
typedef struct {
    Node *start, *end; /* in pixels */
    Node *bin, *bins;  /* each one's number, and how many there are */
    Expr extent;       /* of the picture */
    Node *size, *last; /* the same as a number, and its last pixel */
} Span;

typedef struct {
    Node *picture; /* channels last */
    Node *sample;  /* [box, 1, 1] */
    Span spans[2];
} Regions;

static Regions read_regions(Call *call) {
    Node *x = require_rank(arg_self(call), 4);
    Node *boxes = require_rank(op_detach(arg_coordinates(call, "rois")), 2);
    if (!graph_assume_eq(call->graph, extent_of(boxes, 1), fixed(5)))
        reject("each of its boxes needs 5 numbers");
    call_forbid(call, either(is_nan(boxes), is_infinite(boxes)), "a box is not finite");
    Regions regions = {.picture = op_move_axis(x, 1, 3),
                       .sample = op_along(op_cast(op_select(boxes, 1, fixed(0)), I64), 0, 3)};
    boxes = times(boxes, arg_real(call, "spatial_scale", 1));
    for (int side = ROWS; side <= COLUMNS; side++) {
        Expr bins = arg_size(call, side == ROWS ? "pooled_height" : "pooled_width", fixed(1));
        Node *size = size_as(call->graph, extent_of(x, 2 + side), dtype_of(boxes));
        regions.spans[side] = (Span){op_along(op_select(boxes, 1, fixed(2 - side)), 0, 4),
                                     op_along(op_select(boxes, 1, fixed(4 - side)), 0, 4),
                                     op_along(counting(boxes, bins), 1 + side, 4),
                                     size_as(call->graph, bins, dtype_of(boxes)),
                                     extent_of(x, 2 + side),
                                     size,
                                     plus(size, -1)};
    }
    return regions;
}

/* Counts along the longest of the windows, which all of them then take. */
static Node *window_taps(Call *call, const Span *span, Node *first, Node *last) {
    Node *longest = op_reduce(OP_max, op_sub(last, first), all_axes(rank_of(first)));
    longest = plus(op_cast(at_least(op_reshape(longest, (Shape){0}), 0), I64), 1);
    return counting(first, call_count(call, longest, span->extent));
}

/* Evenly spaced points in each bin. */
typedef struct {
    Node *origin, *length, *count;
} Grid;

static Node *grid_point(const Grid *grid, Node *number) {
    return op_add(grid->origin, op_div(op_mul(plus(number, 0.5), grid->length), grid->count));
}

/* A point within a pixel of the picture moves to its edge. Any other counts as zero. */
static Node *is_near(const Span *span, Node *low, Node *high) {
    return both(is_at_most(op_like(high, -1), high), is_at_most(low, span->size));
}

static Node *in_picture(const Span *span, Node *position) {
    return between(position, op_like(position, 0), span->last);
}

static Node *share_of_pixel(const Span *span, Node *point, Node *pixel) {
    Node *share = at_least(one_minus(op_unary(OP_abs, op_sub(in_picture(span, point), pixel))), 0);
    return zero_unless(is_near(span, point, point), share);
}

/* Two pixels for each point. */
static Taps taps_of_points(const Span *span, const Grid *grid, int64_t points) {
    Node *tap = counting(grid->origin, expr_times(fixed(points), 2));
    Node *number = op_unary(OP_floor, times(tap, 0.5)), *point = grid_point(grid, number);
    Node *pixel =
        op_add(op_unary(OP_floor, in_picture(span, point)), op_sub(tap, times(number, 2)));
    return (Taps){op_cast(lesser_of(pixel, span->last), I64), is_near(span, point, point),
                  op_div(share_of_pixel(span, point, pixel), grid->count)};
}

/* Each pixel under the points once, however many those are. They lie over half a pixel apart, so
 * only a few can reach one pixel. */
static Taps taps_of_window(Call *call, const Span *span, Grid grid) {
    enum { POINTS_IN_REACH = 6 };
    Node *has_points = truth_of(at_least(grid.count, 0));
    grid.count = at_least(grid.count, 1);
    Node *zero = op_like(grid.count, 0), *final = plus(grid.count, -1);
    Node *low = grid_point(&grid, zero), *high = grid_point(&grid, final);
    Node *first = op_unary(OP_floor, in_picture(span, low));
    Node *last = lesser_of(plus(op_unary(OP_floor, in_picture(span, high)), 1), span->last);
    Node *pixel = op_add(first, window_taps(call, span, first, last));
    Node *spacing = at_least(op_div(grid.length, grid.count), 0.5);
    Node *reached = plus(op_div(op_sub(plus(pixel, -1), grid.origin), spacing), -0.5);
    Node *number = op_add(between(op_unary(OP_floor, reached), zero, final),
                          op_along(counting(zero, fixed(POINTS_IN_REACH)), 0, 5));
    Node *shares = zero_unless(is_less(number, grid.count),
                               share_of_pixel(span, grid_point(&grid, number), pixel));
    return (Taps){op_cast(lesser_of(pixel, last), I64),
                  both(both(has_points, is_near(span, low, high)), is_at_most(pixel, last)),
                  op_div(sum_along(shares, AXIS(0)), grid.count)};
}

static Node *roi_align(Call *call) {
    Regions regions = read_regions(call);
    int64_t points = arg_int(call, "sampling_ratio", -1);
    bool is_aligned = arg_bool(call, "aligned", false);
    Taps taps[2];
    for (int side = ROWS; side <= COLUMNS; side++) {
        const Span *span = &regions.spans[side];
        Node *start = is_aligned ? plus(span->start, -0.5) : span->start;
        Node *whole = op_sub(is_aligned ? plus(span->end, -0.5) : span->end, start);
        Node *length = op_div(is_aligned ? whole : at_least(whole, 1), span->bins);
        Grid grid = {op_add(start, op_mul(span->bin, length)), length,
                     points > 0 ? op_like(length, (double)points) : op_unary(OP_ceil, length)};
        taps[side] =
            points > 0 ? taps_of_points(span, &grid, points) : taps_of_window(call, span, grid);
    }
    return op_move_axis(weighted_sum(regions.picture, 1, &regions.sample, taps), 3, 1);
}

/* Halves go away from zero. */
static Node *nearest_whole(Node *x) {
    Node *whole = op_unary(OP_trunc, x);
    return op_add(whole, op_unary(OP_trunc, times(op_sub(x, whole), 2)));
}

/* A window shorter than the longest repeats its end, which changes no maximum. */
typedef struct {
    Node *forward, *backward, *is_empty;
} Windows;

static Windows pooling_windows(Call *call, const Span *span) {
    Node *start = nearest_whole(span->start), *zero = op_like(start, 0);
    Node *length =
        op_div(at_least(plus(op_sub(nearest_whole(span->end), start), 1), 1), span->bins);
    Node *first = op_add(op_unary(OP_floor, op_mul(span->bin, length)), start);
    Node *end = op_add(op_unary(OP_ceil, op_mul(plus(span->bin, 1), length)), start);
    Node *is_empty = is_at_most(lesser_of(end, span->size), greater_of(first, zero));
    Node *last = in_picture(span, plus(end, -1));
    first = in_picture(span, first);
    Node *tap = window_taps(call, span, first, last);
    return (Windows){op_cast(lesser_of(op_add(first, tap), last), I64),
                     op_cast(greater_of(op_sub(last, tap), first), I64), is_empty};
}

/* It passes over NaN, and over all that is below the least float32. The search for the greatest
 * pixel's place goes backward: as a gather of its own, it lets neither be stored. */
static Node *roi_pool(Call *call) {
    Regions regions = read_regions(call);
    Windows rows = pooling_windows(call, &regions.spans[ROWS]);
    Windows columns = pooling_windows(call, &regions.spans[COLUMNS]);
    Node *picture = op_detach(regions.picture), *least = op_like(picture, -FLT_MAX);
    Node *pixels = pixels_at(picture, 1, &regions.sample, rows.forward, columns.forward);
    Node *greatest = over_taps(OP_max, op_where(is_less(least, pixels), pixels, least));
    Node *is_empty = either(rows.is_empty, columns.is_empty);
    Node *is_found = both(negated(is_empty), is_less(least, greatest));

    pixels = pixels_at(picture, 1, &regions.sample, rows.backward, columns.backward);
    Node *width = size_as(call->graph, regions.spans[COLUMNS].extent, I32);
    Node *places = op_add(for_each_of(pixels, op_mul(op_cast(rows.backward, I32), width), ROWS),
                          for_each_of(pixels, op_cast(columns.backward, I32), COLUMNS));
    Node *wins = is_equal(pixels, op_unsqueeze(op_unsqueeze(greatest, 3), 3));
    Node *place = over_taps(OP_min, op_where(wins, places, op_like(places, INT32_MAX)));

    Node *indices[] = {op_unsqueeze(regions.sample, 3), op_cast(zero_unless(is_found, place), I64),
                       positions_along(greatest, 3)};
    Node *winner = op_gather(join_axes(regions.picture, 1, 3), 3, indices, false);
    Node *y = op_surrogate(op_where(is_empty, op_like(least, 0), greatest),
                           zero_unless(is_found, winner));
    give(call, op_move_axis(y, 3, 1));
    return op_move_axis(op_where(is_found, place, op_like(place, -1)), 3, 1);
}

/* The two pixels around each position. Beyond the picture they are zeros. */
static Taps taps_around(Node *position, Expr extent) {
    Node *size = size_as(position->graph, extent, dtype_of(position)), *zero = op_like(size, 0);
    Node *is_far = either(is_less(position, op_like(size, -1)), is_at_most(size, position));
    position = op_where(is_far, op_like(size, -2), position);
    Node *whole = op_unary(OP_floor, op_detach(position)), *fraction = op_sub(position, whole);
    Node *tap = counting(size, fixed(2)), *pixel = op_add(whole, tap);
    Node *is_inside = both(is_at_most(zero, pixel), is_less(pixel, size));
    return (Taps){op_cast(zero_unless(is_inside, pixel), I64), is_inside,
                  op_where(truth_of(tap), fraction, one_minus(fraction))};
}

/* Offsets or a mask, [N, group * window * parts, rows, columns], as
 * [N, row, window's row, column, window's column, group, parts]. */
static Node *by_windows(Node *x, const Node *weight, Expr groups, int parts) {
    require_rank(x, 4);
    x = op_reshape(x, SHAPE(extent_of(x, 0), groups, extent_of(weight, 2), extent_of(weight, 3),
                            fixed(parts), extent_of(x, 2), extent_of(x, 3)));
    return op_permute(x, (int[]){0, 5, 2, 6, 3, 1, 4});
}

/* The windows' samples are laid side by side as a picture, which an ordinary convolution strides.
 */
static Node *deform_conv(Call *call) {
    static const char *const names[][3] = {{"stride_h", "pad_h", "dilation_h"},
                                           {"stride_w", "pad_w", "dilation_w"}};
    Node *x = require_rank(arg_self(call), 4),
         *weight = require_rank(arg_tensor(call, "weight"), 4);
    Expr groups = fixed(arg_int(call, "offset_groups", 1));
    if (groups.constant < 1)
        reject("it needs a group of offsets");
    Node *offsets = by_windows(arg_coordinates(call, "offset"), weight, groups, 2);
    Attributes at = {.conv = {.groups = arg_int(call, "groups", 1)}};
    Taps taps[2];
    for (int side = ROWS; side <= COLUMNS; side++) {
        int64_t stride = arg_int(call, names[side][0], 1),
                padding = arg_int(call, names[side][1], 0);
        int64_t dilation = arg_int(call, names[side][2], 1);
        int64_t size = pin_size(call, extent_of(weight, 2 + side));
        Expr room = expr_add(
            expr_plus(extent_of(x, 2 + side), -1),
            expr_sub(expr_times(fixed(padding), 2), expr_times(fixed(size - 1), dilation)));
        if (stride < 1 || !graph_assume_eq(call->graph, extent_of(offsets, 1 + 2 * side),
                                           expr_plus(expr_div(room, fixed(stride)), 1)))
            reject("its offsets do not match its windows");
        Node *starts = times(positions_along(offsets, 1 + 2 * side), (double)stride);
        Node *within = times(positions_along(offsets, 2 + 2 * side), (double)dilation);
        Node *usual = op_cast(plus(op_add(starts, within), -(double)padding), dtype_of(offsets));
        taps[side] = taps_around(op_add(usual, op_slice(offsets, 6, fixed(side), fixed(1), 1)),
                                 extent_of(x, 2 + side));
        at.conv.window.stride[side] = size;
        at.conv.window.dilation[side] = 1;
    }
    Node *mask = arg_tensor(call, "mask");
    if (arg_bool(call, "use_mask", false))
        taps[ROWS].weight = op_mul(taps[ROWS].weight, by_windows(mask, weight, groups, 1));
    Node *picture = op_reshape(x, SHAPE(extent_of(x, 0), groups, expr_div(extent_of(x, 1), groups),
                                        extent_of(x, 2), extent_of(x, 3)));
    Node *leading[] = {op_along(op_iota(call->graph, extent_of(x, 0)), 0, 6),
                       op_along(op_iota(call->graph, groups), 5, 6)};
    Node *samples = weighted_sum(op_move_axis(picture, 2, 4), 2, leading, taps);
    samples = join_axes(join_axes(join_axes(samples, 5, 7), 3, 5), 1, 3);
    return op_make(OP_conv, at, op_move_axis(samples, 3, 1), weight, arg_tensor(call, "bias"));
}

const Operator detection_operators[] = {
    {"torchvision.nms.default", nms, 0, IN_FLOAT},
    {"torchvision.roi_align.default", roi_align, 0, IN_FLOAT},
    {"torchvision.roi_pool.default", roi_pool, 0, IN_FLOAT},
    {"torchvision.deform_conv2d.default", deform_conv, 0, IN_FLOAT},
    {0},
};
