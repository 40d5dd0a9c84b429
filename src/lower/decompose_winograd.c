/* 3x3 convolutions by Winograd's F(4, 3): a tile of 4x4 outputs takes 36 products and not 144.
 *
 * Rounding errors are a few times a direct sum's, and an infinity in the input makes its whole tile
 * NaN. So only training uses it, where such a step is refused anyway. */
#include "lower/decomposer.h"

#include "base/integer.h"
#include "graph/windows.h"

enum { TAPS = 3, OUTPUTS = 4, POINTS = 6 };

/* Below these the transforms cost more than they save. */
enum { FEWEST_CHANNELS = 32, FEWEST_TILES = 32 };

/* Tiles in a block: enough to repay reading the weights, or writing a part of their gradient. */
enum { BLOCK_TILES = 24, GRADIENT_BLOCK_TILES = 192 };

/* Along one axis. The interpolation points are 0, 1, -1, 2, -2 and infinity. */
typedef struct {
    int from, to;
    void (*apply)(Node *const *in, Node **out);
} Transform;

static Node *times(double factor, Node *x) {
    return op_mul(x, op_like(x, factor));
}

static void sum_and_difference(Node *a, Node *b, Node **out) {
    out[0] = op_add(a, b);
    out[1] = op_sub(a, b);
}

static void inputs_to_points(Node *const *d, Node **v) {
    Node *even = op_sub(d[4], d[2]), *odd = op_sub(d[3], d[1]);
    v[0] = op_add(times(4, op_sub(d[0], d[2])), even);
    Node *far = op_sub(d[4], times(4, d[2]));
    sum_and_difference(far, op_sub(d[3], times(4, d[1])), &v[1]);
    sum_and_difference(even, times(2, odd), &v[3]);
    Node *rise = op_sub(d[5], d[3]);
    v[5] = op_sub(rise, times(4, odd));
}

static void taps_to_points(Node *const *g, Node **u) {
    u[0] = times(1. / 4, g[0]);
    Node *ends = times(-1. / 6, op_add(g[0], g[2]));
    sum_and_difference(ends, times(-1. / 6, g[1]), &u[1]);
    ends = times(1. / 24, op_add(g[0], times(4, g[2])));
    sum_and_difference(ends, times(1. / 12, g[1]), &u[3]);
    u[5] = g[2];
}

static void points_to_outputs(Node *const *m, Node **y) {
    Node *near[2], *far[2];
    sum_and_difference(m[1], m[2], near);
    sum_and_difference(m[3], m[4], far);
    y[0] = op_add(op_add(m[0], near[0]), far[0]);
    y[1] = op_add(near[1], times(2, far[1]));
    y[2] = op_add(near[0], times(4, far[0]));
    y[3] = op_add(op_add(near[1], times(8, far[1])), m[5]);
}

/* The transposes of the last two, for the weight's gradient. */
static void outputs_to_points(Node *const *y, Node **m) {
    m[0] = y[0];
    Node *even = op_add(y[0], y[2]);
    sum_and_difference(even, op_add(y[1], y[3]), &m[1]);
    even = op_add(y[0], times(4, y[2]));
    sum_and_difference(even, times(2, op_add(y[1], times(4, y[3]))), &m[3]);
    m[5] = y[3];
}

static void points_to_taps(Node *const *u, Node **g) {
    Node *near[2], *far[2];
    sum_and_difference(u[2], u[1], near);
    sum_and_difference(u[3], u[4], far);
    Node *rest = times(1. / 24, op_sub(far[0], times(4, near[0])));
    g[0] = op_add(rest, times(1. / 4, u[0]));
    g[1] = times(1. / 12, op_add(far[1], times(2, near[1])));
    g[2] = op_add(times(1. / 6, op_sub(far[0], near[0])), u[5]);
}

