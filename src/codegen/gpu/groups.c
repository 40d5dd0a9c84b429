/* Builds a map whose items go to groups of threads. An item is a run of results, or a row of them.
 * A group first does the item's reductions together, and then its stores. */
#include "codegen/gpu/backend.h"

#include "base/integer.h"

const Point *gpu_deal(Builder *b, Variables items, int width) {
    GpuBuilder *gpu = b->gpu;
    const GpuSchedule *schedule = gpu->schedule;
    int size = schedule->group_size, groups = schedule->threads / size, splits = schedule->splits;
    Expr count = expr_div(kernel_count(b->kernel, items), fixed(width));
    gpu->blocks = expr_times(expr_ceil_div(count, fixed(groups)), splits);
    if (splits > 1)
        gpu_define_index(b, GPU_SPLIT, fixed(splits), ir_mod(gpu->block, splits));
    bool interleaved = schedule->interleaved;
    gpu->group =
        gpu_let(b, "group", interleaved ? ir_mod(gpu->thread, groups) : ir_div(gpu->thread, size));
    gpu->member =
        gpu_let(b, "member", interleaved ? ir_div(gpu->thread, groups) : ir_mod(gpu->thread, size));
    Value block = ir_cast(IR_TYPE(INDEX), ir_div(gpu->block, splits));
    Expr item = gpu_define_index(b, GPU_ITEM, count, ir_scale_add(block, groups, gpu->group));
    bool is_even = expr_is(expr_mod(count, fixed(groups)), 0);
    gpu->active = gpu_let(b, "active", is_even ? number(b, 1) : gpu_is_below(b, GPU_ITEM, count));
    return gpu_place(b, NULL, items, item, width);
}

/* For a transposition. Neighbouring threads take a patch of two axes, so that both their loads and
 * their stores use whole sectors of memory. */
static const Point *deal_patches(Builder *b, int axis, int width) {
    enum { PATCH_ROWS = 8, PATCH_COLUMNS = 16 };
    GpuBuilder *gpu = b->gpu;
    const Kernel *kernel = b->kernel;
    Variables inner = VARIABLE(innermost_of(kernel->axes));
    Variables others = kernel->axes & ~inner & ~VARIABLE(axis);
    int across = PATCH_COLUMNS / width, threads = gpu->schedule->threads;
    Expr columns = expr_div(kernel_count(kernel, inner), fixed(width)),
         rows = kernel->extents[axis];
    Expr wide = expr_ceil_div(columns, fixed(across)),
         tall = expr_ceil_div(rows, fixed(PATCH_ROWS));
    Expr count = kernel_count(kernel, others);
    Expr all = expr_times(expr_mul(expr_mul(wide, tall), count), (int64_t)across * PATCH_ROWS);
    gpu->blocks = expr_ceil_div(all, fixed(threads));
    gpu_define_index(b, GPU_DEPTH, all,
                     ir_scale_add(ir_cast(IR_TYPE(INDEX), gpu->block), threads, gpu->thread));
    Value at = index_variable(b, GPU_DEPTH), x = index_of(b, wide), y = index_of(b, tall);
    Value patch = let(b, IR_TYPE(INDEX), "patch", ir_div(at, (int64_t)across * PATCH_ROWS));
    Value band = ir_operate(patch, IR_DIV, x);
    Expr column =
        gpu_define_index(b, GPU_COLUMN, columns,
                         ir_scale_add(ir_operate(patch, IR_MOD, x), across, ir_mod(at, across)));
    Expr row = gpu_define_index(b, GPU_ROW, rows,
                                ir_scale_add(ir_operate(band, IR_MOD, y), PATCH_ROWS,
                                             ir_mod(ir_div(at, across), PATCH_ROWS)));
    Expr item = gpu_define_index(b, GPU_ITEM, count, ir_operate(band, IR_DIV, y));
    Value is_inside =
        ir_operate(gpu_is_below(b, GPU_COLUMN, columns), IR_AND, gpu_is_below(b, GPU_ROW, rows));
    gpu->active =
        gpu_let(b, "active", ir_operate(is_inside, IR_AND, gpu_is_below(b, GPU_ITEM, count)));
    const Point *line = gpu_place(b, gpu_place(b, NULL, others, item, 1), VARIABLE(axis), row, 1);
    return gpu_place(b, line, inner, column, width);
}

