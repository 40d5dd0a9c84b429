/* Integer kernels: exact sums and roundings on every target, and what stays 8-bit. */
#include "compile/plan.h"
#include "compile/tunables.h"
#include "graph/build.h"
#include "graph/quantize.h"
#include "lower/int8/integers.h"
#include "support/trials.h"

#include <math.h>
#include <string.h>

static Quantization grid(Graph *graph, DType dtype, double scale, int64_t zero_point) {
    return (Quantization){
        op_real(graph, F32, scale),   op_integer(graph, I32, zero_point), 0, dtype,
        scalar_lowest(dtype).integer, scalar_highest(dtype).integer};
}

static Node *on_grid(Node *x, DType dtype, double scale, int64_t zero_point) {
    Quantization q = grid(x->graph, dtype, scale, zero_point);
    return op_dequantize(op_quantize(x, &q), &q, F32);
}

/* Evenly spread from `low` to `high`. */
static Node *weight_between(Graph *graph, DType dtype, Shape shape, double low, double high) {
    int64_t extents[MAX_RANK];
    for (int i = 0; i < shape.rank; i++)
        extents[i] = shape.dim[i].constant;
    Tensor tensor = tensor_create(graph->arena, dtype, shape.rank, extents);
    uint64_t seed = (uint64_t)graph->nodes.count;
    for (int64_t i = 0; i < tensor_count(&tensor); i++)
        tensor_set(&tensor, i, low + (high - low) * (random_real(&seed) + 1) / 2);
    return op_weight(graph, weight_of_tensor(graph->arena, "w", &tensor));
}

static Node *picture(Graph *graph, int64_t channels, int64_t side) {
    return graph_add_input(graph, "x",
                           (Type){F32, 0, shape_fixed(4, (int64_t[]){1, channels, side, side})});
}

static Node *convolution(Node *x, Node *w, Node *bias) {
    int64_t padding = extent_of(w, 2).constant / 2;
    Attributes attributes = {.conv = {{{1, 1}, {1, 1}, {padding, padding}, {padding, padding}},
                                      extent_of(x, 1).constant / extent_of(w, 1).constant}};
    return op_make(OP_conv, attributes, x, w, bias);
}

/* With a scale for each channel that keeps the outputs about as large as the inputs. */
static Node *quantized_convolution(Node *x, int64_t outputs, int64_t inputs, int64_t side) {
    Graph *graph = x->graph;
    Shape shape = shape_fixed(4, (int64_t[]){outputs, inputs, side, side});
    double scale = 0.01 / sqrt((double)(inputs * side * side));
    Quantization q = grid(graph, I8, 1, 0);
    q.scale = weight_between(graph, F32, SHAPE(fixed(outputs)), scale, 3 * scale);
    Node *w = op_dequantize(weight_between(graph, I8, shape, -127, 127), &q, F32);
    return convolution(x, w, weight_between(graph, F32, SHAPE(fixed(outputs)), -1, 1));
}

static Tensor *run_on(Arena *arena, const Device *device, const Graph *graph, const Tensor *x) {
    CompileOptions options = {.device = device, .threads = 2};
    return run_instance(arena, compiled_instance(arena, graph, &options), graph, x);
}

TEST(the_largest_sums_are_exact_on_every_target) {
    Graph *graph = graph_create(arena);
    Node *x = on_grid(picture(graph, 64, 8), U8, 1, 0);
    Quantization q = grid(graph, I8, 1, 0);
    const int64_t shapes[][4] = {{20, 64, 1, 1}, {2, 64, 1, 1}, {64, 1, 8, 8}};
    for (int i = 0; i < 2 * COUNT_OF(shapes); i++) {
        double code = i % 2 ? -128 : 127;
        Node *codes = weight_between(graph, I8, shape_fixed(4, shapes[i / 2]), code, code);
        Node *y = convolution(x, op_dequantize(codes, &q, F32), NULL);
        graph_add_output(graph, "y", op_select(op_select(y, 3, fixed(4)), 2, fixed(4)));
    }
    Tensor *input = random_inputs(arena, graph, NULL, 0);
    DeviceList targets = runnable_targets(arena);
    for (int code = 0; code <= 255; code += 255) { /* 0 is the extreme where codes are signed */
        for (int64_t i = 0; i < tensor_count(input); i++)
            tensor_set(input, i, code);
        FOR_EACH (device, targets) {
            const Tensor *outputs = run_on(arena, *device, graph, input);
            for (int i = 0; i < graph->outputs.count; i++)
                for (int64_t j = 0; j < tensor_count(&outputs[i]); j++)
                    assert_true(tensor_get(&outputs[i], j) == 64 * code * (i % 2 ? -128 : 127));
        }
    }
}

