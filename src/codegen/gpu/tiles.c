/* Builds a contraction as tiles. A convolution is one too: its rows are pixels and its depth the
 * taps and channels, so no window is ever copied but into shared memory.
 *
 * The results go through shared memory as well. That adds the slices, lets neighbouring threads
 * store neighbouring elements whatever the instruction's layout, and prints the epilogue once. */
#include "codegen/gpu/tiles.h"

#include "base/integer.h"

static Expr count_tiles(const Writer *w, Variables side, int lines) {
    return expr_ceil_div(kernel_count(w->kernel, side), fixed(lines));
}

/* Neighbouring blocks have the same rows, which they then find in the cache. */
Tile gpu_start_tile(Writer *w, const Contraction *c, const Tiling *t) {
    Expr down = count_tiles(w, c->rows, t->rows), across = count_tiles(w, c->columns, t->columns);
    Expr batch = kernel_count(w->kernel, c->batch);
    int splits = w->schedule->splits;
    w->blocks = expr_times(expr_mul(expr_mul(down, across), batch), splits);
    const char *columns = gpu_spell(w, across), *rows = gpu_spell(w, down);
    emit(w->coder, "const idx first_column = (idx)(block %% (u32)(%s)) * %d;", columns, t->columns);
    emit(w->coder, "const idx first_row = (idx)(block / (u32)(%s) %% (u32)(%s)) * %d;", columns,
         rows, t->rows);
    emit(w->coder, "const u32 layer = block / (u32)(%s) / (u32)(%s);", columns, rows);
    if (splits > 1)
        gpu_define_index(w, GPU_SPLIT, fixed(splits), "layer %% %d", splits);
    Expr number = gpu_define_index(w, GPU_ITEM, batch, "layer / %d", splits);
    return (Tile){
        c,     t, gpu_place(w, gpu_origin(w), c->batch, number, 1), "first_row", "first_column",
        "sums"};
}

typedef struct {
    const Tile *tile;
    Feed feeds[1 + MOST_PARTS];
    int count;
    bool direct, whole;
    const char *steps, *step; /* the block's; and the one to fetch, among all */
} Pipeline;

static void fetch_all(Writer *w, const Pipeline *p, const char *stage) {
    for (int i = 0; i < p->count; i++)
        gpu_feed_fetch(w, &p->feeds[i], p->step, p->whole, stage);
}

static void deposit_all(Writer *w, const Pipeline *p, const char *stage) {
    for (int i = 0; i < p->count; i++)
        gpu_feed_deposit(w, &p->feeds[i], stage);
}

static void open_steps(Writer *w, const Pipeline *p) {
    scope_open(w->coder, 0, "ROLLED for (idx next = 0; next < %s + %d; next++) {", p->steps,
               p->tile->tiling->stages - 1);
    for (int i = 0; i < p->count; i++)
        gpu_feed_declare(w, &p->feeds[i]);
}

static void run_one_stage(Writer *w, const Pipeline *p) {
    open_steps(w, p);
    fetch_all(w, p, "0");
    deposit_all(w, p, "0");
    if (p->direct)
        emit(w->coder, "copy_commit(); COPY_WAIT(0);");
    emit(w->coder, "sync_block();");
    gpu_multiply(w, p->tile, "0", 0);
    emit(w->coder, "sync_block();");
    scope_close(w->coder);
}

/* The stages are a ring. While the oldest is multiplied, the one before it is filled again. */
static void run_stages(Writer *w, const Pipeline *p) {
    Coder *coder = w->coder;
    const Tiling *t = p->tile->tiling;
    open_steps(w, p);
    emit(coder, "const int filled = (u32)next %% %d * %d, used = (u32)(next + 1) %% %d * %d;",
         t->stages, t->stage_bytes, t->stages, t->stage_bytes);
    if (p->direct)
        emit(coder, "COPY_WAIT(%d);", t->stages - 2);
    emit(coder, "sync_block();");
    scope_open(coder, 0, "if (next < %s) {", p->steps);
    fetch_all(w, p, "filled");
    scope_close(coder);
    if (p->direct)
        emit(coder, "copy_commit();");
    scope_open(coder, 0, "if (next >= %d) {", t->stages - 1);
    gpu_multiply(w, p->tile, "used", 0);
    scope_close(coder);
    scope_open(coder, 0, "if (next < %s) {", p->steps);
    deposit_all(w, p, "filled");
    gpu_close(w, 2);
    emit(coder, "sync_block();");
}

void gpu_run_depth(Writer *w, const Tile *tile) {
    const Tiling *t = tile->tiling;
    int splits = w->schedule->splits;
    Expr depth = kernel_count(w->kernel, tile->contraction->depth);
    Expr steps = expr_ceil_div(depth, fixed((int64_t)t->depth * splits));
    Pipeline p = {tile, .count = 1 + t->parts,
                  .whole = expr_same(expr_times(steps, (int64_t)t->depth * splits), depth),
                  .steps = gpu_spell(w, steps), .step = "next"};
    if (splits > 1)
        p.step = string_format(w->arena, "i%d * (%s) + next", GPU_SPLIT, p.steps);
    for (int i = 0; i < p.count; i++) {
        p.feeds[i] = gpu_feed(w, tile, i);
        p.direct |= p.feeds[i].direct;
    }
    gpu_start_sums(w, tile);
    if (t->stages == 1)
        run_one_stage(w, &p);
    else
        run_stages(w, &p);
    gpu_end_sums(w, tile);
}

