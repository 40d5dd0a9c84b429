/* The launches that a GPU saves in a language model's step, and that the results stay right. */
#include "compile/build.h"
#include "graph/build.h"
#include "graph/quantize.h"
#include "support/gpus.h"
#include "support/packed_layers.h"
#include "support/trials.h"

enum { GROUP = 32, HEAD = 16, ROOM = 24, MOST_TOKENS = 6 };

static Node *add_state(Graph *graph, const char *name, DType dtype, int rank,
                       const int64_t *shape) {
    Tensor zeros = tensor_create(graph->arena, dtype, rank, shape);
    Weight *weight = weight_of_tensor(graph->arena, name, &zeros);
    weight->role = WEIGHT_BUFFER;
    return op_weight(graph, weight);
}

/* After an RMS norm, with a scale for each group of each token. */
static Node *normalized_codes(Node *x) {
    Graph *graph = x->graph;
    Node *squares = op_reduce(OP_sum, op_mul(x, x), AXIS(1));
    x = op_div(x, op_unary(OP_sqrt, op_add(squares, op_like(x, 1e-3))));
    x = op_mul(x, weight_between(graph, F32, SHAPE(extent_of(x, 1)), 0.5, 2));
    Node *groups =
        op_reshape(x, SHAPE(expr_div(shape_count(&x->type.shape), fixed(GROUP)), fixed(GROUP)));
    Node *peaks = op_squeeze(op_reduce(OP_max, op_unary(OP_abs, groups), AXIS(1)), 1);
    Quantization q = {op_mul(op_binary(OP_maximum, peaks, op_like(x, 1e-9)), op_like(x, 1. / 127)),
                      op_integer(graph, I32, 0),
                      0,
                      I8,
                      -127,
                      127};
    return op_reshape(op_dequantize(op_quantize(groups, &q), &q, F32), x->type.shape);
}

static Node *rotated(Node *x) {
    Expr half = fixed(HEAD / 2);
    Node *halves[] = {op_unary(OP_neg, op_slice(x, 2, half, half, 1)),
                      op_slice(x, 2, fixed(0), half, 1)};
    Node *sines = weight_between(x->graph, F32, SHAPE(fixed(HEAD)), -1, 1);
    return op_add(x, op_mul(op_concat(2, halves, 2), sines));
}

/* A layer up to its KV cache, whose two parts have a counter each. Tokens lie `stride` apart. */
static Graph *step_graph(Arena *arena, int64_t width, int64_t stride) {
    Graph *graph = graph_create(arena);
    Expr tokens = graph_add_symbol(graph, 1, MOST_TOKENS, MOST_TOKENS);
    Node *x = normalized_codes(add_input(graph, "x", F32, SHAPE(tokens, fixed(width))));
    for (int i = 0; i < 2; i++) {
        Node *length = add_state(graph, i ? "values held" : "keys held", I64, 0, NULL);
        Node *cache = add_state(graph, i ? "values" : "keys", F32, 3, (int64_t[]){ROOM, 2, HEAD});
        Node *y = op_reshape(linear(x, random_weight(graph, 2L * HEAD, width, GROUP, 4, F16)),
                             SHAPE(tokens, fixed(2), fixed(HEAD)));
        Node *places = op_iota(graph, tokens);
        places = op_add(stride == 1 ? places : op_mul(places, op_like(places, stride)), length);
        Node *all = op_scatter(cache, i ? y : rotated(y), 1, &places, false, COMBINE_REPLACE);
        graph_add_update(graph, cache, all);
        graph_add_update(graph, length, op_add(length, op_like(length, 2)));
        graph_add_output(graph, "cache", all);
    }
    return graph;
}

/* Updates that meet must keep their order. */
TEST(a_step_equals_the_interpreter) {
    static const struct {
        const char *target;
        int64_t width, stride;
    } cases[] = {{"sm_90", 160, 1}, {"gfx942", 1088, 0}, {"opencl", 64, 1}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        CompileOptions options = {gpu_for_tests(arena, cases[i].target), .threads = 1};
        Trials *trials = trials_create_on_gpu(arena, &options);
        trials_add(trials, step_graph(trials_arena(trials), cases[i].width, cases[i].stride), 0);
        trials_finish(trials);
    }
}

static int count_launches(const Build *build, const char *start) {
    int count = 0;
    FOR_EACH (launch, build->launches)
        count += !launch->prepares && string_starts_with(launch->summary, start);
    return count;
}

TEST(a_step_has_no_needless_launch) {
    CompileOptions options = {gpu_for_tests(arena, "sm_90"), .threads = 1};
    const Build *build = build_create(arena, step_graph(arena, 576, 1), &options);
    /* The checks for room; the codes; a product for few tokens and one for many; the scatters; the
     * two outputs; and the counters' sums and copies. */
    assert_int_equal(count_launches(build, ""), 2 + 1 + 2 + 1 + 2 + 2 + 1);
    assert_int_equal(count_launches(build, "scatter"), 1);
    build = build_create(arena, step_graph(arena, 576, 0), &options);
    assert_int_equal(count_launches(build, "scatter"), 2);
}

/* Two sums into 8 places, at indices that are all 8 or else count up, and are then moved. */
static int count_scatters(Arena *arena, int64_t moved_by) {
    Graph *graph = graph_create(arena);
    Node *places = op_iota(graph, fixed(4));
    places =
        op_where(add_input(graph, "is full", BOOL, SHAPE(fixed(1))), op_like(places, 8), places);
    places = moved_by ? op_add(places, op_like(places, moved_by)) : places;
    for (int i = 0; i < 2; i++) {
        Node *terms = add_input(graph, i ? "b" : "a", F32, SHAPE(fixed(4)));
        Node *cache = add_state(graph, i ? "values" : "keys", F32, 1, (int64_t[]){8});
        graph_add_update(graph, cache, op_scatter(cache, terms, 1, &places, false, COMBINE_ADD));
    }
    graph_add_output(graph, "places", places);
    CompileOptions options = {gpu_for_tests(arena, "sm_90"), .threads = 1};
    return count_launches(build_create(arena, graph, &options), "scatter");
}

/* The emulator's threads take turns, so it would not show a race. */
TEST(places_that_can_meet_keep_their_order) {
    assert_int_equal(count_scatters(arena, 0), 1);
    assert_int_equal(count_scatters(arena, -3), 2);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_equals_the_interpreter),
        cmocka_unit_test(a_step_has_no_needless_launch),
        cmocka_unit_test(places_that_can_meet_keep_their_order),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
