/* Attention and its gradients on GPUs, against the interpreter. TAPER_SEEDS runs more, and
 * TAPER_TARGET names one target to run them on. */
#include "compile/plan.h"
#include "support/attention_cases.h"
#include "support/gpus.h"
#include "support/shaker.h"
#include "support/trials.h"

#include <stdlib.h>

static const char *const targets[] = {"sm_90", "gfx942", "gfx1100", "opencl", "sm_90"};

static void try_graph(Arena *arena, Shaker shaker, const Graph *graph, bool takes_tf32) {
    Trials *trials = trials_create_on_gpu(
        arena,
        &(CompileOptions){shaker.device, 1, .autocast = takes_tf32 ? AUTOCAST_TF32 : AUTOCAST_OFF,
                          .adjust_gpu_schedule = shake, .adjust_context = &shaker});
    trials_add(trials, graph, shaker.random);
    trials_finish(trials);
}

/* Small cases get a large GPU's tiles only where it has few units. */
static void sweep(Arena *arena, int count, Graph *(*draw)(Arena *arena, uint64_t seed)) {
    const char *only = getenv("TAPER_TARGET");
    Seeds seeds = seeds_to_try(count);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        Arena *own = arena_create(arena);
        bool takes_tf32 = draw == random_attention_gradients && seed % COUNT_OF(targets) == 4;
        const char *target = only ? only : targets[seed % COUNT_OF(targets)];
        try_graph(own,
                  (Shaker){gpu_for_tests(own, target), seed, seed % 3, .units = (int)(seed % 2)},
                  (takes_tf32 ? random_tf32_attention : draw)(own, seed), takes_tf32);
        arena_free(own);
    }
}

TEST(results) {
    sweep(arena, 2, random_attention);
}

TEST(gradients) {
    sweep(arena, 1, random_attention_gradients);
}

/* Their shifts are rounded by more than a float16 weight could make up for. */
TEST(huge_scores_do_not_overflow) {
    AttentionCase c = {F16, false, 1, 1, 1, 16, 40, 16, 16, .scale = 3e8};
    try_graph(arena, (Shaker){.device = gpu_for_tests(arena, "sm_90")},
              graph_of_attention(arena, &c), false);
}

static const Build *build_of_case(Arena *arena, const AttentionCase *c) {
    return build_create(arena, graph_of_attention(arena, c),
                        &(CompileOptions){gpu_for_tests(arena, "sm_90"), .threads = 1});
}

static int count_attentions(const Build *build) {
    int count = 0;
    FOR_EACH (kernel, build->plan->lowered->run)
        count += (*kernel)->kind == KERNEL_ATTENTION;
    return count;
}

TEST(gradients_take_two_kernels_and_three_numbers_for_each_query) {
    for (int widens = 0; widens < 2; widens++) {
        AttentionCase c = {
            widens ? BF16 : F32, widens,        2, 2, 2, 4096, 4096, 64, 64, KEY_MASK, true,
            .scale = 1,          .gradients = 7};
        const Build *build = build_of_case(arena, &c);
        assert_int_equal(count_attentions(build), 3);
        assert_in_range(build->arena_bytes, 0, 3 * sizeof(float) * 8 * 4096 + 1024);
    }
}

static void note_schedule(void *context, const Kernel *kernel, GpuSchedule *schedule) {
    if (kernel->kind == KERNEL_ATTENTION)
        *(GpuSchedule *)context = *schedule;
}

TEST(one_query_over_many_keys_fills_the_gpu) {
    const Device *device = gpu_for_tests(arena, "sm_90");
    for (int groups = 2; groups <= 8; groups *= 4) {
        GpuSchedule s;
        AttentionCase c = {F16, false, 1, groups, 4, 1, 32768, 128, 128, KEY_MASK, .scale = 1};
        build_create(arena, graph_of_attention(arena, &c),
                     &(CompileOptions){device, 1, .adjust_gpu_schedule = note_schedule,
                                       .adjust_context = &s});
        assert_true(s.rows >= c.sharing && groups * s.splits >= device->gpu->units * 0.9);
    }
}

TEST(the_narrowest_and_widest_have_schedules) {
    DeviceList all = {0};
    gpu_add_targets(arena, &all);
    for (int i = 0; i < all.count * 4; i++) {
        int64_t width = i % 2 ? 1 : 1000;
        AttentionCase c = {
            i % 4 < 2 ? F64 : F16, false, 1, 1, 1, 1, 3, width, width, FULL_MASK, .scale = 1,
            .gradients = 7};
        const Build *build = build_create(arena, graph_of_attention(arena, &c),
                                          &(CompileOptions){all.items[i / 4], .threads = 1});
        assert_int_equal(count_attentions(build), 3);
    }
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gradients_take_two_kernels_and_three_numbers_for_each_query),
        cmocka_unit_test(one_query_over_many_keys_fills_the_gpu),
        cmocka_unit_test(the_narrowest_and_widest_have_schedules),
        cmocka_unit_test(huge_scores_do_not_overflow),
        cmocka_unit_test(results),
        cmocka_unit_test(gradients),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
