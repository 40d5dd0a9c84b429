/* The default schedules for a CPU. */
#include "codegen/cpu/schedule.h"

#include "base/integer.h"
#include "codegen/cpu/lanes.h"
#include "lower/int8/integers.h"
#include "lower/register_tile.h"

#include <inttypes.h>
#include <math.h>

enum {
    TASK_CYCLES = 1000,  /* enough work to hide the decoding of a task's number */
    LONGEST_WINDOW = 11, /* taps that are worth writing out */
    LIKELY_DYNAMIC_EXTENT = 64,
    PREFETCH_DEPTH = 128, /* steps of a tile that take as long as a fetch from memory */
};

typedef struct {
    ExprPool *pool;
    const Device *device;
    int threads;
    const Kernel *kernel;
    const Setting *wanted;
    Schedule schedule;
} Planner;

static int knob(Planner *planner, Knob which, int usual) {
    return setting_take(planner->wanted, &planner->schedule.knobs, which, usual);
}

static int64_t likely(Expr extent) {
    return max_int(expr_hint(extent), min_int(expr_high(extent), LIKELY_DYNAMIC_EXTENT));
}

static void add_level(Schedule *schedule, LevelKind kind, int axis, Expr count) {
    ensure(schedule->level_count < MAX_LEVELS);
    schedule->levels[schedule->level_count++] = (Level){kind, axis, count};
}

static void add_axes(Planner *planner, Variables axes) {
    for (int axis = 0; axis < planner->kernel->variable_count; axis++)
        if (axes & VARIABLE(axis))
            add_level(&planner->schedule, LEVEL_AXIS, axis, planner->kernel->extents[axis]);
}

static void tile_lanes(Planner *planner, int axis, int vectors) {
    Schedule *schedule = &planner->schedule;
    schedule->lane_axis = axis;
    schedule->vectors = vectors;
    schedule->steps = schedule->steps_per_chunk = expr_ceil_div(
        planner->kernel->extents[axis], fixed((int64_t)vectors * planner->device->lanes));
}

/* The least that a count along a kernel's axes can be when it runs, which it does not if empty. */
static int64_t least_when_run(Expr count) {
    if (expr_term_count(count) != 1 || count.constant || expr_low(count))
        return expr_low(count);
    return expr_term(count, 0)->coefficient;
}

/* A second tile height doubles the code, so a little repeated work is preferred to it. */
static void tile_rows(Planner *planner, Variables axes, int most, double tolerated_waste) {
    enum { FEWEST_DYNAMIC_ROWS = 4 };
    Schedule *schedule = &planner->schedule;
    Expr count = kernel_count(planner->kernel, axes);
    int64_t rows = max_int(expr_hint(count), min_int(expr_high(count), FEWEST_DYNAMIC_ROWS));
    int64_t tiles = ceil_div(max_int(rows, 1), most);
    schedule->row_axes = axes;
    schedule->rows = (int)max_int(ceil_div(rows, tiles), 1);
    schedule->row_tiles = schedule->tiles_per_block = expr_ceil_div(count, fixed(schedule->rows));
    if (!expr_is_fixed(count))
        schedule->ending = least_when_run(count) >= schedule->rows ? ROWS_SHIFTED : ROWS_CLAMPED;
    else if ((double)(tiles * schedule->rows - rows) >
             (planner->kernel->overwrites ? 0 : tolerated_waste * (double)rows))
        schedule->ending = ROWS_MIXED;
}

