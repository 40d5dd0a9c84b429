/* Multiplies tiles that lie in shared memory, on tensor cores (AMD's matrix cores) or without.
 *
 * The order of a sum's terms is free as long as both operands agree on it. So each thread reads
 * adjoining elements of the depth, whichever ones the instruction's manual gives its lane. */
#include "codegen/gpu/gemm.h"

enum { FOUR_SIGN_BITS = (int32_t)0x80808080 };

/* The thread's lane in its unit, and where that unit's first fragments lie. */
typedef struct {
    Value lane, row, column, slice;
} Unit;

static bool is_mma(const Tiling *t) {
    return t->instruction && t->instruction->layout == MATRIX_MMA;
}

static Unit declare_unit(Builder *b, const Tiling *t) {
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
    if (t->instruction && !is_mma(t) && t->held[0] == U8)
        tile->shifts = let(b, row, "shifts", list_of(b, 0, NULL));
}

static void multiply_in_thread(Builder *b, const Tiling *t, Value sums, Value left, Value rights) {
    bool bytes = t->held[0] == U8;
    Value e = gpu_open_unrolled(b, "e", bytes ? ACCESS_BYTES / 4 : t->read_depth);
    Value j = gpu_open_unrolled(b, "j", t->column_fragments);
    Value sum = ir_element_at(ir_element(sums, j), 0);
    Value x = ir_element(left, e), y = ir_element(ir_element(rights, j), e);
    assign(b, sum,
           bytes ? CALL_FOR(b, sum->type, "dot_bytes", ANY_DTYPE, x, y, sum)
                 : multiply_add(t->sum, x, y, sum));
    close_scopes(b, 2);
}

/* An operand's registers for one share of a read. Those of a second read, if any, go between. */
static Value declare_operand(Builder *b, const Tiling *t, const char *name, Value share,
                             const Value *reads) {
    Value words[4];
    int count = 0, each = t->read_bytes / 4 / t->kpack;
    for (int i = 0; i < each; i++)
        for (int j = 0; j < 2 && reads[j]; j++)
            words[count++] = reads[j]->type.run
                                 ? ir_element(reads[j], ir_plus(ir_times(share, each), i))
                                 : reads[j];
    return let(b, array_of(IR_TYPE(U32), count), name, list_of(b, count, words));
}

/* Calls the instruction for each column fragment and each share of a read. */
static void multiply_in_wave(Builder *b, const Tile *tile, Value sums, const Value *lefts,
                             Value rights) {
    const Tiling *t = tile->tiling;
    const MatrixInstruction *instruction = t->instruction;
    ensure(instruction);
    Value p = gpu_open_unrolled(b, "p", t->kpack);
    Value left = declare_operand(b, t, "left", p, lefts);
    Value j = gpu_open_unrolled(b, "j", t->column_fragments);
    Value right = declare_operand(b, t, "right", p, (Value[]){ir_element(rights, j), NULL});
    PERFORM(
        b,
        string_format(b->arena, "matrix_%dx%dx%d", instruction->m, instruction->n, instruction->k),
        t->held[tile->shifts != NULL], ir_element(sums, j), left, right);
    close_scopes(b, 2);
}

