/* GPUs for tests: OpenCL on whatever device is installed, and the other targets on the stand-in. */
#ifndef TAPER_TESTS_GPUS_H
#define TAPER_TESTS_GPUS_H

#include "device/driver.h"
#include "stand_in/control.h"

/* Fails if the target cannot run. Finding one decides which libraries compile, until the next. */
const Device *gpu_for_tests(Arena *arena, const char *target);
StandInControl *stand_in_for(Arena *arena, const char *target);

#endif