/* A rough figure, which only decides how work is shared out. */
static Expr tile_cycles(const Planner *planner) {
    const Kernel *kernel = planner->kernel;
    const Schedule *schedule = &planner->schedule;
    Expr halves = fixed(4 * (int64_t)kernel->stores.count);
    FOR_EACH (item, kernel->formulas) {
        const Formula *formula = *item;
        bool slow = is_function(formula);
        if (formula->kind == FORMULA_LOAD && kernel->panel_width)
            continue;
        Variables inner = (formula->variables | formula->over) & ~kernel->axes;
        if (formula->code_bits) /* which stands for all the rest, at four products an instruction */
            return expr_ceil_div(expr_times(kernel_count(kernel, inner),
                                            (int64_t)schedule->rows * schedule->vectors),
                                 fixed(4));
        Expr trips = kernel_count(kernel, kernel->row_axes ? 0 : inner);
        trips = inner ? expr_ceil_div(trips, fixed(schedule->depth_group)) : trips;
        if (schedule->lane_axis == NO_AXIS && inner)
            trips = expr_ceil_div(trips, fixed(planner->device->lanes));
        halves = expr_add(halves, expr_times(trips, slow ? 16 : 1));
    }
    if (kernel->kind == KERNEL_SORT)
        halves = expr_times(kernel->length, 60);
    return expr_ceil_div(expr_times(halves, (int64_t)schedule->rows * schedule->vectors), fixed(2));
}

/* Inner levels become loops until a task has enough to do. */
static void form_tasks(Planner *planner, int most_levels) {
    Schedule *schedule = &planner->schedule;
    if (planner->threads > 1 && most_levels &&
        knob(planner, KNOB_THREAD_SPLIT, SPLIT_ROWS) == SPLIT_NONE)
        most_levels = 0;
    schedule->task_cycles = tile_cycles(planner);
    schedule->task_levels = schedule->level_count;
    while (schedule->task_levels > 0) {
        Expr count = schedule->levels[schedule->task_levels - 1].count;
        double merged = (double)likely(schedule->task_cycles) * (double)likely(count);
        if (schedule->task_levels <= most_levels && merged > 4 * TASK_CYCLES)
            break;
        schedule->task_cycles = expr_mul(schedule->task_cycles, count);
        schedule->task_levels--;
    }
    schedule->tasks = fixed(1);
    for (int i = 0; i < schedule->task_levels; i++)
        schedule->tasks = expr_mul(schedule->tasks, schedule->levels[i].count);
}

static double bytes_of(const Kernel *kernel, const Formula *load, Variables batch) {
    double spanned = kernel_trips(kernel, load->variables & ~batch);
    double held =
        (double)expr_hint(load->access.buffer->count) / fmax(kernel_trips(kernel, batch), 1);
    return fmin(spanned, held) * dtype_info[load->dtype].bytes;
}

static Expr even_blocks(Expr tiles, Expr most) {
    return expr_ceil_div(tiles, expr_ceil_div(tiles, most));
}

/* A block of rows stays in the second-level cache while the panels pass through it. Threads share
 * out whichever operand is larger, since each of them reads all of the other. */
static void block_rows(Planner *planner, double a_bytes, double b_bytes, bool b_is_far) {
    Schedule *schedule = &planner->schedule;
    double cache = (double)planner->device->l2_bytes;
    if (b_bytes <= cache / 8 &&
        !(b_is_far && a_bytes <= cache / 8)) { /* every panel stays, so rows need pass only once */
        schedule->tiles_per_block = fixed(1);
        return;
    }
    int64_t blocks = (int64_t)ceil(fmax(a_bytes, 1) / (cache / 2));
    if (a_bytes > b_bytes)
        blocks = ceil_div(blocks, planner->threads) * planner->threads;
    int64_t tiles = max_int(expr_hint(schedule->row_tiles), 1);
    Expr most = fixed(ceil_div(tiles, blocks));
    if (!expr_is_fixed(schedule->row_tiles) && blocks == 1)
        most = fixed((int64_t)ceil((double)tiles * cache / 2 / fmax(a_bytes, 1)));
    schedule->tiles_per_block = even_blocks(schedule->row_tiles, most);
}