/* From [from, from, ...] or [from * from, ...] to [to * to, ...], in one kernel. */
static Node *transform(Node *x, Transform transform) {
    Node *half[POINTS][POINTS], *all[POINTS * POINTS], *line[POINTS], *result[POINTS];
    x = expr_is(extent_of(x, 0), transform.from) ? x : split_axis(x, 0, fixed(transform.from));
    for (int column = 0; column < transform.from; column++) {
        for (int row = 0; row < transform.from; row++)
            line[row] = op_select(op_select(x, 0, fixed(row)), 0, fixed(column));
        transform.apply(line, result);
        for (int row = 0; row < transform.to; row++)
            half[row][column] = result[row];
    }
    for (int row = 0; row < transform.to; row++)
        transform.apply(half[row], all + (ptrdiff_t)row * transform.to);
    return op_make_from(OP_stack, NULL, transform.to * transform.to, all);
}

static int64_t tiles_along(const Node *y, int axis) {
    return ceil_div(extent_of(y, axis).constant, OUTPUTS);
}

bool winograd_applies(const Decomposer *d, const Node *x, const Node *w, const Window *window,
                      int64_t groups) {
    bool applies = d->target.trains && groups == 1 && rank_of(w) == 4 && dtype_of(w) == F32 &&
                   shape_is_fixed(&x->type.shape) && shape_is_fixed(&w->type.shape);
    int64_t tiles = extent_of(x, 0).constant;
    for (int i = 0; applies && i < 2; i++) {
        int64_t outputs =
            extent_of(x, 2 + i).constant + window->before[i] + window->after[i] - TAPS + 1;
        applies = window->stride[i] == 1 && window->dilation[i] == 1 &&
                  expr_is(extent_of(w, 2 + i), TAPS) &&
                  extent_of(w, i).constant >= FEWEST_CHANNELS && outputs >= OUTPUTS - 1;
        tiles *= ceil_div(outputs, OUTPUTS);
    }
    return applies && tiles >= FEWEST_TILES;
}

/* [size, size, N, tile rows, tile columns, C] of x [N, C, H, W], which is padded to whole tiles. */
static Node *tiles_of(Decomposer *d, Node *x, const int64_t *before, const int64_t *tiles,
                      int64_t size) {
    int64_t after[2];
    for (int i = 0; i < 2; i++)
        after[i] = (tiles[i] - 1) * OUTPUTS + size - before[i] - extent_of(x, 2 + i).constant;
    x = pad_spatial(channels_last(d, x), before, after, (Scalar){0});
    for (int i = 0; i < 2; i++)
        x = op_unfold(x, 2 + i, fixed(size), OUTPUTS, 1);
    return op_permute(x, (int[]){4, 5, 0, 2, 3, 1});
}

/* Some whole images, or some of one image's tile rows. */
typedef struct {
    int64_t images, rows;
    int64_t count, row_blocks;
} Blocks;

static int64_t least_divisor_from(int64_t number, int64_t least) {
    int64_t divisor = max_int(min_int(least, number), 1);
    while (number % divisor)
        divisor++;
    return divisor;
}

/* A thread takes a block through all three stages in its own cache. With too few blocks to share
 * out there is only one, and the threads share each stage. */
static Blocks plan_blocks(const Decomposer *d, int64_t images, const int64_t *tiles,
                          int64_t enough) {
    Blocks blocks = {least_divisor_from(images, ceil_div(enough, tiles[0] * tiles[1])),
                     least_divisor_from(tiles[0], ceil_div(enough, tiles[1])), 0, 0};
    blocks.row_blocks = tiles[0] / blocks.rows;
    blocks.count = images / blocks.images * blocks.row_blocks;
    bool shares_evenly =
        blocks.count >= 8 * (int64_t)d->target.threads ||
        (blocks.count > d->target.threads && blocks.count % d->target.threads == 0);
    return shares_evenly ? blocks : (Blocks){images, tiles[0], 1, 1};
}

static Node *pick_tiles(Node *tiles, const Blocks *blocks, Expr iteration) {
    Expr image = expr_times(expr_div(iteration, fixed(blocks->row_blocks)), blocks->images);
    Expr row = expr_times(expr_mod(iteration, fixed(blocks->row_blocks)), blocks->rows);
    return op_slice(op_slice(tiles, 2, image, fixed(blocks->images), 1), 3, row,
                    fixed(blocks->rows), 1);
}

