/* Attention's products. With a matrix instruction, the weights go from one product's sums to the
 * next one's operand within each thread. Without, they go through shared memory. */
#include "codegen/gpu/attention.h"

static Value read_rows(Builder *b, const Tiling *t, const Unit *unit, Value read, Value rows) {
    Value i = gpu_open_unrolled(b, "i", t->row_fragments);
    gpu_read_fragment(b, t, unit, 0, number(b, 0), i, read, ir_element(rows, i));
    close_scopes(b, 1);
    return rows;
}

static ValueType rows_type(const Tiling *t) {
    return array_of(gpu_fragment_type(t, 0), t->row_fragments);
}

/* A slice has columns of its own in the scores, which are the depth of the results. */
static Unit unit_of_scores(Builder *b, const Attending *a) {
    const Tiling *whole = &a->tiling.whole;
    Unit unit = a->unit;
    unit.column = ir_scale_add(unit.slice, whole->depth / whole->slices, unit.column);
    unit.slice = number(b, 0);
    return unit;
}

void gpu_hold_rows(Builder *b, Attending *a) {
    Unit unit = unit_of_scores(b, a);
    for (int kind = 0; kind < a->work.score_count; kind++) {
        const Product *p = &a->tiling.scores[kind];
        ValueType type = array_of(rows_type(&p->tiling), p->reads);
        a->held[kind] = declare(b, fresh_variable(b, type, "held"), NULL);
        Value read = gpu_open_unrolled(b, "k", p->reads);
        read_rows(b, &p->tiling, &unit, read, ir_element(a->held[kind], read));
        close_scopes(b, 1);
    }
}

static Value open_reads(Builder *b, const Product *p) {
    enum { MOST_UNROLLED = 1024 }; /* multiplications */
    const Tiling *t = &p->tiling;
    int each = t->row_fragments * p->fragments * t->read_depth;
    Unroll unroll = t->instruction || p->reads * each <= MOST_UNROLLED ? UNROLL_FULLY : UNROLL_BY_4;
    /* OpenCL compiles at the first launch, and slowly. */
    if (b->device->gpu->wave_width == 1 || gpu_unrolling_of_reads(b, t) == UNROLL_NEVER)
        unroll = UNROLL_NEVER;
    return open_loop(b, variable(b, IR_TYPE(I32), "k"), number(b, 0), number(b, p->reads), 1,
                     unroll);
}

/* Adds one read of the depth to the sums from column fragment `first` on. */
static void multiply(Builder *b, const Product *p, const Unit *unit, Value stage, Value read,
                     Value rows, Value sums, int first) {
    const Tiling *t = &p->tiling;
    Value j = gpu_open_unrolled(b, "j", p->fragments);
    Value right = let(b, gpu_fragment_type(t, 1), "b", NULL);
    gpu_read_fragment(b, t, unit, 1, stage, j, read, right);
    Value i = gpu_open_unrolled(b, "i", t->row_fragments), left = ir_element(rows, i);
    Value fragment = ir_element(ir_element(sums, i), ir_plus(j, first));
    if (t->instruction) {
        gpu_multiply_fragments(b, t, fragment, left, right);
    } else {
        Value e = gpu_open_unrolled(b, "e", t->read_depth), sum = ir_element_at(fragment, 0);
        assign(b, sum, multiply_add(t->sum, ir_element(left, e), ir_element(right, e), sum));
        close_scopes(b, 1);
    }
    close_scopes(b, 2);
}

void gpu_add_scores(Builder *b, const Attending *a, int kind, Value stage) {
    const Product *p = &a->tiling.scores[kind];
    Unit unit = unit_of_scores(b, a);
    Value read = open_reads(b, p);
    Value rows = a->held[kind] ? ir_element(a->held[kind], read)
                               : read_rows(b, &p->tiling, &unit, read,
                                           let(b, rows_type(&p->tiling), "a", NULL));
    multiply(b, p, &unit, stage, read, rows, a->scores[kind], 0);
    close_scopes(b, 1);
}

static Value weight_at(const Tiling *t, Value weights, Value place) {
    return ir_element(ir_element(weights, ir_div(place, t->fragment_sums)),
                      ir_mod(place, t->fragment_sums));
}

/* Word `n` of a row fragment, counted through all reads. RDNA 3 has every other weight in the other
 * half of the wave, and TF32 wants each four with the middle two swapped. */
static Value word_of_weights(Builder *b, const Attending *a, Value weights, Value n) {
    const Tiling *t = &a->tiling.whole;
    ValueType word = IR_TYPE(U32);
    if (t->held[0] == F32) {
        Value place =
            ir_scale_add(ir_div(n, 4), 4, ir_scale_add(ir_mod(n, 2), 2, ir_mod(ir_div(n, 2), 2)));
        return CALL_FOR(b, word, "round_to_tf32", ANY_DTYPE,
                        CALL_FOR(b, word, "u32_of", F32, weight_at(t, weights, place)));
    }
    if (!tiling_has(t, MATRIX_WMMA))
        return CALL_FOR(b, word, "pair", t->held[0], weight_at(t, weights, ir_times(n, 2)),
                        weight_at(t, weights, ir_plus(ir_times(n, 2), 1)));
    Value own = weight_at(t, weights, n);
    Value other =
        define(b, CALL_FOR(b, own->type, "exchange", F32, own, number(b, a->tiling.apart)));
    return CALL_FOR(b, word, "pair", t->held[0], ir_select(a->sharer, other, own),
                    ir_select(a->sharer, own, other));
}

static void round_weights(Builder *b, const Attending *a, Value weights, Value read, Value rows) {
    int words = gpu_fragment_words(&a->tiling.whole, 0);
    Value i = gpu_open_unrolled(b, "i", a->tiling.whole.row_fragments);
    Value w = gpu_open_unrolled(b, "w", words);
    assign(b, ir_element(ir_element(rows, i), w),
           word_of_weights(b, a, ir_element(weights, i), ir_scale_add(read, words, w)));
    close_scopes(b, 2);
}

static void put_weights(Builder *b, const Attending *a, int part) {
    const Layout *layout = a->tiling.results[part].tiling.operands;
    OneSum at = gpu_open_sums(b, &(Tile){.tiling = &a->tiling.scores->tiling,
                                         .sums = a->scores[a->work.weighed_by[part]]});
    Value place = ir_add(gpu_shared(b, layout->offset), gpu_offset_in(b, layout, at.position));
    assign(b, ir_dereference(at.sum->type, place), at.sum);
    close_scopes(b, 3);
}

void gpu_add_results(Builder *b, const Attending *a, Value stage) {
    bool is_plain = !a->tiling.whole.instruction;
    for (int part = 0; part < a->work.result.parts && is_plain; part++)
        put_weights(b, a, part);
    if (is_plain)
        gpu_barrier(b);
    for (int part = 0; part < a->work.result.parts; part++) {
        const Product *p = &a->tiling.results[part];
        Unit unit = a->unit;
        unit.slice = ir_times(unit.slice, p->reads);
        Value read = open_reads(b, p), rows = let(b, rows_type(&p->tiling), "a", NULL);
        if (is_plain)
            read_rows(b, &p->tiling, &unit, read, rows);
        else
            round_weights(b, a, a->scores[a->work.weighed_by[part]], read, rows);
        multiply(b, p, &unit, stage, read, rows, a->result.sums, part * p->tiling.column_fragments);
        close_scopes(b, 1);
    }
}
