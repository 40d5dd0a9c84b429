/* 3x3 convolutions by Winograd's method. F(4, 3) makes a tile of 4x4 outputs from 36 products and
 * not 144. F(2, 3) makes 2x2 from 16 and not 36, with smaller weights and less waste at the edges.
 *
 * With floats, rounding errors are a few times a direct sum's, and an infinity in the input makes
 * its whole tile NaN. With codes the sums are exact. */
#include "lower/decomposer.h"

#include "base/integer.h"
#include "graph/windows.h"
#include "lower/transforms.h"

#include <math.h>

enum { TAPS = 3, FEWEST_CHANNELS = 16 };

/* Tiles in a block: enough to repay reading the weights, or writing a part of their gradient. */
enum { BLOCK_TILES = 24, CACHED_BLOCK_TILES = 12, GRADIENT_BLOCK_TILES = 192 };

typedef struct {
    Expr images;
    int64_t channels[2]; /* out, in */
    int64_t outputs[2];  /* rows, columns */
    bool on_codes;
} Problem;

static bool find_problem(Decomposer *d, const Node *x, const Node *w, const Attributes *at,
                         Problem *problem) {
    /* At inference the weights must be transformed only once. A dot product of pairs saves as much,
     * and the codes of a float layer are meant to stay small. */
    const Window *window = &at->conv.window;
    DType stored = narrow_dtype(w);
    problem->on_codes = dtype_of(w) == I32 && at->conv.on_codes && depth_group(d, w) == 2;
    bool suits = stored == BF16 ? d->target.device->bf16_depth == 1 : is_float(stored);
    suits = dtype_of(w) == F32 && (fact_of(d->facts, w)->frozen ? suits : d->target.trains);
    bool applies = !d->target.avoids_winograd && !d->target.device->gpu && at->conv.groups == 1 &&
                   rank_of(w) == 4 && shape_is_fixed(&w->type.shape) &&
                   (suits || problem->on_codes);
    problem->images = extent_of(x, 0);
    for (int i = 0; applies && i < 2; i++) {
        Expr side = extent_of(x, 2 + i);
        problem->channels[i] = extent_of(w, i).constant;
        problem->outputs[i] = side.constant + window->before[i] + window->after[i] - TAPS + 1;
        applies = expr_is_fixed(side) && window->stride[i] == 1 && window->dilation[i] == 1 &&
                  expr_is(extent_of(w, 2 + i), TAPS) && problem->channels[i] >= FEWEST_CHANNELS &&
                  problem->outputs[i] > 1;
    }
    return applies;
}

static const Winograd *method_for(const Problem *problem, int64_t side) {
    if (!problem->on_codes)
        return side == 2 ? &winograd_2 : &winograd_4;
    const Winograd *method = side == 2 ? &winograd_codes_2 : &winograd_codes_4;
    double largest_sum = (double)problem->channels[1] * TAPS * TAPS * UINT8_MAX * -INT8_MIN;
    return largest_sum < ldexp(1, method->sum_bits) ? method : NULL;
}

/* One core's cycles with tiles of this side; 1 stands for the direct method. */
static double cycles_with(const Decomposer *d, const Problem *p, int64_t side) {
    if (side > 1 && !method_for(p, side))
        return INFINITY;
    const double bytes_per_cycle = 6, cycles_per_point = 5;
    double lanes = d->target.device->lanes, inputs = (double)p->channels[1],
           outputs = (double)p->channels[0];
    double points = (double)((side + TAPS - 1) * (side + TAPS - 1));
    double tiles = (double)(max_int(expr_hint(p->images), 1) * ceil_div(p->outputs[0], side) *
                            ceil_div(p->outputs[1], side));
    double weights = points * inputs * outputs;
    /* Weights that change are transformed and written, and then read. */
    double bytes = !p->on_codes ? sizeof(float) : side > 1 ? sizeof(int16_t) : 1;
    double traffic = weights * bytes / bytes_per_cycle * (d->target.trains ? 2 : 1);
    double products = hypot(weights * tiles / ((p->on_codes ? 3 : 2) * lanes), traffic);
    return products + (side > 1) * tiles * points * (inputs + outputs) / lanes * cycles_per_point;
}

