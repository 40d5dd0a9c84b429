/* Random schedules for a GPU's kernels. */
#ifndef TAPER_TESTS_SHAKER_H
#define TAPER_TESTS_SHAKER_H

#include "codegen/gpu/schedule.h"

typedef struct {
    const Device *device;
    uint64_t random;
    bool shakes;
    int units; /* unless 0, it starts from the default for a GPU with so many */
} Shaker;

/* For adjust_gpu_schedule, with a Shaker as its context. */
void shake(void *context, const Kernel *kernel, GpuSchedule *schedule);

#endif
