/* Group-wise and per-token quantization: packed codes on every target, and what stays packed. */
#include "compile/build.h"
#include "graph/build.h"
#include "graph/quantize.h"
#include "support/gpus.h"
#include "support/trials.h"

#include <string.h>

/* The input is float, or codes with a scale for each group or row, or with one for all. */
typedef enum { FLOATS, BY_GROUP, BY_ROW, UNSIGNED_BY_ROW, BY_TENSOR, INPUT_KINDS } InputKind;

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

static Node *grouped(Node *codes, Node *scales, int bits, Shape shape) {
    Quantization q = {
        widened(scales),      op_integer(codes->graph, I32, 0), 0, I8, -(1 << (bits - 1)),
        (1 << (bits - 1)) - 1};
    return op_reshape(op_dequantize(codes, &q, F32), shape);
}

static Node *random_weight(Graph *graph, int64_t rows, int64_t depth, int64_t group, int bits,
                           DType scales) {
    Expr groups = fixed(rows * depth / group);
    double most = (1 << (bits - 1)) - 0.01;
    return grouped(weight_between(graph, I8, SHAPE(groups, fixed(group)), -most - 1, most),
                   weight_between(graph, scales, SHAPE(groups), -0.1, 0.1), bits,
                   SHAPE(fixed(rows), fixed(depth)));
}

static Node *add_input(Graph *graph, const char *name, DType dtype, Shape shape) {
    return graph_add_input(graph, name, (Type){dtype, 0, shape});
}

static Node *input_of_kind(Graph *graph, InputKind kind, Expr rows, int64_t depth, int64_t group) {
    Shape shape = SHAPE(rows, fixed(depth));
    if (kind == FLOATS)
        return add_input(graph, "x", F32, shape);
    DType dtype = kind >= UNSIGNED_BY_ROW ? U8 : I8;
    Node *codes = add_input(graph, "special codes", dtype, shape);
    Quantization q = {op_real(graph, F32, 0.25),
                      op_integer(graph, I32, kind == BY_GROUP ? 0 : 3),
                      0,
                      dtype,
                      scalar_lowest(dtype).integer,
                      scalar_highest(dtype).integer};
    if (kind == BY_GROUP)
        codes = op_reshape(codes, SHAPE(expr_times(rows, depth / group), fixed(group)));
    if (kind != BY_TENSOR)
        q.scale = add_input(graph, "scales", F32, SHAPE(extent_of(codes, 0)));
    if (kind == BY_ROW)
        q.zero_point = add_input(graph, "zero points", I32, SHAPE(rows));
    return op_reshape(op_dequantize(codes, &q, F32), shape);
}

static Node *linear(Node *x, Node *w) {
    return op_matmul(x, op_transpose(w, 0, 1));
}

static Graph *random_layers(Arena *arena, uint64_t seed) {
    static const int64_t groups[] = {32, 32, 8, 16, 24, 64};
    uint64_t random = seed;
    Graph *graph = graph_create(arena);
    InputKind kind = (InputKind)(seed % INPUT_KINDS);
    int64_t group = groups[random_int(&random, 0, COUNT_OF(groups) - 1)];
    int64_t depth = group * random_int(&random, 1, 3), outputs = random_int(&random, 1, 40);
    if (random_int(&random, 0, 3) == 0 && kind != BY_GROUP) /* a scale for each channel */
        group = depth = random_int(&random, 2, 70);
    Expr rows = random_int(&random, 0, 1) ? graph_add_symbol(graph, 0, 40, 9)
                                          : fixed(random_int(&random, 1, 11));
    Node *x = input_of_kind(graph, kind, rows, depth, group % 16 ? 8 : 16), *w = NULL;
    for (int64_t layers = random_int(&random, 1, 3); layers > 0; layers--, outputs += 3) {
        int bits = random_int(&random, 0, 2) ? 4 : 8;
        w = random_weight(graph, outputs, depth, group, bits, (DType[]){F16, BF16, F32}[seed % 3]);
        graph_add_output(graph, "y", op_unary(OP_relu, linear(x, w)));
    }
    if (random_int(&random, 0, 1)) {
        Node *tokens =
            add_input(graph, string_format(arena, "below %d", (int)outputs - 3), I64, SHAPE(rows));
        graph_add_output(graph, "rows", op_take(w, 0, tokens, false));
    }
    return graph;
}

static void try_layers(Trials *trials, uint64_t count) {
    for (uint64_t seed = 0; seed < count; seed++)
        trials_add(trials, random_layers(trials_arena(trials), seed), seed);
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
