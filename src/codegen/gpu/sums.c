/* Which of a tile's sums each thread holds, and their way through shared memory. */
#include "codegen/gpu/gemm.h"

Unit gpu_declare_unit(Builder *b, const Tiling *t) {
    Value unit = let(b, IR_TYPE(U32), "unit", ir_div(b->gpu->thread, t->unit_threads));
    Unit own = {.lane = let(b, IR_TYPE(U32), "lane", ir_mod(b->gpu->thread, t->unit_threads))};
    own.column =
        gpu_let(b, "unit_column", ir_times(ir_mod(unit, t->column_units), t->fragment_columns));
    own.row =
        gpu_let(b, "unit_row",
                ir_times(ir_mod(ir_div(unit, t->column_units), t->row_units), t->fragment_rows));
    own.slice = gpu_let(b, "slice",
                        ir_mod(ir_div(unit, (int64_t)t->column_units * t->row_units), t->slices));
    return own;
}

void gpu_start_sums(Builder *b, Tile *tile, const char *name) {
    const Tiling *t = tile->tiling;
    ValueType row =
        array_of(array_of(register_type(t->sum, false), t->fragment_sums), t->column_fragments);
    tile->sums = let(b, array_of(row, t->row_fragments), name, list_of(b, 0, NULL));
    /* MFMA has only signed bytes. With 128 taken from each of a's, 128 times b's sum is missing. */
    if (tiling_has(t, MATRIX_MFMA) && t->held[0] == U8)
        tile->shifts = let(b, row, "shifts", list_of(b, 0, NULL));
}

/* Where a lane's element `e` lies in its fragment. */
static Position in_fragment(Builder *b, const Tiling *t, Value lane, Value e) {
    Value zero = number(b, 0);
    if (!t->instruction)
        return (Position){{zero, zero}, {zero, zero}};
    if (tiling_has(t, MATRIX_MMA))
        return (Position){{ir_div(lane, 4), ir_times(ir_mod(lane, 4), 2)},
                          {ir_times(ir_div(e, 2), 8), ir_mod(e, 2)}};
    int rows = matrix_adjoining_rows(t->instruction), columns = t->fragment_columns;
    Position at = {
        {ir_times(ir_div(lane, columns), rows), ir_mod(lane, columns)},
        {ir_scale_add(ir_div(e, rows), rows * t->unit_threads / columns, ir_mod(e, rows)), zero}};
    return tiling_is_swapped(t) ? (Position){{at.own.k, at.own.line}, {zero, at.fixed.line}} : at;
}

static OneSum open_sums(Builder *b, const Tile *tile, int stride) {
    const Tiling *t = tile->tiling;
    Value i = gpu_open_unrolled(b, "i", t->row_fragments);
    Unit unit = gpu_declare_unit(b, t);
    Value j = gpu_open_unrolled(b, "j", t->column_fragments);
    Value e = open_loop(b, variable(b, IR_TYPE(I32), "e"), number(b, 0),
                        number(b, t->fragment_sums), stride, UNROLL_FULLY);
    Position at = in_fragment(b, t, unit.lane, e);
    at.own = (Spot){ir_add(unit.row, at.own.line), ir_add(unit.column, at.own.k)};
    at.fixed = (Spot){ir_scale_add(i, (int64_t)t->row_units * t->fragment_rows, at.fixed.line),
                      ir_scale_add(j, (int64_t)t->column_units * t->fragment_columns, at.fixed.k)};
    return (OneSum){ir_element(ir_element(ir_element(tile->sums, i), j), e),
                    tile->shifts ? ir_element(ir_element(tile->shifts, j), e) : NULL,
                    ir_add(at.own.line, at.fixed.line),
                    ir_add(at.own.k, at.fixed.k),
                    unit.slice,
                    i,
                    j,
                    e,
                    at};
}

OneSum gpu_open_sums(Builder *b, const Tile *tile) {
    return open_sums(b, tile, 1);
}

void gpu_end_sums(Builder *b, const Tile *tile) {
    if (!tile->shifts)
        return;
    OneSum at = gpu_open_sums(b, tile);
    assign(b, at.sum, combine(b, OP_sub, I32, at.sum, at.shift));
    close_scopes(b, 3);
}

static Value spilled_at(Builder *b, const Tiling *t, Value slice, Value part, Position at) {
    Value start = ir_times(ir_scale_add(slice, t->parts, part), layout_bytes(&t->results));
    return ir_add(ir_add(gpu_shared(b, 0), start), gpu_offset_in(b, &t->results, at));
}

void gpu_spill_sums(Builder *b, const Tile *tile, Value pass) {
    const Tiling *t = tile->tiling;
    int width = tiling_store_width(t);
    OneSum one = open_sums(b, tile, width);
    open_if(b, 0, ir_operate(ir_div(one.row_fragment, t->pass_fragments), IR_EQ, pass));
    Value fragment = ir_element(ir_element(tile->sums, one.row_fragment), one.column_fragment);
    Value run = let(b, memory_type(t->sum, width), "run", NULL);
    for (int i = 0; i < width; i++)
        assign(b, gpu_element(run, i), ir_element(fragment, ir_plus(one.element, i)));
    Position at = one.position;
    Value part = ir_div(at.fixed.k, t->columns);
    at.fixed = (Spot){ir_mod(at.fixed.line, tiling_pass_rows(t)), ir_mod(at.fixed.k, t->columns)};
    assign(b, ir_dereference(run->type, spilled_at(b, t, one.slice, part, at)), run);
    close_scopes(b, 4);
}

void gpu_gather_results(Builder *b, const Tiling *t, Position at, int part, int width,
                        Value *results) {
    for (int i = 0; i < width; i++)
        results[i] = define(b, constant(b, t->sum, (Scalar){0}));
    Value share = gpu_open_unrolled(b, "share", t->cluster * t->slices);
    Value place = spilled_at(b, t, ir_mod(share, t->slices), number(b, part), at);
    if (t->cluster > 1)
        place = CALL_FOR(b, place->type, "in_block", ANY_DTYPE, place, ir_div(share, t->slices));
    ValueType type = memory_type(t->sum, width);
    Value run = let(b, type, "run", ir_dereference(type, place));
    for (int i = 0; i < width; i++) {
        Value element = gpu_element(run, i);
        assign(b, results[i],
               ir_select(share, combine(b, OP_add, t->sum, results[i], element), element));
    }
    close_scopes(b, 1);
}