void gpu_multiply(Builder *b, const Tile *tile, Value stage, int moved) {
    const Tiling *t = tile->tiling;
    ValueType type = t->instruction || t->held[0] == U8
                         ? (ValueType){IR_U32, .run = t->read_bytes / 4}
                         : memory_type(t->sum, t->read_depth);
    Value signs = ir_cast(IR_TYPE(U32), number(b, FOUR_SIGN_BITS));
    open_block(b, 0);
    Unit unit = declare_unit(b, t);
    Value line =
        gpu_let(b, "line", is_mma(t) ? ir_div(unit.lane, 4) : ir_mod(unit.lane, t->fragment_rows));
    Value share =
        gpu_let(b, "share", is_mma(t) ? ir_mod(unit.lane, 4) : ir_div(unit.lane, t->fragment_rows));
    Value k = gpu_open_unrolled(b, "k", t->depth / t->read_depth / t->slices);
    Value from = ir_add(ir_add(gpu_shared(b, 0), stage), ir_times(line, t->pitch));
    from = ir_add(from, ir_times(share, t->read_bytes));
    from = let(b, from->type, "from",
               ir_add(from, ir_times(ir_scale_add(k, t->slices, unit.slice),
                                     (int64_t)t->read_depth * dtype_info[t->held[1]].bytes)));

    Value rights = let(b, array_of(type, t->column_fragments), "b", NULL);
    Value j = gpu_open_unrolled(b, "j", t->column_fragments);
    Value column =
        ir_add(number(b, t->rows), ir_times(j, (int64_t)t->column_units * t->fragment_columns));
    assign(b, ir_element(rights, j),
           ir_dereference(type, ir_add(from, ir_times(ir_add(column, unit.column), t->pitch))));
    close_scopes(b, 1);
    if (tile->shifts)
        multiply_in_wave(b, tile, tile->shifts, (Value[]){signs, NULL}, rights);

    Value i = gpu_open_unrolled(b, "i", t->row_fragments);
    Value row = ir_scale_add(i, (int64_t)t->row_units * t->fragment_rows, unit.row);
    row = let(b, from->type, "row", ir_plus(ir_add(from, ir_times(row, t->pitch)), moved));
    Value lefts[2] = {let(b, type, "a", ir_dereference(type, row))};
    if (is_mma(t))
        lefts[1] = let(b, type, "lower", ir_dereference(type, ir_plus(row, 8 * (int64_t)t->pitch)));
    for (int word = 0; word < type.run && tile->shifts; word++)
        assign(b, ir_element_at(lefts[0], word),
               ir_operate(ir_element_at(lefts[0], word), IR_BIT_XOR, signs));
    if (t->instruction)
        multiply_in_wave(b, tile, ir_element(tile->sums, i), lefts, rights);
    else
        multiply_in_thread(b, t, ir_element(tile->sums, i), lefts[0], rights);
    close_scopes(b, 3);
}

OneSum gpu_open_sums(Builder *b, const Tile *tile) {
    const Tiling *t = tile->tiling;
    Value i = gpu_open_unrolled(b, "i", t->row_fragments);
    Unit unit = declare_unit(b, t);
    Value j = gpu_open_unrolled(b, "j", t->column_fragments);
    Value e = gpu_open_unrolled(b, "e", t->fragment_sums);
    Value row = ir_scale_add(i, (int64_t)t->row_units * t->fragment_rows, unit.row);
    Value column = ir_scale_add(j, (int64_t)t->column_units * t->fragment_columns, unit.column);
    if (is_mma(t)) {
        row = ir_add(ir_add(row, ir_div(unit.lane, 4)), ir_times(ir_div(e, 2), 8));
        column = ir_add(ir_add(column, ir_times(ir_mod(unit.lane, 4), 2)), ir_mod(e, 2));
    } else if (t->instruction) {
        row = ir_add(row, ir_times(ir_div(unit.lane, t->fragment_columns), 4));
        row = ir_add(ir_add(row, ir_times(ir_div(e, 4), 8)), ir_mod(e, 4));
        column = ir_add(column, ir_mod(unit.lane, t->fragment_columns));
    }
    row = gpu_let(b, "row", row);
    return (OneSum){ir_element(ir_element(ir_element(tile->sums, i), j), e),
                    tile->shifts ? ir_element(ir_element(tile->shifts, j), e) : NULL,
                    row,
                    gpu_let(b, "column", column),
                    unit.slice,
                    i};
}

void gpu_end_sums(Builder *b, const Tile *tile) {
    if (!tile->shifts)
        return;
    OneSum at = gpu_open_sums(b, tile);
    assign(b, at.sum, combine(b, OP_sub, I32, at.sum, at.shift));
    close_scopes(b, 3);
}

void gpu_spill_sums(Builder *b, const Tile *tile, Value pass) {
    const Tiling *t = tile->tiling;
    int rows = tiling_pass_rows(t);
    OneSum at = gpu_open_sums(b, tile);
    Value own_pass = ir_div(at.row_fragment, t->pass_fragments);
    Value line = ir_operate(ir_scale_add(at.slice, rows, at.row), IR_SUB, ir_times(own_pass, rows));
    Value spilled = ir_cast(pointer_to(at.sum->type, SPACE_SHARED), gpu_shared(b, 0));
    open_if(b, 0, ir_operate(own_pass, IR_EQ, pass));
    assign(b, ir_element(spilled, ir_scale_add(line, t->result_pitch, at.column)), at.sum);
    close_scopes(b, 4);
}
