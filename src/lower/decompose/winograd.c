/* 3x3 convolutions by Winograd's method. F(4, 3) makes a tile of 4x4 outputs from 36 products and
 * not 144. F(2, 3) makes 2x2 from 16 and not 36, with smaller weights and less waste at the edges.
 *
 * With codes the sums are exact. With floats, rounding errors are a few times a direct sum's, and
 * each input's reaches its whole tile. An infinity, a NaN or a huge number would spoil outputs that
 * do not depend on it, so a layer that meets one is done again by the direct method. */
#include "lower/decompose/decomposer.h"

#include "base/integer.h"
#include "graph/norms.h"
#include "graph/windows.h"
#include "lower/decompose/winograd_transforms.h"

#include <math.h>

enum { TAPS = 3, FEWEST_CHANNELS = 16 };

/* Tiles in a block: enough to repay reading the weights, or writing a part of their gradient. */
enum { BLOCK_TILES = 24, CACHED_BLOCK_TILES = 12, GRADIENT_BLOCK_TILES = 192 };

/* An output's error is up to about 2^-19 of its tile's largest. The first limit is for any layer.
 * The second is on how far one tile may stand out from the least, or from 1, as a mask's does. */
static const double largest_ordinary_output = 0x1p26, widest_ordinary_range = 0x1p12;

typedef struct {
    Expr images;
    int64_t channels[2]; /* out, in */
    int64_t outputs[2];  /* rows, columns */
    bool on_codes, is_narrow;
    int short_steps; /* that the direct method would take */
} Problem;

static bool find_problem(Decomposer *d, const Node *x, const Node *w, const Attributes *at,
                         Problem *problem) {
    /* At inference the weights must be transformed only once. A dot product of pairs saves as much,
     * and the codes of a float layer are meant to stay small. */
    const Window *window = &at->conv.window;
    DType stored = narrow_dtype(w);
    problem->on_codes = dtype_of(w) == I32 && at->conv.on_codes && depth_group(d, w) == 2;
    bool suits = stored == BF16 ? d->target.device->bf16_depth == 1 : is_float(stored);
    suits = dtype_of(w) == F32 && (traits_of(d->analysis, w)->frozen ? suits : d->target.trains);
    bool applies = !d->target.avoids_winograd && d->target.device->suits_winograd &&
                   at->conv.groups == 1 && rank_of(w) == 4 && shape_is_fixed(&w->type.shape) &&
                   (suits || problem->on_codes);
    problem->is_narrow = stored != F32;
    problem->short_steps = 0;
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
    if (problem->short_steps) /* A whole set of weights then adds no more than one could. */
        largest_sum /= 2 * problem->short_steps;
    return largest_sum < ldexp(1, method->sum_bits) ? method : NULL;
}

static int64_t count_tiles(const Problem *p, int64_t side) {
    return max_int(expr_hint(p->images), 1) * ceil_div(p->outputs[0], side) *
           ceil_div(p->outputs[1], side);
}

/* Small models are let off, since the process itself takes about as much memory as they do. */
static bool saves_memory(const Decomposer *d, const Problem *p) {
    const double small_model_bytes = 64 << 20;
    return !d->target.trains && !p->on_codes && d->model_bytes >= small_model_bytes;
}

static int64_t late_columns(const Decomposer *d) {
    return 2 * (int64_t)d->target.device->lanes;
}

/* Whether only the taps are kept, and each run transforms them a panel at a time. */
static bool transforms_late(const Decomposer *d, const Problem *p, int64_t side) {
    return side > 1 && saves_memory(d, p) && !p->is_narrow && count_tiles(p, side) <= BLOCK_TILES &&
           p->channels[0] % late_columns(d) == 0;
}

/* One core's cycles with tiles of this side; 1 stands for the direct method. */
static double cycles_with(const Decomposer *d, const Problem *p, int64_t side) {
    if (side > 1 && !method_for(p, side))
        return INFINITY;
    const double bytes_per_cycle = 6, cycles_per_point = 5;
    /* The price of memory is one that few tiles cannot pay. */
    const double cycles_per_late_point = 2.5, cycles_per_kept_byte = 0.2;
    double lanes = d->target.device->lanes, inputs = (double)p->channels[1],
           outputs = (double)p->channels[0], tiles = (double)count_tiles(p, side);
    double points = (double)((side + TAPS - 1) * (side + TAPS - 1));
    double weights = points * inputs * outputs, taps = TAPS * TAPS * inputs * outputs;
    bool is_late = transforms_late(d, p, side);
    double kept = is_late ? taps : weights;
    /* Weights that change are transformed and written, and then read. */
    double bytes = !p->on_codes ? sizeof(float) : side > 1 ? sizeof(int16_t) : 1;
    double traffic = kept * bytes / bytes_per_cycle * (d->target.trains ? 2 : 1);
    double per_cycle = (p->on_codes ? 3 : 2) * lanes;
    if (side == 1 && p->short_steps) /* twice the products, and one instruction to widen them */
        per_cycle *= 2.0 * p->short_steps / (p->short_steps + 1);
    return hypot(weights * tiles / per_cycle, traffic) +
           (side > 1) * tiles * points * (inputs + outputs) / lanes * cycles_per_point +
           is_late * weights / lanes * cycles_per_late_point +
           saves_memory(d, p) * (kept - taps) * bytes * cycles_per_kept_byte;
}

