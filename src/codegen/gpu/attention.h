/* What the files that build attention share. attention_tiling.h tells how its work is dealt out. */
#ifndef TAPER_CODEGEN_GPU_ATTENTION_H
#define TAPER_CODEGEN_GPU_ATTENTION_H

#include "codegen/gpu/attention_tiling.h"
#include "codegen/gpu/gemm.h"

typedef struct {
    Attention work;
    AttentionTiling tiling;
    Tile result;
    int64_t most_steps; /* of any block */
    Unit unit;
    Value own_row, own_column; /* in the tile, of the thread's first score */
    Value sharer;              /* its number among those that have scores in the same row */
    Value first_column;        /* of the step in hand */
    Value scores[SCORE_KINDS]; /* as a Tile's sums */
    Value held[SCORE_KINDS];   /* the rows' operands, as [read][fragment], if they stay there */
    /* Arrays of what the step has loaded: [the thread's row][its column], either perhaps of one. */
    Value masks, peaks, shares, deltas;
    /* For each of the thread's rows, the greatest score so far, and its part of the weights' sum.
     */
    Value greatest, total;
} Attending;

static inline int own_rows(const Attending *a) {
    return a->tiling.whole.row_fragments * a->tiling.halves;
}

/* Of the sums in one of the thread's rows: how many a fragment has, and one of them. */
static inline int own_in_fragment(const Attending *a) {
    return a->tiling.whole.fragment_sums / a->tiling.halves;
}

static inline int own_columns(const Attending *a) {
    return a->tiling.scores->fragments * own_in_fragment(a);
}

static inline Value own_sum(const Attending *a, Value sums, Value row, Value column) {
    int halves = a->tiling.halves, each = own_in_fragment(a);
    return ir_element(ir_element(ir_element(sums, ir_div(row, halves)), ir_div(column, each)),
                      ir_scale_add(ir_mod(row, halves), each, ir_mod(column, each)));
}

static inline Value real_of(Builder *b, const Attending *a, double value) {
    DType dtype = a->tiling.whole.sum;
    return constant(b, dtype, scalar_convert((Scalar){.real = value}, F64, dtype));
}

static inline Value quick_exp2(Builder *b, Value x) {
    return CALL_FOR(b, IR_TYPE(F32), "quick_exp2", ANY_DTYPE, x);
}

/* The kernel with only these of its stores, and nothing to load for them. */
static inline const Kernel *with_stores(Builder *b, int first, int count) {
    Kernel *kernel = arena_copy(b->arena, b->kernel, 1, sizeof *kernel);
    kernel->stores.items += first;
    kernel->stores.count = count;
    kernel->formulas.count = 0;
    return kernel;
}

/* attention_products.c. A `stage` is the distance from the first. */
void gpu_hold_rows(Builder *b, Attending *a);
void gpu_add_scores(Builder *b, const Attending *a, int kind, Value stage);
/* Once the scores have become weights. */
void gpu_add_results(Builder *b, const Attending *a, Value stage);

/* attention_scores.c */
void gpu_find_own_scores(Builder *b, Attending *a);
/* Where one of the thread's rows lies in the tile. */
Value gpu_own_row(const Attending *a, Value row);
/* The point of a row in the tile, or of the last if that is past the end. */
const Point *gpu_place_row(Builder *b, const Attending *a, Value row);
/* Where the columns end that a causal query in the tile sees, or where those start that see a key.
 */
Value gpu_diagonal_of(Builder *b, const Attending *a, Value row);
/* Starts the loads that the step's scores will need. */
void gpu_load_for_scores(Builder *b, Attending *a);
/* Adds the mask, and makes those scores -inf that it hides, or that lie past an edge. */
void gpu_mask_scores(Builder *b, const Attending *a, bool scales);
/* Makes a gradient's weights of the scores. */
void gpu_weigh_slopes(Builder *b, const Attending *a);
/* e to the power of x less `shift`. */
Value gpu_weight_of(Builder *b, const Attending *a, Value x, Value shift);

/* attention_softmax.c */
void gpu_start_softmax(Builder *b, Attending *a);
/* Makes weights of the scores, and rescales what has been summed. */
void gpu_step_softmax(Builder *b, const Attending *a);
/* Divides the sums by their rows' totals, and makes the stores that follow the first. It leaves the
 * stages free. */
void gpu_end_softmax(Builder *b, const Attending *a);

#endif
