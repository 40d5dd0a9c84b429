/* A program's insides, and the parts of it and of an instance that differ on a GPU. */
#ifndef TAPER_PROGRAM_INTERNAL_H
#define TAPER_PROGRAM_INTERNAL_H

#include "compile/plan.h"
#include "program/program.h"

struct Program {
    const Build *build;
    CachedKernel *kernels;
    CacheReport report;
    const struct Library *library; /* if not NULL, it has all that follows */
    const Routine *routine;
    /* By buffer id: the kept buffers, and the first values of the state. */
    Prepared addresses;
    DeviceAddress *on_device;
};

/* The kernels' sources are distinct, and the build's. */
CacheReport load_sources(Arena *arena, const Build *build, int count, CachedKernel *kernels);

/* Places the kept buffers and the state's first values on the device, and prepares them there.
 * `earlier` are those of the methods before it, here and below. */
void gpu_program_prepare(Arena *arena, Program *program, Program *const *earlier);

/* Each does the work of the instance_ function of its name, with sizes that are known to fit. */
typedef struct GpuInstance GpuInstance;
GpuInstance *gpu_instance_create(Arena *arena, const Program *program, GpuInstance *const *earlier);
void gpu_instance_bind(GpuInstance *instance, Workspace *workspace, const int64_t *sizes);
void gpu_instance_run(GpuInstance *instance, const Tensor *inputs, const Tensor *outputs,
                      const OnDevice *on_device, double *step_seconds);
void gpu_instance_reset(GpuInstance *instance);
double gpu_instance_seconds(const GpuInstance *instance);

/* What the two share. */

/* A warp's widest access covers whole cache lines from such a start. */
enum { DEVICE_ALIGNMENT = 256 };

/* Without the padding that a layout adds. `sizes` may be NULL if the buffer is not dynamic. */
int64_t buffer_exact_bytes(const Buffer *buffer, const int64_t *sizes);

typedef struct {
    const Program *program;
    Arena *arena;
    const int64_t *sizes;
    DeviceAddress *addresses; /* by buffer id */
} Placing;

/* Gives each buffer its address: in the room, or in a block of its own if the program is cautious.
 * The room grows in `room_arena`. Returns whether it moved. */
bool gpu_place_buffers(const Placing *placing, const Buffers *buffers, Room *room,
                       Arena *room_arena, const char *purpose);
int64_t gpu_scratch_bytes(const Steps *steps, const int64_t *sizes);

/* A step, ready to launch. */
typedef struct {
    const Step *step;
    Dispatch dispatch;
    int64_t *iteration; /* among its arguments */
} ReadyStep;

/* `index` is the step's among `steps`, by which a fault finds it again. */
ReadyStep gpu_ready_step(const Placing *placing, const Steps *steps, int index,
                         DeviceBlock *scratch, DeviceBlock *fault);
/* A cautious program waits for the kernel, so that a failure names it. */
void gpu_launch_step(const Program *program, Queue *queue, const ReadyStep *ready);
/* Reports the fault, if there was one. */
void gpu_check_fault(const GpuFault *fault, const Steps *steps);

#endif
