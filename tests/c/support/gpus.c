#include "support/gpus.h"

#include "base/text.h"

#include <stdlib.h>

const Device *gpu_for_tests(Arena *arena, const char *target) {
    if (string_equal(target, "opencl"))
        unsetenv("TAPER_GPU_LIBRARIES");
    else
        setenv("TAPER_GPU_LIBRARIES", STAND_IN_FOLDER, 1);
    const Device *device = device_find(arena, NULL, target);
    if (device->unavailable)
        unsupported("cannot test %s: %s", target, device->unavailable);
    return device;
}
