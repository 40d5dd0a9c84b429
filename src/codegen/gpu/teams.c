/* Builds a map whose items go to teams of threads. An item is a run of results, or a row of them.
 * A team first does the item's reductions together, and then its stores. */
#include "codegen/gpu/writer.h"

#include "base/integer.h"

Strand gpu_deal(Writer *w, Variables items, int width) {
    const GpuSchedule *schedule = w->schedule;
    int team = schedule->team, teams = schedule->threads / team, splits = schedule->splits;
    Expr count = expr_div(kernel_count(w->kernel, items), fixed(width));
    w->blocks = expr_times(expr_ceil_div(count, fixed(teams)), splits);
    if (splits > 1)
        gpu_define_index(w, GPU_SPLIT, fixed(splits), "block %% %d", splits);
    if (schedule->interleaved)
        emit(w->coder, "const int team = thread %% %d, member = thread / %d;", teams, teams);
    else
        emit(w->coder, "const int team = thread / %d, member = thread %% %d;", team, team);
    Expr item =
        gpu_define_index(w, GPU_ITEM, count, "(idx)(block / %d) * %d + team", splits, teams);
    if (expr_is(expr_mod(count, fixed(teams)), 0))
        emit(w->coder, "const int active = 1;");
    else
        emit(w->coder, "const int active = i%d < %s;", GPU_ITEM, gpu_spell(w, count));
    return gpu_place(w, gpu_origin(w), items, item, width);
}

/* For a transposition. Neighbouring threads take a patch of two axes, so that both their loads and
 * their stores use whole sectors of memory. */
static Strand deal_patches(Writer *w, int axis, int width) {
    enum { PATCH_ROWS = 8, PATCH_COLUMNS = 16 };
    const Kernel *kernel = w->kernel;
    Variables inner = VARIABLE(innermost_of(kernel->axes));
    Variables others = kernel->axes & ~inner & ~VARIABLE(axis);
    int across = PATCH_COLUMNS / width, threads = w->schedule->threads;
    Expr columns = expr_div(kernel_count(kernel, inner), fixed(width)),
         rows = kernel->extents[axis];
    Expr wide = expr_ceil_div(columns, fixed(across)),
         tall = expr_ceil_div(rows, fixed(PATCH_ROWS));
    Expr count = kernel_count(kernel, others);
    Expr all = expr_times(expr_mul(expr_mul(wide, tall), count), (int64_t)across * PATCH_ROWS);
    w->blocks = expr_ceil_div(all, fixed(threads));
    gpu_define_index(w, GPU_DEPTH, all, "(idx)block * %d + thread", threads);
    const char *x = gpu_spell(w, wide), *y = gpu_spell(w, tall);
    emit(w->coder, "const idx patch = i%d / %d;", GPU_DEPTH, across * PATCH_ROWS);
    Expr column = gpu_define_index(w, GPU_COLUMN, columns, "patch %% (%s) * %d + i%d %% %d", x,
                                   across, GPU_DEPTH, across);
    Expr row = gpu_define_index(w, GPU_ROW, rows, "patch / (%s) %% (%s) * %d + i%d / %d %% %d", x,
                                y, PATCH_ROWS, GPU_DEPTH, across, PATCH_ROWS);
    Expr item = gpu_define_index(w, GPU_ITEM, count, "patch / (%s) / (%s)", x, y);
    emit(w->coder, "const int active = i%d < %s && i%d < %s && i%d < %s;", GPU_COLUMN,
         gpu_spell(w, columns), GPU_ROW, gpu_spell(w, rows), GPU_ITEM, gpu_spell(w, count));
    Strand strand =
        gpu_place(w, gpu_place(w, gpu_origin(w), others, item, 1), VARIABLE(axis), row, 1);
    return gpu_place(w, strand, inner, column, width);
}

/* Nothing is hoisted out of it, since an idle team's item does not exist. */
void gpu_open_active(Writer *w, const char *condition) {
    scope_open(w->coder, VARIABLE(GPU_ITEM) | VARIABLE(GPU_ROW) | VARIABLE(GPU_COLUMN),
               "if (active%s%s) {", condition ? " && " : "", condition ? condition : "");
}

typedef struct {
    const Formula *reduction;
    int lane;
} Source;

/* The team's threads take turns along the set, and the blocks that share it do so in their turn. */
static Strand open_turns(Writer *w, Strand item, Variables set) {
    const GpuSchedule *schedule = w->schedule;
    bool runs_here = item.width == 1 && !schedule->interleaved;
    int width = runs_here ? gpu_run_width(w->kernel, set, schedule->vector) : 1;
    const char *start = schedule->splits > 1 ? string_format(w->arena, "i%d * %d + member",
                                                             GPU_SPLIT, schedule->team)
                                             : "member";
    return gpu_open_runs(w, item, set, width, start, (int64_t)schedule->team * schedule->splits);
}

/* In one loop, all the reductions that have the level and the variables of `first`. */
static void reduce_alike(Writer *w, Map *levels, Strand item, const Formula *first) {
    const Kernel *kernel = w->kernel;
    LIST(Total) totals = {0};
    LIST(Source) sources = {0};
    FOR_EACH (other, kernel->formulas) {
        if (!gpu_is_shared(kernel, *other) || (*other)->over != first->over ||
            gpu_level(levels, kernel, *other) != gpu_level(levels, kernel, first))
            continue;
        for (int lane = 0; lane < item.width; lane++) {
            if (recall_formula(w->coder, *other, &item.points[lane]))
                continue;
            Total total = gpu_start_total(w, *other);
            gpu_set_value(w, *other, &item.points[lane], total.name);
            PUSH(w->arena, totals, total);
            PUSH(w->arena, sources, (Source){*other, lane});
        }
    }
    gpu_open_active(w, NULL);
    Strand terms = open_turns(w, item, first->over);
    for (int i = 0; i < totals.count; i++)
        for (int lane = sources.items[i].lane; lane < terms.width; lane += item.width)
            gpu_accumulate(w, sources.items[i].reduction, totals.items[i], terms, lane);
    gpu_close(w, 2);
    const GpuSchedule *schedule = w->schedule;
    gpu_fold(w, totals.items, totals.count, schedule->team,
             schedule->interleaved ? schedule->threads / schedule->team : 1);
}

void gpu_write_teams(Writer *w) {
    const Kernel *kernel = w->kernel;
    const GpuSchedule *schedule = w->schedule;
    Variables items = gpu_items(kernel), trailing = kernel->axes & ~items;
    bool runs_of_items = !trailing && (schedule->team == 1 || schedule->interleaved);
    int width = runs_of_items ? gpu_run_width(kernel, items, schedule->vector) : 1;
    int transposed = schedule->team == 1 ? gpu_transposed_axis(kernel) : -1;
    Strand item = transposed < 0 ? gpu_deal(w, items, width) : deal_patches(w, transposed, width);
    Map levels = map_start(w->arena);
    for (int level = 1, deepest = 1; level <= deepest; level++) {
        FOR_EACH (formula, kernel->formulas) {
            int own = gpu_level(&levels, kernel, *formula);
            deepest = (int)max_int(deepest, own);
            if (own == level && gpu_is_shared(kernel, *formula) &&
                !recall_formula(w->coder, *formula, item.points))
                reduce_alike(w, &levels, item, *formula);
        }
    }
    gpu_open_active(w, trailing || schedule->team == 1 ? NULL : "member == 0");
    gpu_store(w, trailing ? open_turns(w, item, trailing) : item);
    gpu_close(w, trailing ? 2 : 1);
}
