/* Winograd's method against the interpreter, and when it is chosen. */
#include "compile/plan.h"
#include "compile/tunables.h"
#include "graph/rewrite.h"
#include "support/trials.h"

#include <math.h>

static Graph *convolution(Arena *arena, const char *input, int outputs, int inputs,
                          const char *padding) {
    return graph_of_text(arena, string_format(arena,
                                              "symbol s0 from 1 example 2\n"
                                              "%%0 = input \"x\" f32[%s]\n"
                                              "%%1 = input \"size\" f32[s0]\n"
                                              "%%2 = weight \"w\" f32[%d, %d, 3, 3]\n"
                                              "%%3 = weight \"b\" f32[%d]\n"
                                              "%%4 = conv(%%0, %%2, %%3) %s\n"
                                              "%%5 = relu(%%4)\n",
                                              input, outputs, inputs, outputs, padding));
}

static const Tunable *layer_of(const Build *build) {
    FOR_EACH (tunable, build->tunables)
        if ((*tunable)->is_layer)
            return *tunable;
    return NULL;
}

static double distance(const Tensor *actual, const Tensor *expected) {
    double error = 0, size = 0;
    for (int64_t i = 0; i < tensor_count(expected); i++) {
        error += pow(tensor_get(actual, i) - tensor_get(expected, i), 2);
        size += pow(tensor_get(expected, i), 2);
    }
    return sqrt(error / size);
}

TEST(both_tile_sizes_match_the_interpreter) {
    const Graph *graphs[] = {
        convolution(arena, "1, 16, 7, 7", 40, 16, "before=[1, 1] after=[1, 1]"),
        convolution(arena, "s0, 21, 9, 4", 17, 21, "before=[0, 2] after=[1, 0]"),
        convolution(arena, "2, 16, 34, 50", 16, 16, ""),
    };
    DeviceList targets = runnable_targets(arena);
    for (int i = 0; i < 2 * COUNT_OF(graphs); i++) {
        const Graph *graph = graphs[i / 2];
        Map settings = map_start(arena);
        CompileOptions options = {targets.items[2 * i % targets.count], 2, .settings = &settings};
        Setting setting = {0};
        setting_put(&setting, KNOB_ALGORITHM, i % 2 ? ALGORITHM_WINOGRAD_4 : ALGORITHM_WINOGRAD_2);
        map_put(&settings, layer_of(build_create(arena, graph, &options))->key, &setting);
        assert_true(layer_of(build_create(arena, graph, &options))->launches.count >= 3);
        const Tensor *inputs = random_inputs(arena, graph, (int64_t[]){3}, (uint64_t)i);
        const Tensor *y =
            run_instance(arena, compiled_instance(arena, graph, &options), graph, inputs);
        assert_true(distance(y, interpreted(arena, graph, inputs)) < 1e-5);
    }
}

static const double unusual[] = {INFINITY, -INFINITY, NAN, 3e38, -1e30, -1e10};

/* Infinities and NaNs must be the same, and the rest right beside a unit or its own size. */
static void assert_each_matches(const Tensor *actual, const Tensor *expected, double tolerance) {
    for (int64_t i = 0; i < tensor_count(expected); i++) {
        double got = tensor_get(actual, i), right = tensor_get(expected, i);
        if (isnan(right)   ? !isnan(got)
            : isinf(right) ? got != right
                           : !(fabs(got - right) <= tolerance * fmax(1, fabs(right))))
            fail_msg("element %d is %g, and should be %g", (int)i, got, right);
    }
}

static int count_rare_launches(const Build *build) {
    int count = 0;
    FOR_EACH (step, build->plan->run)
        count += step->kernel->region->is_rare;
    return count;
}

/* Each value in turn goes to the first element, the last, and others; and then away again. */
static void try_unusual_values(Arena *arena, const Graph *graph, const CompileOptions *options,
                               int input) {
    assert_true(count_rare_launches(build_create(arena, graph, options)) > 0);
    Instance *instance = compiled_instance(arena, graph, options);
    Tensor *inputs = random_inputs(arena, graph, (int64_t[]){3}, 1), *x = &inputs[input];
    uint64_t random = 1;
    for (int i = 0; i <= COUNT_OF(unusual); i++) {
        int64_t last = tensor_count(x) - 1, at = i < 2 ? i * last : random_int(&random, 0, last);
        double before = tensor_get(x, at);
        tensor_set(x, at, i < COUNT_OF(unusual) ? unusual[i] : before);
        assert_each_matches(run_instance(arena, instance, graph, inputs),
                            interpreted(arena, graph, inputs), 1e-3);
        tensor_set(x, at, before);
    }
}

