#include "support/gpus.h"

#include "base/text.h"

#include <dlfcn.h>
#include <stdlib.h>

/* PoCL and its compiler keep memory to the end. */
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void);
const char *__lsan_default_suppressions(void) {
    return "leak:libpocl\nleak:libLLVM\nleak:libclang-cpp\nleak:libOpenCL\n";
}

const Device *gpu_for_tests(Arena *arena, const char *target) {
    /* Left to itself PoCL builds a kernel once more for the size of its first launch. */
    setenv("POCL_CACHE_DIR", TEST_ROOT "/../build/pocl-cache", 0);
    setenv("POCL_WORK_GROUP_SPECIALIZATION", "0", 0);
    if (string_equal(target, "opencl"))
        unsetenv("TAPER_GPU_LIBRARIES");
    else
        setenv("TAPER_GPU_LIBRARIES", STAND_IN_FOLDER, 1);
    const Device *device = device_find(arena, NULL, target);
    if (device->unavailable)
        unsupported("cannot test %s: %s", target, device->unavailable);
    return device;
}

StandInControl *stand_in_for(Arena *arena, const char *target) {
    const char *path = string_format(arena, STAND_IN_FOLDER "/libstand_in_%s.so",
                                     string_starts_with(target, "gfx") ? "hip" : "cuda");
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    ensure(library);
    return dlsym(library, "stand_in_control");
}
