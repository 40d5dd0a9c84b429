/* The two halves of the default schedule. */
#ifndef TAPER_CODEGEN_GPU_DEFAULTS_H
#define TAPER_CODEGEN_GPU_DEFAULTS_H

#include "codegen/gpu/tiling.h"

/* The rates of an H100's compute unit, from its data sheet and published latencies. None has been
 * measured with these kernels. */
enum {
    MULTIPLIES = 128,     /* of f32 in a cycle */
    MATRIX_BYTES = 4096,  /* of the depth that matrix instructions multiply in a cycle */
    SHARED_BYTES = 128,   /* read or written in a cycle */
    GLOBAL_BYTES = 32,    /* from the second-level cache in a cycle, while all units ask */
    LATENCY = 600,        /* cycles of a load from there */
    STEP_CYCLES = 60,     /* a barrier, and the step's addresses */
    LAUNCH_CYCLES = 4000, /* a split's second launch */
};

GpuSchedule gpu_schedule_of_teams(const Device *device, const Kernel *kernel, bool may_split);
/* Returns false if the kernel is no contraction, or too thin for tiles. */
bool gpu_schedule_of_tiles(const Gpu *gpu, const Kernel *kernel, GpuSchedule *schedule);
double gpu_cycles_of_tiles(const Gpu *gpu, const Kernel *kernel, const GpuSchedule *schedule);

#endif
