/* Multiplies tiles that lie in shared memory, with matrix instructions or without.
 *
 * The order of a sum's terms is free as long as both operands agree on it. So each thread reads
 * adjoining elements of the depth, whichever ones the instruction's manual gives its lane. */
#include "codegen/gpu/tiles.h"

static bool is_mma(const Tiling *t) {
    return t->instruction && t->instruction->layout == MATRIX_MMA;
}

/* MFMA has only signed bytes. With 128 taken from each of a's, 128 times b's sum is missing. */
static bool shifts_codes(const Tiling *t) {
    return t->instruction && !is_mma(t) && t->held[0] == U8;
}

static void declare_place(Writer *w, const Tiling *t) {
    emit(w->coder, "const u32 unit = thread / %d, lane = thread %% %d;", t->unit_threads,
         t->unit_threads);
    emit(w->coder, "const int unit_column = unit %% %d * %d, unit_row = unit / %d %% %d * %d;",
         t->column_units, t->fragment_columns, t->column_units, t->row_units, t->fragment_rows);
    emit(w->coder, "const int slice = unit / %d %% %d;", t->column_units * t->row_units, t->slices);
}

void gpu_start_sums(Writer *w, const Tile *tile) {
    const Tiling *t = tile->tiling;
    emit(w->coder, "%s %s[%d][%d][%d] = {0};", register_type(t->sum), tile->sums, t->row_fragments,
         t->column_fragments, t->fragment_sums);
    if (shifts_codes(t))
        emit(w->coder, "i32 shifts[%d][%d] = {0};", t->column_fragments, t->fragment_sums);
}

static void multiply_in_thread(Writer *w, const Tile *tile) {
    const Tiling *t = tile->tiling;
    const char *sum = string_format(w->arena, "%s[i][j][0]", tile->sums);
    bool bytes = t->held[0] == U8;
    gpu_open_unrolled(w, "e", bytes ? ACCESS_BYTES / 4 : t->read_depth);
    gpu_open_unrolled(w, "j", t->column_fragments);
    if (bytes)
        emit(w->coder, "%s = dot_bytes(a.e[e], b[j].e[e], %s);", sum, sum);
    else
        emit(w->coder, "%s = %s;", sum, gpu_multiply_add(w, t->sum, "a.e[e]", "b[j].e[e]", sum));
    gpu_close(w, 2);
}

/* Calls the instruction for each column fragment and each share of a read. */
static void multiply_in_wave(Writer *w, const Tiling *t, const char *sums, const char *left) {
    const MatrixInstruction *instruction = t->instruction;
    int words = t->read_bytes / 4 / t->kpack;
    gpu_open_unrolled(w, "p", t->kpack);
    emit(w->coder, "const u32 left[] = {%s};", left);
    gpu_open_unrolled(w, "j", t->column_fragments);
    emit(w->coder, "const u32 right[] = {%s};",
         words == 1 ? "b[j].e[p]" : "b[j].e[2 * p], b[j].e[2 * p + 1]");
    emit(w->coder, "matrix_%dx%dx%d_%s(%s[j], left, right);", instruction->m, instruction->n,
         instruction->k, dtype_info[t->held[shifts_codes(t)]].short_name, sums);
    gpu_close(w, 2);
}

static const char *first_operand(const Tiling *t) {
    if (is_mma(t))
        return "a.e[2 * p], lower.e[2 * p], a.e[2 * p + 1], lower.e[2 * p + 1]";
    return t->read_bytes / t->kpack == 4 ? "a.e[p]" : "a.e[2 * p], a.e[2 * p + 1]";
}

