/* Sums in 16 bits are taken only where the codes make them exact, whatever a file says of them. */
#include "compile/build.h"
#include "compile/tunables.h"
#include "graph/build.h"
#include "graph/quantize.h"
#include "quant/sets.h"
#include "support/trials.h"

#include <string.h>

static int64_t pick(uint64_t *seed, int64_t count) {
    return (int64_t)((random_real(seed) + 1) / 2 * (double)count) % count;
}

/* Each set of 16 channels comes to the limit exactly, with one sign or with both. */
static Tensor codes_at_the_limit(Arena *arena, int rank, const int64_t *shape, int axis,
                                 uint64_t *seed) {
    Tensor tensor = tensor_create(arena, I8, rank, shape);
    int8_t *codes = tensor.data;
    Sets sets = {most_short_steps(shape[axis]), 1};
    for (int i = axis + 1; i < rank; i++)
        sets.stride *= shape[i];
    for (int64_t at = 0; at < tensor_count(&tensor); at = next_set(sets, at)) {
        int sign = pick(seed, 2) ? 1 : -1, size = set_size(sets), first = (int)pick(seed, size);
        int share = 1 + (int)pick(seed, SET_LIMIT - 1);
        codes[at + set_member(sets, first)] = (int8_t)(sign * share);
        codes[at + set_member(sets, (first + 1) % size)] = (int8_t)(sign * (SET_LIMIT - share));
        if (size > 2 && pick(seed, 2))
            codes[at + set_member(sets, (first + 2) % size)] = (int8_t)(sign > 0 ? -128 : 127);
    }
    return tensor;
}

/* By one, in one place. */
static void pass_the_limit(Tensor *tensor, uint64_t *seed) {
    int8_t *codes = tensor->data;
    int64_t at = pick(seed, tensor_count(tensor));
    while (!codes[at] || codes[at] == 127 || codes[at] == -128)
        at = (at + 1) % tensor_count(tensor);
    codes[at] = (int8_t)(codes[at] + (codes[at] > 0 ? 1 : -1));
}

/* The range that it states is false, and would fit any set. */
static Node *weight_of(Graph *graph, const Tensor *codes) {
    Quantization q = {op_real(graph, F32, 1), op_integer(graph, I32, 0), 0, I8, -8, 7};
    return op_dequantize(op_weight(graph, weight_of_tensor(graph->arena, "w", codes)), &q, F32);
}

static Node *input_of_codes(Graph *graph, int rank, const int64_t *shape, int64_t zero) {
    Quantization q = {op_real(graph, F32, 1), op_integer(graph, I32, zero), 0, U8, 0, UINT8_MAX};
    Node *x = graph_add_input(graph, "x", (Type){U8, .shape = shape_fixed(rank, shape)});
    return op_dequantize(x, &q, F32);
}

static void add_convolution(Node *x, const Tensor *codes) {
    int64_t pad = codes->shape[2] / 2;
    Attributes at = {.conv = {{{1, 1}, {1, 1}, {pad, pad}, {pad, pad}},
                              extent_of(x, 1).constant / codes->shape[1]}};
    graph_add_output(x->graph, "y", op_make(OP_conv, at, x, weight_of(x->graph, codes)));
}

/* On the largest inputs, which make every set's sum an extreme, and on random ones. */
static void check_exact(Arena *arena, const Graph *graph, const CompileOptions *options) {
    Instance *instance = compiled_instance(arena, graph, options);
    uint64_t seed = 1;
    for (int turn = 0; turn < 2; turn++) {
        Tensor *x = random_inputs(arena, graph, NULL, 0);
        for (int i = 0; i < graph->inputs.count; i++)
            for (int64_t j = 0; j < tensor_count(&x[i]); j++)
                tensor_set(&x[i], j, turn ? (double)pick(&seed, 256) : UINT8_MAX);
        const Tensor *expected = interpreted(arena, graph, x);
        const Tensor *actual = run_instance(arena, instance, graph, x);
        for (int i = 0; i < graph->outputs.count; i++)
            for (int64_t j = 0; j < tensor_count(&actual[i]); j++)
                assert_true(tensor_get(&actual[i], j) == tensor_get(&expected[i], j));
    }
}

