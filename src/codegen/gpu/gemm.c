/* Builds a contraction as a tiled GEMM. A convolution is an implicit one: its rows are pixels and
 * its depth the taps and channels, so no window is ever copied but into shared memory.
 *
 * The results go through shared memory as well. That adds the slices, lets neighbouring threads
 * store neighbouring elements whatever the instruction's layout, and builds the epilogue once. */
#include "codegen/gpu/gemm.h"

#include "base/integer.h"

static Expr count_tiles(const Builder *b, Variables side, int lines) {
    return expr_ceil_div(kernel_count(b->kernel, side), fixed(lines));
}

static Value let_first(Builder *b, const char *name, Value tile, int lines) {
    return let(b, IR_TYPE(INDEX), name, ir_times(ir_cast(IR_TYPE(INDEX), tile), lines));
}

/* Neighbouring blocks have the same rows, which they then find in the cache. */
Tile gpu_start_tile(Builder *b, const Contraction *c, const Tiling *t) {
    Expr down = count_tiles(b, c->rows, t->rows), across = count_tiles(b, c->columns, t->columns);
    Expr batch = kernel_count(b->kernel, c->batch);
    int splits = b->gpu->schedule->splits;
    b->gpu->blocks = expr_times(expr_mul(expr_mul(down, across), batch), splits);
    Value columns = ir_cast(IR_TYPE(U32), index_of(b, across));
    Value rows = ir_cast(IR_TYPE(U32), index_of(b, down));
    Value band = ir_operate(b->gpu->block, IR_DIV, columns);
    Tile tile = {c, .tiling = t};
    tile.first_column =
        let_first(b, "first_column", ir_operate(b->gpu->block, IR_MOD, columns), t->columns);
    tile.first_row = let_first(b, "first_row", ir_operate(band, IR_MOD, rows), t->rows);
    Value layer = let(b, IR_TYPE(U32), "layer", ir_operate(band, IR_DIV, rows));
    if (splits > 1)
        gpu_define_index(b, GPU_SPLIT, fixed(splits), ir_mod(layer, splits));
    Expr item = gpu_define_index(b, GPU_ITEM, batch, ir_div(layer, splits));
    tile.batch = gpu_place(b, NULL, c->batch, item, 1);
    return tile;
}

typedef struct {
    const Tile *tile;
    Loader loaders[1 + MOST_PARTS];
    int count;
    bool direct, whole;
    Value steps, next; /* the block's; and which of them to fetch */
} Pipeline;

static void fetch_all(Builder *b, const Pipeline *p, Value stage) {
    Value step = p->next;
    if (b->gpu->schedule->splits > 1)
        step = ir_add(ir_operate(index_variable(b, GPU_SPLIT), IR_MUL, p->steps), step);
    for (int i = 0; i < p->count; i++)
        gpu_loader_fetch(b, &p->loaders[i], step, p->whole, stage);
}

static void deposit_all(Builder *b, const Pipeline *p, Value stage) {
    for (int i = 0; i < p->count; i++)
        gpu_loader_deposit(b, &p->loaders[i], stage);
}

static void open_steps(Builder *b, const Pipeline *p) {
    open_loop(b, p->next, number(b, 0), ir_plus(p->steps, p->tile->tiling->stages - 1), 1,
              UNROLL_NEVER);
    for (int i = 0; i < p->count; i++)
        gpu_loader_declare(b, &p->loaders[i]);
}

static void run_one_stage(Builder *b, const Pipeline *p) {
    Value stage = number(b, 0);
    open_steps(b, p);
    fetch_all(b, p, stage);
    deposit_all(b, p, stage);
    if (p->direct) {
        gpu_commit_copies(b);
        gpu_await_copies(b, 0);
    }
    gpu_barrier(b);
    gpu_multiply(b, p->tile, stage, 0);
    gpu_barrier(b);
    close_scopes(b, 1);
}

static Value stage_of(const Tiling *t, Value step) {
    return ir_times(ir_mod(ir_cast(IR_TYPE(U32), step), t->stages), t->stage_bytes);
}

/* The stages are a ring. While the oldest is multiplied, the one before it is filled again. */
static void run_stages(Builder *b, const Pipeline *p) {
    const Tiling *t = p->tile->tiling;
    open_steps(b, p);
    Value filled = gpu_let(b, "filled", stage_of(t, p->next));
    Value used = gpu_let(b, "used", stage_of(t, ir_plus(p->next, 1)));
    Value has_more = ir_operate(p->next, IR_LT, p->steps);
    if (p->direct)
        gpu_await_copies(b, t->stages - 2);
    gpu_barrier(b);
    open_if(b, 0, has_more);
    fetch_all(b, p, filled);
    close_scopes(b, 1);
    if (p->direct)
        gpu_commit_copies(b);
    open_if(b, 0, ir_operate_with(p->next, IR_GE, t->stages - 1));
    gpu_multiply(b, p->tile, used, 0);
    close_scopes(b, 1);
    open_if(b, 0, has_more);
    deposit_all(b, p, filled);
    close_scopes(b, 2);
    gpu_barrier(b);
}