static void order_levels(Planner *planner, Variables batch) {
    Schedule *schedule = &planner->schedule;
    int most = knob(planner, KNOB_ROW_BLOCK,
                    (int)min_int(expr_hint(schedule->tiles_per_block), INT32_MAX));
    if (setting_has(planner->wanted, KNOB_ROW_BLOCK))
        schedule->tiles_per_block = even_blocks(schedule->row_tiles, fixed(most));
    add_axes(planner, batch);
    if (planner->threads > 1 && knob(planner, KNOB_THREAD_SPLIT, SPLIT_ROWS) == SPLIT_COLUMNS) {
        schedule->steps_per_chunk = expr_ceil_div(schedule->steps, fixed(planner->threads));
        add_level(schedule, LEVEL_CHUNK, NO_AXIS, fixed(planner->threads));
    }
    add_level(schedule, LEVEL_BLOCK, NO_AXIS,
              expr_ceil_div(schedule->row_tiles, schedule->tiles_per_block));
    bool panels_first = knob(planner, KNOB_LOOP_ORDER, ORDER_PANELS) == ORDER_PANELS;
    if (panels_first)
        add_level(schedule, LEVEL_STEP, NO_AXIS, schedule->steps_per_chunk);
    add_level(schedule, LEVEL_TILE, NO_AXIS, schedule->tiles_per_block);
    if (!panels_first)
        add_level(schedule, LEVEL_STEP, NO_AXIS, schedule->steps_per_chunk);
}

/* Weights come from far away, so a block's tiles share the fetching of the next panel. Rows that
 * pass once come from far away too, in more streams than a processor follows. */
static void plan_prefetch(Planner *planner, const Formula *product, bool b_is_far) {
    const Kernel *kernel = planner->kernel;
    Schedule *schedule = &planner->schedule;
    const Formula *a = product->operands[0], *b = product->operands[1];
    int64_t tiles = max_int(expr_hint(schedule->tiles_per_block), 1);
    Expr stride;
    bool a_is_far = !expr_is(schedule->row_tiles, 1) && a->access.buffer->kind != BUFFER_LOCAL &&
                    bytes_of(kernel, a, 0) > (double)planner->device->l2_bytes * planner->threads &&
                    expr_stride(a->access.offset, last_variable(schedule->row_axes), &stride) &&
                    expr_same(stride, kernel_count(kernel, product->over));
    int choice = knob(planner, KNOB_PREFETCH,
                      tiles > 1 && b_is_far && !schedule->alternates ? PREFETCH_PANELS
                      : tiles == 1 && a_is_far                       ? PREFETCH_ROWS
                                                                     : PREFETCH_NONE);
    int group = schedule->depth_group;
    schedule->prefetches_rows = choice == PREFETCH_ROWS;
    if (choice == PREFETCH_ROWS)
        schedule->prefetch_bytes = schedule->rows * group * dtype_info[a->dtype].bytes;
    else if (choice == PREFETCH_PANELS)
        schedule->prefetch_bytes =
            (int)ceil_div((int64_t)kernel->panel_width * group * dtype_info[b->dtype].bytes, tiles);
}

