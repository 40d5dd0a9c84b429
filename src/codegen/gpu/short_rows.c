/* Reductions of the short rows within a long one, such as the ranges of a token's groups after its
 * norm. The lanes that store a short row each bring the terms at their own elements. */
#include "codegen/gpu/backend.h"

#include "base/integer.h"

static bool reduces_short_rows(const Kernel *kernel, const Formula *formula, int axis) {
    return is_reduction(formula) && !gpu_is_shared(kernel, formula) &&
           !(formula->variables & (~kernel->axes | VARIABLE(axis))) &&
           __builtin_popcountll(formula->over) == 1 &&
           expr_same(kernel_count(kernel, formula->over), kernel->extents[axis]);
}

static void reduce_short_row(Builder *b, const Formula *reduction, const Point *points, int axis,
                             int lanes) {
    Total total = gpu_start_total(b, reduction);
    Point *terms = arena_copy(b->arena, points, (size_t)points->width, sizeof *points);
    for (int i = 0; i < points->width; i++)
        terms[i].values[innermost_of(reduction->over)] = points[i].values[axis];
    for (int i = 0; i < points->width; i++)
        accumulate(b, reduction, &terms[i], total.variable, false);
    gpu_fold(b, &total, 1, lanes, 1);
    remember_formula(b, reduction, points, total.variable);
}

/* A whole wave must come to each shuffle, so lanes past the end repeat earlier runs. */
bool gpu_store_short_rows(Builder *b, const Point *item, Variables trailing) {
    const Kernel *kernel = b->kernel;
    const GpuSchedule *schedule = b->gpu->schedule;
    int axis = innermost_of(trailing), size = schedule->group_size;
    int width = gpu_run_width(kernel, trailing, schedule->vector),
        wave = b->device->gpu->wave_width;
    int lanes = (int)(kernel->extents[axis].constant / width);
    bool has_any = false;
    FOR_EACH (formula, kernel->formulas)
        has_any |= reduces_short_rows(kernel, *formula, axis);
    if (!has_any || !is_short_row(kernel->extents[axis]) || lanes > wave || size < wave ||
        schedule->interleaved)
        return false;
    Expr runs = expr_div(kernel_count(kernel, trailing), fixed(width));
    gpu_open_active(b, NULL);
    Value first = gpu_open_loop(b, variable(b, IR_TYPE(INDEX), "first"), number(b, 0), size, runs,
                                kernel->formulas.count * width);
    Value run = let(b, IR_TYPE(INDEX), "run", ir_add(first, b->gpu->member));
    Value end = index_of(b, runs), exists = ir_operate(run, IR_LT, end);
    Expr index = gpu_define_index(b, axis, runs, ir_select(exists, run, ir_mod(run, lanes)));
    b->scope->defines |= trailing;
    const Point *points = gpu_place(b, item, trailing, index, width);
    FOR_EACH (formula, kernel->formulas)
        if (reduces_short_rows(kernel, *formula, axis))
            reduce_short_row(b, *formula, points, axis, lanes);
    open_if(b, 0, exists);
    gpu_store(b, points);
    close_scopes(b, 3);
    return true;
}