static int launches_with_short_sums(const Build *build) {
    int count = 0;
    FOR_EACH (launch, build->launches)
        count += launch->has_short_sums &&
                 strstr(build->sources.items[launch->kernel], "widen_short_sums") != NULL;
    return count;
}

/* Each layer comes twice: at the limit, and just past it. */
TEST(sums_are_exact_at_the_limit_and_past_it) {
    uint64_t seed = 3;
    Graph *graph = graph_create(arena);
    const int64_t shapes[][4] = {{20, 32, 3, 3}, {16, 24, 1, 1}, {8, 12, 1, 1}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        Node *x = input_of_codes(graph, 4, (int64_t[]){1, shapes[i][1] * (1 + i / 2), 3, 2},
                                 9 * (int64_t)i + 7);
        for (int passes = 0; passes < 2; passes++) {
            Tensor codes = codes_at_the_limit(arena, 4, shapes[i], 1, &seed);
            if (passes)
                pass_the_limit(&codes, &seed);
            add_convolution(x, &codes);
        }
    }
    Node *x = input_of_codes(graph, 2, (int64_t[]){3, 48}, 0);
    for (int i = 0; i < 4; i++) {
        int axis = i / 2;
        Tensor codes = codes_at_the_limit(arena, 2, (int64_t[]){16, 48, 16} + !axis, axis, &seed);
        if (i % 2)
            pass_the_limit(&codes, &seed);
        Node *w = weight_of(graph, &codes);
        graph_add_output(graph, "y", op_matmul(x, axis ? op_transpose(w, 0, 1) : w));
    }
    DeviceList targets = runnable_targets(arena);
    FOR_EACH (device, targets) {
        CompileOptions options = {*device, 2, .avoids_winograd = true};
        int count = launches_with_short_sums(build_create(arena, graph, &options));
        assert_true((*device)->has_short_sums ? count >= 5 : count == 0);
        if ((*device)->has_short_sums || (*device)->is_default)
            check_exact(arena, graph, &options);
    }
}

/* By the definition, with none of the helpers. */
static int steps_that_fit(const Tensor *codes) {
    int64_t depth = codes->shape[1], taps = codes->shape[2];
    int steps = most_short_steps(depth);
    for (int64_t i = 0; steps && i < tensor_count(codes); i++) {
        int64_t channel = i / taps % depth, sums[2] = {0};
        for (int64_t other = 0; other < depth; other++) {
            int64_t code = (int64_t)tensor_get(codes, i + (other - channel) * taps);
            if (other / 4 / steps == channel / 4 / steps && other / 2 % 2 == channel / 2 % 2)
                sums[code > 0] += code;
        }
        if (sums[0] * 255 < INT16_MIN || sums[1] * 255 > INT16_MAX) {
            steps /= 2;
            i = -1;
        }
    }
    return steps;
}

TEST(the_check_finds_any_set_that_passes_the_limit_and_fitting_mends_it) {
    Graph *graph = graph_create(arena);
    for (uint64_t trial = 0, seed = 5; trial < 300; trial++) {
        int64_t shape[] = {1 + pick(&seed, 3), 4 * (2 + pick(&seed, 7)),
                           trial % 2 ? 1 + pick(&seed, 20) : 1};
        Tensor codes = codes_at_the_limit(arena, 3, shape, 1, &seed);
        Node *w = op_weight(graph, weight_of_tensor(arena, "w", &codes));
        Sets sets = {most_short_steps(shape[1]), shape[2]};
        assert_int_equal(exact_short_steps(w, 1), sets.steps);
        pass_the_limit(&codes, &seed);
        assert_true(exact_short_steps(w, 1) < sets.steps);
        for (int64_t i = 0; i < tensor_count(&codes); i++)
            if (trial % 3 == 0)
                tensor_set(&codes, i, (double)(pick(&seed, 256) - 128) / (double)(1 + trial % 4));
        assert_int_equal(exact_short_steps(w, 1), steps_that_fit(&codes));

        Graph *formula = graph_create(arena);
        Node *real = op_cast(op_weight(formula, weight_of_tensor(arena, "w", &codes)), F32);
        graph_add_output(formula, "y", fitted_sets(&(QParams){.short_steps = sets.steps}, real));
        const Tensor *trained = interpreted(arena, formula, NULL);
        fit_sets(sets, codes.data, tensor_count(&codes));
        assert_int_equal(steps_that_fit(&codes), sets.steps);
        for (int64_t i = 0; i < tensor_count(&codes); i++)
            assert_true(tensor_get(trained, i) == tensor_get(&codes, i));
    }
}