/* The input's sign repeats every four places, so that some tile meets each point's extreme. */
static void check_winograd_sums(Arena *arena, int64_t channels, int algorithm, int launches) {
    Graph *graph = graph_create(arena);
    Node *x = picture(graph, channels, 13);
    Quantization q = grid(graph, I8, 1, 0);
    Shape shape = shape_fixed(4, (int64_t[]){16, channels, 3, 3});
    for (int i = 0; i < 4; i++) {
        Node *codes = weight_between(graph, I8, shape, -128, i % 2 ? 127 : -128);
        graph_add_output(
            graph, "y",
            convolution(on_grid(x, U8, 1, i < 2 ? 0 : 255), op_dequantize(codes, &q, F32), NULL));
    }
    Tensor *input = random_inputs(arena, graph, NULL, 0);
    DeviceList targets = runnable_targets(arena);
    FOR_EACH (device, targets) {
        if (activation_codes(*device) != I16)
            continue;
        Map settings = map_start(arena);
        CompileOptions options = {*device, 2, .settings = &settings};
        Setting setting = {0};
        setting_put(&setting, KNOB_ALGORITHM, algorithm);
        const Build *usual = build_create(arena, graph, &options);
        FOR_EACH (tunable, usual->tunables)
            if ((*tunable)->is_layer)
                map_put(&settings, (*tunable)->key, &setting);
        const Build *build = build_create(arena, graph, &options);
        int transformed = 0;
        FOR_EACH (launch, build->launches)
            transformed += strstr(launch->summary, "shift_right") != NULL;
        assert_int_equal(transformed, launches);
        Instance *chosen = compiled_instance(arena, graph, &options);
        options.avoids_winograd = true;
        Instance *direct = compiled_instance(arena, graph, &options);
        for (int turn = 0; turn < 6; turn++) {
            int64_t count = tensor_count(input);
            for (int64_t i = 0; i < count; i++) {
                bool flips = turn >= 2 && (i % 13 + turn) % 4 / 2 != (i / 13 % 13 + turn) % 4 / 2;
                tensor_set(input, i, (turn % 2 != flips) ? 255 : -255);
            }
            const Tensor *expected = run_instance(arena, direct, graph, input);
            const Tensor *actual = run_instance(arena, chosen, graph, input);
            for (int i = 0; i < graph->outputs.count; i++)
                assert_memory_equal(actual[i].data, expected[i].data,
                                    (size_t)tensor_bytes(&actual[i]));
        }
        break; /* the others differ only in the instructions, which the test above covers */
    }
}

TEST(winograds_sums_are_exact_and_refused_where_they_could_overflow) {
    check_winograd_sums(arena, 114, ALGORITHM_WINOGRAD_4, 4);
    check_winograd_sums(arena, 115, ALGORITHM_WINOGRAD_4, 0);
    check_winograd_sums(arena, 115, ALGORITHM_WINOGRAD_2, 4);
}

TEST(a_models_own_16_bit_codes_are_not_taken_for_widened_ones) {
    Graph *graph = graph_create(arena);
    Node *x = on_grid(picture(graph, 16, 8), I16, 0.0001, 0);
    graph_add_output(graph, "y", quantized_convolution(x, 16, 16, 3));
    const Tensor *input = random_inputs(arena, graph, NULL, 0);
    const Tensor *expected = interpreted(arena, graph, input);
    DeviceList targets = runnable_targets(arena);
    FOR_EACH (device, targets) {
        const Tensor *y = run_on(arena, *device, graph, input);
        for (int64_t i = 0; i < tensor_count(y); i++)
            assert_true(fabs(tensor_get(y, i) - tensor_get(expected, i)) < 1e-3);
    }
}

