/* Winograd's method against the interpreter, and when it is chosen. */
#include "compile/tunables.h"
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

TEST(it_is_chosen_where_it_pays_unless_turned_off) {
    const char *padding = "before=[1, 1] after=[1, 1]";
    const Graph *large = convolution(arena, "1, 64, 56, 56", 64, 64, padding);
    const Graph *tiny = convolution(arena, "1, 512, 2, 2", 512, 512, padding);
    CompileOptions options = {device_find(arena, NULL, "x86-64-v4"), .threads = 2};
    int64_t bytes = (int64_t)sizeof(float) * 64 * 64 * 9;
    assert_in_range(build_create(arena, large, &options)->weight_bytes, 4 * bytes, 4.1 * bytes);
    assert_int_equal(layer_of(build_create(arena, tiny, &options))->knobs.values[KNOB_ALGORITHM],
                     ALGORITHM_DIRECT);
    options.avoids_winograd = true;
    assert_in_range(build_create(arena, large, &options)->weight_bytes, bytes, 1.1 * bytes);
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
        cmocka_unit_test(it_is_chosen_where_it_pays_unless_turned_off),
        cmocka_unit_test(a_layer_is_tuned_apart_when_its_weight_changes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
