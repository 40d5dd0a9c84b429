#include "codegen/gpu/attention_tiling.h"

#include "base/integer.h"

enum {
    MOST_RESULTS = 128,   /* registers of a thread; half as many without a matrix instruction */
    SPARE_REGISTERS = 70, /* for addresses, totals and fragments on their way */
    FEWEST_SPARE_REGISTERS = 32,
};

/* Takes off what makes a gradient's weight of a score, and returns the score. */
static const Formula *unweigh(Attention *a, const Formula *x) {
    if (x->operands[0]->op == OP_mul) {
        a->scores[SLOPES].products[0] = x->operands[1]->operands[0];
        a->delta = x->operands[1]->operands[1];
        a->weighed_by[0] = SLOPES;
        a->score_count = SCORE_KINDS;
        x = x->operands[0];
    }
    a->share = x->operands[1];
    x = x->operands[0]->operands[0];
    a->peak = x->operands[1];
    return x->operands[0];
}

static const Formula *stored_product(const Store *store) {
    const Formula *x = store->value;
    while (x->kind != FORMULA_PRODUCT)
        x = x->operands[0];
    return x;
}

Attention gpu_find_attention(const Kernel *kernel) {
    const Node *node = kernel->subject;
    int64_t gives = node->at->attention.gives;
    const Store *stored = kernel->stores.items[0];
    const Formula *result = stored_product(stored), *x = result->operands[0];
    Attention a = {.score_count = 1,
                   .ends = result->operands[2],
                   .by_keys = gives == GIVES_DK || gives == GIVES_DV,
                   .causal = node->at->attention.causal,
                   .scale = node->at->attention.scale};
    x = a.by_keys || gives == GIVES_DQ ? unweigh(&a, x) : x;
    x = a.causal ? x->operands[1] : x;
    a.mask = x->op == OP_mul ? NULL : x->operands[0];
    a.scores[SCORES].products[0] = (a.mask ? x->operands[1] : x)->operands[0];
    Variables batch = kernel->axes & (VARIABLE(ATTENTION_QUERY) - 1);
    Variables columns = kernel->axes & VARIABLE(ATTENTION_QUERY + (a.by_keys ? 1 : 2));
    Variables rows = kernel->axes & ~batch & ~columns;
    a.sharing = kernel->extents[ATTENTION_QUERY + (a.by_keys ? 3 : 1)];
    for (int i = 0; i < a.score_count; i++) {
        const Formula *product = a.scores[i].products[0];
        ensure(product);
        a.scores[i] =
            (Contraction){{product}, 1, batch, rows, result->over, .depth = product->over};
    }
    a.result = (Contraction){{result}, 1, batch, rows, columns, .depth = result->over};
    if (a.by_keys && kernel->stores.count > 1)
        a.result.products[a.result.parts++] = stored_product(kernel->stores.items[1]);
    a.result.stores_down = gpu_stride(&stored->access, rows) < gpu_stride(&stored->access, columns);
    a.length = kernel_count(kernel, result->over);
    a.width = kernel_count(kernel, columns);
    return a;
}

static bool share_among_waves(int threads, Tiling *t, AttentionTiling *all) {
    const MatrixInstruction *instruction = t->instruction;
    bool is_swapped = tiling_is_swapped(t);
    int waves = threads / t->unit_threads;
    t->fragment_rows = instruction->m;
    t->fragment_columns = instruction->n;
    t->fragment_sums = instruction->m * instruction->n / t->unit_threads;
    t->read_depth = instruction->k * t->kpack;
    t->row_units = (int)min_int(waves, t->rows / instruction->m);
    all->halves = is_swapped ? 1 : 2;
    all->adjoining = is_swapped ? matrix_adjoining_rows(instruction) : 2;
    all->sharers = t->unit_threads * all->halves / instruction->m;
    all->apart = is_swapped ? instruction->m : 1;
    if (!t->row_units)
        return false;
    t->slices = waves / t->row_units;
    return t->columns / t->slices >= max_int(instruction->n, instruction->k);
}

/* A thread's share is as square as it can be while a row stays within a wave. */
static bool share_among_threads(const Gpu *gpu, int threads, Tiling *t, AttentionTiling *all) {
    int most_sharers = gpu->wave_width > 1 ? gpu->wave_width : 8;
    t->read_depth = ACCESS_BYTES / dtype_info[t->sum].bytes;
    for (; threads > 1; threads /= 2) {
        int rows = t->rows / t->row_units, columns = t->columns / t->column_units;
        bool by_rows = rows > 1 && (rows > columns || t->column_units >= most_sharers);
        *(by_rows ? &t->row_units : &t->column_units) *= 2;
    }
    all->halves = all->adjoining = all->apart = 1;
    all->sharers = t->column_units;
    return t->columns >= max_int(t->column_units, t->read_depth);
}