static void schedule_packed(Planner *planner) {
    const Kernel *kernel = planner->kernel;
    Schedule *schedule = &planner->schedule;
    const Formula *product = NULL;
    int parts = 0;
    FOR_EACH (formula, kernel->formulas) {
        if ((*formula)->kind == FORMULA_PRODUCT) {
            product = *formula;
            parts++;
        }
    }
    ensure(product);
    const Formula *a = product->operands[0], *b = product->operands[1];
    int vectors = kernel->panel_width / planner->device->lanes;
    Variables others = kernel->axes & ~VARIABLE(kernel->column), batch = others & b->variables;
    tile_lanes(planner, kernel->column, vectors);
    Product all = {product->dtype, max_int(expr_hint(kernel_count(kernel, others & ~batch)), 1),
                   .parts = parts};
    int together = tile_parts_per_pass(planner->device, &all, vectors);
    int most_rows = tile_most_rows(planner->device, product->dtype, vectors * together);
    schedule->products_per_pass = together < parts ? together : 0;
    bool has_tail =
        !expr_is(expr_mod(kernel->extents[kernel->column], fixed(kernel->panel_width)), 0);
    tile_rows(planner, others & ~batch, knob(planner, KNOB_TILE_ROWS, most_rows),
              has_tail ? 0.06 : 0.015);
    Expr panel_stride = {0};
    int innermost = product->over ? last_variable(product->over) : 0;
    int side_by_side = product->short_steps ? 4 : b->dtype == I8 ? code_group(planner->device) : 2;
    if (b->dtype == I8 && planner->device->has_row_pairs &&
        expr_is(kernel->extents[innermost], ROW_PAIR_GROUP))
        side_by_side = ROW_PAIR_GROUP;
    if (product->over && expr_stride(b->access.offset, innermost, &panel_stride) &&
        expr_is(panel_stride, 1) && dtype_info[b->dtype].bytes < 4 &&
        expr_is(kernel->extents[innermost], side_by_side))
        schedule->depth_group = side_by_side;
    int group = schedule->depth_group;
    /* Pairs of codes take so many instructions that the loop's own would hold them up. */
    Variables steps = product->over & ~VARIABLE(innermost);
    if (group > 1 && a->dtype == I16 && steps &&
        expr_is(expr_mod(kernel->extents[last_variable(steps)], fixed(2)), 0))
        schedule->depth_unroll = 2;
    if (group > 1 && product->short_steps && steps &&
        expr_is(expr_mod(kernel->extents[last_variable(steps)], fixed(product->short_steps)), 0))
        schedule->depth_unroll = product->short_steps;
    bool b_is_dense = group > 1 || expr_is(panel_stride, kernel->panel_width);
    bool b_is_far = b_is_dense && bytes_of(kernel, b, 0) > (double)planner->device->l2_bytes / 2;
    block_rows(planner, bytes_of(kernel, a, batch), bytes_of(kernel, b, batch) * parts, b_is_far);
    order_levels(planner, batch);
    form_tasks(planner, MAX_LEVELS);
    if (kernel->region->kind == REGION_LOOP && !kernel->region->parallel &&
        expr_same(schedule->steps, schedule->steps_per_chunk) &&
        expr_is(expr_mod(schedule->steps, fixed(planner->threads)), 0))
        schedule->alternates = planner->threads;
    schedule->prefetches_epilogue =
        likely(kernel_count(kernel, product->over)) / group >= PREFETCH_DEPTH;
    plan_prefetch(planner, product,
                  parts == 1 && (b->access.buffer->kind == BUFFER_FROZEN || b_is_far));
}

/* A block of rows stays in the first-level cache. Decoding has one row, so none may be computed in
 * vain. */
static void schedule_grouped(Planner *planner) {
    enum { BLOCK_TILES = 8 };
    const Kernel *kernel = planner->kernel;
    Schedule *schedule = &planner->schedule;
    Variables rows = kernel->axes & ~VARIABLE(kernel->column);
    tile_lanes(planner, kernel->column, kernel->panel_width / planner->device->lanes);
    tile_rows(planner, rows,
              knob(planner, KNOB_TILE_ROWS, planner->device->vector_registers < 32 ? 4 : 6), 0);
    if (schedule->ending == ROWS_CLAMPED)
        schedule->ending = ROWS_SINGLY;
    schedule->tiles_per_block = expr_min(schedule->row_tiles, fixed(BLOCK_TILES));
    order_levels(planner, 0);
    form_tasks(planner, schedule->level_count - 1);
}

/* The first reduction that each lane does for itself. */
static const Formula *reduction_in_lanes(const Kernel *kernel, int axis) {
    FOR_EACH (formula, kernel->formulas)
        if (is_reduction(*formula) && (*formula)->over && ((*formula)->variables & VARIABLE(axis)))
            return *formula;
    return NULL;
}