void gpu_gather_results(Writer *w, const Tiling *t, int part, int width, const char **names) {
    const char *type = gpu_run_type(w, t->sum, width);
    for (int lane = 0; lane < width; lane++)
        names[lane] = define(w->coder, t->sum, false, "0").name;
    gpu_open_unrolled(w, "slice", t->slices);
    emit(
        w->coder,
        "const %s run = *(LOCAL %s *)((LOCAL %s *)shared + (slice * %d + row) * %d + column + %d);",
        type, type, register_type(t->sum), tiling_pass_rows(t), t->result_pitch, part * t->columns);
    for (int lane = 0; lane < width; lane++) {
        const char *element = gpu_element(w, "run", width, lane);
        emit(w->coder, "%s = slice ? %s : %s;", names[lane],
             gpu_combine(w, OP_add, t->sum, names[lane], element), element);
    }
    scope_close(w->coder);
}

/* Declares one side's index, and skips the result if that is past the end. */
static Strand place_side(Writer *w, Strand outer, int id, Variables side, int lines, int width,
                         const char *index) {
    Expr count = kernel_count(w->kernel, side), runs = expr_div(count, fixed(width));
    Expr number = gpu_define_index(w, id, runs, "(%s) / %d", index, width);
    if (!expr_is(expr_mod(count, fixed(lines)), 0))
        emit(w->coder, "if (i%d >= %s) continue;", id, gpu_spell(w, runs));
    return gpu_place(w, outer, side, number, width);
}

static void finish_pass(Writer *w, const Tile *tile, const char *factors) {
    const Contraction *c = tile->contraction;
    const Tiling *t = tile->tiling;
    const Access *stored = &w->kernel->stores.items[0]->access;
    int rows = tiling_pass_rows(t), threads = w->schedule->threads;
    bool down = gpu_stride(stored, c->rows) < gpu_stride(stored, c->columns);
    int64_t most = min_int(min_int(w->schedule->vector, ACCESS_BYTES / dtype_info[t->sum].bytes),
                           min_int(t->columns, max_int(rows * t->columns / threads, 1)));
    int width = down ? 1 : gpu_run_width(w->kernel, c->columns, (int)most);
    int across = t->columns / width;
    gpu_open_loop(w, "at", "thread", threads, fixed((int64_t)rows * across),
                  w->kernel->formulas.count * width + t->slices * t->parts);
    if (down)
        emit(w->coder, "const int row = (u32)at %% %d, column = (u32)at / %d;", rows, rows);
    else
        emit(w->coder, "const int row = (u32)at / %d, column = (u32)at %% %d * %d;", across, across,
             width);
    Strand strand = place_side(w, tile->batch, GPU_ROW, c->rows, t->rows, 1,
                               string_format(w->arena, "first_row + pass * %d + row", rows));
    strand =
        place_side(w, strand, GPU_COLUMN, c->columns, t->columns, width, "first_column + column");
    w->coder->scope->defines |= VARIABLE(GPU_ITEM);
    for (int part = 0; part < t->parts; part++) {
        const char *names[ACCESS_BYTES];
        gpu_gather_results(w, t, part, width, names);
        for (int lane = 0; lane < width; lane++) {
            if (factors)
                emit(w->coder, "%s *= %s[pass * %d + row];", names[lane], factors, rows);
            gpu_set_value(w, c->products[part], &strand.points[lane], names[lane]);
        }
    }
    gpu_store(w, strand);
    scope_close(w->coder);
}

void gpu_finish_tile(Writer *w, const Tile *tile, const char *factors) {
    int passes = tile->tiling->row_fragments / tile->tiling->pass_fragments;
    scope_open(w->coder, 0, "ROLLED for (int pass = 0; pass < %d; pass++) {", passes);
    gpu_spill_sums(w, tile, "pass");
    emit(w->coder, "sync_block();");
    finish_pass(w, tile, factors);
    if (passes > 1)
        emit(w->coder, "sync_block();");
    scope_close(w->coder);
}

void gpu_write_contraction(Writer *w) {
    Contraction contraction;
    Tiling tiling;
    bool suits = gpu_find_contraction(w->kernel, &contraction) &&
                 !gpu_tile(w->gpu, &contraction, w->schedule, &tiling);
    ensure(suits);
    gpu_take_shared(w, tiling_bytes(&tiling));
    Tile tile = gpu_start_tile(w, &contraction, &tiling);
    gpu_run_depth(w, &tile);
    gpu_finish_tile(w, &tile, NULL);
}