void gpu_multiply(Writer *w, const Tile *tile, const char *stage, int moved) {
    Coder *coder = w->coder;
    const Tiling *t = tile->tiling;
    int unit_bytes = t->read_depth * dtype_info[t->held[1]].bytes;
    const char *type = t->instruction || t->held[0] == U8
                           ? string_format(w->arena, "u32x%d", t->read_bytes / 4)
                           : gpu_run_type(w, t->sum, t->read_depth);
    scope_open(coder, 0, "{");
    declare_place(w, t);
    if (is_mma(t))
        emit(coder, "const int line = lane / 4, share = lane %% 4;");
    else
        emit(coder, "const int line = lane %% %d, share = lane / %d;", t->fragment_rows,
             t->fragment_rows);
    gpu_open_unrolled(w, "k", t->depth / t->read_depth / t->slices);
    emit(coder,
         "LOCAL const u8 *from = shared + %s + line * %d + share * %d + (k * %d + slice) * %d;",
         stage, t->pitch, t->read_bytes, t->slices, unit_bytes);
    emit(coder, "%s b[%d];", type, t->column_fragments);
    gpu_open_unrolled(w, "j", t->column_fragments);
    emit(coder, "b[j] = *(LOCAL const %s *)(from + (%d + j * %d + unit_column) * %d);", type,
         t->rows, t->column_units * t->fragment_columns, t->pitch);
    scope_close(coder);
    if (shifts_codes(t))
        multiply_in_wave(w, t, "shifts", "0x80808080u, 0x80808080u");
    gpu_open_unrolled(w, "i", t->row_fragments);
    emit(coder, "LOCAL const u8 *row = from + (i * %d + unit_row) * %d + %d;",
         t->row_units * t->fragment_rows, t->pitch, moved);
    emit(coder, "%s a = *(LOCAL const %s *)row;", type, type);
    if (is_mma(t))
        emit(coder, "const %s lower = *(LOCAL const %s *)(row + %d);", type, type, 8 * t->pitch);
    for (int word = 0; word < t->read_bytes / 4 && shifts_codes(t); word++)
        emit(coder, "a.e[%d] ^= 0x80808080u;", word);
    if (t->instruction)
        multiply_in_wave(w, t, string_format(w->arena, "%s[i]", tile->sums), first_operand(t));
    else
        multiply_in_thread(w, tile);
    gpu_close(w, 3);
}

void gpu_open_sums(Writer *w, const Tile *tile) {
    const Tiling *t = tile->tiling;
    const char *row = "0", *column = "0";
    if (is_mma(t)) {
        row = "lane / 4 + e / 2 * 8";
        column = "lane % 4 * 2 + e % 2";
    } else if (t->instruction) {
        row = string_format(w->arena, "lane / %d * 4 + e / 4 * 8 + e %% 4", t->fragment_columns);
        column = string_format(w->arena, "lane %% %d", t->fragment_columns);
    }
    gpu_open_unrolled(w, "i", t->row_fragments);
    declare_place(w, t);
    gpu_open_unrolled(w, "j", t->column_fragments);
    gpu_open_unrolled(w, "e", t->fragment_sums);
    emit(w->coder, "const int row = i * %d + unit_row + %s, column = j * %d + unit_column + %s;",
         t->row_units * t->fragment_rows, row, t->column_units * t->fragment_columns, column);
}

void gpu_end_sums(Writer *w, const Tile *tile) {
    if (!shifts_codes(tile->tiling))
        return;
    gpu_open_sums(w, tile);
    emit(w->coder, "%s[i][j][e] = sub_i32(%s[i][j][e], shifts[j][e]);", tile->sums, tile->sums);
    gpu_close(w, 3);
}

void gpu_spill_sums(Writer *w, const Tile *tile, const char *pass) {
    const Tiling *t = tile->tiling;
    int rows = tiling_pass_rows(t);
    gpu_open_sums(w, tile);
    emit(w->coder,
         "if (i / %d == %s) ((LOCAL %s *)shared)[(slice * %d + row - i / %d * %d) * %d + column] = "
         "%s[i][j][e];",
         t->pass_fragments, pass, register_type(t->sum), rows, t->pass_fragments, rows,
         t->result_pitch, tile->sums);
    gpu_close(w, 3);
}