/* An axis along which some load adjoins that does not along the lanes; or NO_AXIS. */
static int transposed_axis(const Planner *planner, int lane_axis) {
    enum { MOST_FORMULAS = 32 }; /* since each is written out for every row */
    const Kernel *kernel = planner->kernel;
    int lanes = planner->device->lanes;
    if (kernel->kind != KERNEL_MAP || kernel->row_axes || kernel->formulas.count > MOST_FORMULAS ||
        expr_high(kernel->extents[lane_axis]) < lanes)
        return NO_AXIS;
    FOR_EACH (formula, kernel->formulas) {
        const Access *load = &(*formula)->access;
        Expr stride;
        if (!load->buffer || load->buffer->dtype != F32 ||
            !expr_stride(load->offset, lane_axis, &stride) || expr_high(stride) <= 1)
            continue;
        for (int axis = 0; axis < kernel->variable_count; axis++) {
            Expr extent = kernel->extents[axis];
            if ((kernel->axes & VARIABLE(axis)) && expr_stride(load->offset, axis, &stride) &&
                expr_is(stride, 1) && least_when_run(extent) >= lanes &&
                (!kernel->overwrites || expr_is(expr_mod(extent, fixed(lanes)), 0)))
                return axis;
        }
    }
    return NO_AXIS;
}

/* The short axes along which one factor of a product stays the same, as a depthwise convolution's
 * taps do in its weight's gradient. */
static Variables sharing_axes(const Planner *planner, const Formula *product, int lane_axis) {
    const Kernel *kernel = planner->kernel;
    Variables axes = 0;
    for (int axis = kernel->variable_count - 1; product->kind == FORMULA_PRODUCT && axis >= 0;
         axis--)
        if ((kernel->axes & ~product->operands[1]->variables & VARIABLE(axis)) &&
            axis != lane_axis &&
            expr_high(kernel_count(kernel, axes | VARIABLE(axis))) <=
                tile_most_rows(planner->device, product->dtype, 1))
            axes |= VARIABLE(axis);
    return axes;
}

/* With few registers, enough sums fit only if each takes all its taps before the next begins. A
 * long window does not fit even so, but its spills cost less than too few sums would. */
static void tile_windows(Planner *planner, const Formula *reduction, int axis, int row, int rows) {
    enum { ENOUGH_SUMS = 8 };
    Schedule *schedule = &planner->schedule;
    Expr taps = planner->kernel->extents[last_variable(reduction->over)];
    schedule->unrolls_window = expr_is_fixed(taps);
    if (schedule->unrolls_window && rows < ENOUGH_SUMS && dtype_info[reduction->dtype].bytes == 4) {
        rows = ENOUGH_SUMS;
        schedule->window_by_rows = rows + 2 * taps.constant < planner->device->vector_registers;
    }
    tile_lanes(planner, axis, 1);
    tile_rows(planner, VARIABLE(row), knob(planner, KNOB_TILE_ROWS, rows), 0.1);
}

/* Rows that each look up their own terms share no loads, while a row's vectors share its lookups.
 */
static bool looks_up_terms(const Kernel *kernel, const Formula *reduction) {
    FOR_EACH (formula, kernel->formulas)
        if ((*formula)->kind == FORMULA_CHECK && ((*formula)->variables & reduction->over))
            return true;
    return false;
}

/* Of a map without reductions: several, if they can go through a long function together, and it
 * has enough elements to repay the longer code. */
static int vectors_in_flight(const Kernel *kernel, int axis) {
    enum { FEWEST_ELEMENTS = 1024, TOGETHER = 4 };
    if (kernel->kind != KERNEL_MAP || kernel_trips(kernel, kernel->axes) < FEWEST_ELEMENTS)
        return 1;
    FOR_EACH (formula, kernel->formulas)
        if (is_long_function(*formula) && ((*formula)->variables & VARIABLE(axis)))
            return TOGETHER;
    return 1;
}

/* A reduction needs several sums in flight: those of neighbouring windows, or else more vectors.
 * So does a long function. */