static int cheapest_algorithm(const Decomposer *d, const Problem *problem) {
    /* The direct method has an epilogue and smaller weights, so it wins a near tie. */
    double direct = 0.85 * cycles_with(d, problem, 1), two = cycles_with(d, problem, 2),
           four = cycles_with(d, problem, 4);
    return direct <= fmin(two, four) ? ALGORITHM_DIRECT
           : two <= four             ? ALGORITHM_WINOGRAD_2
                                     : ALGORITHM_WINOGRAD_4;
}

static Node *padded_to_tiles(Decomposer *d, Node *x, const int64_t *before, const int64_t *tiles,
                             int64_t size, int64_t stride) {
    int64_t after[2];
    for (int i = 0; i < 2; i++)
        after[i] = (tiles[i] - 1) * stride + size - before[i] - extent_of(x, 2 + i).constant;
    return pad_spatial(channels_last(d, dtype_of(x) == I32 ? narrowed(x) : x), before, after,
                       (Scalar){0});
}

/* [size, size, N, tile rows, tile columns, C] of x [N, C, H, W]. */
static Node *tiles_of(Node *x, int64_t size, int64_t stride) {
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

/* The images lie along `axis`, and the tile rows along the next. */
static Node *pick_tiles(Node *tiles, int axis, const Blocks *blocks, Expr iteration) {
    Expr image = expr_mul(expr_div(iteration, fixed(blocks->row_blocks)), blocks->images);
    Expr row = expr_times(expr_mod(iteration, fixed(blocks->row_blocks)), blocks->rows);
    return op_slice(op_slice(tiles, axis, image, blocks->images, 1), axis + 1, row,
                    fixed(blocks->rows), 1);
}

/* Of results [side * side, ...]. Between them the four corners depend on every point of a tile. */
static Node *corners_magnitude(Node *results, int64_t side) {
    const int64_t corners[] = {0, side - 1, side * (side - 1), side * side - 1};
    Node *sum = NULL;
    for (int i = 0; i < COUNT_OF(corners); i++) {
        Node *corner = op_unary(OP_abs, op_select(results, 0, fixed(corners[i])));
        sum = sum ? op_add(sum, corner) : corner;
    }
    return sum;
}

static Node *extreme_of(Op op, Node *x) {
    Axes all = AXIS(rank_of(x)) - 1;
    return op_drop_axes(op_reduce(op, x, all), all);
}

/* Of magnitudes [..., O]. The channels go first, so that threads can share the work. */
static Node *are_ordinary(Node *magnitudes, bool compares_tiles) {
    Node *tiles = op_reduce(OP_max, magnitudes, AXIS(rank_of(magnitudes) - 1));
    Node *limit = op_like(tiles, largest_ordinary_output);
    if (compares_tiles)
        limit = op_clamp(op_mul(extreme_of(OP_min, tiles), op_like(tiles, widest_ordinary_range)),
                         widest_ordinary_range, largest_ordinary_output);
    return op_binary(OP_lt, extreme_of(OP_max, tiles), limit);
}

/* For a repair, which takes no part in tuning and whose input is padded already. */
static Decomposer direct_decomposer(const Decomposer *d) {
    Decomposer direct = {d->target, .analysis = d->analysis};
    direct.target.avoids_winograd = true;
    return direct;
}

static const Window unpadded = {.stride = {1, 1}, .dilation = {1, 1}};

static Node *repair_convolution(Decomposer *d, Node *memory, Node *magnitudes, Node *x, Node *w) {
    Node *is_sound = are_ordinary(magnitudes, true);
    Decomposer direct = direct_decomposer(d);
    Loop repair = loop_open_repair(memory);
    Node *y = convolve(&direct, x, w, &(Attributes){.conv = {.window = unpadded, .groups = 1}});
    y = op_move_axis(y, 1, 3);
    loop_write(&repair, op_reshape(memory, y->type.shape), y);
    return loop_close_repair(&repair, is_sound);
}

/* A loop that fills the outputs [N, tile rows, side, tile columns, side, O], and beside them the
 * magnitudes [N, tile rows, tile columns, O]. */
typedef struct {
    Node *memory, *magnitudes;
    Loop loop, check;
} Filling;

static void open_filling(Filling *filling, int64_t count) {
    filling->loop = loop_open(filling->memory, fixed(count), true);
    filling->check = loop_beside(&filling->loop, filling->magnitudes);
}

/* [side, side, N, tile rows, tile columns, O] */
static Node *output_tiles(const Filling *filling) {
    return op_permute(filling->memory, (int[]){2, 4, 0, 1, 3, 5});
}

static void fill_by_blocks(Decomposer *d, Filling *filling, Node *inputs, Node *w,
                           const Problem *problem, const Winograd *method) {
    int64_t size = method->inputs.from, step = method->result.to;
    const int64_t tiles[] = {extent_of(inputs, 3).constant, extent_of(inputs, 4).constant};
    int64_t weight_bytes = size * size * problem->channels[0] * problem->channels[1] *
                           dtype_info[problem->on_codes ? I16 : F32].bytes;
    bool weights_stay = weight_bytes < d->target.device->l2_bytes * 3 / 4;
    Blocks blocks =
        plan_blocks(d, problem->images, tiles, weights_stay ? CACHED_BLOCK_TILES : BLOCK_TILES);
    /* The taps are packed first, since there are fewer of them than points. */
    DType stored = narrow_dtype(w);
    Node *taps = w;
    if (is_half(stored)) /* as a product, which does not pass for a narrow operand */
        taps = graph_make(w->graph, OP_mul, 2,
                          (Node *[]){w, op_broadcast(op_like(w, 1), w->type.shape)}, NULL);
    Multiplier u = multiplier_create(d, op_permute(taps, (int[]){2, 3, 1, 0}), 2,
                                     expr_times(blocks.images, blocks.rows * tiles[1]), 0);
    u.node = transform_tiles(u.node, method->factor);
    u.node = u.group > 1 ? with_groups_in_lanes(u.node) : u.node;
    /* Only the smaller tile is tame enough, and only f16 fine enough, to round the points again. */
    if (stored == F16 && method == &winograd_2 && traits_of(d->analysis, w)->frozen)
        u.node = op_cast(u.node, F16);
    u.attributes.contract.batch_axes = 1;

    open_filling(filling, blocks.count);
    Expr block = filling->loop.iteration;
    Node *points = transform_tiles(pick_tiles(inputs, 2, &blocks, block), method->inputs);
    Node *results = transform_tiles(multiply(d, points, &u), method->result);
    loop_write(&filling->loop, pick_tiles(output_tiles(filling), 2, &blocks, block),
               split_axis(results, 0, fixed(step)));
    if (!problem->on_codes)
        loop_write(&filling->check, pick_tiles(filling->magnitudes, 0, &blocks, block),
                   corners_magnitude(results, step));
}

/* A thread transforms one panel of the taps into its own cache, and takes all tiles through it. */
static void fill_by_panels(Decomposer *d, Filling *filling, Node *inputs, Node *w,
                           const Winograd *method) {
    Expr width = fixed(late_columns(d)), panels = expr_div(extent_of(w, 0), width);
    Node *points = transform_tiles(inputs, method->inputs);
    Multiplier u =
        multiplier_create(d, op_permute(split_axis(w, 0, panels), (int[]){0, 3, 4, 2, 1}), 3,
                          count_along_axes(points, AXIS(4) - AXIS(1)), 0);
    u.attributes.contract.batch_axes = 1;

    open_filling(filling, panels.constant);
    Expr panel = filling->loop.iteration, first = expr_mul(panel, width);
    u.node = transform_tiles(op_select(u.node, 0, panel), method->factor);
    Node *results = transform_tiles(multiply(d, points, &u), method->result);
    loop_write(&filling->loop, op_slice(output_tiles(filling), 5, first, width, 1),
               split_axis(results, 0, fixed(method->result.to)));
    loop_write(&filling->check, op_slice(filling->magnitudes, 3, first, width, 1),
               corners_magnitude(results, method->result.to));
}

static Node *convolve_tiles(Decomposer *d, Node *x, Node *w, const Window *window,
                            const Problem *problem, const Winograd *method) {
    int64_t size = method->inputs.from, step = method->result.to;
    const int64_t *outputs = problem->outputs,
                  tiles[] = {ceil_div(outputs[0], step), ceil_div(outputs[1], step)};
    Node *padded = padded_to_tiles(d, x, window->before, tiles, size, step);
    Node *inputs = tiles_of(padded, size, step);
    Expr side = fixed(step), channels = extent_of(w, 0);
    Filling filling = {.memory = loop_reserve(x, SHAPE(problem->images, fixed(tiles[0]), side,
                                                       fixed(tiles[1]), side, channels))};
    filling.magnitudes =
        loop_reserve(x, SHAPE(problem->images, fixed(tiles[0]), fixed(tiles[1]), channels));
    /* Both ways give the same bits, so the threads may have a say. */
    if (transforms_late(d, problem, step) &&
        channels.constant / late_columns(d) >= 2 * (int64_t)d->target.threads)
        fill_by_panels(d, &filling, inputs, w, method);
    else
        fill_by_blocks(d, &filling, inputs, w, problem, method);
    Node *y = loop_close(&filling.loop);
    if (!problem->on_codes)
        y = repair_convolution(d, y, loop_close(&filling.check), padded, w);
    y = op_reshape(y, SHAPE(problem->images, expr_times(side, tiles[0]), expr_times(side, tiles[1]),
                            channels));
    for (int i = 0; i < 2; i++)
        y = op_slice(y, 1 + i, fixed(0), fixed(outputs[i]), 1);
    return op_move_axis(y, 3, 1);
}

Node *winograd_convolve(Decomposer *d, Node *x, Node *w, const Attributes *at, int short_steps) {
    Problem problem;
    if (!find_problem(d, x, w, at, &problem))
        return NULL;
    problem.short_steps = short_steps;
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

/* Zeros that fill the last tiles must not meet an infinity. */
static Node *first_pixels(Node *x, const int64_t *outputs, int64_t more) {
    for (int i = 0; i < 2; i++)
        x = op_slice(x, 2 + i, fixed(0), fixed(outputs[i] + more), 1);
    return x;
}

/* The first of the parts [blocks, C, taps, O] becomes the whole gradient, and the others zero. */
static Node *repair_correlation(Decomposer *d, const Node *old, Node *parts, Node *magnitudes,
                                Node *x, Node *dy) {
    Node *is_sound = are_ordinary(magnitudes, false);
    Decomposer direct = direct_decomposer(d);
    Loop repair = loop_open_repair(parts);
    Shape one = parts->type.shape;
    Expr none[MAX_RANK] = {0}, others[MAX_RANK] = {expr_plus(one.dim[0], -1)};
    one.dim[0] = fixed(1);
    Node *whole = op_reshape(op_move_axis(correlate(&direct, old, x, dy, &unpadded), 0, 3), one);
    loop_write(&repair, parts, op_pad(whole, none, others, (Scalar){0}));
    return loop_close_repair(&repair, is_sound);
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
    x = padded_to_tiles(d, x, window->before, tiles, method->inputs.from, step);
    dy = padded_to_tiles(d, dy, none, tiles, step, step);
    Node *patches = tiles_of(x, method->inputs.from, step), *outputs = tiles_of(dy, step, step);
    Blocks blocks = plan_blocks(d, problem.images, tiles, GRADIENT_BLOCK_TILES);
    Expr side = fixed(TAPS), channels = extent_of(x, 1);
    Node *memory = loop_reserve(
        x, SHAPE(fixed(blocks.count), channels, expr_mul(side, side), extent_of(dy, 1)));
    Node *magnitudes = loop_reserve(x, SHAPE(fixed(blocks.count), channels, extent_of(dy, 1)));
    Loop loop = loop_open(memory, fixed(blocks.count), true),
         check = loop_beside(&loop, magnitudes);
    Node *m = transform_tiles(pick_tiles(outputs, 2, &blocks, loop.iteration), method->factor);
    Multiplier b = multiplier_create(d, m, 1, channels, 0);
    Node *points = transform_tiles(pick_tiles(patches, 2, &blocks, loop.iteration), method->inputs);
    Node *results = transform_tiles(multiply(d, op_move_axis(points, 4, 1), &b), method->result);
    loop_write(&loop, op_transpose(op_select(memory, 0, loop.iteration), 0, 1), results);
    loop_write(&check, op_select(magnitudes, 0, loop.iteration), corners_magnitude(results, TAPS));
    Node *parts = loop_close(&loop);
    magnitudes = loop_close(&check);
    parts =
        repair_correlation(d, old, parts, magnitudes, first_pixels(x, problem.outputs, TAPS - 1),
                           first_pixels(dy, problem.outputs, 0));
    Node *total = op_reduce(OP_sum, parts, AXIS(0));
    return op_reshape(op_move_axis(blocks.count > 1 ? arranged(total, NULL) : total, 3, 1),
                      old->type.shape);
}
