/* Each model is a function of its inputs' sizes, as a module is. Built at one size and resized to
 * another, it must be refused or give what it gives when built at the other. */
#include "support/graph_verify.h"
#include "support/support.h"

#include "graph/build.h"
#include "graph/interpret.h"
#include "graph/signature.h"
#include "passes/fit.h"

#include <string.h>

typedef Node *Module(Node *x);

static Tensor random_tensor(Arena *arena, int rank, const int64_t *shape) {
    Tensor tensor = tensor_create(arena, F32, rank, shape);
    uint64_t seed = (uint64_t)tensor_count(&tensor);
    for (int64_t i = 0; i < tensor_count(&tensor); i++)
        tensor_set(&tensor, i, random_real(&seed));
    return tensor;
}

static Node *weight(Node *beside, Shape shape) {
    Arena *arena = beside->graph->arena;
    Tensor type = type_resolve(&(Type){F32, 0, shape}, NULL);
    Tensor values = random_tensor(arena, type.rank, type.shape);
    return op_weight(beside->graph, weight_of_tensor(arena, "weight", &values));
}

static Node *zeros(Node *beside, Shape shape) {
    return op_broadcast(op_like(beside, 0), shape);
}

static Node *start_graph(Arena *arena, const int64_t *shape) {
    Graph *graph = graph_create(arena);
    Node *x = graph_add_input(graph, "x", (Type){F32, 0, shape_fixed(3, shape)});
    graph->layer = "body";
    return x;
}

static Graph *end_graph(Node *result) {
    result->graph->layer = "";
    graph_add_output(result->graph, "y", result);
    return result->graph;
}

typedef struct {
    Arena *arena;
    const Graph *graph;
    Tensor inputs[2];
} Trial;

static void resize(void *argument) {
    Trial *trial = argument;
    Model model = {.graph = (Graph *)trial->graph};
    trial->graph =
        fit_model(trial->arena, &model, model.graph->inputs.count, trial->inputs, true).graph;
}

static void assert_same_results(const Trial *trial, const Graph *direct) {
    graph_verify(trial->arena, trial->graph);
    int64_t sizes[1];
    signature_match(trial->arena, trial->graph, direct->inputs.count, trial->inputs, sizes);
    Tensor actual, expected;
    interpret(trial->arena, trial->graph, trial->inputs, &actual);
    interpret(trial->arena, direct, trial->inputs, &expected);
    assert_string_equal(tensor_describe(trial->arena, &actual),
                        tensor_describe(trial->arena, &expected));
    assert_memory_equal(actual.data, expected.data, (size_t)tensor_bytes(&expected));
}

static Trial trial_of(Arena *arena, Module *module, const int64_t *from, const int64_t *to) {
    return (Trial){
        arena, end_graph(module(start_graph(arena, from))), {random_tensor(arena, 3, to)}};
}

static const Graph *assert_resizes(Arena *arena, Module *module, const int64_t *from,
                                   const int64_t *to) {
    Trial trial = trial_of(arena, module, from, to);
    resize(&trial);
    assert_same_results(&trial, end_graph(module(start_graph(arena, to))));
    return trial.graph;
}

static void assert_pinned(Arena *arena, Module *module, const int64_t *from, const int64_t *to,
                          const char *words) {
    Trial trial = trial_of(arena, module, from, to);
    assert_fails(resize, &trial, ERROR_INVALID, words);
    assert_fails(resize, &trial, ERROR_INVALID, "torch.export.Dim.DYNAMIC");
}

#define SIZES(...) ((const int64_t[]){__VA_ARGS__})

static Node *linear(Node *x) {
    Expr width = extent_of(x, -1);
    Node *rows = op_reshape(x, SHAPE(expr_div(shape_count(&x->type.shape), width), width));
    rows = op_add(op_matmul(rows, weight(x, SHAPE(width, width))), weight(x, SHAPE(width)));
    return op_reshape(rows, x->type.shape);
}

static Node *convolution(Node *x) {
    Attributes at = {.conv = {{.stride = {1}, .dilation = {1}}, .groups = 1}};
    Node *y = op_make(OP_conv, at, x, weight(x, SHAPE(fixed(3), fixed(5), fixed(2))));
    return linear(op_reshape(y, SHAPE(extent_of(x, 0), fixed(9))));
}