static void tile_map(Planner *planner, int axis) {
    const Kernel *kernel = planner->kernel;
    const Formula *reduction = kernel->kind == KERNEL_MAP ? reduction_in_lanes(kernel, axis) : NULL;
    int in_flight = reduction
                        ? planner->device->vector_registers / dtype_info[reduction->dtype].bytes
                        : vectors_in_flight(kernel, axis);
    int row = last_variable(kernel->axes & ~VARIABLE(axis));
    Variables sharing = reduction ? sharing_axes(planner, reduction, axis) : 0;
    if (sharing && kernel_trips(kernel, reduction->over) > LONGEST_WINDOW * LONGEST_WINDOW) {
        tile_lanes(planner, axis, 1);
        tile_rows(planner, sharing, MAX_TILE_POINTS, 0);
        return;
    }
    int transposed = reduction ? NO_AXIS : transposed_axis(planner, axis);
    if (transposed != NO_AXIS) {
        Schedule *schedule = &planner->schedule;
        schedule->transposes = true;
        schedule->rows = planner->device->lanes;
        schedule->row_axes = VARIABLE(transposed);
        schedule->row_tiles = schedule->tiles_per_block =
            expr_ceil_div(kernel_count(kernel, schedule->row_axes), fixed(schedule->rows));
        tile_lanes(planner, axis, 1);
        return;
    }
    if (reduction && row != NO_AXIS && !looks_up_terms(kernel, reduction) &&
        expr_high(kernel->extents[last_variable(reduction->over)]) <= LONGEST_WINDOW) {
        tile_windows(planner, reduction, axis, row, in_flight);
        planner->schedule.prefetches_windows = true;
        return;
    }
    int64_t vectors = ceil_div(likely(kernel->extents[axis]), planner->device->lanes);
    vectors = max_int(min_int(min_int(vectors, in_flight), 4), 1);
    tile_lanes(planner, axis, knob(planner, KNOB_TILE_VECTORS, (int)vectors));
}

/* The axis along which a packed product's windows overlap, if its panel is a single vector of
 * floats and its taps are innermost; or NO_AXIS. */
static int sliding_axis(const Planner *planner) {
    const Kernel *kernel = planner->kernel;
    const Formula *product = reduction_in_lanes(kernel, kernel->column);
    if (kernel->panel_width != planner->device->lanes || !product ||
        product->operands[0]->dtype != F32 || product->operands[1]->dtype != F32)
        return NO_AXIS;
    int tap = last_variable(product->over),
        row = last_variable(kernel->axes & ~product->operands[1]->variables);
    Expr offset = product->operands[0]->access.offset, taps = kernel->extents[tap], by_tap, by_row;
    bool slides = row != NO_AXIS && expr_is_fixed(taps) && taps.constant <= LONGEST_WINDOW &&
                  expr_stride(offset, tap, &by_tap) && expr_stride(offset, row, &by_row) &&
                  expr_is_fixed(by_tap) && expr_is_fixed(by_row) && by_tap.constant > 1 &&
                  by_row.constant > 0 && by_row.constant % by_tap.constant == 0 &&
                  by_row.constant / by_tap.constant < taps.constant;
    return slides ? row : NO_AXIS;
}

/* The groups go inside the pixels, as they lie in memory. */
static void schedule_sliding(Planner *planner, int row) {
    const Kernel *kernel = planner->kernel;
    Schedule *schedule = &planner->schedule;
    Variables outer = kernel->axes & (VARIABLE(row) - 1);
    tile_windows(planner, reduction_in_lanes(kernel, kernel->column), kernel->column, row,
                 (int)max_int(planner->device->vector_registers / 4, 1));
    add_axes(planner, outer);
    add_level(schedule, LEVEL_TILE, NO_AXIS, schedule->row_tiles);
    add_axes(planner, kernel->axes & ~outer & ~VARIABLE(row) & ~VARIABLE(kernel->column));
    add_level(schedule, LEVEL_STEP, NO_AXIS, schedule->steps);
    form_tasks(planner, MAX_LEVELS);
}