static int cheapest_algorithm(const Decomposer *d, const Problem *problem) {
    /* The direct method has an epilogue and smaller weights, so it wins a near tie. */
    double direct = 0.85 * cycles_with(d, problem, 1), two = cycles_with(d, problem, 2),
           four = cycles_with(d, problem, 4);
    return direct <= fmin(two, four) ? ALGORITHM_DIRECT
           : two <= four             ? ALGORITHM_WINOGRAD_2
                                     : ALGORITHM_WINOGRAD_4;
}

/* [size, size, N, tile rows, tile columns, C] of x [N, C, H, W], which is padded to whole tiles. */
static Node *tiles_of(Decomposer *d, Node *x, const int64_t *before, const int64_t *tiles,
                      int64_t size, int64_t stride) {
    int64_t after[2];
    for (int i = 0; i < 2; i++)
        after[i] = (tiles[i] - 1) * stride + size - before[i] - extent_of(x, 2 + i).constant;
    x = pad_spatial(channels_last(d, dtype_of(x) == I32 ? narrowed(x) : x), before, after,
                    (Scalar){0});
    for (int i = 0; i < 2; i++)
        x = op_unfold(x, 2 + i, fixed(size), stride, 1);
    return op_permute(x, (int[]){4, 5, 0, 2, 3, 1});
}

/* Some whole images, or some of one image's tile rows. */
typedef struct {
    Expr images;
    int64_t rows, count, row_blocks;
} Blocks;

int64_t least_divisor_from(int64_t number, int64_t least) {
    int64_t divisor = max_int(min_int(least, number), 1);
    while (number % divisor)
        divisor++;
    return divisor;
}

/* A thread takes a block through all three stages in its own cache. With too few blocks to share
 * out there is only one, and the threads share each stage. */
static Blocks plan_blocks(const Decomposer *d, Expr images, const int64_t *tiles, int64_t enough) {
    Blocks whole = {images, tiles[0], 1, 1};
    if (!expr_is_fixed(images))
        return whole;
    int64_t together = least_divisor_from(images.constant, ceil_div(enough, tiles[0] * tiles[1]));
    int64_t rows = least_divisor_from(tiles[0], ceil_div(enough, tiles[1]));
    int64_t count = images.constant / together * (tiles[0] / rows), threads = d->target.threads;
    bool shares_evenly = count >= 8 * threads || (count > threads && count % threads == 0);
    return shares_evenly ? (Blocks){fixed(together), rows, count, tiles[0] / rows} : whole;
}

static Node *pick_tiles(Node *tiles, const Blocks *blocks, Expr iteration) {
    Expr image = expr_mul(expr_div(iteration, fixed(blocks->row_blocks)), blocks->images);
    Expr row = expr_times(expr_mod(iteration, fixed(blocks->row_blocks)), blocks->rows);
    return op_slice(op_slice(tiles, 2, image, blocks->images, 1), 3, row, fixed(blocks->rows), 1);
}

