/* Group-wise and per-token quantization: packed codes on every target, and what stays packed. */
#include "compile/build.h"
#include "graph/build.h"
#include "support/gpus.h"
#include "support/packed_layers.h"
#include "support/trials.h"

#include <string.h>

static void try_layers(Trials *trials, uint64_t count) {
    for (uint64_t seed = 0; seed < count; seed++)
        trials_add(trials, random_packed_layers(trials_arena(trials), seed), seed);
    trials_finish(trials);
}

TEST(packed_layers_equal_the_interpreter) {
    try_layers(trials_create(arena, false), 150);
    try_layers(trials_create(arena, true), 12);
}

TEST(packed_layers_run_on_gpus) {
    const char *const targets[] = {"opencl", "gfx942"};
    for (int i = 0; i < COUNT_OF(targets); i++)
        try_layers(trials_create_on_gpu(
                       arena, &(CompileOptions){gpu_for_tests(arena, targets[i]), .threads = 1}),
                   INPUT_KINDS);
}

TEST(the_largest_sums_are_exact_on_every_target) {
    enum { DEPTH = 64, GROUP = 32, ROWS = 5, OUTPUTS = 3 };
    static const int extremes[][2] = {{4, -8}, {4, 7}, {8, -128}, {8, 127}};
    Graph *graph = graph_create(arena);
    for (int i = 0; i < COUNT_OF(extremes); i++) {
        Node *x = input_of_kind(graph, BY_GROUP, fixed(ROWS), DEPTH, GROUP);
        Expr groups = fixed(OUTPUTS * DEPTH / GROUP);
        Node *w = grouped(
            weight_between(graph, I8, SHAPE(groups, fixed(GROUP)), extremes[i][1], extremes[i][1]),
            weight_between(graph, F16, SHAPE(groups), 1, 1), extremes[i][0],
            SHAPE(fixed(OUTPUTS), fixed(DEPTH)));
        graph_add_output(graph, "y", linear(x, w));
    }
    Tensor *inputs = random_inputs(arena, graph, NULL, 0);
    DeviceList targets = runnable_targets(arena);
    FOR_EACH (device, targets) {
        Instance *instance =
            compiled_instance(arena, graph, &(CompileOptions){*device, .threads = 1});
        for (int code = INT8_MIN; code <= INT8_MAX; code += UINT8_MAX) {
            for (int i = 0; i < graph->inputs.count; i++)
                for (int64_t j = 0; j < tensor_count(&inputs[i]); j++)
                    tensor_set(&inputs[i], j, i % 2 ? 1 : code);
            const Tensor *outputs = run_instance(arena, instance, graph, inputs);
            for (int i = 0; i < COUNT_OF(extremes); i++)
                for (int64_t j = 0; j < tensor_count(&outputs[i]); j++)
                    assert_true(tensor_get(&outputs[i], j) == DEPTH * code * extremes[i][1]);
        }
    }
}

static const Build *built(Arena *arena, const Graph *graph) {
    return build_create(arena, graph,
                        &(CompileOptions){runnable_targets(arena).items[0], .threads = 1});
}

static int count_products(const Build *build) {
    int count = 0;
    FOR_EACH (launch, build->launches)
        count += launch->product_flops > 0;
    return count;
}

TEST(a_tied_table_is_held_once_at_half_a_byte_and_siblings_are_one_product) {
    enum { DEPTH = 256, WORDS = 1024 };
    Graph *graph = graph_create(arena);
    Expr rows = graph_add_symbol(graph, 1, 64, 8);
    Node *x = input_of_kind(graph, BY_GROUP, rows, DEPTH, 32);
    Node *table = random_weight(graph, WORDS, DEPTH, 32, 4, F16);
    graph_add_output(graph, "rows",
                     op_take(table, 0, add_input(graph, "tokens", I64, SHAPE(rows)), false));
    graph_add_output(graph, "scores", linear(x, table));
    for (int i = 0; i < 3; i++)
        graph_add_output(graph, "y", linear(x, random_weight(graph, WORDS / 4, DEPTH, 32, 4, F16)));
    const Build *build = built(arena, graph);
    assert_int_equal(build->graph->notes.count, 0);
    assert_int_equal(count_products(build), 2);
    assert_in_range(build->weight_bytes, 0, 7 * WORDS / 4 * DEPTH / 32 * 18 + 4096);
}

TEST(groups_that_cannot_stay_packed_say_why) {
    Graph *graph = graph_create(arena);
    Node *x = input_of_kind(graph, FLOATS, fixed(2), 24, 0);
    graph_add_output(graph, "y", linear(x, random_weight(graph, 5, 24, 12, 4, F32)));
    const Build *build = built(arena, graph);
    assert_int_equal(build->graph->notes.count, 1);
    assert_non_null(strstr(build->graph->notes.items->text, "not a multiple of 8"));
}

static void run_once(void *graph) {
    Arena *arena = ((Graph *)graph)->arena;
    CompileOptions options = {runnable_targets(arena).items[0], .threads = 1};
    run_instance(arena, compiled_instance(arena, graph, &options), graph,
                 random_inputs(arena, graph, NULL, 0));
}

TEST(codes_outside_their_stated_range_are_refused) {
    Graph *graph = graph_create(arena);
    Node *w =
        grouped(weight_between(graph, I8, SHAPE(fixed(4), fixed(8)), 8, 8),
                weight_between(graph, F32, SHAPE(fixed(4)), 1, 1), 4, SHAPE(fixed(2), fixed(16)));
    graph_add_output(graph, "y", linear(input_of_kind(graph, FLOATS, fixed(2), 16, 0), w));
    Error error;
    assert_false(attempt(run_once, graph, &error));
    assert_non_null(strstr(error.message, "from quant_min to quant_max"));
}

TEST(only_the_row_that_is_used_is_multiplied) {
    for (InputKind kind = FLOATS; kind <= BY_GROUP; kind++) {
        Graph *graph = graph_create(arena);
        Expr rows = graph_add_symbol(graph, 1, 64, 20);
        Node *w = kind ? random_weight(graph, 48, 64, 32, 4, F16)
                       : weight_between(graph, F32, SHAPE(fixed(48), fixed(64)), -1, 1);
        Node *y = op_add(linear(input_of_kind(graph, kind, rows, 64, 32), w),
                         weight_between(graph, F32, SHAPE(fixed(48)), -1, 1));
        graph_add_output(graph, "y", op_last(op_unsqueeze(y, 0), 1));
        double flops = 0;
        const Build *build = built(arena, graph);
        FOR_EACH (launch, build->launches)
            flops += launch->product_flops;
        assert_true(flops == 2 * 48 * 64);
        Trials *trials = trials_create(arena, false);
        trials_add(trials, graph, 0);
        trials_finish(trials);
    }
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packed_layers_equal_the_interpreter),
        cmocka_unit_test(packed_layers_run_on_gpus),
        cmocka_unit_test(the_largest_sums_are_exact_on_every_target),
        cmocka_unit_test(a_tied_table_is_held_once_at_half_a_byte_and_siblings_are_one_product),
        cmocka_unit_test(groups_that_cannot_stay_packed_say_why),
        cmocka_unit_test(codes_outside_their_stated_range_are_refused),
        cmocka_unit_test(only_the_row_that_is_used_is_multiplied),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