static void schedule_map(Planner *planner) {
    const Kernel *kernel = planner->kernel;
    Schedule *schedule = &planner->schedule;
    int axis = lanes_of_kernel(planner->pool, planner->device, kernel);
    if (axis != NO_AXIS)
        tile_map(planner, axis);
    add_axes(planner, kernel->axes & ~schedule->row_axes & ~(axis == NO_AXIS ? 0 : VARIABLE(axis)));
    if (schedule->row_axes)
        add_level(schedule, LEVEL_TILE, NO_AXIS, schedule->row_tiles);
    int64_t most_steps =
        ceil_div(2 * (int64_t)TASK_CYCLES, max_int(likely(tile_cycles(planner)), 1));
    if (axis != NO_AXIS && !kernel->row_axes && expr_high(schedule->steps) > most_steps) {
        Expr chunks = expr_ceil_div(schedule->steps, fixed(most_steps));
        schedule->steps_per_chunk = expr_ceil_div(schedule->steps, chunks);
        if (!expr_is_fixed(chunks))
            schedule->steps_per_chunk = expr_min(schedule->steps, fixed(most_steps));
        add_level(schedule, LEVEL_CHUNK, NO_AXIS, chunks);
    }
    if (axis != NO_AXIS)
        add_level(schedule, LEVEL_STEP, NO_AXIS, schedule->steps_per_chunk);
    form_tasks(planner, kernel->ordered    ? 0
                        : kernel->row_axes ? __builtin_popcountll(kernel->row_axes)
                                           : MAX_LEVELS);
}

Schedule schedule_create(ExprPool *pool, const Device *device, int threads, const Kernel *kernel,
                         const Setting *wanted) {
    Planner planner = {
        pool,
        device,
        threads,
        kernel,
        wanted,
        {.lane_axis = NO_AXIS, .vectors = 1, .rows = 1, .depth_group = 1, .depth_unroll = 1}};
    planner.schedule.streamed_bytes = device->l2_bytes * max_int(16, 4 * (int64_t)threads);
    int sliding = kernel->panel_width ? sliding_axis(&planner) : NO_AXIS;
    if (kernel->kind == KERNEL_ATTENTION)
        schedule_attention(device, kernel, &planner.schedule);
    else if (kernel->subject->op == OP_contract_groups && kernel->panel_width)
        schedule_grouped(&planner);
    else if (sliding != NO_AXIS)
        schedule_sliding(&planner, sliding);
    else if (kernel->panel_width)
        schedule_packed(&planner);
    else
        schedule_map(&planner);
    return planner.schedule;
}

double schedule_cost(const Device *device, const Kernel *kernel, const Schedule *schedule) {
    int sums = 0;
    FOR_EACH (formula, kernel->formulas)
        sums += (is_reduction(*formula) && !(*formula)->code_bits) * schedule->vectors;
    sums = schedule->products_per_pass ? schedule->products_per_pass * schedule->vectors : sums;
    if (!sums || !schedule->row_axes)
        return 1;
    if (sums * (schedule->rows + 1) >= device->vector_registers)
        return INFINITY;
    double tiles = (double)expr_hint(schedule->row_tiles), rows = schedule->rows;
    rows = schedule->ending == ROWS_MIXED ? kernel_trips(kernel, schedule->row_axes) / tiles : rows;
    return tiles * tile_step_cycles(rows, sums, 0);
}

char *schedule_describe(Arena *arena, const Device *device, const Schedule *schedule) {
    Text text = text_start(arena);
    text_add(&text, "tile %dx%d", schedule->rows,
             schedule->lane_axis == NO_AXIS ? 1 : schedule->vectors * device->lanes);
    for (int i = 0; i < schedule->level_count; i++)
        if (schedule->levels[i].kind == LEVEL_BLOCK && !expr_is(schedule->tiles_per_block, 1))
            text_add(&text, ", blocks of %" PRId64, expr_hint(schedule->tiles_per_block));
    int64_t tasks = expr_hint(schedule->tasks);
    text_add(&text, ", %" PRId64 " task%s", tasks, tasks == 1 ? "" : "s");
    return text.chars;
}
