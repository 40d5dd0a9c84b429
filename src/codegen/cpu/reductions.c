/* The loops of reductions, contractions and scans. */
#include "codegen/cpu/backend.h"

#include "base/integer.h"
#include "codegen/cpu/lanes.h"

/* Sums in flight along one row, to cover an addition's latency. */
enum { ROW_ACCUMULATORS = 4 };

/* Opens a loop for each of the variables, and returns how many. */
static int open_loops(Builder *b, Variables variables) {
    for (int id = 0; id < b->kernel->variable_count; id++)
        if (variables & VARIABLE(id))
            open_counted_loop(b, id, b->kernel->extents[id]);
    return __builtin_popcountll(variables);
}

/* Each tile of a block fetches its own share of the panel after this one, or else the rows of the
 * tile after next. */
static Value start_prefetch(Builder *b, const Accumulator *first) {
    const Kernel *kernel = b->kernel;
    const Schedule *schedule = b->cpu->schedule;
    const Access *access = &first->reduction->operands[!schedule->prefetches_rows]->access;
    Point start = first->point;
    for (int id = 0; id < kernel->variable_count; id++)
        start.values[id] = first->reduction->over & VARIABLE(id) ? fixed(0) : start.values[id];
    Expr offset = at_point(access->offset, &start),
         depth = kernel_count(kernel, first->reduction->over);
    offset = expr_sub(offset, expr_part(offset, VARIABLE(VARIABLE_LANE)));
    offset = expr_add(offset, expr_times(depth, schedule->prefetches_rows ? 2 * schedule->rows
                                                                          : kernel->panel_width));
    Value address = address_of(b, access->buffer, offset);
    Expr share =
        expr_times(expr_div(depth, fixed(schedule->depth_group)), schedule->prefetch_bytes);
    ValueType bytes = {IR_U8, .space = SPACE_GLOBAL, .read_only = true};
    return declare(b, fresh_variable(b, bytes, "a"),
                   ir_add(ir_cast(bytes, address), ir_operate(index_variable(b, VARIABLE_TILE),
                                                              IR_MUL, index_of(b, share))));
}

static void continue_prefetch(Builder *b, Value ahead, int steps) {
    int bytes = b->cpu->schedule->prefetch_bytes * steps;
    for (int at = 0; at < bytes; at += CACHE_LINE_BYTES)
        PERFORM(b, "prefetch", ANY_DTYPE, ir_plus(ahead, at));
    assign(b, ahead, ir_plus(ahead, bytes));
}

/* The product within a chunk, which the sums scale and add up, if there is one. */
static void multiply_chunks(Builder *b, const Accumulator *sums, int count) {
    Point *points = NEW_ARRAY(b->arena, Point, count);
    for (int i = 0; i < count; i++)
        points[i] = sums[i].point;
    FOR_EACH (formula, b->kernel->formulas)
        if ((*formula)->code_bits)
            dot_packed(b, *formula, points, count);
}

/* One step of the loops. `window`, if it is a variable, is written out. */
static void accumulate_together(Builder *b, const Accumulator *sums, int count, int window) {
    if (b->cpu->schedule->depth_group > 1 && dot_groups(b, sums, count, window))
        return;
    multiply_chunks(b, sums, count);
    int64_t taps = window == NO_AXIS ? 1 : b->kernel->extents[window].constant;
    bool by_rows = b->cpu->schedule->window_by_rows;
    for (int64_t at = 0; at < taps * count; at++) {
        Accumulator sum = sums[by_rows ? at / taps : at % count];
        if (window != NO_AXIS)
            sum.point.values[window] = fixed(by_rows ? at % taps : at / count);
        accumulate(b, sum.reduction, &sum.point, sum.total, false);
    }
}

/* All have the same variables, and each lane is a result of its own. */
static void reduce_together(Builder *b, Accumulator *sums, int count) {
    const Schedule *schedule = b->cpu->schedule;
    const Expr *extents = b->kernel->extents;
    Variables over = sums[0].reduction->over;
    int window = last_variable(over), steps = schedule->depth_unroll;
    if (over &&
        (schedule->depth_group > 1 || (schedule->unrolls_window && expr_is_fixed(extents[window]) &&
                                       extents[window].constant <= MAX_TILE_POINTS)))
        over &= ~VARIABLE(window);
    else
        window = NO_AXIS;
    Value ahead = schedule->prefetch_bytes ? start_prefetch(b, &sums[0]) : NULL;
    int stepping = last_variable(over);
    ensure(steps == 1 || stepping != NO_AXIS);
    int loops = open_loops(b, steps > 1 ? over & ~VARIABLE(stepping) : over);
    Expr first = {0};
    if (steps > 1) {
        Expr trips = expr_div(extents[stepping], fixed(steps));
        first = expr_times(expr_variable(b->pool, stepping, trips), steps);
        open_counted_loop(b, stepping, trips);
        loops++;
    }
    if (ahead)
        continue_prefetch(b, ahead, steps);
    for (int step = 0; step < steps; step++) {
        for (int i = 0; steps > 1 && i < count; i++)
            sums[i].point.values[stepping] = expr_plus(first, step);
        if (!step && dot_short_sums(b, sums, count, window, stepping))
            break;
        accumulate_together(b, sums, count, window);
    }
    close_scopes(b, loops);
    finish_dots(b);
}

static void accumulate_vector(Builder *b, Accumulator sum, int id, Expr start, Expr active) {
    sum.point.values[id] = expr_add(start, lane_variable(b));
    sum.point.active = active;
    accumulate(b, sum.reduction, &sum.point, sum.total, !expr_is(active, b->device->lanes));
}

