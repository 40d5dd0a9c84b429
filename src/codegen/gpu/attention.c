/* Builds attention as one kernel, in which no score leaves the block. A block has a tile of queries
 * and goes through the keys a tile at a time. It keeps each row's greatest score so far, and
 * rescales what it has summed when that grows. */
#include "codegen/gpu/tiles.h"

#include <math.h>

typedef struct {
    Attention work;
    AttentionTiling tiling;
    Tile scores, result;
    DType dtype;
    const char *type, *never;
    int team, share; /* threads for a row of scores, and the scores that each has */
    Expr keys;
} Attender;

/* Leaves the thread's scores in `found`, and their maximum in `greatest`. */
static void score(Writer *w, const Attender *a) {
    Coder *coder = w->coder;
    const Contraction *c = &a->work.scores;
    Expr queries = kernel_count(w->kernel, c->rows);
    emit(coder, "%s found[%d], greatest = before;", a->type, a->share);
    gpu_open_unrolled(w, "turn", a->share);
    emit(coder, "const int column = turn * %d + member;", a->team);
    emit(coder, "found[turn] = %s;", a->never);
    Expr query = gpu_define_index(w, GPU_ROW, queries, "first_row + row");
    Expr key = gpu_define_index(w, GPU_COLUMN, a->keys, "first_key + column");
    emit(coder, "if (i%d >= %s || i%d >= %s) continue;", GPU_ROW, gpu_spell(w, queries), GPU_COLUMN,
         gpu_spell(w, a->keys));
    coder->scope->defines |= VARIABLE(GPU_ITEM) | ALL_KERNEL_VARIABLES;
    Strand at = gpu_place(w, gpu_place(w, a->scores.batch, c->rows, query, 1), c->columns, key, 1);
    const char *product;
    gpu_gather_results(w, &a->tiling.scores, 0, 1, &product);
    gpu_set_value(w, c->products[0], at.points, product);
    emit(coder, "found[turn] = %s;", gpu_value(w, a->work.result.products[0]->operands[0], at, 0));
    emit(coder, "greatest = maximum_%s(greatest, found[turn]);", a->type);
    scope_close(coder);
    gpu_fold(w, &(Total){"greatest", OP_maximum, a->dtype}, 1, a->team, 1);
}

static void put_weight(Writer *w, const Attender *a, int offset, const char *weight) {
    const Tiling *t = &a->tiling.result;
    emit(w->coder, "((LOCAL %s *)(shared + %d + row * %d))[turn * %d + member] = %s;",
         memory_type(t->held[0]), offset, t->pitch, a->team, weight);
}

/* Puts the weights in shared memory, and each row's factor for the older sums. A matrix instruction
 * takes a weight as the sum of two 16-bit numbers, since the graph does not round it. */
static void weigh(Writer *w, const Attender *a) {
    Coder *coder = w->coder;
    const Tiling *t = &a->tiling.result;
    emit(coder, "const %s shift = greatest == %s ? 0 : greatest;", a->type, a->never);
    emit(coder, "const %s factor = MATH_%s(exp)(before - shift);", a->type, a->type);
    emit(coder, "before = greatest, total *= factor;");
    emit(coder, "if (member == 0) factors[row] = factor;");
    gpu_open_unrolled(w, "turn", a->share);
    emit(coder, "const %s weight = MATH_%s(exp)(found[turn] - shift);", a->type, a->type);
    emit(coder, "total += weight;");
    emit(coder, "const %s rounded = %s;", memory_type(t->held[0]),
         gpu_narrow(w, t->held[0], "weight"));
    put_weight(w, a, a->tiling.weights_at, "rounded");
    if (a->tiling.remainders_at) {
        emit(coder, "const f32 rest = weight - %s;", gpu_widen(w, t->held[0], "rounded"));
        put_weight(w, a, a->tiling.remainders_at, gpu_narrow(w, t->held[0], "rest"));
    }
    scope_close(coder);
}

/* If the mask is causal and the rows are the queries, the block stops after its last one's key. */
static const char *count_seen_keys(Writer *w, const Attender *a) {
    const Contraction *c = &a->work.scores;
    const char *all = gpu_spell(w, a->keys);
    if (!w->kernel->subject->at->attention.causal || c->rows != VARIABLE(ATTENTION_QUERY))
        return all;
    return string_format(w->arena, "minimum_i64(%s, first_row + %d)", all, a->tiling.scores.rows);
}

static void attend_to_keys(Writer *w, const Attender *a) {
    Coder *coder = w->coder;
    int keys = a->tiling.scores.columns;
    const char *stage = string_format(w->arena, "%d", a->tiling.weights_at);
    Feed values = gpu_feed(w, &a->result, 1);
    emit(coder, "const idx seen = %s;", count_seen_keys(w, a));
    scope_open(coder, 0, "ROLLED for (idx first_key = 0; first_key < seen; first_key += %d) {",
               keys);
    gpu_feed_declare(w, &values);
    gpu_feed_fetch(w, &values, string_format(w->arena, "first_key / %d", keys),
                   expr_is(expr_mod(a->keys, fixed(keys)), 0), stage);
    gpu_run_depth(w, &a->scores);
    gpu_feed_deposit(w, &values, stage);
    gpu_spill_sums(w, &a->scores, "0");
    if (values.direct)
        emit(coder, "copy_commit(); COPY_WAIT(0);");
    emit(coder, "sync_block();");
    score(w, a);
    weigh(w, a);
    emit(coder, "sync_block();");
    gpu_open_sums(w, &a->result);
    emit(coder, "sums[i][j][e] *= factors[row];");
    gpu_close(w, 3);
    gpu_multiply(w, &a->result, stage, 0);
    if (a->tiling.remainders_at)
        gpu_multiply(w, &a->result, stage, a->tiling.remainders_at - a->tiling.weights_at);
    emit(coder, "sync_block();");
    scope_close(coder);
}

void gpu_write_attention(Writer *w) {
    Coder *coder = w->coder;
    Attender a = {.work = gpu_find_attention(w->kernel)};
    bool suits = !gpu_tile_attention(w->gpu, w->kernel, w->schedule, &a.tiling);
    ensure(suits);
    gpu_take_shared(w, a.tiling.bytes);
    a.dtype = a.tiling.result.sum;
    a.type = register_type(a.dtype);
    a.never = gpu_constant(w, a.dtype, (Scalar){.real = -INFINITY});
    a.team = w->schedule->threads / w->schedule->rows;
    a.share = w->schedule->columns / a.team;
    a.keys = kernel_count(w->kernel, a.work.scores.columns);
    a.result = gpu_start_tile(w, &a.work.result, &a.tiling.result);
    a.scores = (Tile){&a.work.scores, &a.tiling.scores, a.result.batch,
                      "first_row",    "first_key",      "scores"};
    emit(coder, "const int row = thread / %d, member = thread %% %d;", a.team, a.team);
    emit(coder, "LOCAL %s *factors = (LOCAL %s *)(shared + %d);", a.type, a.type,
         a.tiling.factors_at);
    emit(coder, "%s before = %s, total = 0;", a.type, a.never);
    gpu_start_sums(w, &a.result);
    attend_to_keys(w, &a);
    gpu_fold(w, &(Total){"total", OP_add, a.dtype}, 1, a.team, 1);
    /* A row that sees no key has sums of 0, which an infinite factor makes NaN. */
    emit(coder, "if (member == 0) factors[row] = total == 0 && (%d || seen == 0) ? 1 : 1 / total;",
         w->kernel->subject->at->attention.zero_empty != 0);
    gpu_finish_tile(w, &a.result, "factors");
}