static Node *class_token(Node *x) {
    Node *token = weight(x, SHAPE(fixed(1), fixed(1), fixed(4)));
    token = linear(op_broadcast(token, SHAPE(extent_of(x, 0), fixed(1), fixed(4))));
    Node *y = op_concat(2, (Node *[]){token, x}, 1);
    return op_select(op_add(y, weight(x, SHAPE(fixed(1), fixed(6), fixed(4)))), 1, fixed(2));
}

/* As nn.MultiheadAttention moves its axes. */
static Node *attention(Node *x) {
    Expr batch = extent_of(x, 0), length = extent_of(x, 1), two = fixed(2);
    Node *y = op_reshape(linear(op_transpose(x, 0, 1)), SHAPE(length, expr_times(batch, 2), two));
    y = op_reshape(op_transpose(y, 0, 1), SHAPE(batch, two, length, two));
    y = op_make(OP_attention, (Attributes){.attention = {.scale = 1}}, y, y, y);
    y = op_reshape(op_permute(y, (int[]){2, 0, 1, 3}), SHAPE(length, batch, fixed(4)));
    return op_transpose(linear(y), 0, 1);
}

static Node *best_of_each_row(Node *x) {
    Node *best = op_drop_axes(op_on_axis(OP_argmax, op_select(x, 2, fixed(0)), 1), AXIS(1));
    Node *indices[] = {op_iota(x->graph, extent_of(x, 0)), best};
    return op_scatter(x, op_unary(OP_neg, op_gather(x, 2, indices, false)), 2, indices, false,
                      COMBINE_REPLACE);
}

/* From [B, T, 4] to [B, T, 3]. */
static Node *steps(Node *x) {
    Node *state = zeros(x, SHAPE(fixed(2), extent_of(x, 0), fixed(3)));
    Node *y =
        op_make(OP_rnn, (Attributes){.rnn = {.cell = CELL_GRU}}, op_transpose(x, 0, 1),
                op_select(state, 0, fixed(1)), NULL, weight(x, SHAPE(fixed(9), extent_of(x, 2))),
                weight(x, SHAPE(fixed(9), fixed(3))), NULL, NULL, NULL);
    return linear(op_transpose(y, 0, 1));
}

static Node *last_step(Node *x) {
    return linear(op_squeeze(op_last(steps(x), 1), 1));
}

static Node *mean_step(Node *x) {
    return op_reduce(OP_mean, steps(x), AXIS(1));
}

TEST(batches_change) {
    Module *modules[] = {linear,           convolution, class_token, attention,
                         best_of_each_row, steps,       last_step};
    for (int i = 0; i < COUNT_OF(modules); i++)
        for (int64_t from = 1; from <= 5; from++)
            for (int64_t to = 1; to <= 4; to++) {
                const Graph *graph =
                    assert_resizes(arena, modules[i], SIZES(from, 5, 4), SIZES(to, 5, 4));
                assert_int_equal(graph->notes.count, from != to);
            }
}

TEST(lengths_change_alone_and_with_the_batch) {
    Module *modules[] = {steps, last_step, mean_step};
    for (int i = 0; i < COUNT_OF(modules); i++)
        for (int64_t from = 1; from <= 5; from += 2)
            for (int64_t batch = 1; batch <= 7; batch += 3)
                for (int64_t length = 1; length <= 7; length += 3)
                    assert_resizes(arena, modules[i], SIZES(from, 5, 4), SIZES(batch, length, 4));
    const Graph *graph = assert_resizes(arena, steps, SIZES(1, 5, 4), SIZES(2, 8, 4));
    assert_int_equal(graph->notes.count, 2);
    assert_non_null(strstr(graph->notes.items[0].text,
                           "batch (dimension 0 of input 'x') was exported as 1 and runs as 2"));
    assert_non_null(strstr(graph->notes.items[1].text, "RNN's length (dimension 1"));
}

static Node *centre(Node *x) {
    return op_sub(x, op_reduce(OP_mean, x, AXIS(0)));
}

static Node *minus_first(Node *x) {
    return op_sub(x, op_select(x, 0, fixed(0)));
}

static Node *reverse(Node *x) {
    return op_flip(x, 0);
}

static Node *pairs(Node *x) {
    return op_sub(op_unsqueeze(x, 0), op_unsqueeze(x, 1));
}

static Node *similarities(Node *x) {
    Node *rows = op_select(x, 1, fixed(0));
    return op_matmul(rows, op_transpose(rows, 0, 1));
}

static Node *row_numbers(Node *x) {
    return op_add(x, op_cast(op_position(x->graph, x->type.shape, 0), F32));
}