static Node *convolve_tiles(Decomposer *d, Node *x, Node *w, const Window *window,
                            const Problem *problem, const Winograd *method) {
    int64_t size = method->inputs.from, step = method->result.to;
    const int64_t *outputs = problem->outputs,
                  tiles[] = {ceil_div(outputs[0], step), ceil_div(outputs[1], step)};
    Node *inputs = tiles_of(d, x, window->before, tiles, size, step);
    int64_t weight_bytes = size * size * problem->channels[0] * problem->channels[1] *
                           dtype_info[problem->on_codes ? I16 : F32].bytes;
    bool weights_stay = weight_bytes < d->target.device->l2_bytes * 3 / 4;
    Blocks blocks =
        plan_blocks(d, problem->images, tiles, weights_stay ? CACHED_BLOCK_TILES : BLOCK_TILES);
    /* The taps are packed first, since there are fewer of them than points. */
    DType stored = narrow_dtype(w);
    if (is_half(stored)) /* as a product, which does not pass for a narrow operand */
        w = graph_make(w->graph, OP_mul, 2,
                       (Node *[]){w, op_broadcast(op_like(w, 1), w->type.shape)}, NULL);
    Multiplier u = multiplier_create(d, op_permute(w, (int[]){2, 3, 1, 0}), 2,
                                     expr_times(blocks.images, blocks.rows * tiles[1]), 0);
    u.node = transform_tiles(u.node, method->factor);
    u.node = u.group > 1 ? with_groups_in_lanes(u.node) : u.node;
    /* Only the smaller tile is tame enough, and only f16 fine enough, to round the points again. */
    if (stored == F16 && method == &winograd_2 && fact_of(d->facts, w)->frozen)
        u.node = op_cast(u.node, F16);
    u.attributes.contract.batch_axes = 1;

    Expr side = fixed(step), channels = extent_of(w, 0);
    Node *memory = loop_reserve(
        x, SHAPE(problem->images, fixed(tiles[0]), side, fixed(tiles[1]), side, channels));
    Loop loop = loop_open(memory, fixed(blocks.count), true);
    Node *points = transform_tiles(pick_tiles(inputs, &blocks, loop.iteration), method->inputs);
    Node *y = split_axis(transform_tiles(multiply(d, points, &u), method->result), 0, side);
    loop_write(&loop,
               pick_tiles(op_permute(memory, (int[]){2, 4, 0, 1, 3, 5}), &blocks, loop.iteration),
               y);
    y = op_reshape(loop_close(&loop), SHAPE(problem->images, expr_times(side, tiles[0]),
                                            expr_times(side, tiles[1]), channels));
    for (int i = 0; i < 2; i++)
        y = op_slice(y, 1 + i, fixed(0), fixed(outputs[i]), 1);
    return op_move_axis(y, 3, 1);
}

Node *winograd_convolve(Decomposer *d, Node *x, Node *w, const Attributes *at) {
    Problem problem;
    if (!find_problem(d, x, w, at, &problem))
        return NULL;
    int algorithm =
        setting_take(d->wanted, &d->used, KNOB_ALGORITHM, cheapest_algorithm(d, &problem));
    const Winograd *method = algorithm == ALGORITHM_DIRECT
                                 ? NULL
                                 : method_for(&problem, algorithm == ALGORITHM_WINOGRAD_2 ? 2 : 4);
    if (method)
        return convolve_tiles(d, x, w, &at->conv.window, &problem, method);
    setting_put(&d->used, KNOB_ALGORITHM, ALGORITHM_DIRECT); /* also for one that could overflow */
    return NULL;
}

Node *winograd_correlate(Decomposer *d, const Node *old, Node **inputs) {
    const Winograd *method = &winograd_gradient;
    const Window *window = &old->at->conv.window;
    Node *x = inputs[0], *dy = inputs[2];
    Problem problem;
    if (!d->target.trains || !find_problem(d, x, inputs[1], old->at, &problem) ||
        cycles_with(d, &problem, method->factor.from) > 0.85 * cycles_with(d, &problem, 1))
        return NULL;
    int64_t step = method->factor.from;
    const int64_t tiles[] = {ceil_div(problem.outputs[0], step),
                             ceil_div(problem.outputs[1], step)},
                  none[2] = {0};
    Node *patches = tiles_of(d, x, window->before, tiles, method->inputs.from, step);
    Node *outputs = tiles_of(d, dy, none, tiles, step, step);
    Blocks blocks = plan_blocks(d, problem.images, tiles, GRADIENT_BLOCK_TILES);
    Expr side = fixed(TAPS), channels = extent_of(x, 1);
    Node *memory = loop_reserve(
        x, SHAPE(fixed(blocks.count), channels, expr_mul(side, side), extent_of(dy, 1)));
    Loop loop = loop_open(memory, fixed(blocks.count), true);
    Node *m = transform_tiles(pick_tiles(outputs, &blocks, loop.iteration), method->factor);
    Multiplier b = multiplier_create(d, m, 1, channels, 0);
    Node *points = transform_tiles(pick_tiles(patches, &blocks, loop.iteration), method->inputs);
    points = multiply(d, op_move_axis(points, 4, 1), &b);
    loop_write(&loop, op_transpose(op_select(memory, 0, loop.iteration), 0, 1),
               transform_tiles(points, method->result));
    Node *total = op_reduce(OP_sum, loop_close(&loop), AXIS(0));
    return op_reshape(op_move_axis(blocks.count > 1 ? arranged(total, NULL) : total, 3, 1),
                      old->type.shape);
}
