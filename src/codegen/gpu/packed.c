/* Finds the parts of the formula that lower/fuse/grouped.c makes, and what follows from a schedule.
 */
#include "codegen/gpu/packed.h"

#include "base/integer.h"

/* Of the codes that a streaming thread asks for at once. */
enum { MOST_HELD_BYTES = 128 };

static const Formula *first_of_kind(const Formula *formula, FormulaKind kind) {
    while (formula->kind != kind)
        formula = formula->operands[0];
    return formula;
}

static bool has_whole_runs(const Kernel *kernel, const Packed *p, const Formula *load) {
    Variables over = p->in_chunk->over;
    int most = ACCESS_BYTES / dtype_info[load->dtype].bytes;
    return gpu_access_width(kernel, &load->access, over, most) == gpu_run_width(kernel, over, most);
}

bool gpu_find_packed(const Kernel *kernel, Packed *p) {
    const Formula *products[2] = {0};
    int count = 0;
    FOR_EACH (formula, kernel->formulas)
        if (is_reduction(*formula) && count++ < COUNT_OF(products))
            products[count - 1] = *formula;
    if (count != COUNT_OF(products) || !products[0]->code_bits)
        return false;
    const Formula *in_chunk = products[0], *total = products[1], *scale = total->operands[1];
    Variables columns = VARIABLE(kernel->column);
    *p = (Packed){{{total}, 1, .rows = kernel->axes & ~columns, columns, .depth = total->over},
                  in_chunk,
                  in_chunk->operands[0],
                  first_of_kind(in_chunk->operands[1], FORMULA_LOAD),
                  scale->op == OP_mul ? scale->operands[1] : NULL,
                  first_of_kind(scale, FORMULA_LOAD),
                  in_chunk->code_bits,
                  .chunk = (int)kernel_trips(kernel, in_chunk->over)};
    p->has_one_scale =
        !p->input_scales && !(p->scales->variables & total->over) &&
        kernel_trips(kernel, total->over) * p->chunk * INT8_MIN * INT8_MIN <= INT32_MAX;
    return kernel_trips(kernel, total->over) >= 1 && has_whole_runs(kernel, p, p->input) &&
           has_whole_runs(kernel, p, p->codes);
}

/* Returns where the next one may start. */
static int place_layout(Layout *layout, int offset) {
    layout->offset = offset;
    return offset + (int)ceil_div(layout_bytes(layout), BANK_ROW_BYTES) * BANK_ROW_BYTES;
}

/* A unit takes two chunks at a time, since one read of 4-bit codes has as many. */
const char *gpu_tile_packed(const Gpu *gpu, const Packed *p, const GpuSchedule *schedule,
                            PackedTiling *tiling) {
    Formula product = *p->in_chunk;
    product.operands[1] = product.operands[0];
    const MatrixInstruction *instruction =
        schedule->matrix_instr_nonkdim && p->input->dtype == I8 && p->chunk == TILED_CHUNK
            ? gpu_instruction(gpu, &product, schedule->matrix_instr_nonkdim)
            : NULL;
    if (!instruction)
        return "the device has no such matrix instruction for the chunks";
    Contraction bytes = p->contraction;
    bytes.products[0] = &product;
    GpuSchedule pairs = *schedule;
    pairs.kpack = 2 * TILED_CHUNK / instruction->k;
    Tiling *t = &tiling->tiling;
    const char *fault = gpu_tile(gpu, &bytes, &pairs, t);
    if (fault)
        return fault;
    if (t->depth < 2 * TILED_CHUNK * t->slices)
        return "the tile is too shallow for the block";
    t->read_depth = TILED_CHUNK;
    t->kpack = TILED_CHUNK / instruction->k;
    t->sum = t->results.dtype = F32;
    t->operands[1].depth = t->depth * p->bits / 8;
    int chunks = t->depth / TILED_CHUNK;
    tiling->input_scales = (Layout){F32, t->rows, chunks, .grain = ACCESS_BYTES};
    tiling->scales = (Layout){p->scales->dtype, t->columns, chunks, true, .grain = BANK_ROW_BYTES};
    t->stage_bytes = place_layout(&t->operands[1], t->operands[1].offset);
    if (!p->has_one_scale)
        t->stage_bytes = place_layout(&tiling->scales, t->stage_bytes);
    if (p->input_scales)
        t->stage_bytes = place_layout(&tiling->input_scales, t->stage_bytes);
    return tiling_bytes(t) <= gpu->shared_bytes ? NULL : "the tile does not fit in shared memory";
}

int gpu_streamed_columns(const Kernel *kernel, const Packed *p, const GpuSchedule *schedule) {
    return gpu_run_width(kernel, p->contraction.columns, (int)min_int(schedule->vector, 4));
}

int gpu_streamed_chunks(const Kernel *kernel, const Packed *p, const GpuSchedule *schedule) {
    int64_t chunks = (int64_t)kernel_trips(kernel, p->contraction.depth);
    int64_t bytes = max_int(packed_chunk_bytes(p), ACCESS_BYTES) * (p->input->dtype == I8 ? 1 : 4);
    int64_t most = max_int(MOST_HELD_BYTES / bytes / gpu_streamed_columns(kernel, p, schedule), 1);
    int64_t trips = ceil_div(chunks, schedule->group_size);
    return (int)ceil_div(trips, ceil_div(trips, most));
}
