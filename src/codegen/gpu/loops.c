/* Indices, and the loops that count them. */
#include "codegen/gpu/backend.h"

#include "base/integer.h"

/* A loop is written out if that takes no more statements than this. */
enum { MOST_UNROLLED = 320, PARTLY_UNROLLED = 4 };

Expr gpu_define_index(Builder *b, int id, Expr extent, Value value) {
    declare(b, index_variable(b, id), value);
    require_index_range(b, extent);
    b->scope->defines |= VARIABLE(id);
    return expr_variable(b->pool, id, extent);
}

Value gpu_is_below(Builder *b, int id, Expr extent) {
    return ir_operate(index_variable(b, id), IR_LT, index_of(b, extent));
}

const Point *gpu_place(Builder *b, const Point *outer, Variables set, Expr number, int width) {
    int before = outer ? outer->width : 1, count = before * width;
    ensure(before == 1 || width == 1);
    Point *points = NEW_ARRAY(b->arena, Point, count);
    for (int i = 0; i < count; i++) {
        if (outer)
            points[i] = outer[i % before];
        points[i].place = i;
        points[i].width = count;
    }
    for (; set; width = 1) {
        int id = innermost_of(set);
        set &= ~VARIABLE(id);
        Expr runs = expr_div(b->kernel->extents[id], fixed(width));
        runs = expr_is(runs, 0) ? fixed(1) : runs;
        Expr first = expr_times(set ? expr_mod(number, runs) : number, width);
        for (int i = 0; i < count; i++)
            points[i].values[id] = expr_plus(first, i % width);
        number = expr_div(number, runs);
    }
    return points;
}

const Point *gpu_alone(Builder *b, const Point *point) {
    Point *copy = arena_copy(b->arena, point, 1, sizeof *point);
    copy->place = 0;
    copy->width = 1;
    return copy;
}

Value gpu_open_loop(Builder *b, Value counter, Value start, int64_t stride, Expr count,
                    int statements) {
    Value end = index_of(b, count);
    int64_t trips = ceil_div(min_int(expr_high(count), INT32_MAX), stride);
    if (trips > 1 && (!expr_is_fixed(count) || trips * statements > MOST_UNROLLED)) {
        bool partly = statements * PARTLY_UNROLLED <= MOST_UNROLLED / 2;
        return open_loop(b, counter, start, end, stride, partly ? UNROLL_BY_4 : UNROLL_NEVER);
    }
    declare(b, counter, ir_scale_add(gpu_open_unrolled(b, "trip", (int)trips), stride, start));
    if (!expr_is(count, trips * stride))
        skip_from(b, counter, end);
    return counter;
}

const Point *gpu_open_runs(Builder *b, const Point *outer, Variables set, int width, Value start,
                           int64_t stride) {
    int id = set ? innermost_of(set) : GPU_DEPTH, statements = 1;
    FOR_EACH (formula, b->kernel->formulas)
        statements += ((*formula)->variables & set) != 0;
    Expr count = expr_div(kernel_count(b->kernel, set), fixed(width));
    gpu_open_loop(b, index_variable(b, id), start, stride, count,
                  statements * width * outer->width);
    b->scope->defines |= set;
    return gpu_place(b, outer, set, expr_variable(b->pool, id, count), width);
}

Value gpu_open_unrolled(Builder *b, const char *counter, int count) {
    return open_loop(b, variable(b, IR_TYPE(I32), counter), number(b, 0), number(b, count), 1,
                     UNROLL_FULLY);
}

Value gpu_let(Builder *b, const char *name, Value value) {
    return let(b, IR_TYPE(I32), name, value);
}

void gpu_barrier(Builder *b) {
    b->gpu->has_barrier = true;
    add_statement(b, (Statement){.kind = STATEMENT_BARRIER});
}