TEST(an_infinity_or_a_huge_value_reaches_only_its_own_outputs) {
    const Graph *graphs[] = {
        convolution(arena, "s0, 21, 9, 4", 17, 21, "before=[0, 2] after=[1, 0]"),
        convolution(arena, "2, 16, 34, 26", 16, 16, ""), /* in blocks */
    };
    for (int i = 0; i < 2 * COUNT_OF(graphs); i++) {
        Map settings = map_start(arena);
        CompileOptions options = {device_find(arena, NULL, NULL), 2, .settings = &settings};
        Setting setting = {0};
        setting_put(&setting, KNOB_ALGORITHM, i % 2 ? ALGORITHM_WINOGRAD_4 : ALGORITHM_WINOGRAD_2);
        map_put(&settings, layer_of(build_create(arena, graphs[i / 2], &options))->key, &setting);
        try_unusual_values(arena, graphs[i / 2], &options, 0);
    }
}

/* No knob picks a gradient's algorithm, and wide vectors multiply such small layers directly. */
static const Device *best_that_uses_winograd(Arena *arena, const Graph *graph) {
    DeviceList targets = runnable_targets(arena);
    FOR_EACH (target, targets)
        if (count_rare_launches(
                build_create(arena, graph, &(CompileOptions){*target, 1, .trains = true})))
            return *target;
    return targets.items[0];
}

TEST(so_it_does_in_training) {
    static const struct {
        const char *x, *dy, *layer;
        int input;
    } cases[] = {
        {"2, 32, 11, 10", "2, 32, 11, 10", "correlate(%0, %1, %2) before=[1, 1] after=[1, 1]", 0},
        {"8, 16, 40, 39", "8, 16, 40, 39", "correlate(%0, %1, %2) before=[1, 1] after=[1, 1]", 0},
        {"2, 32, 13, 12", "2, 32, 11, 10", "correlate(%0, %1, %2)", 2},
        {"2, 32, 12, 12", "2, 32, 12, 12", "conv_transpose(%2, %1) before=[1, 1] after=[1, 1]", 2},
        {"2, 32, 14, 14", "1", "conv(%0, %1)", 1},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        int channels = i == 1 ? 16 : 32;
        const char *text =
            string_format(arena,
                          "%%0 = input \"x\" f32[%s]\n"
                          "%%1 = input \"w\" f32[%d, %d, 3, 3]\n"
                          "%%2 = input \"dy\" f32[%s]\n"
                          "%%3 = %s\n",
                          cases[i].x, channels, channels, cases[i].dy, cases[i].layer);
        const Graph *graph = graph_of_text(arena, text);
        CompileOptions options = {best_that_uses_winograd(arena, graph), 1, .trains = true};
        try_unusual_values(arena, graph, &options, cases[i].input);
    }
}

/* Its check is part of the kernel that transforms the results, and its repair copies nothing. */
TEST(ordinary_values_cost_no_pass_over_the_results) {
    const Graph *graph = convolution(arena, "8, 64, 56, 56", 64, 64, "before=[1, 1] after=[1, 1]");
    CompileOptions options = {device_find(arena, NULL, "x86-64-v4"), .threads = 2};
    const Build *build = build_create(arena, graph, &options);
    int in_loop = 0;
    FOR_EACH (step, build->plan->run)
        in_loop += step->kernel->region->kind == REGION_LOOP;
    assert_int_equal(in_loop, 3);
    assert_int_equal(count_rare_launches(build), 1);
}

TEST(it_is_chosen_where_it_pays_unless_turned_off) {
    const char *padding = "before=[1, 1] after=[1, 1]";
    const Graph *large = convolution(arena, "1, 64, 56, 56", 64, 64, padding);
    const Graph *tiny = convolution(arena, "1, 512, 2, 2", 512, 512, padding);
    CompileOptions options = {device_find(arena, NULL, "x86-64-v4"), .threads = 2};
    int64_t bytes = (int64_t)sizeof(float) * 64 * 64 * 9;
    assert_in_range(build_create(arena, large, &options)->weight_bytes, 5 * bytes, 5.1 * bytes);
    assert_int_equal(layer_of(build_create(arena, tiny, &options))->knobs.values[KNOB_ALGORITHM],
                     ALGORITHM_DIRECT);
    options.avoids_winograd = true;
    assert_in_range(build_create(arena, large, &options)->weight_bytes, bytes, 1.1 * bytes);
}