TEST(ties_round_to_even_before_the_zero_point_and_relu_clamps_at_it) {
    static const double inputs[] = {0.25, 0.75, 1.25, -0.25, -1, 1e30, -1e30, -INFINITY};
    static const double codes[] = {3, 5, 5, 3, 1, 255, 0, 0},
                        positive[] = {3, 5, 5, 3, 3, 255, 3, 3};
    Graph *graph = graph_create(arena);
    Node *x = picture(graph, COUNT_OF(inputs), 1);
    Quantization q = grid(graph, U8, 0.5, 3), unit = grid(graph, I8, 1, 0);
    Node *one = weight_between(graph, I8, shape_fixed(4, (int64_t[]){8, 1, 1, 1}), 1, 1);
    Node *same = convolution(on_grid(x, U8, 0.25, 8), op_dequantize(one, &unit, F32), NULL);
    graph_add_output(graph, "real", op_quantize(x, &q));
    graph_add_output(graph, "fake", op_fake_quantize(x, &q));
    graph_add_output(graph, "relu", op_quantize(op_unary(OP_relu, on_grid(x, U8, 0.5, 3)), &q));
    graph_add_output(graph, "fused", op_quantize(op_unary(OP_relu, same), &q));
    Tensor *input = random_inputs(arena, graph, NULL, 0);
    for (int i = 0; i < COUNT_OF(inputs); i++)
        tensor_set(input, i, inputs[i]);
    DeviceList targets = runnable_targets(arena);
    FOR_EACH (device, targets) {
        const Tensor *outputs = run_on(arena, *device, graph, input);
        for (int i = 0; i < COUNT_OF(inputs); i++) {
            assert_true(tensor_get(&outputs[0], i) == codes[i]);
            assert_true(tensor_get(&outputs[1], i) == (codes[i] - 3) * 0.5);
            assert_true(tensor_get(&outputs[2], i) == positive[i]);
            assert_true(tensor_get(&outputs[3], i) == (inputs[i] > 1e3 ? 127 : positive[i]));
        }
    }
}

/* Each layer starts from the same input, since one flipped rounding would set off others. */
static Graph *separate_layers(Arena *arena, DType dtype) {
    Graph *graph = graph_create(arena);
    int64_t lowest = scalar_lowest(dtype).integer;
    Node *x = on_grid(picture(graph, 24, 30), dtype, 0.008, lowest + 131);
    Node *few = op_slice(x, 1, fixed(0), fixed(3), 1);
    Node *results[] = {
        quantized_convolution(x, 40, 24, 3),
        op_clamp(quantized_convolution(x, 24, 1, 3), 0, 1.5),
        op_unary(OP_relu, op_add(quantized_convolution(x, 24, 24, 1), x)),
        op_unary(OP_silu, quantized_convolution(few, 32, 3, 5)),
        op_add(quantized_convolution(x, 18, 4, 1), quantized_convolution(few, 18, 3, 3)),
    };
    for (int i = 0; i < COUNT_OF(results); i++) {
        Quantization q = grid(graph, dtype, 0.0213, lowest + 40 * (int64_t)i);
        graph_add_output(graph, "y", op_quantize(results[i], &q));
    }
    return graph;
}

TEST(an_epilogue_is_within_one_step_of_the_float_graph_and_seldom_that_far) {
    DeviceList targets = runnable_targets(arena);
    for (int turn = 0; turn < targets.count; turn++) {
        const Graph *graph = separate_layers(arena, turn % 2 ? I8 : U8);
        const Tensor *input = random_inputs(arena, graph, NULL, (uint64_t)turn);
        const Tensor *expected = interpreted(arena, graph, input);
        const Tensor *outputs = run_on(arena, targets.items[turn], graph, input);
        int64_t count = 0, differing = 0;
        for (int i = 0; i < graph->outputs.count; i++) {
            for (int64_t j = 0; j < tensor_count(&outputs[i]); j++, count++) {
                double steps = fabs(tensor_get(&outputs[i], j) - tensor_get(&expected[i], j));
                assert_true(steps <= 1);
                differing += steps != 0;
            }
        }
        assert_in_range(differing, 0, count / 10000);
    }
}

static const Build *build_for(Arena *arena, const Graph *graph, const char *target) {
    CompileOptions options = {device_find(arena, NULL, target), 2, .avoids_winograd = true};
    return build_create(arena, graph, &options);
}

static Graph *residual_net(Arena *arena, DType dtype, double scale) {
    Graph *graph = graph_create(arena);
    int64_t lowest = scalar_lowest(dtype).integer;
    Node *x = on_grid(picture(graph, 3, 16), dtype, scale, lowest + 128);
    x = on_grid(op_unary(OP_relu, quantized_convolution(x, 32, 3, 3)), dtype, 2 * scale, lowest);
    Attributes pool = {.pool = {{{2, 2}, {1, 1}, {1, 1}, {1, 1}}, {3, 3}}};
    x = on_grid(op_make(OP_max_pool, pool, x), dtype, 2 * scale, lowest);
    Node *y = on_grid(quantized_convolution(x, 32, 1, 3), dtype, 3 * scale, lowest + 100);
    y = op_unary(OP_relu, op_add(quantized_convolution(y, 32, 32, 1), x));
    Node *both[] = {on_grid(y, dtype, 2 * scale, lowest), x};
    y = quantized_convolution(on_grid(op_concat(2, both, 1), dtype, 2 * scale, lowest), 16, 64, 3);
    Quantization q = grid(graph, dtype, scale, 0);
    graph_add_output(graph, "y", op_quantize(y, &q));
    return graph;
}

