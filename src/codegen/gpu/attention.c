/* Builds attention, or a gradient of it, as one kernel in which no score leaves the block, as
 * FlashAttention-2 does. This file has the loop over the steps, and their ring of stages. */
#include "codegen/gpu/attention.h"

#include "base/integer.h"

/* An operand of which each step has its own part. */
typedef struct {
    Loader loader;
    bool by_lines; /* the steps go along those, and else along its depth */
    bool whole;
} Stream;

typedef struct {
    Attending *a;
    Tile scores[SCORE_KINDS], results[2];
    Stream streams[SCORE_KINDS + 2];
    int count, ahead;
    bool direct;
    Value first, steps; /* the block's first tile of columns, and how many it takes */
} Ring;

static void add_stream(Builder *b, Ring *r, Loader loader, bool by_lines) {
    Expr depth = kernel_count(b->kernel, loader.tile->contraction->depth);
    int step = loader.layout.depth;
    r->streams[r->count++] =
        (Stream){loader, by_lines,
                 expr_is(by_lines ? expr_plus(depth, -step) : expr_mod(depth, fixed(step)), 0)};
    r->direct |= loader.direct;
}

static void find_streams(Builder *b, Ring *r) {
    const Attending *a = r->a;
    for (int i = 0; i < a->work.score_count; i++) {
        r->scores[i] = (Tile){&a->work.scores[i], &a->tiling.scores[i].tiling, a->result.batch,
                              a->result.first_row, .first_column = a->first_column};
        if (!a->tiling.is_deep)
            add_stream(b, r, gpu_loader(b, &r->scores[i], 1), true);
    }
    for (int i = 0; i < a->work.result.parts; i++) {
        Contraction *part = arena_copy(b->arena, &a->work.result, 1, sizeof *part);
        part->products[0] = part->products[i];
        r->results[i] = a->result;
        r->results[i].contraction = part;
        r->results[i].tiling = &a->tiling.results[i].tiling;
        if (!a->tiling.results[i].borrows)
            add_stream(b, r, gpu_loader(b, &r->results[i], 1), false);
    }
}

static void commit(Builder *b, const Ring *r) {
    if (r->direct)
        gpu_commit_copies(b);
}

static void await_stage(Builder *b, const Ring *r, int later) {
    if (r->direct)
        gpu_await_copies(b, later);
    gpu_barrier(b);
}

/* Loads a piece of the head for these sides of a score. */
static void load_piece(Builder *b, Ring *r, int kind, int sides, Value piece) {
    const Tile *tile = &r->scores[kind];
    Expr depth = kernel_count(b->kernel, r->a->work.scores[kind].depth);
    ensure(tile->tiling);
    bool whole = expr_low(depth) > 0 && expr_is(expr_mod(depth, fixed(tile->tiling->depth)), 0);
    for (int side = 0; side < sides; side++) {
        Loader loader = gpu_loader(b, tile, side);
        gpu_loader_declare(b, &loader);
        gpu_loader_fetch(b, &loader, piece, whole, number(b, 0));
        gpu_loader_deposit(b, &loader, number(b, 0));
        r->direct |= loader.direct;
    }
}

/* A block takes no step that the causal mask or the mask's ends hide from all of its rows. Blocks
 * that share rows take turns, and so share alike whatever part of a cache is filled. */