static Node *rows_of_a_table(Node *x) {
    Node *table = weight(x, SHAPE(fixed(9), fixed(5), fixed(4)));
    return op_add(x, op_slice(table, 0, fixed(0), extent_of(x, 0), 1));
}

static Node *doubled(Node *x) {
    return op_concat(2, (Node *[]){x, x}, 0);
}

static Node *only_zeros(Node *x) {
    return zeros(x, x->type.shape);
}

static Node *remembered(Node *x) {
    graph_add_update(x->graph, weight(x, x->type.shape), x);
    return x;
}

TEST(what_works_across_the_batch_pins_it) {
    Module *modules[] = {centre,      minus_first,     reverse, pairs,     similarities,
                         row_numbers, rows_of_a_table, doubled, only_zeros};
    for (int64_t from = 1; from <= 2; from++) {
        for (int i = 0; i < COUNT_OF(modules); i++)
            assert_pinned(arena, modules[i], SIZES(from, 5, 4), SIZES(3, 5, 4),
                          "but is float32[3, 5, 4]: layer 'body' pins dimension 0");
        assert_pinned(arena, remembered, SIZES(from, 5, 4), SIZES(3, 5, 4), "writes a buffer");
    }
}

static Node *over_two(Node *x) {
    return op_div(x, op_like(x, 2));
}

static Node *scores_over_two(Node *x) {
    return over_two(op_matmul(x, op_transpose(x, 1, 2)));
}

TEST(a_division_by_the_size_pins_it) {
    assert_pinned(arena, over_two, SIZES(2, 5, 4), SIZES(3, 5, 4), "divides by a number");
    assert_resizes(arena, over_two, SIZES(3, 5, 4), SIZES(2, 5, 4));
    assert_resizes(arena, scores_over_two, SIZES(2, 5, 4), SIZES(3, 5, 4));
}

static Node *middle_step(Node *x) {
    return op_select(steps(x), 1, fixed(2));
}

static Node *sum_of_steps(Node *x) {
    return op_reduce(OP_sum, steps(x), AXIS(1));
}

static Node *centred_steps(Node *x) {
    return op_sub(steps(x), mean_step(x));
}

static Node *autoencoder(Node *x) {
    Shape shape = SHAPE(extent_of(x, 0), extent_of(x, 1), fixed(3));
    return steps(op_broadcast(op_unsqueeze(last_step(x), 1), shape));
}

static Node *flattened_steps(Node *x) {
    return linear(op_reshape(steps(x), SHAPE(extent_of(x, 0), expr_times(extent_of(x, 1), 3))));
}

TEST(what_counts_the_steps_pins_the_length) {
    Module *modules[] = {middle_step,     sum_of_steps, centred_steps, autoencoder,
                         flattened_steps, attention,    convolution};
    for (int i = 0; i < COUNT_OF(modules); i++)
        assert_pinned(arena, modules[i], SIZES(2, 5, 4), SIZES(2, 6, 4),
                      "layer 'body' pins dimension 1");
    assert_pinned(arena, last_step, SIZES(2, 1, 4), SIZES(2, 6, 4), "pins dimension 1");
    assert_pinned(arena, linear, SIZES(2, 5, 4), SIZES(2, 6, 4), "only a batch or an RNN's length");
}

TEST(other_mismatches_are_left_to_the_signature) {
    Trial trial = trial_of(arena, linear, SIZES(2, 5, 4), SIZES(0, 5, 4));
    require_sizes(arena, trial.graph, 1, trial.inputs, false);
    assert_fails(resize, &trial, ERROR_INVALID, "but is float32[0, 5, 4]");
    trial.inputs[0] = (Tensor){F64, 3, {3, 5, 4}, NULL};
    require_sizes(arena, trial.graph, 1, trial.inputs, false);
    assert_fails(resize, &trial, ERROR_INVALID, "but is float64[3, 5, 4]");
    require_sizes(arena, trial.graph, 0, NULL, false);
}

static Graph *with_dynamic_length(Arena *arena, int64_t batch) {
    Graph *graph = graph_create(arena);
    Shape shape = SHAPE(fixed(batch), graph_add_symbol(graph, 1, 99, 5), fixed(4));
    return end_graph(attention(graph_add_input(graph, "x", (Type){F32, 0, shape})));
}

