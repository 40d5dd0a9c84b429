/* The two halves of the default schedule. */
#ifndef TAPER_CODEGEN_GPU_DEFAULTS_H
#define TAPER_CODEGEN_GPU_DEFAULTS_H

#include "codegen/gpu/tiling.h"

/* The rates of an H100's compute unit, from its data sheet and published latencies. None has been
 * measured with these kernels. */
enum {
    MULTIPLIES = 128,    /* of f32 in a cycle */
    MATRIX_BYTES = 2560, /* of the depth that mma.sync multiplies in a cycle */
    SCHEDULERS = 4,      /* each issues an instruction in a cycle */
    SHARED_BYTES = 128,  /* read or written in a cycle */
    GLOBAL_BYTES = 32,   /* from the second-level cache in a cycle, while all units ask */
    LATENCY = 600,       /* cycles of a load from there */
    STEP_CYCLES = 150,   /* from a barrier to the first product, which other blocks can hide */
    BARRIER_CYCLES = 60,
    CLUSTER_CYCLES = 1500, /* its two barriers, and the reads of other blocks between them */
    LAUNCH_CYCLES = 4000,  /* a split's second launch */
};

enum { USUAL_THREADS = 256 };

/* The least power of two that reaches `count`, or else `most`. */
static inline int power_for(double count, int most) {
    int power = 1;
    while (power < count && 2 * power <= most)
        power *= 2;
    return power;
}

GpuSchedule gpu_schedule_of_groups(const Device *device, const Kernel *kernel, bool may_split);
/* Returns false if the kernel is no contraction, or too thin for tiles. */
bool gpu_schedule_of_tiles(const Gpu *gpu, const Kernel *kernel, GpuSchedule *schedule);
double gpu_cycles_of_tiles(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *schedule);

#endif
