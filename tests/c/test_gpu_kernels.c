/* GPU kernels against the interpreter, with their default schedules and with random ones. OpenCL
 * really runs; CUDA and HIP source runs in the emulator. TAPER_SEEDS runs more, and TAPER_TARGET
 * names one target to run them on. */
#include "codegen/gpu/schedule.h"
#include "support/files.h"
#include "support/gpus.h"
#include "support/random_graphs.h"
#include "support/trials.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *const emulated[] = {"sm_90", "gfx942", "gfx90a", "gfx1100"};

typedef struct {
    const Device *device;
    uint64_t random;
    bool shakes;
} Shaker;

static int random_power(uint64_t *random, int least, int most) {
    return 1 << random_int(random, __builtin_ctz(least), __builtin_ctz(most));
}

static void change_a_knob(uint64_t *random, GpuSchedule *s) {
    switch (random_int(random, 0, 11)) {
    case 0: s->threads = random_power(random, 16, 256); break;
    case 1: s->vector = random_power(random, 1, 16); break;
    case 2: s->splits = (int)random_int(random, 1, 3); break;
    case 3: s->team = random_power(random, 1, 256); break;
    case 4: s->interleaved = !s->interleaved; break;
    case 5: s->rows = random_power(random, 2, 128); break;
    case 6: s->columns = random_power(random, 2, 128); break;
    case 7: s->depth = random_power(random, 4, 128); break;
    case 8: s->stages = (int)random_int(random, 1, 4); break;
    case 9: s->matrix_instr_nonkdim = 16 * (int)random_int(random, 0, 2); break;
    case 10: s->kpack = (int)random_int(random, 1, 2); break;
    default: s->form = random_int(random, 0, 15) ? s->form : GPU_TEAMS;
    }
}

/* A random walk among the schedules that have no fault. Emulated threads are dear, so a kernel gets
 * only so many. */
static void shake(void *context, const Kernel *kernel, GpuSchedule *schedule) {
    enum { STEPS = 24, MOST_THREADS = 20000 };
    Shaker *shaker = context;
    for (int step = 0; step < STEPS && shaker->shakes; step++) {
        GpuSchedule next = *schedule;
        change_a_knob(&shaker->random, &next);
        bool crowded = next.form == GPU_TEAMS && next.team > 1 &&
                       kernel_trips(kernel, kernel->axes) * next.team > MOST_THREADS;
        if (!crowded &&
            !gpu_schedule_fault(kernel->subject->graph->pool, shaker->device, kernel, &next))
            *schedule = next;
    }
}

static Trials *trials_on(Arena *arena, const char *target, Shaker *shaker) {
    shaker->device = gpu_for_tests(arena, target);
    return trials_create_on_gpu(arena, &(CompileOptions){.device = shaker->device,
                                                         .threads = 1,
                                                         .adjust_gpu_schedule = shake,
                                                         .adjust_context = shaker});
}

/* The graphs are random ones if there is no maker. Odd seeds get random schedules. */
static void sweep_on(Arena *arena, const char *target, Maker *maker, Seeds seeds) {
    Arena *own = arena_create(arena);
    Shaker shaker;
    Trials *trials = trials_on(own, target, &shaker);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        shaker.random = seed;
        shaker.shakes = seed % 2;
        Arena *batch = trials_arena(trials);
        trials_add(trials,
                   maker ? random_layer(batch, seed, maker) : random_graph(batch, seed, false),
                   seed);
    }
    trials_finish(trials);
    arena_free(own);
}

/* Each target takes the next so many seeds. */
static void sweep(Arena *arena, Maker *maker, int on_opencl, int on_each_emulated) {
    const char *only = getenv("TAPER_TARGET");
    Seeds seeds = seeds_to_try(on_opencl);
    sweep_on(arena, only ? only : "opencl", maker, seeds);
    for (int i = 0; i < COUNT_OF(emulated) && !only; i++) {
        uint64_t count =
            getenv("TAPER_SEEDS") ? seeds.end - seeds.first : (uint64_t)on_each_emulated;
        seeds = (Seeds){seeds.end, seeds.end + count};
        sweep_on(arena, emulated[i], maker, seeds);
    }
}

TEST(random_graphs) {
    sweep(arena, NULL, 4, 4);
}

TEST(matmul) {
    sweep(arena, make_matmul, 2, 2);
}

TEST(convolution) {
    sweep(arena, make_conv, 2, 2);
}

TEST(transposed_convolution) {
    sweep(arena, make_conv_transpose, 1, 1);
}

TEST(correlation) {
    sweep(arena, make_correlate, 2, 1);
}

TEST(narrow_layers) {
    sweep(arena, make_narrow_layer, 2, 4);
}

TEST(quantization) {
    sweep(arena, make_quantization, 1, 1);
}

TEST(pooling) {
    sweep(arena, make_pool, 1, 1);
}

TEST(norms_and_softmax) {
    sweep(arena, make_norm, 2, 2);
}

TEST(long_sums) {
    sweep(arena, make_long_sum, 2, 1);
}

TEST(attention) {
    sweep(arena, make_attention, 2, 2);
}

TEST(rnn) {
    sweep(arena, make_rnn, 1, 1);
}

TEST(rnn_adjoint) {
    sweep(arena, make_rnn_adjoint, 1, 1);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_graphs),     cmocka_unit_test(matmul),
        cmocka_unit_test(convolution),       cmocka_unit_test(transposed_convolution),
        cmocka_unit_test(correlation),       cmocka_unit_test(narrow_layers),
        cmocka_unit_test(quantization),      cmocka_unit_test(pooling),
        cmocka_unit_test(norms_and_softmax), cmocka_unit_test(long_sums),
        cmocka_unit_test(attention),         cmocka_unit_test(rnn),
        cmocka_unit_test(rnn_adjoint),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
