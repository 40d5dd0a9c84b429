/* Takes a tile along its depth. The stages in shared memory are a ring: while the oldest is
 * multiplied, one that has been used is filled again. */
#include "codegen/gpu/gemm.h"

static Value stage_of(Builder *b, const char *name, const Tiling *t, Value step) {
    return gpu_let(b, name,
                   ir_times(ir_mod(ir_cast(IR_TYPE(U32), step), t->stages), t->stage_bytes));
}

static void fetch(Builder *b, const Pipeline *p, const Loader *loader, Value step, Value stage) {
    if (b->gpu->schedule->splits > 1)
        step =
            ir_add(ir_operate(index_variable(b, GPU_SPLIT), IR_MUL, index_of(b, p->steps)), step);
    gpu_loader_fetch(b, loader, step, p->whole, stage);
}

/* Weights can be on their way while the launch before this one still runs. */
static bool comes_early(const Builder *b, const Loader *loader) {
    return b->gpu->must_await && loader->direct && gpu_is_constant(b, loader->load->access.buffer);
}

/* `chosen` has a bit for each loader. */
static void fill_first_stages(Builder *b, const Pipeline *p, unsigned chosen, bool commits) {
    Value step = open_loop(b, variable(b, IR_TYPE(INDEX), "step"), number(b, 0),
                           number(b, p->ahead), 1, UNROLL_NEVER);
    Value stage = stage_of(b, "filled", p->tile->tiling, step);
    open_if(b, 0, ir_operate(step, IR_LT, index_of(b, p->steps)));
    for (int i = 0; i < p->count; i++) {
        if (chosen >> i & 1) {
            gpu_loader_declare(b, &p->loaders[i]);
            fetch(b, p, &p->loaders[i], step, stage);
        }
    }
    for (int i = 0; i < p->count; i++)
        if (chosen >> i & 1)
            gpu_loader_deposit(b, &p->loaders[i], stage);
    close_scopes(b, 1);
    if (commits && p->direct)
        gpu_commit_copies(b);
    close_scopes(b, 1);
}

Pipeline gpu_start_pipeline_of(Builder *b, Tile *tile, const Loader *loaders, int count) {
    const Tiling *t = tile->tiling;
    int64_t stride = (int64_t)t->depth * b->gpu->schedule->splits;
    Expr depth = kernel_count(b->kernel, tile->contraction->depth);
    Expr steps = expr_ceil_div(depth, fixed(stride));
    Pipeline p = {tile, .count = count, .whole = expr_same(expr_times(steps, stride), depth), steps,
                  .ahead = t->stages - 1};
    if (expr_high(steps) <= t->stages)
        p.ahead = (int)expr_high(steps);
    unsigned early = 0;
    for (int i = 0; i < p.count; i++) {
        p.loaders[i] = loaders[i];
        p.direct |= p.loaders[i].direct;
        early |= (unsigned)comes_early(b, &p.loaders[i]) << i;
    }
    if (early && p.ahead)
        fill_first_stages(b, &p, early, false);
    gpu_await_launch(b);
    if (p.ahead)
        fill_first_stages(b, &p, ~early, true);
    return p;
}

Pipeline gpu_start_pipeline(Builder *b, Tile *tile) {
    Loader loaders[1 + MOST_PARTS];
    for (int i = 0; i <= tile->tiling->parts; i++)
        loaders[i] = gpu_loader(b, tile, i);
    return gpu_start_pipeline_of(b, tile, loaders, 1 + tile->tiling->parts);
}

static void multiply(Builder *b, const Pipeline *p, Value stage) {
    if (p->multiply)
        p->multiply(b, p->tile, stage);
    else
        gpu_multiply(b, p->tile, stage);
}

static void refill(Builder *b, const Pipeline *p, Value step, Value stage) {
    for (int i = 0; i < p->count; i++)
        gpu_loader_declare(b, &p->loaders[i]);
    open_if(b, 0, ir_operate(step, IR_LT, index_of(b, p->steps)));
    for (int i = 0; i < p->count; i++)
        fetch(b, p, &p->loaders[i], step, stage);
    close_scopes(b, 1);
}

static void deposit(Builder *b, const Pipeline *p, Value step, Value stage) {
    open_if(b, 0, ir_operate(step, IR_LT, index_of(b, p->steps)));
    for (int i = 0; i < p->count; i++)
        gpu_loader_deposit(b, &p->loaders[i], stage);
    close_scopes(b, 1);
}

static void await_stage(Builder *b, const Pipeline *p, int later) {
    if (p->direct)
        gpu_await_copies(b, later);
    gpu_barrier(b);
}

static void step_in_one_stage(Builder *b, const Pipeline *p, Value step) {
    Value stage = number(b, 0);
    gpu_barrier(b);
    refill(b, p, step, stage);
    deposit(b, p, step, stage);
    if (p->direct)
        gpu_commit_copies(b);
    await_stage(b, p, 0);
    multiply(b, p, stage);
}

static void step_in_ring(Builder *b, const Pipeline *p, Value step) {
    const Tiling *t = p->tile->tiling;
    bool refills = expr_high(p->steps) > p->ahead;
    Value next = ir_plus(step, p->ahead), used = stage_of(b, "used", t, step);
    Value filled = refills ? stage_of(b, "filled", t, next) : NULL;
    await_stage(b, p, p->ahead - 1);
    if (refills)
        refill(b, p, next, filled);
    if (p->direct)
        gpu_commit_copies(b);
    multiply(b, p, used);
    if (refills)
        deposit(b, p, next, filled);
}

void gpu_run_pipeline(Builder *b, const Pipeline *p, const char *sums) {
    gpu_start_sums(b, p->tile, sums);
    Value step = open_loop(b, variable(b, IR_TYPE(INDEX), "step"), number(b, 0),
                           index_of(b, p->steps), 1, UNROLL_NEVER);
    (p->ahead ? step_in_ring : step_in_one_stage)(b, p, step);
    close_scopes(b, 1);
    gpu_end_sums(b, p->tile);
    gpu_barrier(b);
}
