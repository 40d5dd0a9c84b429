/* The schedules of attention: what follows from one, which is the default, and what each costs. */
#ifndef TAPER_CODEGEN_GPU_ATTENTION_TILING_H
#define TAPER_CODEGEN_GPU_ATTENTION_TILING_H

#include "codegen/gpu/tiling.h"

/* The offsets are in shared memory. Queries, keys, scores and results take turns at 0. */
typedef struct {
    Tiling scores, result;
    int weights_at, factors_at, bytes;
    int remainders_at; /* what rounding took from the weights, if that is to 16 bits; else 0 */
} AttentionTiling;

const char *gpu_tile_attention(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *schedule,
                               AttentionTiling *tiling);
GpuSchedule gpu_schedule_of_attention(const Gpu *gpu, const Kernel *kernel);
double gpu_cycles_of_attention(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *schedule);

#endif
