/* The online softmax. It keeps each row's greatest score so far, and rescales what has been summed
 * when that grows. */
#include "codegen/gpu/attention.h"

#include <math.h>

/* A shift this large, in powers of two, has been rounded by enough to show in a weight. */
static const double large_shift = 0x1p14;

/* Whether the scale waits for the exponential, to which it then costs nothing. */
static bool folds_scale(const Attending *a) {
    const Attention *work = &a->work;
    return a->tiling.whole.instruction && (float)work->scale > 0 &&
           (!work->mask || work->mask->dtype == BOOL);
}

static Value gain_of(Builder *b, const Attending *a) {
    return real_of(b, a, a->work.scale * M_LOG2E);
}

/* What is taken from each exponent, where this is the greatest score. */
static Value shift_for(Builder *b, const Attending *a, Value greatest) {
    return ir_select(ir_operate(greatest, IR_EQ, real_of(b, a, -INFINITY)), real_of(b, a, 0),
                     folds_scale(a) ? ir_operate(greatest, IR_MUL, gain_of(b, a)) : greatest);
}

/* It brings weights that are relative to `greatest` to another shift. */
static Value factor_for(Builder *b, const Attending *a, Value greatest, Value shift) {
    if (!folds_scale(a))
        return gpu_weight_of(b, a, greatest, shift);
    return quick_exp2(b, ir_operate(ir_operate(greatest, IR_MUL, gain_of(b, a)), IR_SUB, shift));
}

static Value greater(Builder *b, const Attending *a, Value x, Value y) {
    return a->tiling.whole.sum == F32 ? CALL_FOR(b, x->type, "greater_number", ANY_DTYPE, x, y)
                                      : combine(b, OP_maximum, F64, x, y);
}

static Value for_each_row(Builder *b, const Attending *a, const char *name) {
    return let(b, array_of(register_type(a->tiling.whole.sum, false), own_rows(a)), name,
               list_of(b, 0, NULL));
}

static void fold_rows(Builder *b, const Attending *a, Value array, Op op) {
    Total *totals = NEW_ARRAY(b->arena, Total, own_rows(a));
    for (int row = 0; row < own_rows(a); row++)
        totals[row] = (Total){ir_element_at(array, row), op, a->tiling.whole.sum};
    gpu_fold(b, totals, own_rows(a), a->tiling.sharers, a->tiling.apart);
}

static void scale_row(Builder *b, const Attending *a, Value sums, int columns, Value row,
                      Value factor) {
    Value sum = own_sum(a, sums, row, gpu_open_unrolled(b, "c", columns));
    assign(b, sum, ir_operate(sum, IR_MUL, factor));
    close_scopes(b, 1);
}

static void scale_results(Builder *b, const Attending *a, Value row, Value factor) {
    scale_row(b, a, a->result.sums, a->tiling.results->fragments * own_in_fragment(a), row, factor);
}

void gpu_start_softmax(Builder *b, Attending *a) {
    a->greatest = for_each_row(b, a, "greatest");
    a->total = for_each_row(b, a, "total");
    assign(b, ir_element(a->greatest, gpu_open_unrolled(b, "r", own_rows(a))),
           real_of(b, a, -INFINITY));
    close_scopes(b, 1);
}

static Value find_greatest(Builder *b, const Attending *a) {
    Value found = for_each_row(b, a, "found"), row = gpu_open_unrolled(b, "r", own_rows(a));
    Value own = ir_element(found, row);
    assign(b, own, ir_element(a->greatest, row));
    Value score = own_sum(a, a->scores[SCORES], row, gpu_open_unrolled(b, "c", own_columns(a)));
    assign(b, own, greater(b, a, own, score));
    close_scopes(b, 1);
    /* A fold's maximum would take three instructions, to keep a NaN that the total keeps anyway. */
    bool is_in_wave = a->tiling.whole.instruction;
    for (int other = 1; is_in_wave && other < a->tiling.sharers; other *= 2)
        assign(b, own,
               greater(b, a, own,
                       CALL_FOR(b, own->type, "exchange", F32, own,
                                number(b, (int64_t)other * a->tiling.apart))));
    close_scopes(b, 1);
    if (!is_in_wave)
        fold_rows(b, a, found, OP_maximum);
    return found;
}

