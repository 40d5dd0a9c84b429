/* A GPU schedule is plain data: how a kernel's work is dealt to blocks and their threads. */
#ifndef TAPER_CODEGEN_GPU_SCHEDULE_H
#define TAPER_CODEGEN_GPU_SCHEDULE_H

#include "device/gpu.h"
#include "lower/kernel.h"

typedef enum {
    GPU_GROUPS, /* each result, or row of results, goes to a group of one or more threads */
    GPU_TILES,  /* a block multiplies tiles of a contraction's operands in shared memory */
} GpuForm;

typedef struct {
    GpuForm form;
    int threads; /* in a block: its waves times their width */
    int vector;  /* the most elements in one access to global memory */
    int splits;  /* blocks that share each sum, or a scatter's places. A second launch adds sums */
    int waves_per_eu; /* the fewest waves that must fit on an AMD SIMD unit; 0 for no limit */
    /* Thread groups */
    int group_size;   /* threads, a power of two */
    bool interleaved; /* neighbouring threads are in neighbouring groups, as for sums of columns */
    /* Tiles */
    int rows, columns, depth;
    int stages;               /* steps along the depth that are in shared memory at once */
    int matrix_instr_nonkdim; /* the rows of the matrix instruction; 0 for the plain tile */
    int kpack;                /* matrix instructions that one read of shared memory feeds */
} GpuSchedule;

GpuSchedule gpu_schedule_default(ExprPool *pool, const Device *device, const Kernel *kernel);
/* Why the kernel cannot have this schedule, whose fields may hold anything; or NULL if it can. */
const char *gpu_schedule_fault(ExprPool *pool, const Device *device, const Kernel *kernel,
                               const GpuSchedule *schedule);
/* A rough estimate for the example's sizes, to rank schedules that have no fault. */
double gpu_schedule_cycles(ExprPool *pool, const Device *device, const Kernel *kernel,
                           const GpuSchedule *schedule);
char *gpu_schedule_describe(Arena *arena, const GpuSchedule *schedule);

#endif
