/* The loops of reductions, contractions and scans. */
#include "codegen/coder.h"

#include "base/integer.h"
#include "codegen/lanes.h"

/* Sums in flight along one row, to cover an addition's latency. */
enum { ROW_ACCUMULATORS = 4 };

static Value start_total(Coder *coder, const Formula *reduction, bool vector) {
    Value identity = constant_value(coder, reduction->dtype, reduction_identity(reduction));
    if (!vector)
        return define(coder, reduction->dtype, false, "%s", identity.name);
    return define(coder, reduction->dtype, true, "splat_%s(%s)", register_type(reduction->dtype),
                  identity.name);
}

/* Codes that meet floats. */
static Value widen_operand(Coder *coder, DType from, DType to, Value x) {
    if (register_dtype(from) == to)
        return x;
    const char *vector = as_vector(coder, from, x).name;
    Value wide = define_once(coder, to, string_format(coder->arena, "CONVERT(%s, vf32)", vector));
    return x.vector ? wide : define(coder, to, false, "%s[0]", wide.name);
}

/* If the lanes will be folded together, those past the end must count for nothing. */
static void accumulate(Coder *coder, const Accumulator *sum, bool folded) {
    const Formula *reduction = sum->reduction;
    DType dtype = reduction->dtype;
    const char *total = sum->total.name;
    bool masked = folded && !expr_is(sum->point.active, coder->device->lanes);
    Value term = value_of(coder, reduction->operands[0], &sum->point), next;
    if (reduction->kind == FORMULA_PRODUCT) {
        Value factor = value_of(coder, reduction->operands[1], &sum->point);
        DType first = reduction->operands[0]->dtype, second = reduction->operands[1]->dtype;
        term = widen_operand(coder, first, dtype, term);
        factor = widen_operand(coder, second, dtype, factor);
        if (sum->total.vector && (dtype == F32 || (first == U8 && second == I8)) && !masked) {
            const char *a = as_vector(coder, dtype, term).name;
            const char *b = as_vector(coder, dtype, factor).name;
            emit(coder, "%s = vfma_%s(%s, %s, %s);", total, register_type(dtype), a, b, total);
            return;
        }
        term = combine(coder, OP_mul, dtype, term, factor);
    }
    next = combine(coder, reduction->op, dtype, sum->total, term);
    if (masked)
        emit(coder, "%s = select_%s(first_lanes(%s), %s, %s);", total, register_type(dtype),
             spell(coder, sum->point.active), next.name, total);
    else
        emit(coder, "%s = %s;", total, next.name);
}

/* Opens a loop for each of the variables, and returns how many. */
static int open_loops(Coder *coder, Variables variables) {
    for (int id = 0; id < coder->kernel->variable_count; id++)
        if (variables & VARIABLE(id))
            scope_open_loop(coder, id, coder->kernel->extents[id]);
    return __builtin_popcountll(variables);
}

static void close_scopes(Coder *coder, int count) {
    for (int i = 0; i < count; i++)
        scope_close(coder);
}

/* Each tile of a block fetches its own share of the panel after this one, or else the rows of the
 * tile after next. */
static const char *start_prefetch(Coder *coder, const Accumulator *first) {
    const Kernel *kernel = coder->kernel;
    const Schedule *schedule = coder->schedule;
    const Access *access = &first->reduction->operands[!schedule->prefetches_rows]->access;
    Point start = first->point;
    for (int id = 0; id < kernel->variable_count; id++)
        start.values[id] = first->reduction->over & VARIABLE(id) ? fixed(0) : start.values[id];
    Expr offset = at_point(access->offset, &start),
         depth = kernel_count(kernel, first->reduction->over);
    offset = expr_sub(offset, expr_part(offset, VARIABLE(VARIABLE_LANE)));
    offset = expr_add(offset, expr_times(depth, schedule->prefetches_rows ? 2 * schedule->rows
                                                                          : kernel->panel_width));
    const char *address = address_of(coder, access->buffer, offset);
    const char *ahead = fresh_name(coder, 'a');
    emit(coder, "const char *%s = (const char *)(%s) + i%d * (%s);", ahead, address, VARIABLE_TILE,
         spell(coder, expr_times(expr_div(depth, fixed(schedule->depth_group)),
                                 schedule->prefetch_bytes)));
    return ahead;
}