static void count_steps(Builder *b, Ring *r) {
    const Attending *a = r->a;
    const Attention *work = &a->work;
    int rows = a->tiling.whole.rows, columns = a->tiling.whole.depth;
    int splits = b->gpu->schedule->splits;
    Value seen = let(b, IR_TYPE(INDEX), "seen", index_of(b, work->length)), first = number(b, 0);
    if (work->causal && work->by_keys)
        first = ir_div(gpu_diagonal_of(b, a, first), columns);
    else if (work->causal)
        assign(b, seen, ir_operate(seen, IR_MIN, gpu_diagonal_of(b, a, number(b, rows - 1))));
    if (work->ends) {
        open_block(b, 0);
        Value ends = value_of(b, work->ends, gpu_place_row(b, a, number(b, rows - 1)));
        assign(b, seen, ir_operate(seen, IR_MIN, ir_cast(IR_TYPE(INDEX), ends)));
        close_scopes(b, 1);
    }
    r->first = let(b, IR_TYPE(INDEX), "first_step",
                   splits > 1 ? ir_add(first, index_variable(b, GPU_SPLIT)) : first);
    Value left = ir_operate(ir_div(ir_plus(seen, columns - 1), columns), IR_SUB, r->first);
    r->steps = let(b, IR_TYPE(INDEX), "steps", ir_div(ir_plus(left, splits - 1), splits));
    if (a->most_steps > 2 && expr_is_fixed(work->length) && work->length.constant < INT32_MAX)
        assign(b, r->steps, CALL_FOR(b, IR_TYPE(I32), "unknown", ANY_DTYPE, r->steps));
}

static Value tile_of(Builder *b, const Ring *r, Value step) {
    return ir_scale_add(step, b->gpu->schedule->splits, r->first);
}

static Value stage_of(Builder *b, const Ring *r, const char *name, Value step) {
    const AttentionTiling *t = &r->a->tiling;
    return gpu_let(b, name,
                   ir_times(ir_mod(ir_cast(IR_TYPE(U32), step), t->stages), t->stage_bytes));
}

static void fetch(Builder *b, const Ring *r, Value step, Value stage) {
    for (int i = 0; i < r->count; i++)
        gpu_loader_declare(b, &r->streams[i].loader);
    open_if(b, 0, ir_operate(step, IR_LT, r->steps));
    for (int i = 0; i < r->count; i++) {
        Stream stream = r->streams[i];
        Value tile = tile_of(b, r, step);
        if (stream.by_lines)
            stream.loader.first = ir_times(tile, stream.loader.layout.lines);
        gpu_loader_fetch(b, &stream.loader, stream.by_lines ? number(b, 0) : tile, stream.whole,
                         stage);
    }
    close_scopes(b, 1);
    commit(b, r);
}

static void deposit(Builder *b, const Ring *r, Value step, Value stage) {
    open_if(b, 0, ir_operate(step, IR_LT, r->steps));
    for (int i = 0; i < r->count; i++)
        gpu_loader_deposit(b, &r->streams[i].loader, stage);
    close_scopes(b, 1);
}

static void fill_first_stages(Builder *b, const Ring *r) {
    Value step = open_loop(b, variable(b, IR_TYPE(INDEX), "step"), number(b, 0),
                           number(b, r->ahead), 1, UNROLL_NEVER);
    Value stage = stage_of(b, r, "filled", step);
    fetch(b, r, step, stage);
    deposit(b, r, step, stage);
    close_scopes(b, 1);
}

static void score_in_pieces(Builder *b, Ring *r, int kind) {
    const Tile *tile = &r->scores[kind];
    Expr pieces = expr_ceil_div(kernel_count(b->kernel, tile->contraction->depth),
                                fixed(tile->tiling->depth));
    Value piece = open_loop(b, variable(b, IR_TYPE(INDEX), "piece"), number(b, 0),
                            index_of(b, pieces), 1, UNROLL_NEVER);
    load_piece(b, r, kind, 2, piece);
    commit(b, r);
    await_stage(b, r, 0);
    gpu_add_scores(b, r->a, kind, number(b, 0));
    gpu_barrier(b);
    close_scopes(b, 1);
}

static void compute(Builder *b, Ring *r, Value stage) {
    Attending *a = r->a;
    for (int kind = 0; kind < a->work.score_count; kind++) {
        gpu_start_sums(b, &r->scores[kind], kind == SCORES ? "scores" : "slopes");
        a->scores[kind] = r->scores[kind].sums;
        if (a->tiling.is_deep)
            score_in_pieces(b, r, kind);
        else
            gpu_add_scores(b, a, kind, stage);
    }
    (a->work.peak ? gpu_weigh_slopes : gpu_step_softmax)(b, a);
    gpu_add_results(b, a, stage);
}

