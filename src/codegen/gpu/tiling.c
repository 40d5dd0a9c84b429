#include "codegen/gpu/tiling.h"

#include "base/integer.h"

enum {
    /* With fewer results than these, a unit waits for shared memory more than it multiplies. */
    THREAD_RESULTS = 32,
    WAVE_RESULTS = 1024,
    MOST_SUMS = 128,      /* registers of a thread */
    SPARE_REGISTERS = 40, /* that it needs beside them */
};

static DType operand_dtype(const Formula *product, int side) {
    /* Attention's weights take the values' dtype. */
    return product->operands[unrounded(product->operands[side])->kind == FORMULA_LOAD ? side : 1]
        ->dtype;
}

const MatrixInstruction *gpu_instruction(const Gpu *gpu, const Formula *product, int rows) {
    DType a = operand_dtype(product, 0), b = operand_dtype(product, 1);
    for (int i = 0; i < gpu->matrix_instruction_count; i++) {
        const MatrixInstruction *instruction = &gpu->matrix_instructions[i];
        if (instruction->operand == b && (a == b || (a == U8 && b == I8)) &&
            (b != F32 || product->takes_tf32) && (!rows || instruction->m == rows))
            return instruction;
    }
    return NULL;
}

bool gpu_splits_in_cluster(const Gpu *gpu, const GpuSchedule *s) {
    return s->form == GPU_TILES && s->splits > 1 && s->splits <= gpu->cluster_blocks &&
           !(s->splits & (s->splits - 1));
}

static void choose_fragments(const Gpu *gpu, const Formula *product, Tiling *t) {
    const MatrixInstruction *instruction = t->instruction;
    bool bytes = operand_dtype(product, 0) == U8 && operand_dtype(product, 1) == I8;
    for (int side = 0; side < 2; side++)
        t->held[side] = instruction || bytes ? operand_dtype(product, side) : t->sum;
    t->kpack = tiling_has(t, MATRIX_WMMA) ? 1 : t->kpack;
    t->unit_threads = instruction ? gpu->wave_width : 1;
    t->fragment_rows = instruction ? instruction->m : 1;
    t->fragment_columns = instruction ? instruction->n : 1;
    t->read_depth =
        instruction ? instruction->k * t->kpack : ACCESS_BYTES / dtype_info[t->held[1]].bytes;
}

static bool share_among_units(int threads, Tiling *t) {
    int rows = t->rows, columns = t->columns, reads = t->depth / t->read_depth;
    int enough = t->instruction ? WAVE_RESULTS : THREAD_RESULTS * 4 / dtype_info[t->sum].bytes;
    if (rows < t->fragment_rows || columns < t->fragment_columns || !reads ||
        threads < t->unit_threads)
        return false;
    t->slices = 1;
    for (int units = threads / t->unit_threads; units > 1; units /= 2) {
        bool tall = rows > t->fragment_rows, wide = columns > t->fragment_columns;
        bool is_small = rows * columns * t->parts <= enough;
        if (t->slices < reads && (is_small || !(tall || wide)))
            t->slices *= 2;
        else if (wide && (!tall || columns * t->parts >= rows))
            columns /= 2;
        else if (tall)
            rows /= 2;
        else
            return false;
    }
    t->fragment_sums = t->fragment_rows * t->fragment_columns / t->unit_threads;
    t->row_units = t->rows / rows;
    t->column_units = t->columns / columns;
    t->row_fragments = rows / t->fragment_rows;
    t->column_fragments = columns / t->fragment_columns * t->parts;
    return true;
}