void gpu_run_depth(Builder *b, Tile *tile, const char *sums) {
    const Tiling *t = tile->tiling;
    int64_t stride = (int64_t)t->depth * b->gpu->schedule->splits;
    Expr depth = kernel_count(b->kernel, tile->contraction->depth);
    Expr steps = expr_ceil_div(depth, fixed(stride));
    Pipeline p = {tile, .count = 1 + t->parts, .whole = expr_same(expr_times(steps, stride), depth),
                  index_of(b, steps), variable(b, IR_TYPE(INDEX), "next")};
    for (int i = 0; i < p.count; i++) {
        p.loaders[i] = gpu_loader(b, tile, i);
        p.direct |= p.loaders[i].direct;
    }
    gpu_start_sums(b, tile, sums);
    if (t->stages == 1)
        run_one_stage(b, &p);
    else
        run_stages(b, &p);
    gpu_end_sums(b, tile);
}

void gpu_gather_results(Builder *b, const Tiling *t, Value row, Value column, int width,
                        Value *results) {
    for (int i = 0; i < width; i++)
        results[i] = define(b, constant(b, t->sum, (Scalar){0}));
    Value slice = gpu_open_unrolled(b, "slice", t->slices);
    Value spilled = ir_cast(pointer_to(memory_type(t->sum, 1), SPACE_SHARED), gpu_shared(b, 0));
    Value line = ir_times(ir_scale_add(slice, tiling_pass_rows(t), row), t->result_pitch);
    ValueType type = memory_type(t->sum, width);
    Value run = let(b, type, "run", ir_dereference(type, ir_add(ir_add(spilled, line), column)));
    for (int i = 0; i < width; i++) {
        Value element = gpu_element(run, i);
        assign(b, results[i],
               ir_select(slice, combine(b, OP_add, t->sum, results[i], element), element));
    }
    close_scopes(b, 1);
}

/* Declares one side's index, and skips the result if that is past the end. */
static const Point *place_side(Builder *b, const Point *outer, int id, Variables side, int lines,
                               int width, Value index) {
    Expr count = kernel_count(b->kernel, side), runs = expr_div(count, fixed(width));
    Expr run = gpu_define_index(b, id, runs, ir_div(index, width));
    if (!expr_is(expr_mod(count, fixed(lines)), 0))
        skip_from(b, index_variable(b, id), index_of(b, runs));
    return gpu_place(b, outer, side, run, width);
}

static void finish_pass(Builder *b, const Tile *tile, Value pass, Value factors) {
    const Contraction *c = tile->contraction;
    const Tiling *t = tile->tiling;
    const GpuSchedule *schedule = b->gpu->schedule;
    const Access *stored = &b->kernel->stores.items[0]->access;
    int rows = tiling_pass_rows(t), threads = schedule->threads;
    bool down = gpu_stride(stored, c->rows) < gpu_stride(stored, c->columns);
    int64_t most = min_int(min_int(schedule->vector, ACCESS_BYTES / dtype_info[t->sum].bytes),
                           min_int(t->columns, max_int(rows * t->columns / threads, 1)));
    int width = down ? 1 : gpu_run_width(b->kernel, c->columns, (int)most);
    int across = t->columns / width;
    Value at = gpu_open_loop(b, variable(b, IR_TYPE(INDEX), "at"), b->gpu->thread, threads,
                             fixed((int64_t)rows * across),
                             b->kernel->formulas.count * width + t->slices * t->parts);
    at = ir_cast(IR_TYPE(U32), at);
    Value row = gpu_let(b, "row", down ? ir_mod(at, rows) : ir_div(at, across));
    Value column =
        gpu_let(b, "column", down ? ir_div(at, rows) : ir_times(ir_mod(at, across), width));
    const Point *points = place_side(b, tile->batch, GPU_ROW, c->rows, t->rows, 1,
                                     ir_add(ir_add(tile->first_row, ir_times(pass, rows)), row));
    points = place_side(b, points, GPU_COLUMN, c->columns, t->columns, width,
                        ir_add(tile->first_column, column));
    b->scope->defines |= VARIABLE(GPU_ITEM);
    for (int part = 0; part < t->parts; part++) {
        Value results[ACCESS_BYTES];
        gpu_gather_results(b, t, row, ir_plus(column, (int64_t)part * t->columns), width, results);
        for (int i = 0; i < width; i++) {
            if (factors)
                assign(b, results[i],
                       ir_operate(results[i], IR_MUL,
                                  ir_element(factors, ir_scale_add(pass, rows, row))));
            remember_formula(b, c->products[part], &points[i], results[i]);
        }
    }
    gpu_store(b, points);
    close_scopes(b, 1);
}

void gpu_finish_tile(Builder *b, const Tile *tile, Value factors) {
    int passes = tile->tiling->row_fragments / tile->tiling->pass_fragments;
    Value pass = open_loop(b, variable(b, IR_TYPE(I32), "pass"), number(b, 0), number(b, passes), 1,
                           UNROLL_NEVER);
    gpu_spill_sums(b, tile, pass);
    gpu_barrier(b);
    finish_pass(b, tile, pass, factors);
    if (passes > 1)
        gpu_barrier(b);
    close_scopes(b, 1);
}

void gpu_build_gemm(Builder *b) {
    Contraction contraction;
    Tiling tiling;
    bool suits = gpu_find_contraction(b->kernel, &contraction) &&
                 !gpu_tile(b->device->gpu, &contraction, b->gpu->schedule, &tiling);
    ensure(suits);
    gpu_take_shared(b, tiling_bytes(&tiling));
    Tile tile = gpu_start_tile(b, &contraction, &tiling);
    gpu_run_depth(b, &tile, "sums");
    gpu_finish_tile(b, &tile, NULL);
}