static void take_step(Builder *b, Ring *r, Value step) {
    Attending *a = r->a;
    bool refills = r->ahead && a->most_steps > r->ahead;
    Value used = stage_of(b, r, "used", step), next = ir_plus(step, r->ahead);
    declare(b, a->first_column, ir_times(tile_of(b, r, step), a->tiling.whole.depth));
    gpu_load_for_scores(b, a);
    if (!r->ahead) {
        gpu_barrier(b);
        fetch(b, r, step, used);
        deposit(b, r, step, used);
    }
    await_stage(b, r, (int)max_int(r->ahead - 1, 0));
    Value filled = refills ? stage_of(b, r, "filled", next) : NULL;
    if (refills)
        fetch(b, r, next, filled);
    else
        commit(b, r);
    compute(b, r, used);
    if (refills)
        deposit(b, r, next, filled);
}

static void take_steps(Builder *b, Attending *a) {
    const AttentionTiling *t = &a->tiling;
    Ring r = {a, .ahead = a->most_steps <= t->stages ? (int)a->most_steps : t->stages - 1};
    find_streams(b, &r);
    for (int kind = 0; kind < a->work.score_count && !t->is_deep; kind++)
        load_piece(b, &r, kind, 1, number(b, 0));
    commit(b, &r);
    count_steps(b, &r);
    if (r.ahead)
        fill_first_stages(b, &r);
    if (t->holds_rows) {
        await_stage(b, &r, r.ahead);
        gpu_hold_rows(b, a);
    }
    take_step(
        b, &r,
        open_loop(b, variable(b, IR_TYPE(INDEX), "step"), number(b, 0), r.steps, 1, UNROLL_NEVER));
    close_scopes(b, 1);
    if (r.direct) /* the rows, if there was no step */
        gpu_await_copies(b, 0);
}

/* Under a causal mask the last queries take longest, so their blocks start first. */
static void reverse_rows(Builder *b, const Attending *a) {
    int rows = a->tiling.whole.rows;
    Expr tiles = expr_ceil_div(kernel_count(b->kernel, a->work.result.rows), fixed(rows));
    assign(b, a->result.first_row,
           ir_operate(index_of(b, expr_times(expr_plus(tiles, -1), rows)), IR_SUB,
                      a->result.first_row));
}

void gpu_build_attention(Builder *b) {
    const Kernel *kernel = b->kernel;
    const GpuSchedule *schedule = b->gpu->schedule;
    Attending a = {gpu_find_attention(kernel),
                   .first_column = variable(b, IR_TYPE(INDEX), "start")};
    bool suits = !gpu_tile_attention(b->device->gpu, kernel, schedule, &a.tiling);
    ensure(suits);
    a.most_steps = ceil_div(max_int(min_int(expr_high(a.work.length), INT32_MAX), 1),
                            (int64_t)schedule->columns * schedule->splits);
    gpu_take_shared(b, a.tiling.bytes);
    a.result = gpu_start_tile(b, &a.work.result, &a.tiling.whole);
    if (a.work.causal && !a.work.by_keys)
        reverse_rows(b, &a);
    gpu_find_own_scores(b, &a);
    gpu_start_sums(b, &a.result, "sums");
    if (!a.work.peak)
        gpu_start_softmax(b, &a);
    take_steps(b, &a);
    if (a.work.peak)
        gpu_barrier(b);
    else
        gpu_end_softmax(b, &a);
    b->kernel = with_stores(b, 0, a.work.result.parts);
    Epilogue epilogue = gpu_start_epilogue(b, &a.result, false);
    gpu_finish_tile(b, &epilogue);
    b->kernel = kernel;
}
