#include "codegen/gpu/attention_tiling.h"

#include "base/integer.h"
#include "codegen/gpu/defaults.h"

#include <math.h>

enum { VALUE_BYTES = 512 }; /* of a row of results in one block */

const char *gpu_tile_attention(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *schedule,
                               AttentionTiling *t) {
    Attention attention = gpu_find_attention(kernel);
    GpuSchedule second = *schedule;
    second.depth = schedule->columns;
    second.stages = 1;
    second.columns = (int)max_int(schedule->matrix_instr_nonkdim, 8);
    while (second.columns < VALUE_BYTES / dtype_info[attention.result.products[0]->dtype].bytes &&
           second.columns < kernel_trips(kernel, attention.result.columns))
        second.columns *= 2;
    int group_size = schedule->threads / schedule->rows; /* that has a row of scores */
    if (!group_size || group_size > schedule->columns)
        return "the block's threads cannot share the scores evenly";
    if (schedule->matrix_instr_nonkdim > 32)
        return "attention has no warpgroups";
    const char *fault = gpu_tile(gpu, &attention.scores, schedule, &t->scores);
    if (fault || (fault = gpu_tile(gpu, &attention.result, &second, &t->result)))
        return fault;
    gpu_plan_passes(&attention.scores, &t->scores, t->scores.row_fragments);
    int sum_bytes = dtype_info[t->result.sum].bytes;
    t->remainders_at = t->result.instruction ? tiling_bytes(&t->scores) : 0;
    t->weights_at =
        tiling_bytes(&t->scores) + (t->remainders_at ? layout_bytes(t->result.operands) : 0);
    t->factors_at = (int)max_int(t->weights_at + t->result.stage_bytes, t->result.result_bytes);
    t->bytes = t->factors_at + (int)max_int(schedule->rows * sum_bytes, ACCESS_BYTES);
    int folded = group_size > gpu->wave_width ? schedule->threads * sum_bytes : 0;
    return t->bytes + folded <= gpu->shared_bytes ? NULL : "the tile does not fit in shared memory";
}

/* The largest block that suits the tile. */
static bool choose_threads(const Gpu *gpu, const Kernel *kernel, GpuSchedule *at) {
    for (at->threads = power_for(USUAL_THREADS, gpu->block_threads);
         at->threads >= max_int(gpu->wave_width, 32); at->threads /= 2)
        if (!gpu_tile_attention(gpu, kernel, at, &(AttentionTiling){0}))
            return true;
    return false;
}

/* As many queries as still give each unit a block, then a whole head, then as many keys as fit. */
GpuSchedule gpu_schedule_of_attention(const Gpu *gpu, const Kernel *kernel) {
    GpuSchedule at = {GPU_TILES, .vector = ACCESS_BYTES, .splits = 1, .group_size = 1, .kpack = 2};
    enum { MOST = 64, FEWEST_KEYS = 32, FEWEST_SHARED_QUERIES = 16 };
    Contraction c = gpu_find_attention(kernel).scores;
    const MatrixInstruction *instruction = gpu_instruction(gpu, c.products[0], 0);
    at.matrix_instr_nonkdim = instruction ? instruction->m : 0;
    at.stages = 1;
    double queries = kernel_trips(kernel, c.rows), heads = kernel_trips(kernel, c.batch);
    double busy = fmax(heads * queries / gpu->units / 2, FEWEST_SHARED_QUERIES);
    int rows = power_for(fmax(fmin(queries, busy), fmax(at.matrix_instr_nonkdim, 4)), MOST);
    int depth = power_for(fmax(kernel_trips(kernel, c.depth), instruction ? 32 : 8), MOST);
    int keys = power_for(fmax(kernel_trips(kernel, c.columns), FEWEST_KEYS), MOST);
    for (at.rows = rows; at.rows; at.rows /= 2)
        for (at.depth = depth; at.depth >= 8; at.depth /= 2)
            for (at.columns = keys; at.columns >= FEWEST_KEYS; at.columns /= 2)
                if (choose_threads(gpu, kernel, &at))
                    return at;
    unreachable();
}

double gpu_cycles_of_attention(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *s) {
    Contraction c = gpu_find_attention(kernel).scores;
    double blocks = kernel_trips(kernel, c.batch) * ceil(kernel_trips(kernel, c.rows) / s->rows);
    double steps = ceil(kernel_trips(kernel, c.columns) / s->columns);
    double products = 2 * kernel_trips(kernel, c.depth) * s->rows * s->columns;
    return ceil(blocks / gpu->units) * steps * (products / 128 + 600);
}