TEST(activations_stay_codes_and_each_layer_is_one_launch) {
    static const char *const targets[] = {"x86-64-v4-vnni", "x86-64-v3", "x86-64", "aarch64"};
    for (int i = 0; i < 2 * COUNT_OF(targets); i++) {
        const Build *build =
            build_for(arena, residual_net(arena, i % 2 ? I8 : U8, 0.01), targets[i / 2]);
        int computing = 0;
        FOR_EACH (launch, build->launches)
            computing += !launch->prepares && !string_starts_with(launch->summary, "fill") &&
                         !string_starts_with(launch->summary, "copy");
        /* Where codes are 16 bits wide, the depthwise layer reads a copy in floats. */
        DType codes = activation_codes(build->options.device);
        assert_int_equal(computing, 6 + (codes == I16));
        int others = 0;
        FOR_EACH (buffer, build->plan->working)
            others += (*buffer)->dtype != codes;
        assert_int_equal(others, codes == I16);
    }
}

TEST(a_dynamic_batch_adds_nothing_to_an_epilogue) {
    Graph *graph = graph_create(arena);
    Shape shape = SHAPE(graph_add_symbol(graph, 1, 100, 2), fixed(8), fixed(4), fixed(4));
    Node *x = on_grid(graph_add_input(graph, "x", (Type){F32, 0, shape}), U8, 0.1, 0);
    Quantization q = grid(graph, U8, 0.3, 0);
    graph_add_output(graph, "y", op_quantize(quantized_convolution(x, 8, 8, 1), &q));
    const Build *build = build_for(arena, graph, "x86-64-v3");
    FOR_EACH (launch, build->launches)
        if (launch->product_flops)
            assert_null(strstr(launch->summary, "mul"));
}

TEST(no_scale_enters_the_source) {
    const Build *one = build_for(arena, residual_net(arena, U8, 0.01), "x86-64-v3");
    const Build *other = build_for(arena, residual_net(arena, U8, 0.037), "x86-64-v3");
    assert_int_equal(one->sources.count, other->sources.count);
    for (int i = 0; i < one->sources.count; i++)
        assert_string_equal(one->sources.items[i], other->sources.items[i]);
}

TEST(weights_alone_stay_codes_in_memory) {
    const Build *build = build_for(arena,
                                   graph_of_text(arena, "%0 = input \"x\" i64[2, 5]\n"
                                                        "%1 = weight \"table\" i8[1000, 256]\n"
                                                        "%2 = weight \"scales\" f32[1000]\n"
                                                        "%3 = constant() dtype=i32 value=0\n"
                                                        "%4 = dequantize(%1, %2, %3) dtype=f32 "
                                                        "least=-128 most=127\n"
                                                        "%5 = gather(%4, %0)\n"
                                                        "%6 = reshape(%5) shape=[10, 256]\n"
                                                        "%7 = permute(%4) order=[1, 0]\n"
                                                        "%8 = matmul(%6, %7)\n"),
                                   "x86-64-v3");
    assert_in_range(build->weight_bytes, 2 * 256000, 2.1 * 256000);
}

TEST(an_rnn_keeps_its_weights_as_codes) {
    Graph *graph = graph_create(arena);
    Node *operands[8] = {0};
    for (int i = 0; i < 3; i++)
        operands[i] = graph_add_input(
            graph, "x", (Type){F32, 0, shape_fixed(i ? 2 : 3, (int64_t[]){5, 9, 64} + !!i)});
    for (int i = 3; i < 5; i++) {
        Quantization q = grid(graph, I8, 0.001, 0);
        q.scale = i == 3 ? q.scale : weight_between(graph, F32, SHAPE(fixed(256)), 0.001, 0.002);
        operands[i] = op_dequantize(
            weight_between(graph, I8, SHAPE(fixed(256), fixed(64)), -127, 127), &q, F32);
    }
    graph_add_output(graph, "y",
                     graph_make(graph, OP_rnn, 8, operands, &(Attributes){.rnn = {CELL_LSTM}}));
    assert_in_range(build_for(arena, graph, "x86-64-v3")->weight_bytes, 2 * 256 * 64,
                    2.2 * 256 * 64);
    Trials *trials = trials_create(arena, true);
    trials_add(trials, graph, 0);
    trials_finish(trials);
}