static Node *transform_inputs(Node *tiles, const Blocks *blocks, Expr iteration) {
    return transform(pick_tiles(tiles, blocks, iteration),
                     (Transform){POINTS, POINTS, inputs_to_points});
}

Node *winograd_convolve(Decomposer *d, Node *x, Node *w, const Window *window) {
    int64_t outputs[2], tiles[2], images = extent_of(x, 0).constant;
    for (int i = 0; i < 2; i++) {
        outputs[i] = extent_of(x, 2 + i).constant + window->before[i] + window->after[i] - TAPS + 1;
        tiles[i] = ceil_div(outputs[i], OUTPUTS);
    }
    Node *inputs = tiles_of(d, x, window->before, tiles, POINTS);
    Blocks blocks = plan_blocks(d, images, tiles, BLOCK_TILES);
    /* The taps are packed first, since there are fewer of them than points. */
    Multiplier u = multiplier_create(d, op_permute(w, (int[]){2, 3, 1, 0}), 2,
                                     fixed(blocks.images * blocks.rows * tiles[1]), 0);
    u.node = transform(u.node, (Transform){TAPS, POINTS, taps_to_points});
    u.attributes.contract.batch_axes = 1;

    Expr side = fixed(OUTPUTS), channels = extent_of(w, 0);
    Node *memory = loop_reserve(
        x, SHAPE(fixed(images), fixed(tiles[0]), side, fixed(tiles[1]), side, channels));
    Loop loop = loop_open(memory, fixed(blocks.count), true);
    Node *points = multiply(d, transform_inputs(inputs, &blocks, loop.iteration), &u);
    Node *y =
        split_axis(transform(points, (Transform){POINTS, OUTPUTS, points_to_outputs}), 0, side);
    loop_write(&loop,
               pick_tiles(op_permute(memory, (int[]){2, 4, 0, 1, 3, 5}), &blocks, loop.iteration),
               y);
    y = op_reshape(loop_close(&loop), SHAPE(fixed(images), expr_times(side, tiles[0]),
                                            expr_times(side, tiles[1]), channels));
    for (int i = 0; i < 2; i++)
        y = op_slice(y, 1 + i, fixed(0), fixed(outputs[i]), 1);
    return op_move_axis(y, 3, 1);
}

Node *winograd_correlate(Decomposer *d, const Node *old, Node *x, Node *dy) {
    const int64_t tiles[] = {tiles_along(dy, 2), tiles_along(dy, 3)}, none[2] = {0};
    Node *inputs = tiles_of(d, x, old->at->conv.window.before, tiles, POINTS);
    Node *outputs = tiles_of(d, dy, none, tiles, OUTPUTS);
    Blocks blocks = plan_blocks(d, extent_of(x, 0).constant, tiles, GRADIENT_BLOCK_TILES);
    Expr side = fixed(TAPS), channels = extent_of(x, 1);
    Node *memory = loop_reserve(
        x, SHAPE(fixed(blocks.count), channels, expr_mul(side, side), extent_of(dy, 1)));
    Loop loop = loop_open(memory, fixed(blocks.count), true);
    Node *m = transform(pick_tiles(outputs, &blocks, loop.iteration),
                        (Transform){OUTPUTS, POINTS, outputs_to_points});
    Multiplier b = multiplier_create(d, m, 1, channels, 0);
    Node *points =
        multiply(d, op_move_axis(transform_inputs(inputs, &blocks, loop.iteration), 4, 1), &b);
    loop_write(&loop, op_transpose(op_select(memory, 0, loop.iteration), 0, 1),
               transform(points, (Transform){POINTS, TAPS, points_to_taps}));
    Node *total = op_reduce(OP_sum, loop_close(&loop), AXIS(0));
    return op_reshape(op_move_axis(blocks.count > 1 ? arranged(total, NULL) : total, 3, 1),
                      old->type.shape);
}