/* An operand keeps its order in global memory if the instruction's reads can transpose it. */
static void lay_out_operands(const Contraction *c, Tiling *t) {
    t->stage_bytes = 0;
    for (int side = 0; side < 2; side++) {
        int lines = side ? t->columns : t->rows, bytes = dtype_info[t->held[side]].bytes;
        bool is_across = tiling_has(t, MATRIX_MMA) && bytes > 1 && c->lies_across[side];
        Layout *l = &t->operands[side];
        *l = (Layout){t->held[side],
                      lines,
                      t->depth,
                      is_across,
                      is_across ? 8 * bytes : ACCESS_BYTES,
                      t->stage_bytes,
                      .parting = c->lies_across[side] && !is_across ? tiling_parting(t) : 0};
        t->stage_bytes +=
            (int)ceil_div((int64_t)layout_bytes(l) * (side ? t->parts : 1), BANK_ROW_BYTES) *
            BANK_ROW_BYTES;
    }
}

/* The lanes that store together hold a piece of each of a few lines, which must not meet. */
static int grain_of_results(const Tiling *t) {
    if (tiling_has(t, MATRIX_WMMA) && t->results.is_across != tiling_is_swapped(t))
        return 2 * dtype_info[t->sum].bytes; /* of each of 16 lines */
    int piece = t->column_units * dtype_info[t->sum].bytes, apart = 1;
    if (t->instruction && tiling_store_width(t) > 1) {
        piece = tiling_has(t, MATRIX_MMA) ? 32 : ACCESS_BYTES;
    } else if (t->instruction) {
        piece = tiling_has(t, MATRIX_MMA) ? 32 : 64;
        apart = tiling_has(t, MATRIX_MMA) ? 2 : matrix_adjoining_rows(t->instruction);
    } else if (t->results.is_across) {
        piece = ACCESS_BYTES;
    }
    int rows_of_banks = apart * layout_span(&t->results) / BANK_ROW_BYTES;
    return (int)max_int(piece / max_int(rows_of_banks, 1), ACCESS_BYTES);
}

void gpu_plan_passes(const Contraction *c, Tiling *t, int fragments) {
    t->pass_fragments = fragments;
    t->results =
        (Layout){t->sum, tiling_pass_rows(t), t->columns, c->stores_down, .mixes_spans = true};
    t->results.grain = grain_of_results(t);
    t->result_bytes = t->slices * t->parts * layout_bytes(&t->results);
}

const char *gpu_tile(const Gpu *gpu, const Contraction *contraction, const GpuSchedule *schedule,
                     Tiling *t) {
    const Formula *product = contraction->products[0];
    *t = (Tiling){.sum = product->dtype,
                  .rows = schedule->rows,
                  .columns = schedule->columns,
                  .parts = contraction->parts,
                  .depth = schedule->depth,
                  .stages = schedule->stages,
                  .kpack = schedule->kpack,
                  .cluster = gpu_splits_in_cluster(gpu, schedule) ? schedule->splits : 1};
    if (schedule->matrix_instr_nonkdim &&
        !(t->instruction = gpu_instruction(gpu, product, schedule->matrix_instr_nonkdim)))
        return "the device has no such matrix instruction for the operands";
    choose_fragments(gpu, product, t);
    if (!share_among_units(schedule->threads, t))
        return "the tile is too small for the block or the instruction";
    int registers = (int)min_int(gpu->thread_registers, gpu->unit_registers / schedule->threads);
    if (tiling_sums(t) * dtype_info[t->sum].bytes / 4 >
        min_int(MOST_SUMS, registers - SPARE_REGISTERS))
        return "the tile does not fit in registers";
    lay_out_operands(contraction, t);
    gpu_plan_passes(contraction, t, t->row_fragments);
    while (t->pass_fragments > 1 &&
           t->result_bytes > max_int(gpu->shared_bytes / 3, (int64_t)t->stages * t->stage_bytes))
        gpu_plan_passes(contraction, t, t->pass_fragments / 2);
    if (t->results.lines * t->results.depth < t->cluster)
        return "the tile is too small for the cluster";
    return tiling_bytes(t) <= gpu->shared_bytes ? NULL : "the tile does not fit in shared memory";
}