TEST(a_layer_that_must_run_in_float_says_why) {
    Graph *graph = graph_create(arena);
    Quantization q = grid(graph, I8, 0.1, 3);
    Node *codes = weight_between(graph, I8, shape_fixed(4, (int64_t[]){8, 8, 1, 1}), -9, 9);
    graph->layer = "stem";
    graph_add_output(graph, "y",
                     convolution(on_grid(picture(graph, 8, 4), U8, 0.1, 0),
                                 op_dequantize(codes, &q, F32), NULL));
    const Graph *built = build_for(arena, graph, "x86-64-v3")->graph;
    assert_int_equal(built->notes.count, 1);
    assert_string_equal(built->notes.items[0].layer, "stem");
    assert_non_null(strstr(built->notes.items[0].text, "runs in float"));
}

TEST(a_weight_only_layer_that_cannot_keep_its_codes_says_why) {
    for (int zero_point = 0; zero_point <= 3; zero_point += 3) {
        Graph *graph = graph_create(arena);
        Quantization q = grid(graph, I8, 0.1, zero_point);
        Node *x = graph_add_input(graph, "x", (Type){F32, .shape = SHAPE(fixed(2), fixed(16))});
        Node *codes = weight_between(graph, I8, shape_fixed(2, (int64_t[]){16, 8}), -9, 9);
        graph->layer = "head";
        graph_add_output(graph, "y", op_matmul(x, op_dequantize(codes, &q, F32)));
        const Graph *built = build_for(arena, graph, "x86-64-v3")->graph;
        assert_int_equal(built->notes.count, zero_point != 0);
        FOR_EACH (note, built->notes) {
            assert_string_equal(note->layer, "head");
            assert_non_null(strstr(note->text, "floats in memory, because they are not signed"));
        }
    }
}

TEST(a_zero_point_that_is_no_code_sends_a_layer_to_float) {
    Graph *graph = graph_create(arena);
    Node *x = on_grid(picture(graph, 64, 4), U8, 0.1, 30000);
    graph_add_output(graph, "y", quantized_convolution(x, 8, 64, 1));
    static const char *const targets[] = {"x86-64-v4-vnni", "x86-64-v3", "aarch64"};
    for (int i = 0; i < COUNT_OF(targets); i++) {
        const Graph *built = build_for(arena, graph, targets[i])->graph;
        assert_int_equal(built->notes.count, 1);
        assert_non_null(strstr(built->notes.items[0].text, "not one of its codes"));
    }
}

TEST(autocast_changes_no_code) {
    const Graph *graph = residual_net(arena, U8, 0.01);
    const Tensor *x = random_inputs(arena, graph, NULL, 0);
    DeviceList targets = runnable_targets(arena);
    FOR_EACH (device, targets) {
        if (activation_codes(*device) != I16) /* where a depthwise layer's sums are floats */
            continue;
        CompileOptions options = {*device, 2, .autocast = AUTOCAST_BF16};
        const Tensor *y = run_instance(arena, compiled_instance(arena, graph, &options), graph, x);
        assert_memory_equal(y->data, run_on(arena, *device, graph, x)->data,
                            (size_t)tensor_bytes(y));
        break;
    }
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_largest_sums_are_exact_on_every_target),
        cmocka_unit_test(winograds_sums_are_exact_and_refused_where_they_could_overflow),
        cmocka_unit_test(a_models_own_16_bit_codes_are_not_taken_for_widened_ones),
        cmocka_unit_test(ties_round_to_even_before_the_zero_point_and_relu_clamps_at_it),
        cmocka_unit_test(an_epilogue_is_within_one_step_of_the_float_graph_and_seldom_that_far),
        cmocka_unit_test(activations_stay_codes_and_each_layer_is_one_launch),
        cmocka_unit_test(a_dynamic_batch_adds_nothing_to_an_epilogue),
        cmocka_unit_test(no_scale_enters_the_source),
        cmocka_unit_test(weights_alone_stay_codes_in_memory),
        cmocka_unit_test(an_rnn_keeps_its_weights_as_codes),
        cmocka_unit_test(a_layer_that_must_run_in_float_says_why),
        cmocka_unit_test(a_weight_only_layer_that_cannot_keep_its_codes_says_why),
        cmocka_unit_test(a_zero_point_that_is_no_code_sends_a_layer_to_float),
        cmocka_unit_test(autocast_changes_no_code),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
