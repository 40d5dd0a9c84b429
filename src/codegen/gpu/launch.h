/* From a kernel and its GPU schedule to source text, and how a host launches that text.
 *
 * A run is a fixed list of launches, during which the host reads nothing: a kernel tests the flags
 * of its branches itself. Only loops are the host's. None is parallel, and no buffer is local. */
#ifndef TAPER_CODEGEN_GPU_LAUNCH_H
#define TAPER_CODEGEN_GPU_LAUNCH_H

#include "codegen/gpu/schedule.h"
#include "execute/routine.h"

/* The host zeroes it before a run and reads it after. The first fault stays, the kernels go on
 * without touching memory that is not theirs, and later ones leave the model's state alone. */
typedef struct {
    int32_t launch; /* the number that the faulting launch was given; 0 if nothing went wrong */
    int32_t unused;
    Fault fault;
} GpuFault;

/* The source defines KERNEL, whose arguments are, in this order:
 *
 *   for each of `buffers`   its address, a multiple of 16. In OpenCL two arguments: a memory
 *                           object, and an int64_t offset in bytes
 *   for each of `symbols`   an int64_t, that symbol's size
 *   iteration               an int64_t: of the enclosing loop, else 0
 *   scratch                 an address like a buffer's, in OpenCL a memory object alone; it may be
 *                           null if `scratch_bytes` is 0
 *   fault                   the same, of a GpuFault
 *   launch                  an int32_t other than 0, for the GpuFault
 *
 * The grid and the block have one dimension. */
typedef struct {
    const char *source;
    const char *about; /* its schedule, or what else it does */
    LIST(const Buffer *) buffers;
    LIST(int) symbols;
    Expr blocks; /* if it comes to 0 there is nothing to launch */
    int threads;
    int shared_bytes, cluster; /* as in a Dispatch */
    bool overlaps;
    Expr scratch_bytes; /* which pass from one launch of a kernel to its next, and no further */
    /* At sizes that take any of these past NARROW_INDEX_LIMIT, `wide_source` takes its place. */
    LIST(Expr) large_indices;
    const char *wide_source;
} GpuLaunch;

typedef LIST(GpuLaunch) GpuLaunches;

/* One launch, or two if the schedule splits the sums. Sizes unlike the example's may have others,
 * and each then has blocks only for its own sizes. Their loop IR stays in `arena` too. */
GpuLaunches gpu_launches(Arena *arena, ExprPool *pool, const Device *device, const Kernel *kernel,
                         const GpuSchedule *schedule);

#endif