static void continue_prefetch(Coder *coder, const char *ahead, int steps) {
    int bytes = coder->schedule->prefetch_bytes * steps;
    for (int at = 0; at < bytes; at += CACHE_LINE_BYTES)
        emit(coder, "prefetch(%s + %d);", ahead, at);
    emit(coder, "%s += %d;", ahead, bytes);
}

/* One step of the loops. `window`, if it is a variable, is written out. */
static void accumulate_together(Coder *coder, const Accumulator *sums, int count, int window) {
    if (coder->schedule->depth_group > 1 && dot_groups(coder, sums, count, window))
        return;
    int64_t taps = window == NO_AXIS ? 1 : coder->kernel->extents[window].constant;
    bool by_rows = coder->schedule->window_by_rows;
    for (int64_t at = 0; at < taps * count; at++) {
        Accumulator sum = sums[by_rows ? at / taps : at % count];
        if (window != NO_AXIS)
            sum.point.values[window] = fixed(by_rows ? at % taps : at / count);
        accumulate(coder, &sum, false);
    }
}

/* All have the same variables, and each lane is a result of its own. */
static void reduce_together(Coder *coder, Accumulator *sums, int count) {
    const Schedule *schedule = coder->schedule;
    const Expr *extents = coder->kernel->extents;
    Variables over = sums[0].reduction->over;
    int window = last_variable(over), steps = schedule->steps_per_turn;
    if (over &&
        (schedule->depth_group > 1 || (schedule->unrolls_window && expr_is_fixed(extents[window]) &&
                                       extents[window].constant <= MAX_TILE_POINTS)))
        over &= ~VARIABLE(window);
    else
        window = NO_AXIS;
    const char *ahead = schedule->prefetch_bytes ? start_prefetch(coder, &sums[0]) : NULL;
    int stepping = last_variable(over);
    ensure(steps == 1 || stepping != NO_AXIS);
    int loops = open_loops(coder, steps > 1 ? over & ~VARIABLE(stepping) : over);
    Expr first = {0};
    if (steps > 1) {
        Expr turns = expr_div(extents[stepping], fixed(steps));
        first = expr_times(expr_variable(coder->pool, stepping, turns), steps);
        scope_open_loop(coder, stepping, turns);
        loops++;
    }
    if (ahead)
        continue_prefetch(coder, ahead, steps);
    for (int step = 0; step < steps; step++) {
        for (int i = 0; steps > 1 && i < count; i++)
            sums[i].point.values[stepping] = expr_plus(first, step);
        accumulate_together(coder, sums, count, window);
    }
    close_scopes(coder, loops);
}

static void accumulate_vector(Coder *coder, Accumulator sum, int variable, Expr start,
                              Expr active) {
    sum.point.values[variable] = expr_add(start, lane_variable(coder));
    sum.point.active = active;
    accumulate(coder, &sum, true);
}

/* What is left of a row after its whole groups of vectors. */
static void accumulate_tail(Coder *coder, const Accumulator *sums, int variable, Expr start) {
    Expr lanes = fixed(coder->device->lanes),
         left = expr_sub(coder->kernel->extents[variable], start);
    if (expr_is_fixed(left)) {
        scope_open(coder, VARIABLE(VARIABLE_LANE), "{");
        for (int64_t at = 0; at < left.constant; at += lanes.constant)
            accumulate_vector(coder, *sums++, variable, expr_plus(start, at),
                              fixed(min_int(left.constant - at, lanes.constant)));
    } else {
        Expr count = expr_ceil_div(left, lanes);
        Expr at = expr_mul(expr_variable(coder->pool, variable, count), lanes);
        scope_open_loop(coder, variable, count);
        coder->scope->defines |= VARIABLE(VARIABLE_LANE);
        accumulate_vector(coder, sums[0], variable, expr_add(start, at),
                          expr_min(expr_sub(left, at), lanes));
    }
    scope_close(coder);
}