static int sum_registers(const Product *p) {
    const Tiling *t = &p->tiling;
    return t->row_fragments * p->fragments * t->fragment_sums * dtype_info[t->sum].bytes / 4;
}

static int count_within(const Kernel *kernel, Variables set, int length, int step) {
    return (int)ceil_div(max_int(min_int(expr_high(kernel_count(kernel, set)), length), 1), step);
}

/* Where a head is wider than the tile, each block computes the scores for itself. */
static Product plan_result(const Kernel *kernel, const Attention *a, Tiling t) {
    int narrowest = t.fragment_columns * t.column_units, widest = (int)max_int(2 * t.depth, 32);
    int most = t.instruction ? MOST_RESULTS : MOST_RESULTS / 2;
    t.depth = t.columns;
    t.columns = narrowest;
    t.column_fragments = 1;
    if (t.instruction) {
        t.kpack = tiling_is_swapped(&t) || t.depth / t.slices < t.read_depth ? 1 : t.kpack;
        t.read_depth = t.instruction->k * t.kpack;
    }
    while (t.columns < widest && t.columns < kernel_trips(kernel, a->result.columns) &&
           2 * tiling_sums(&t) * a->result.parts * dtype_info[t.sum].bytes / 4 <= most) {
        t.columns *= 2;
        t.column_fragments *= 2;
    }
    return (Product){t, t.depth / t.slices / t.read_depth,
                     .fragments = count_within(kernel, a->result.columns, t.columns, narrowest)};
}

/* The head is innermost, but for the results of those that cannot transpose as they read. */
static void place_operand(Tiling *t, int side, bool is_across, int *bytes) {
    Layout *l = &t->operands[side];
    *l = (Layout){t->held[side],   side ? t->columns : t->rows, t->depth, is_across, ACCESS_BYTES,
                  .offset = *bytes};
    *bytes += (int)ceil_div(layout_bytes(l), BANK_ROW_BYTES) * BANK_ROW_BYTES;
}

static void lay_out(const Attention *a, AttentionTiling *t) {
    int bytes = 0;
    for (int i = 0; i < a->score_count; i++)
        place_operand(&t->scores[i].tiling, 0, false, &bytes);
    for (int i = 0; i < a->result.parts && !t->whole.instruction; i++)
        place_operand(&t->results[i].tiling, 0, false, &bytes);
    int first_stage = bytes;
    for (int i = 0; i < a->score_count; i++)
        place_operand(&t->scores[i].tiling, 1, false, &bytes);
    for (int i = 0; i < a->result.parts; i++) {
        Product *p = &t->results[i];
        int lender = a->weighed_by[i] == SLOPES ? SCORES : SLOPES;
        bool transposes = tiling_has(&p->tiling, MATRIX_MMA);
        p->borrows = transposes && lender < a->score_count && !t->is_deep &&
                     p->tiling.columns == t->scores[lender].tiling.depth &&
                     p->tiling.columns >= expr_high(a->width);
        int lent = p->borrows ? t->scores[lender].tiling.operands[1].offset : 0;
        place_operand(&p->tiling, 1, transposes, p->borrows ? &lent : &bytes);
        p->tiling.operands[1].parting = transposes ? 0 : tiling_parting(&p->tiling);
    }
    t->stage_bytes = bytes - first_stage;
    t->totals_at = first_stage + t->stages * t->stage_bytes;
}

/* Returns the least that a thread needs. */
static int count_registers(const Attention *a, AttentionTiling *t, int most) {
    const Tiling *scores = &t->scores[SCORES].tiling;
    int sums = 0, held = 0, found = sum_registers(t->scores);
    for (int i = 0; i < a->result.parts; i++)
        sums += sum_registers(&t->results[i]);
    for (int i = 0; i < a->score_count; i++) {
        sums += found;
        held += t->scores[i].reads * scores->row_fragments * scores->read_depth *
                dtype_info[scores->held[0]].bytes / 4 * scores->fragment_rows /
                (tiling_has(scores, MATRIX_WMMA) ? scores->fragment_rows : scores->unit_threads);
    }
    const Formula *loaded[] = {a->mask, a->peak, a->share, a->delta};
    int rows = scores->row_fragments * t->halves;
    t->registers = sums + SPARE_REGISTERS;
    for (int i = 0; i < COUNT_OF(loaded); i++)
        if (loaded[i])
            t->registers += (loaded[i]->variables & a->result.rows ? rows : 1) *
                            (loaded[i]->variables & a->result.depth ? found / rows : 1);
    t->holds_rows = scores->instruction && !t->is_deep && t->registers + held <= most &&
                    expr_high(a->length) > (int64_t)t->stages * scores->columns;
    t->registers += t->holds_rows ? held : 0;
    return sums + FEWEST_SPARE_REGISTERS;
}