/* What is left of a row after its whole groups of vectors. */
static void accumulate_tail(Builder *b, const Accumulator *sums, int id, Expr start) {
    Expr lanes = fixed(b->device->lanes), left = expr_sub(b->kernel->extents[id], start);
    if (expr_is_fixed(left)) {
        open_block(b, VARIABLE(VARIABLE_LANE));
        for (int64_t at = 0; at < left.constant; at += lanes.constant)
            accumulate_vector(b, *sums++, id, expr_plus(start, at),
                              fixed(min_int(left.constant - at, lanes.constant)));
    } else {
        Expr count = expr_ceil_div(left, lanes);
        Expr at = expr_mul(expr_variable(b->pool, id, count), lanes);
        open_counted_loop(b, id, count);
        b->scope->defines |= VARIABLE(VARIABLE_LANE);
        accumulate_vector(b, sums[0], id, expr_add(start, at), expr_min(expr_sub(left, at), lanes));
    }
    close_scopes(b, 1);
}

/* One result, with the lanes running along `id`. */
static Value reduce_across_lanes(Builder *b, const Formula *reduction, const Point *point, int id) {
    int64_t lanes = b->device->lanes;
    Expr extent = b->kernel->extents[id];
    int count = (int)min_int(max_int(ceil_div(expr_high(extent), lanes), 1),
                             ROW_ACCUMULATORS * 4 / dtype_info[reduction->dtype].bytes);
    Accumulator *sums = NEW_ARRAY(b->arena, Accumulator, count);
    for (int i = 0; i < count; i++)
        sums[i] = (Accumulator){reduction, *point, start_total(b, reduction, true)};
    int loops = open_loops(b, reduction->over & ~VARIABLE(id));
    Expr groups = expr_div(extent, fixed(count * lanes));
    if (!expr_is(groups, 0)) {
        open_counted_loop(b, id, groups);
        b->scope->defines |= VARIABLE(VARIABLE_LANE);
        Expr start = expr_times(expr_variable(b->pool, id, groups), count * lanes);
        for (int i = 0; i < count; i++)
            accumulate_vector(b, sums[i], id, expr_plus(start, i * lanes), fixed(lanes));
        close_scopes(b, 1);
    }
    Expr done = expr_times(groups, count * lanes);
    if (!expr_same(done, extent))
        accumulate_tail(b, sums, id, done);
    close_scopes(b, loops);
    for (int apart = 1; apart < count; apart *= 2)
        for (int i = 0; i + apart < count; i += 2 * apart)
            sums[i].total =
                combine(b, reduction->op, reduction->dtype, sums[i].total, sums[i + apart].total);
    return define(b, CALL_FOR(b, register_type(reduction->dtype, false),
                              string_format(b->arena, "fold_%s", op_info[reduction->op].name),
                              register_dtype(reduction->dtype), sums[0].total));
}

/* A term at a time. A scan stores the total after each. */
static Value reduce_in_order(Builder *b, const Formula *reduction, const Point *point,
                             const Access *running) {
    Value total = start_total(b, reduction, varies_by_lane(reduction, point));
    int loops = open_loops(b, reduction->over);
    accumulate(b, reduction, point, total, false);
    if (running)
        store_value(b, running, total, point);
    close_scopes(b, loops);
    return total;
}

Value reduce_alone(Builder *b, const Formula *reduction, const Point *point) {
    if (reduction->code_bits) {
        dot_packed(b, reduction, point, 1);
        return recall_formula(b, reduction, point);
    }
    bool vector = varies_by_lane(reduction, point);
    int id = vector ? NO_AXIS : lanes_of_reduction(b->pool, b->device, b->kernel, reduction);
    if (id != NO_AXIS)
        return reduce_across_lanes(b, reduction, point, id);
    return reduce_in_order(b, reduction, point, NULL);
}

static bool is_pending(const Builder *b, const Formula *formula, const Point *point) {
    return is_reduction(formula) && formula->over && !formula->code_bits &&
           varies_by_lane(formula, point) && !recall_formula(b, formula, point);
}

/* In memory, or the compiler would hold on to registers that the next pass needs. */
static void park(Builder *b, const Accumulator *sum) {
    Value parked = define(b, sum->total);
    PERFORM(b, "PARK", ANY_DTYPE, parked);
    remember_formula(b, sum->reduction, &sum->point, parked);
}

/* One loop along the depth, for as many of the products as it has registers for. */
static void reduce_in_pass(Builder *b, Variables over, const Point *points, int count) {
    const Schedule *schedule = b->cpu->schedule;
    int most = schedule->products_per_pass ? schedule->products_per_pass : INT32_MAX;
    LIST(Accumulator) sums = {0};
    for (int i = 0; i < count; i++) {
        int room = most;
        FOR_EACH (other, b->kernel->formulas) {
            if ((*other)->over != over || !is_pending(b, *other, &points[i]) || room-- <= 0)
                continue;
            Value total = start_total(b, *other, true);
            remember_formula(b, *other, &points[i], total);
            PUSH(b->arena, sums, (Accumulator){*other, points[i], total});
        }
    }
    ensure(sums.count);
    reduce_together(b, sums.items, sums.count);
    FOR_EACH (sum, sums)
        if (schedule->products_per_pass)
            park(b, sum);
}

void reduce_tile(Builder *b, const Point *points, int count) {
    FOR_EACH (first, b->kernel->formulas)
        for (int i = 0; i < count; i++)
            if (is_pending(b, *first, &points[i]))
                reduce_in_pass(b, (*first)->over, points + i, count - i);
}

void scan_point(Builder *b, const Store *store, const Point *point) {
    reduce_in_order(b, store->value, point, &store->access);
}