/* The same layer in a model of over 64 MiB. */
static const Graph *beside_a_table(Arena *arena, Graph *graph) {
    const Graph *table = graph_of_text(arena, "%0 = weight \"table\" f64[8400000]\n"
                                              "%1 = slice(%0) axis=0 start=0 count=1\n"
                                              "%2 = neg(%1)\n");
    graph_add_output(graph, "first", graph_inline(graph, table, NULL, NULL)[0]);
    return graph;
}

static int64_t tenths_of_taps_kept(Arena *arena, const Graph *graph) {
    CompileOptions options = {device_find(arena, NULL, "x86-64-v3"), .threads = 2};
    return 10 * build_create(arena, graph, &options)->weight_bytes / (4 * 256 * 256 * 9);
}

/* The fallback has a copy of the taps too. */
TEST(a_large_model_grows_its_weights_only_for_many_tiles) {
    Graph *few = convolution(arena, "1, 256, 16, 16", 256, 256, ""),
          *many = convolution(arena, "1, 256, 30, 30", 256, 256, "");
    assert_int_equal(tenths_of_taps_kept(arena, few), 50);
    assert_int_equal(tenths_of_taps_kept(arena, beside_a_table(arena, few)), 20);
    assert_int_equal(tenths_of_taps_kept(arena, beside_a_table(arena, many)), 50);
}

TEST(taps_that_each_run_transforms_give_the_same_bits) {
    const char *padding = "before=[0, 2] after=[1, 0]";
    const Graph *graphs[] = {
        convolution(arena, "s0, 21, 6, 5", 128, 21, padding),
        beside_a_table(arena, convolution(arena, "s0, 21, 6, 5", 128, 21, padding))};
    Map settings = map_start(arena);
    CompileOptions options = {device_find(arena, NULL, NULL), 2, .settings = &settings};
    Setting setting = {0};
    setting_put(&setting, KNOB_ALGORITHM, ALGORITHM_WINOGRAD_4);
    map_put(&settings, layer_of(build_create(arena, graphs[0], &options))->key, &setting);
    assert_true(build_create(arena, graphs[1], &options)->weight_bytes <
                build_create(arena, graphs[0], &options)->weight_bytes / 2);
    Instance *early = compiled_instance(arena, graphs[0], &options),
             *late = compiled_instance(arena, graphs[1], &options);
    Tensor *inputs = random_inputs(arena, graphs[0], (int64_t[]){3}, 1);
    for (int is_huge = 0; is_huge < 2; is_huge++) {
        tensor_set(inputs, 7, is_huge ? 1e30 : 1);
        const Tensor *y = run_instance(arena, early, graphs[0], inputs);
        assert_memory_equal(y->data, run_instance(arena, late, graphs[1], inputs)->data,
                            (size_t)tensor_bytes(y));
    }
}

TEST(a_layer_is_tuned_apart_when_its_weight_changes) {
    const char *keys[2];
    for (int trains = 0; trains < 2; trains++) {
        const char *text = string_format(arena,
                                         "%%0 = input \"x\" f32[1, 16, 8, 8]\n"
                                         "%%1 = %s \"w\" f32[16, 16, 3, 3]\n"
                                         "%%2 = conv(%%0, %%1)\n",
                                         trains ? "input" : "weight");
        CompileOptions options = {device_find(arena, NULL, "x86-64-v4"), 1, .trains = trains};
        keys[trains] = layer_of(build_create(arena, graph_of_text(arena, text), &options))->key;
    }
    assert_string_not_equal(keys[0], keys[1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(both_tile_sizes_match_the_interpreter),
        cmocka_unit_test(an_infinity_or_a_huge_value_reaches_only_its_own_outputs),
        cmocka_unit_test(so_it_does_in_training),
        cmocka_unit_test(ordinary_values_cost_no_pass_over_the_results),
        cmocka_unit_test(it_is_chosen_where_it_pays_unless_turned_off),
        cmocka_unit_test(a_large_model_grows_its_weights_only_for_many_tiles),
        cmocka_unit_test(taps_that_each_run_transforms_give_the_same_bits),
        cmocka_unit_test(a_layer_is_tuned_apart_when_its_weight_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