/* A multiply-add takes a rounded shift from an exact product, which for huge scores could overflow
 * the greatest weight. Those are multiplied first. Returns what is left to multiply by. */
static Value unfold_if_large(Builder *b, const Attending *a, Value shifts) {
    Value gain = define(b, gain_of(b, a)), largest = define(b, real_of(b, a, 0));
    Value shift = ir_element(shifts, gpu_open_unrolled(b, "r", own_rows(a)));
    assign(b, largest, greater(b, a, largest, ir_apply(OP_abs, F32, shift->type, 1, &shift)));
    close_scopes(b, 1);
    open_if(b, 0, ir_operate(largest, IR_GE, real_of(b, a, large_shift)));
    b->scope->statement->is_rare = true;
    scale_row(b, a, a->scores[SCORES], own_columns(a), gpu_open_unrolled(b, "r", own_rows(a)),
              gain);
    close_scopes(b, 1);
    assign(b, gain, real_of(b, a, 1));
    close_scopes(b, 1);
    return gain;
}

void gpu_step_softmax(Builder *b, const Attending *a) {
    gpu_mask_scores(b, a, !folds_scale(a));
    Value found = find_greatest(b, a), shifts = for_each_row(b, a, "shifts");
    Value row = gpu_open_unrolled(b, "r", own_rows(a));
    Value shift = ir_element(shifts, row), total = ir_element(a->total, row);
    assign(b, shift, shift_for(b, a, ir_element(found, row)));
    if (a->most_steps > 1) {
        Value factor = define(b, factor_for(b, a, ir_element(a->greatest, row), shift));
        assign(b, total, ir_operate(total, IR_MUL, factor));
        scale_results(b, a, row, factor);
    }
    assign(b, ir_element(a->greatest, row), ir_element(found, row));
    close_scopes(b, 1);
    Value gain = folds_scale(a) ? unfold_if_large(b, a, shifts) : NULL;
    gpu_open_unrolled(b, "r", own_rows(a));
    Value score = own_sum(a, a->scores[SCORES], row, gpu_open_unrolled(b, "c", own_columns(a)));
    assign(b, score,
           gain ? quick_exp2(b, multiply_add(F32, score, gain,
                                             ir_apply(OP_neg, F32, shift->type, 1, &shift)))
                : gpu_weight_of(b, a, score, shift));
    assign(b, total, ir_add(total, score));
    close_scopes(b, 2);
}

/* A row's greatest score and its total, in the table of this number. */
static Value shown(Builder *b, const Attending *a, Value table, Value row, Value block) {
    const Tiling *t = &a->tiling.whole;
    Value place = ir_add(gpu_shared(b, a->tiling.totals_at),
                         ir_times(ir_scale_add(table, t->rows, gpu_own_row(a, row)),
                                  2 * (int64_t)dtype_info[t->sum].bytes));
    if (block)
        place = CALL_FOR(b, place->type, "in_block", ANY_DTYPE, place, block);
    return ir_dereference(memory_type(t->sum, 2), place);
}

static void show_totals(Builder *b, const Attending *a, Value peaks, Value table, Value is_silent) {
    open_if(b, 0, ir_operate_with(is_silent, IR_EQ, 0));
    Value row = gpu_open_unrolled(b, "r", own_rows(a)), place = shown(b, a, table, row, NULL);
    Value both = let(b, place->type, "both", NULL);
    assign(b, gpu_element(both, 0), ir_element(peaks, row));
    assign(b, gpu_element(both, 1), ir_element(a->total, row));
    assign(b, place, both);
    close_scopes(b, 2);
}

