#include "device/device.h"
#include "runtime/cpu.h"
#include "support/support.h"

#include <stdlib.h>
#include <string.h>

TEST(the_default_is_the_best_target_that_runs_here) {
    static const char *const by_level[] = {NULL, "x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"};
    const Device *best = device_find(arena, NULL, NULL);
    assert_null(best->unavailable);
    assert_true(best->l1_bytes > 0 && best->l2_bytes >= best->l1_bytes);
    for (int level = 1; level < COUNT_OF(by_level); level++) {
        const Device *device = device_find(arena, "cpu", by_level[level]);
        assert_int_equal(!device->unavailable, level <= cpu_offers().x86_level);
        assert_int_equal(string_starts_with(best->target, device->target) &&
                             (level > 1 || string_equal(best->target, device->target)),
                         level == cpu_offers().x86_level);
    }
    assert_null(device_find(arena, NULL, "generic")->unavailable);
}

typedef struct {
    Arena *arena;
    const char *kind, *target;
} Names;

static void find(void *argument) {
    const Names *names = argument;
    device_find(names->arena, names->kind, names->target);
}

TEST(absent_and_unknown_names_are_told_apart) {
    setenv("TAPER_GPU_LIBRARIES", "/no/folder", 1);
    assert_fails(find, &(Names){arena, "cuda", NULL}, ERROR_UNSUPPORTED, "libcuda.so.1");
    assert_fails(find, &(Names){arena, "hip", NULL}, ERROR_UNSUPPORTED, "the HIP runtime");
    assert_non_null(strstr(device_find(arena, "opencl", NULL)->unavailable, "libOpenCL.so.1"));
    assert_non_null(strstr(device_find(arena, NULL, "sm_90")->unavailable, "the CUDA driver"));
    assert_fails(find, &(Names){arena, NULL, "gfx9"}, ERROR_INVALID, "gfx90a, gfx942");
    assert_fails(find, &(Names){arena, "cuda", "gfx942"}, ERROR_INVALID, "targets are sm_80");
    assert_fails(find, &(Names){arena, "tpu", NULL}, ERROR_INVALID, "cuda, hip, opencl");
    assert_fails(find, &(Names){arena, "cpu", "avx2"}, ERROR_INVALID, "x86-64-v3, x86-64-v2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_default_is_the_best_target_that_runs_here),
        cmocka_unit_test(absent_and_unknown_names_are_told_apart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
