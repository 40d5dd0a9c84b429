/* Which scores a thread has, and what is done to each by itself. */
#include "codegen/gpu/attention.h"

#include <math.h>

enum { HALF_ROWS = 8 }; /* between the two that a lane has of mma.sync's fragment */

void gpu_find_own_scores(Builder *b, Attending *a) {
    const AttentionTiling *t = &a->tiling;
    const Tiling *whole = &t->whole;
    Unit unit = a->unit = gpu_declare_unit(b, whole);
    a->sharer = gpu_let(b, "sharer", ir_mod(ir_div(b->gpu->thread, t->apart), t->sharers));
    Value in_fragment = t->apart > 1 ? ir_mod(unit.lane, t->apart) : ir_div(unit.lane, t->sharers);
    a->own_row = gpu_let(b, "own_row", ir_add(unit.row, in_fragment));
    a->own_column = gpu_let(
        b, "own_column",
        ir_scale_add(unit.slice, whole->depth / whole->slices, ir_times(a->sharer, t->adjoining)));
}

Value gpu_own_row(const Attending *a, Value row) {
    const Tiling *t = &a->tiling.whole;
    int halves = a->tiling.halves;
    return ir_add(a->own_row,
                  ir_scale_add(ir_div(row, halves), (int64_t)t->row_units * t->fragment_rows,
                               ir_times(ir_mod(row, halves), HALF_ROWS)));
}

/* How far one of the thread's columns is from its first. */
static Value further_by(const Attending *a, Value column) {
    int adjoining = a->tiling.adjoining;
    return ir_scale_add(ir_div(column, adjoining), (int64_t)adjoining * a->tiling.sharers,
                        ir_mod(column, adjoining));
}

static const Point *place_within(Builder *b, const Point *outer, int id, Variables side, int lines,
                                 int width, Value index) {
    Expr count = kernel_count(b->kernel, side), runs = expr_div(count, fixed(width));
    index = ir_div(index, width);
    if (!expr_is(expr_mod(count, fixed(lines)), 0))
        index = ir_operate(index, IR_MIN, index_of(b, expr_plus(runs, -1)));
    b->scope->defines |= VARIABLE(GPU_ITEM) | ALL_KERNEL_VARIABLES;
    return gpu_place(b, outer, side, gpu_define_index(b, id, runs, index), width);
}

const Point *gpu_place_row(Builder *b, const Attending *a, Value row) {
    return place_within(b, a->result.batch, GPU_ROW, a->work.result.rows, a->tiling.whole.rows, 1,
                        ir_add(a->result.first_row, row));
}

static Value load_for_scores(Builder *b, const Attending *a, const Formula *formula) {
    if (!formula)
        return NULL;
    Variables side = a->work.result.depth;
    int rows = formula->variables & a->work.result.rows ? own_rows(a) : 1;
    int columns = formula->variables & side ? own_columns(a) : 1;
    int width = columns > 1 ? gpu_run_width(b->kernel, side, a->tiling.adjoining) : 1;
    ValueType type = array_of(array_of(register_type(formula->dtype, false), columns), rows);
    Value all = declare(b, fresh_variable(b, type, "loaded"), NULL);
    Value row = gpu_open_unrolled(b, "r", rows);
    const Point *points = gpu_place_row(b, a, gpu_own_row(a, row));
    Value column = ir_times(gpu_open_unrolled(b, "c", columns / width), width);
    points = place_within(b, points, GPU_COLUMN, side, a->tiling.whole.depth, width,
                          ir_add(ir_add(a->first_column, a->own_column), further_by(a, column)));
    for (int i = 0; i < width; i++)
        assign(b, ir_element(ir_element(all, row), ir_plus(column, i)),
               value_of(b, formula, &points[i]));
    close_scopes(b, 2);
    return all;
}

void gpu_load_for_scores(Builder *b, Attending *a) {
    a->masks = load_for_scores(b, a, a->work.mask);
    a->peaks = load_for_scores(b, a, a->work.peak);
    a->shares = load_for_scores(b, a, a->work.share);
    a->deltas = load_for_scores(b, a, a->work.delta);
}

static Value loaded(Value all, Value row, Value column) {
    return ir_element(ir_element(all, ir_mod(row, all->type.extents[0])),
                      ir_mod(column, all->type.extents[1]));
}