TEST(codes_that_a_run_can_change_take_no_short_sums) {
    uint64_t seed = 7;
    Graph *graph = graph_create(arena);
    Node *x = input_of_codes(graph, 4, (int64_t[]){1, 16, 2, 2}, 0);
    Tensor codes = codes_at_the_limit(arena, 4, (int64_t[]){8, 16, 1, 1}, 1, &seed);
    add_convolution(x, &codes);
    CompileOptions options = {device_find(arena, NULL, "x86-64-v3"), .threads = 1};
    assert_int_equal(launches_with_short_sums(build_create(arena, graph, &options)), 1);
    Node *stored = graph->outputs.items->node->inputs[1]->inputs[0];
    graph_add_update(graph, stored, op_add(stored, stored));
    assert_int_equal(launches_with_short_sums(build_create(arena, graph, &options)), 0);
}

/* The weights are all as large as sets allow, and of one sign. */
TEST(winograd_takes_more_channels_where_sets_bound_the_sums) {
    DeviceList targets = runnable_targets(arena);
    const Device *device = NULL;
    FOR_EACH (each, targets)
        device = !device && (*each)->has_short_sums ? *each : device;
    for (int64_t channels = 912; device && channels <= 928; channels += 16) {
        Graph *graph = graph_create(arena);
        Tensor codes = tensor_create(arena, I8, 4, (int64_t[]){16, channels, 3, 3});
        for (int64_t i = 0; i < tensor_count(&codes); i++)
            tensor_set(&codes, i, i / (9 * channels) % 2 ? 16 : -16);
        add_convolution(input_of_codes(graph, 4, (int64_t[]){1, channels, 3, 3}, 0), &codes);
        Map settings = map_start(arena);
        CompileOptions options = {device, 1, .settings = &settings};
        Setting setting = {0};
        setting_put(&setting, KNOB_ALGORITHM, ALGORITHM_WINOGRAD_4);
        const Build *usual = build_create(arena, graph, &options);
        FOR_EACH (tunable, usual->tunables)
            if ((*tunable)->is_layer)
                map_put(&settings, (*tunable)->key, &setting);
        bool is_direct = launches_with_short_sums(build_create(arena, graph, &options));
        assert_int_equal(is_direct, channels > 912);
        if (is_direct)
            continue;
        Tensor *x = random_inputs(arena, graph, NULL, 0);
        memset(x->data, UINT8_MAX, (size_t)tensor_bytes(x));
        const Tensor *y = run_instance(arena, compiled_instance(arena, graph, &options), graph, x);
        for (int64_t i = 0; i < tensor_count(y); i++) {
            int64_t taps = (i % 3 == 1 ? 3 : 2) * (int64_t)(i / 3 % 3 == 1 ? 3 : 2);
            assert_true(tensor_get(y, i) ==
                        (double)(taps * channels * 255 * (i / 9 % 2 ? 16 : -16)));
        }
    }
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sums_are_exact_at_the_limit_and_past_it),
        cmocka_unit_test(the_check_finds_any_set_that_passes_the_limit_and_fitting_mends_it),
        cmocka_unit_test(codes_that_a_run_can_change_take_no_short_sums),
        cmocka_unit_test(winograd_takes_more_channels_where_sets_bound_the_sums),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