/* Nothing is hoisted out of it, since an idle group's item does not exist. */
void gpu_open_active(Builder *b, Value condition) {
    open_if(b, VARIABLE(GPU_ITEM) | VARIABLE(GPU_ROW) | VARIABLE(GPU_COLUMN),
            condition ? ir_operate(b->gpu->active, IR_AND, condition) : b->gpu->active);
}

typedef struct {
    const Formula *reduction;
    int place;
} Source;

/* The group's threads stride along the set, and so do the blocks that share it. */
static const Point *open_strided(Builder *b, const Point *item, Variables set) {
    const GpuSchedule *schedule = b->gpu->schedule;
    bool runs_here = item->width == 1 && !schedule->interleaved;
    int width = runs_here ? gpu_run_width(b->kernel, set, schedule->vector) : 1;
    Value start = b->gpu->member;
    if (schedule->splits > 1)
        start = ir_scale_add(index_variable(b, GPU_SPLIT), schedule->group_size, start);
    return gpu_open_runs(b, item, set, width, start,
                         (int64_t)schedule->group_size * schedule->splits);
}

/* In one loop, all the reductions that have the level and the variables of `first`. */
static void reduce_alike(Builder *b, Map *levels, const Point *item, const Formula *first) {
    const Kernel *kernel = b->kernel;
    LIST(Total) totals = {0};
    LIST(Source) sources = {0};
    FOR_EACH (other, kernel->formulas) {
        if (!gpu_is_shared(kernel, *other) || (*other)->over != first->over ||
            gpu_level(levels, kernel, *other) != gpu_level(levels, kernel, first))
            continue;
        for (int place = 0; place < item->width; place++) {
            if (recall_formula(b, *other, &item[place]))
                continue;
            Total total = gpu_start_total(b, *other);
            remember_formula(b, *other, &item[place], total.variable);
            PUSH(b->arena, totals, total);
            PUSH(b->arena, sources, (Source){*other, place});
        }
    }
    gpu_open_active(b, NULL);
    const Point *terms = open_strided(b, item, first->over);
    for (int i = 0; i < totals.count; i++)
        for (int place = sources.items[i].place; place < terms->width; place += item->width)
            accumulate(b, sources.items[i].reduction, &terms[place], totals.items[i].variable,
                       false);
    close_scopes(b, 2);
    const GpuSchedule *schedule = b->gpu->schedule;
    gpu_fold(b, totals.items, totals.count, schedule->group_size,
             schedule->interleaved ? schedule->threads / schedule->group_size : 1);
}

void gpu_build_map(Builder *b) {
    const Kernel *kernel = b->kernel;
    const GpuSchedule *schedule = b->gpu->schedule;
    Variables items = gpu_items(kernel), trailing = kernel->axes & ~items;
    bool is_alone = schedule->group_size == 1;
    bool runs_of_items = !trailing && (is_alone || schedule->interleaved);
    int width = runs_of_items ? gpu_run_width(kernel, items, schedule->vector) : 1;
    int transposed = is_alone ? gpu_transposed_axis(kernel) : -1;
    const Point *item =
        transposed < 0 ? gpu_deal(b, items, width) : deal_patches(b, transposed, width);
    Map levels = map_start(b->arena);
    for (int level = 1, deepest = 1; level <= deepest; level++) {
        FOR_EACH (formula, kernel->formulas) {
            int own = gpu_level(&levels, kernel, *formula);
            deepest = (int)max_int(deepest, own);
            if (own == level && gpu_is_shared(kernel, *formula) &&
                !recall_formula(b, *formula, item))
                reduce_alike(b, &levels, item, *formula);
        }
    }
    if (trailing && gpu_store_short_rows(b, item, trailing))
        return;
    gpu_open_active(b, trailing || is_alone ? NULL : ir_operate_with(b->gpu->member, IR_EQ, 0));
    gpu_store(b, trailing ? open_strided(b, item, trailing) : item);
    close_scopes(b, trailing ? 2 : 1);
}