/* One result, with the lanes running along `variable`. */
static Value reduce_across_lanes(Coder *coder, const Formula *reduction, const Point *point,
                                 int variable) {
    int64_t lanes = coder->device->lanes;
    Expr extent = coder->kernel->extents[variable];
    int count = (int)min_int(max_int(ceil_div(expr_high(extent), lanes), 1),
                             ROW_ACCUMULATORS * 4 / dtype_info[reduction->dtype].bytes);
    Accumulator *sums = NEW_ARRAY(coder->arena, Accumulator, count);
    for (int i = 0; i < count; i++)
        sums[i] = (Accumulator){reduction, *point, start_total(coder, reduction, true)};
    int loops = open_loops(coder, reduction->over & ~VARIABLE(variable));
    Expr groups = expr_div(extent, fixed(count * lanes));
    if (!expr_is(groups, 0)) {
        scope_open_loop(coder, variable, groups);
        coder->scope->defines |= VARIABLE(VARIABLE_LANE);
        Expr start = expr_times(expr_variable(coder->pool, variable, groups), count * lanes);
        for (int i = 0; i < count; i++)
            accumulate_vector(coder, sums[i], variable, expr_plus(start, i * lanes), fixed(lanes));
        scope_close(coder);
    }
    Expr done = expr_times(groups, count * lanes);
    if (!expr_same(done, extent))
        accumulate_tail(coder, sums, variable, done);
    close_scopes(coder, loops);
    for (int apart = 1; apart < count; apart *= 2)
        for (int i = 0; i + apart < count; i += 2 * apart)
            sums[i].total = combine(coder, reduction->op, reduction->dtype, sums[i].total,
                                    sums[i + apart].total);
    return define(coder, reduction->dtype, false, "fold_%s_%s(%s)", op_info[reduction->op].name,
                  register_type(reduction->dtype), sums[0].total.name);
}

Value reduce_alone(Coder *coder, const Formula *reduction, const Point *point) {
    bool vector = varies_by_lane(reduction, point);
    int variable =
        vector ? NO_AXIS : lanes_of_reduction(coder->pool, coder->device, coder->kernel, reduction);
    if (variable != NO_AXIS)
        return reduce_across_lanes(coder, reduction, point, variable);
    Accumulator sum = {reduction, *point, start_total(coder, reduction, vector)};
    int loops = open_loops(coder, reduction->over);
    accumulate(coder, &sum, false);
    close_scopes(coder, loops);
    return sum.total;
}

static bool is_pending(const Coder *coder, const Formula *formula, const Point *point) {
    return is_reduction(formula) && formula->over && varies_by_lane(formula, point) &&
           !recall_formula(coder, formula, point);
}

/* In memory, or the compiler would hold on to registers that the next pass needs. */
static void park(Coder *coder, const Accumulator *sum) {
    Value parked = define(coder, sum->reduction->dtype, true, "%s", sum->total.name);
    emit(coder, "PARK(%s);", parked.name);
    remember_formula(coder, sum->reduction, &sum->point, parked);
}

/* One loop along the depth, for as many of the points as it has registers for. */
static void reduce_in_pass(Coder *coder, Variables over, const Point *points, int count) {
    const Schedule *schedule = coder->schedule;
    int most = schedule->products_per_pass ? schedule->products_per_pass : INT32_MAX;
    LIST(Accumulator) sums = {0};
    for (int i = 0; i < count; i++) {
        int room = most;
        FOR_EACH (other, coder->kernel->formulas) {
            if ((*other)->over != over || !is_pending(coder, *other, &points[i]) || room-- <= 0)
                continue;
            Value total = start_total(coder, *other, true);
            remember_formula(coder, *other, &points[i], total);
            PUSH(coder->arena, sums, (Accumulator){*other, points[i], total});
        }
        if (schedule->sums_per_pass && sums.count >= schedule->sums_per_pass)
            break;
    }
    ensure(sums.count);
    reduce_together(coder, sums.items, sums.count);
    FOR_EACH (sum, sums)
        if (schedule->products_per_pass)
            park(coder, sum);
}

void reduce_tile(Coder *coder, const Point *points, int count) {
    FOR_EACH (first, coder->kernel->formulas)
        for (int i = 0; i < count; i++)
            if (is_pending(coder, *first, &points[i]))
                reduce_in_pass(coder, (*first)->over, points + i, count - i);
}

void scan_point(Coder *coder, const Store *store, const Point *point) {
    const Formula *running = store->value;
    Accumulator sum = {running, *point,
                       start_total(coder, running, varies_by_lane(running, point))};
    int loops = open_loops(coder, running->over);
    accumulate(coder, &sum, false);
    store_value(coder, &store->access, sum.total, point);
    close_scopes(coder, loops);
}