/* Returns the bytes that folding a row's totals takes beyond those. */
static int plan_ending(const Gpu *gpu, const Attention *a, int threads, AttentionTiling *t) {
    Tiling *whole = &t->whole;
    gpu_plan_passes(&a->result, whole, whole->row_fragments);
    while (whole->pass_fragments > 1 && whole->result_bytes > t->totals_at)
        gpu_plan_passes(&a->result, whole, whole->pass_fragments / 2);
    int sum_bytes = dtype_info[whole->sum].bytes;
    t->totals_at =
        (int)ceil_div(max_int(t->totals_at, whole->result_bytes), ACCESS_BYTES) * ACCESS_BYTES;
    int shown = (whole->slices > 1 ? whole->slices : 0) + (whole->cluster > 1);
    t->bytes = t->totals_at + (a->peak ? 0 : shown * whole->rows * 2 * sum_bytes);
    return !a->peak && t->sharers > gpu->wave_width
               ? threads * whole->row_fragments * sum_bytes + ACCESS_BYTES
               : 0;
}

const char *gpu_tile_attention(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *s,
                               AttentionTiling *t) {
    Attention a = gpu_find_attention(kernel);
    const Formula *product = a.scores[SCORES].products[0];
    Tiling common = {.sum = product->dtype,
                     .rows = s->rows,
                     .columns = s->columns,
                     .parts = 1,
                     .depth = s->depth,
                     .unit_threads = s->matrix_instr_nonkdim ? gpu->wave_width : 1,
                     .row_units = 1,
                     .column_units = 1,
                     .slices = 1,
                     .fragment_rows = 1,
                     .fragment_columns = 1,
                     .fragment_sums = 1,
                     .kpack = s->kpack,
                     .is_chained = true,
                     .cluster = gpu_splits_in_cluster(gpu, s) ? s->splits : 1};
    if (s->matrix_instr_nonkdim) {
        common.instruction = gpu_instruction(gpu, product, s->matrix_instr_nonkdim);
        if (!common.instruction)
            return "the device has no such matrix instruction for attention's operands";
    }
    common.held[0] = common.held[1] = common.instruction ? common.instruction->operand : common.sum;
    *t = (AttentionTiling){.stages = s->stages};
    if (!(common.instruction ? share_among_waves(s->threads, &common, t)
                             : share_among_threads(gpu, s->threads, &common, t)) ||
        s->depth < common.read_depth)
        return "the tile is too small for the block or the instruction";
    common.row_fragments = s->rows / common.row_units / common.fragment_rows;
    common.column_fragments =
        s->columns / common.slices / common.column_units / common.fragment_columns;
    t->results[0] = t->results[1] = plan_result(kernel, &a, common);
    t->whole = t->results[0].tiling;
    t->whole.parts = a.result.parts;
    t->whole.column_fragments *= a.result.parts;
    common.slices = t->results[0].tiling.slices = t->results[1].tiling.slices = 1;
    for (int i = 0; i < a.score_count; i++) {
        Variables head = a.scores[i].depth;
        t->scores[i] = (Product){common, count_within(kernel, head, s->depth, common.read_depth),
                                 .fragments = common.column_fragments};
        t->is_deep |= expr_high(kernel_count(kernel, head)) > s->depth;
    }
    if (t->is_deep && s->stages > 1)
        return "a head that is longer than the tile's depth allows only one stage";
    int most = (int)min_int(min_int(gpu->thread_registers, gpu->unit_registers / s->threads),
                            MOST_REGISTERS);
    if (count_registers(&a, t, most) > most)
        return "the tile does not fit in registers";
    lay_out(&a, t);
    int folded = plan_ending(gpu, &a, s->threads, t);
    if (t->whole.results.lines * t->whole.results.depth < t->whole.cluster)
        return "the tile is too small for the cluster";
    return t->bytes + folded <= gpu->shared_bytes ? NULL : "the tile does not fit in shared memory";
}
