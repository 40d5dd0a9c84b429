/* The emulator must find the faults that are planted here, or its passes would mean nothing. */
#include "codegen/dialects.h"
#include "codegen/print.h"
#include "support/gpus.h"
#include "support/support.h"

#include "program/program.h"

#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { THREADS = 128 };

/* Each should leave THREADS - 1 - i in word i. */
typedef enum {
    SOUND,
    NO_BARRIER,
    OVERRUN,
    MISALIGNED,
    MISALIGNED_LOAD,
    SHARED_OVERRUN,
    DIVERGENT,
    COPIES, /* this and the next are CUDA's */
    NO_WAIT,
    PLANT_COUNT
} Plant;

static const char *const bodies[PLANT_COUNT] = {
    [SOUND] = "tile[t] = shuffle_xor(t ^ 5, 5); BARRIER; out[t] = tile[127 - t];",
    [NO_BARRIER] = "tile[t] = t; out[t] = tile[127 - t];",
    [OVERRUN] = "out[t] = out[t + 4] + out[t - 4];",
    [MISALIGNED] = "*(u32x4 *)(out + 1) = *(u32x4 *)tile;",
    [MISALIGNED_LOAD] = "const u32x2 pair = *(u32x2 *)(tile + 1); out[t] = pair.e[0];",
    [SHARED_OVERRUN] = "tile[t + 1] = t;",
    [DIVERGENT] = "if (t % 2) shuffle_xor(t, 1); BARRIER;",
    [COPIES] = "out[t] = t; BARRIER; if (t < 32) copy_start(tile + 4 * t, out + 4 * t, 1);"
               "copy_commit(); COPY_WAIT(0); BARRIER; out[t] = tile[127 - t];",
    [NO_WAIT] = "out[t] = t; BARRIER; if (t < 32) copy_start(tile + 4 * t, out + 4 * t, 1);"
                "copy_commit(); COPY_WAIT(1); BARRIER; out[t] = tile[127 - t];",
};

typedef struct {
    Arena *arena;
    const Driver *driver;
    CachedKernel kernels[PLANT_COUNT];
    Plant plant;
    bool passes_host_memory, is_right;
} Bench;

static Bench bench_for(Arena *arena, const char *target, int count) {
    const Device *device = gpu_for_tests(arena, target);
    Bench bench = {arena, .driver = device->driver};
    for (int i = 0; i < count; i++)
        bench.kernels[i].source =
            string_format(arena,
                          "extern \"C\" __global__ void KERNEL(u32 *out) {\n"
                          "__shared__ ALIGNED(16) u32 tile[128]; i32 t = %s; %s\n}",
                          dialects[device->dialect].thread, bodies[i]);
    CacheRequest request = {device, print_prelude(arena, device), .jobs = 1};
    cache_load(arena, &request, count, bench.kernels);
    return bench;
}

static void launch_in(void *argument) {
    Bench *bench = argument;
    const Driver *driver = bench->driver;
    Arena *arena = bench->arena;
    uint32_t *words = NEW_ARRAY(arena, uint32_t, THREADS);
    Queue *queue = driver->calls->queue(driver, arena);
    DeviceAddress out = {device_allocate(driver, arena, THREADS * sizeof *words, "a test"), 0};
    Dispatch dispatch = {bench->kernels[bench->plant].on_device, 1, .threads = THREADS};
    PUSH(arena, dispatch.arguments,
         (KernelArgument){ARGUMENT_BLOCK,
                          .address = {bench->passes_host_memory ? (void *)words : out.block, 0}});
    driver->calls->launch(driver, queue, &dispatch);
    driver->calls->download(driver, queue, words, out, THREADS * sizeof *words);
    ensure(!words[0]); /* nothing happens before the wait */
    driver->calls->finish(driver, queue);
    bench->is_right = true;
    for (uint32_t i = 0; i < THREADS; i++)
        bench->is_right &= words[i] == THREADS - 1 - i;
}

/* "right", "wrong", or the driver's error. */
static const char *outcome(Bench bench, Plant plant) {
    Error *error = NEW(bench.arena, Error);
    bench.arena = arena_create(bench.arena);
    bench.plant = plant;
    bool ran = attempt(launch_in, &bench, error);
    arena_free(bench.arena);
    return !ran ? error->message : bench.is_right ? "right" : "wrong";
}

TEST(planted_faults_are_found_at_both_wave_widths) {
    static const char *const targets[] = {"sm_80", "gfx942", "gfx1100"};
    for (int i = 0; i < COUNT_OF(targets); i++) {
        Bench bench = bench_for(arena, targets[i], COPIES);
        assert_string_equal(outcome(bench, SOUND), "right");
        assert_string_equal(outcome(bench, NO_BARRIER), "wrong");
        assert_non_null(strstr(outcome(bench, OVERRUN), "(700)"));
        assert_non_null(strstr(outcome(bench, MISALIGNED), "(700)"));
        assert_non_null(strstr(outcome(bench, MISALIGNED_LOAD), "(700)"));
        assert_non_null(strstr(outcome(bench, SHARED_OVERRUN), "(700)"));
        assert_non_null(strstr(outcome(bench, DIVERGENT), "(719)"));
        bench.passes_host_memory = true;
        assert_non_null(strstr(outcome(bench, SOUND), "(700)"));
    }
}

TEST(a_copy_arrives_only_when_it_is_waited_for) {
    Bench bench = bench_for(arena, "sm_90", PLANT_COUNT);
    assert_string_equal(outcome(bench, COPIES), "right");
    assert_string_equal(outcome(bench, NO_WAIT), "wrong");
}

TEST(the_host_cannot_read_device_memory) {
    DeviceBlock *block = device_allocate(gpu_for_tests(arena, "sm_90")->driver, arena, 1, "a test");
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(syscall(SYS_write, ends[1], block, 1), -1);
    assert_int_equal(errno, EFAULT);
    close(ends[0]);
    close(ends[1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(planted_faults_are_found_at_both_wave_widths),
        cmocka_unit_test(a_copy_arrives_only_when_it_is_waited_for),
        cmocka_unit_test(the_host_cannot_read_device_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