TEST(dynamic_sizes_stay_dynamic) {
    for (int64_t from = 1; from <= 2; from++) {
        Trial trial = {
            arena, with_dynamic_length(arena, from), {random_tensor(arena, 3, SIZES(3, 7, 4))}};
        resize(&trial);
        assert_same_results(&trial, with_dynamic_length(arena, 3));
        assert_false(shape_is_fixed(&trial.graph->outputs.items[0].node->type.shape));
    }
}

static Graph *joined(Arena *arena, int64_t batch) {
    Node *x = start_graph(arena, SIZES(batch, 5, 4));
    return end_graph(op_concat(2, (Node *[]){x, graph_add_input(x->graph, "z", x->type)}, 1));
}

TEST(inputs_change_together) {
    for (int64_t from = 1; from <= 2; from++) {
        Tensor changed = random_tensor(arena, 3, SIZES(3, 5, 4));
        Trial trial = {
            arena, joined(arena, from), {changed, random_tensor(arena, 3, SIZES(from, 5, 4))}};
        assert_fails(resize, &trial, ERROR_INVALID, "layer 'body' pins dimension 0");
        trial.inputs[1] = changed;
        resize(&trial);
        assert_same_results(&trial, joined(arena, 3));
    }
}

enum { RANDOM_STEPS = 5 };

typedef struct {
    uint64_t seed;
    Node *values[RANDOM_STEPS + 1];
} Walk;

/* Draws the same numbers whatever the sizes are. */
static Node *random_step(uint64_t *seed, Node *x, Node *other) {
    int rank = rank_of(x), kind = (int)random_int(seed, 0, 12);
    int axis = (int)random_int(seed, 0, 59) % (rank ? rank : 1);
    int second = (int)random_int(seed, 0, 59) % (rank + 1);
    switch (rank ? kind : 0) {
    case 0: return op_unsqueeze(x, second);
    case 1: return op_transpose(x, axis, second % rank);
    case 2: return op_reduce(OP_sum, x, AXIS(axis));
    case 3: return op_drop_axes(op_reduce(OP_max, x, AXIS(axis)), AXIS(axis));
    case 4: return op_on_axis(OP_softmax, x, axis);
    case 5: return op_flip(x, axis);
    case 6: return op_select(x, axis, fixed(0));
    case 7: return op_concat(2, (Node *[]){x, other}, axis);
    case 8: return op_matmul(x, other);
    case 9: return op_add(x, zeros(x, x->type.shape));
    case 10: return op_add(x, op_cast(op_position(x->graph, x->type.shape, axis), F32));
    default: return op_sub(x, other);
    }
}

static void walk(void *argument) {
    Walk *given = argument;
    for (int i = 1; i <= RANDOM_STEPS; i++) {
        Node *other = given->values[random_int(&given->seed, 0, i - 1)];
        given->values[i] = random_step(&given->seed, given->values[i - 1], other);
    }
}

TEST(random_models_are_refused_or_right) {
    int taken = 0, refused = 0;
    for (uint64_t seed = 0; seed < 20000; seed++) {
        Arena *scratch = arena_create(arena);
        const int64_t *from = SIZES(1 + (int64_t)seed % 2, 2, 1 + (int64_t)seed / 2 % 3);
        const int64_t *to = SIZES(3, from[1], from[2]);
        Walk exported = {seed, {start_graph(scratch, from)}};
        Walk direct = {seed, {start_graph(scratch, to)}};
        Error error;
        if (attempt(walk, &exported, &error) && attempt(walk, &direct, &error)) {
            Trial trial = {
                scratch, end_graph(exported.values[RANDOM_STEPS]), {random_tensor(scratch, 3, to)}};
            bool resized = attempt(resize, &trial, &error);
            if (resized)
                assert_same_results(&trial, end_graph(direct.values[RANDOM_STEPS]));
            else
                assert_non_null(strstr(error.message, "pins dimension 0"));
            ++*(resized ? &taken : &refused);
        }
        arena_free(scratch);
    }
    assert_true(taken > 1000 && refused > 1000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(batches_change),
        cmocka_unit_test(lengths_change_alone_and_with_the_batch),
        cmocka_unit_test(what_works_across_the_batch_pins_it),
        cmocka_unit_test(a_division_by_the_size_pins_it),
        cmocka_unit_test(what_counts_the_steps_pins_the_length),
        cmocka_unit_test(other_mismatches_are_left_to_the_signature),
        cmocka_unit_test(dynamic_sizes_stay_dynamic),
        cmocka_unit_test(inputs_change_together),
        cmocka_unit_test(random_models_are_refused_or_right),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
