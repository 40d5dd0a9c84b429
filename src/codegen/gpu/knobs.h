/* How the tuner's knobs bear on a GPU schedule. */
#ifndef TAPER_CODEGEN_GPU_KNOBS_H
#define TAPER_CODEGEN_GPU_KNOBS_H

#include "codegen/gpu/schedule.h"
#include "device/knobs.h"

/* The default schedule, but for what `wanted`, which may be NULL, sets. It may have a fault. `used`
 * gets the knobs that bear on the kernel. */
GpuSchedule gpu_schedule_with(ExprPool *pool, const Device *device, const Kernel *kernel,
                              const Setting *wanted, Setting *used);

#endif