Value gpu_diagonal_of(Builder *b, const Attending *a, Value row) {
    Value sharing = index_of(b, a->work.sharing);
    row = ir_add(a->result.first_row, row);
    return a->work.by_keys ? ir_operate(row, IR_MUL, sharing)
                           : ir_plus(ir_operate(row, IR_DIV, sharing), 1);
}

/* Most steps touch neither the last column nor the diagonal. */
static void mask_edges(Builder *b, const Attending *a) {
    const Attention *work = &a->work;
    const Tiling *t = &a->tiling.whole;
    bool starts_late = work->causal && work->by_keys, ends_early = work->causal && !work->by_keys;
    if (!work->causal && expr_is(expr_mod(work->length, fixed(t->depth)), 0))
        return;
    Value end = index_of(b, work->length), past = ir_plus(a->first_column, t->depth);
    Value is_edge = ir_operate(end, IR_LT, past);
    if (work->causal)
        is_edge =
            ir_operate(is_edge, IR_OR,
                       starts_late ? ir_operate(a->first_column, IR_LT,
                                                gpu_diagonal_of(b, a, number(b, t->rows - 1)))
                                   : ir_operate(gpu_diagonal_of(b, a, number(b, 0)), IR_LT, past));
    open_if(b, 0, is_edge);
    Value row = gpu_open_unrolled(b, "r", own_rows(a)),
          own = ir_add(a->first_column, a->own_column);
    Value diagonal = gpu_diagonal_of(b, a, gpu_own_row(a, row));
    end = define(b, ir_operate(ends_early ? ir_operate(end, IR_MIN, diagonal) : end, IR_SUB, own));
    Value start = starts_late ? define(b, ir_operate(diagonal, IR_SUB, own)) : NULL;
    Value column = gpu_open_unrolled(b, "c", own_columns(a));
    Value is_seen = ir_operate(further_by(a, column), IR_LT, end);
    if (start)
        is_seen = ir_operate(is_seen, IR_BIT_AND, ir_operate(further_by(a, column), IR_GE, start));
    Value score = own_sum(a, a->scores[SCORES], row, column);
    assign(b, score, ir_select(is_seen, score, real_of(b, a, -INFINITY)));
    close_scopes(b, 3);
}

void gpu_mask_scores(Builder *b, const Attending *a, bool scales) {
    bool keeps = a->masks && a->work.mask->dtype == BOOL;
    Value row = gpu_open_unrolled(b, "r", own_rows(a));
    Value column = gpu_open_unrolled(b, "c", own_columns(a));
    Value score = own_sum(a, a->scores[SCORES], row, column), scale = real_of(b, a, a->work.scale);
    if (a->masks && !keeps)
        assign(b, score,
               multiply_add(a->tiling.whole.sum, score, scale, loaded(a->masks, row, column)));
    else if (scales)
        assign(b, score, ir_operate(score, IR_MUL, scale));
    if (keeps)
        assign(b, score, ir_select(loaded(a->masks, row, column), score, real_of(b, a, -INFINITY)));
    close_scopes(b, 2);
    mask_edges(b, a);
}

/* Weights that are rounded for a matrix instruction can do with the hardware's power of two. */
Value gpu_weight_of(Builder *b, const Attending *a, Value x, Value shift) {
    x = ir_operate(x, IR_SUB, shift);
    if (a->tiling.whole.instruction)
        return quick_exp2(b, ir_operate(x, IR_MUL, real_of(b, a, M_LOG2E)));
    return ir_apply(OP_exp, a->tiling.whole.sum, x->type, 1, &x);
}

void gpu_weigh_slopes(Builder *b, const Attending *a) {
    gpu_mask_scores(b, a, true);
    Value row = gpu_open_unrolled(b, "r", own_rows(a));
    Value column = gpu_open_unrolled(b, "c", own_columns(a));
    Value weight = own_sum(a, a->scores[SCORES], row, column);
    assign(b, weight,
           ir_operate(gpu_weight_of(b, a, weight, loaded(a->peaks, row, column)), IR_MUL,
                      loaded(a->shares, row, column)));
    if (a->deltas) {
        Value slope = own_sum(a, a->scores[SLOPES], row, column);
        assign(
            b, slope,
            ir_operate(weight, IR_MUL, ir_operate(slope, IR_SUB, loaded(a->deltas, row, column))));
    }
    close_scopes(b, 2);
}