/* Gives each thread the greatest scores and the totals of all slices, or of all blocks. */
static void join_totals(Builder *b, const Attending *a, Value peaks, bool of_blocks) {
    const Tiling *t = &a->tiling.whole;
    int count = of_blocks ? t->cluster : t->slices;
    Value last = number(b, t->slices > 1 ? t->slices : 0);
    show_totals(b, a, peaks, of_blocks ? last : a->unit.slice,
                of_blocks ? ir_add(a->sharer, a->unit.slice) : a->sharer);
    if (of_blocks)
        PERFORM(b, "sync_cluster", ANY_DTYPE, NULL);
    else
        gpu_barrier(b);
    Value row = gpu_open_unrolled(b, "r", own_rows(a));
    Value peak = ir_element(peaks, row), total = ir_element(a->total, row);
    Value parts = let(b, array_of(memory_type(t->sum, 2), count), "parts", NULL);
    Value i = gpu_open_unrolled(b, "i", count), part = ir_element(parts, i);
    assign(b, part, of_blocks ? shown(b, a, last, row, i) : shown(b, a, i, row, NULL));
    assign(b, peak, greater(b, a, peak, gpu_element(part, 0)));
    close_scopes(b, 1);
    Value shift = define(b, shift_for(b, a, peak));
    assign(b, total, real_of(b, a, 0));
    gpu_open_unrolled(b, "i", count);
    assign(b, total,
           multiply_add(t->sum, gpu_element(part, 1), factor_for(b, a, gpu_element(part, 0), shift),
                        total));
    close_scopes(b, 2);
}

/* One thread of all that have the row stores them. */
static void store_statistics(Builder *b, const Attending *a, Value row, Value peak, Value second) {
    const Kernel *kernel = b->kernel;
    Value is_silent = ir_add(ir_add(a->result.first_column, a->sharer), a->unit.slice);
    Value place = gpu_own_row(a, row),
          rows = index_of(b, kernel_count(kernel, a->work.result.rows));
    open_if(b, 0,
            ir_operate(ir_operate_with(is_silent, IR_EQ, 0), IR_AND,
                       ir_operate(ir_add(a->result.first_row, place), IR_LT, rows)));
    const Point *point = gpu_place_row(b, a, place);
    remember_formula(b, kernel->stores.items[1]->value, point, peak);
    remember_formula(b, kernel->stores.items[2]->value, point, second);
    b->kernel = with_stores(b, 1, 2);
    gpu_store(b, point);
    b->kernel = kernel;
    close_scopes(b, 1);
}

void gpu_end_softmax(Builder *b, const Attending *a) {
    const Tiling *t = &a->tiling.whole;
    bool is_part = b->gpu->schedule->splits > t->cluster;
    fold_rows(b, a, a->total, OP_add);
    Value peaks = for_each_row(b, a, "peaks"), row = gpu_open_unrolled(b, "r", own_rows(a));
    assign(b, ir_element(peaks, row), ir_element(a->greatest, row));
    close_scopes(b, 1);
    if (t->slices > 1)
        join_totals(b, a, peaks, false);
    else
        gpu_barrier(b);
    if (t->cluster > 1)
        join_totals(b, a, peaks, true);
    row = gpu_open_unrolled(b, "r", own_rows(a));
    Value peak = ir_element(peaks, row), total = ir_element(a->total, row), one = real_of(b, a, 1);
    /* A row that sees no key has sums of 0, which an infinite share makes NaN. */
    Value is_empty = ir_operate_with(total, IR_EQ, 0), stays_zero = is_empty;
    if (!b->kernel->subject->at->attention.zero_empty)
        stays_zero = ir_operate_with(index_of(b, a->work.length), IR_EQ, 0);
    Value share =
        is_part
            ? one
            : define(b, ir_select(stays_zero, real_of(b, a, 0), ir_operate(one, IR_DIV, total)));
    Value factor = share;
    if (t->slices * t->cluster > 1)
        factor = ir_operate(share, IR_MUL,
                            factor_for(b, a, ir_element(a->greatest, row), shift_for(b, a, peak)));
    scale_results(b, a, row, define(b, factor));
    if (b->kernel->stores.count > 1) {
        peak = folds_scale(a) ? ir_operate(peak, IR_MUL, real_of(b, a, a->work.scale)) : peak;
        store_statistics(b, a, row, is_part ? peak : ir_select(is_empty, real_of(b, a, 0), peak),
                         is_part ? total : share);
    }
    close_scopes(b, 1);
}
