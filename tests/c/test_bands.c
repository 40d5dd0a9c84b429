/* Kernels that run a band at a time: the same results, in less memory. */
#include "autograd/gradients.h"
#include "compile/plan.h"
#include "graph/build.h"
#include "passes/passes.h"
#include "support/trials.h"

#include <math.h>
#include <string.h>

enum { SMALL_CACHE = 4096, HUGE_CACHE = 1 << 30 };

static CompileOptions options_with(Arena *arena, int64_t cache_bytes, int threads) {
    Device *device = arena_copy(arena, device_find(arena, NULL, NULL), 1, sizeof(Device));
    device->l2_bytes = cache_bytes;
    return (CompileOptions){device, threads, .trains = true, .avoids_winograd = true};
}

static int count_loops(const Build *build) {
    const Region *last = NULL;
    int count = 0;
    FOR_EACH (step, build->plan->run) {
        count += step->kernel->region->parallel && step->kernel->region != last;
        last = step->kernel->region;
    }
    return count;
}

static int count_launches(const Build *build, const char *words) {
    int count = 0;
    FOR_EACH (launch, build->launches)
        count += !launch->prepares && strstr(launch->summary, words);
    return count;
}

static int count_buffers(const Build *build, int64_t elements) {
    int count = 0;
    FOR_EACH (buffer, build->plan->working)
        count += expr_is((*buffer)->count, elements);
    return count;
}

static bool is_parameter(void *context, const Node *leaf) {
    (void)context;
    return leaf->op == OP_input && leaf->at->input.index > 0;
}

static void give_out(void *context, Node *leaf, Node *gradient) {
    (void)context;
    graph_add_output(leaf->graph, "gradient", gradient);
}

/* The gradients of an inverted residual block. */
static Graph *block_gradients(Arena *arena, int stride) {
    Graph *graph = graph_of_text(
        arena, string_format(
                   arena,
                   "%%x = input \"x\" f32[8, 8, 14, 10]\n"
                   "%%expand = input \"expand\" f32[24, 8, 1, 1]\n"
                   "%%taps = input \"taps\" f32[24, 1, 3, 3]\n"
                   "%%project = input \"project\" f32[8, 24, 1, 1]\n"
                   "%%gamma = input \"gamma\" f32[24]\n"
                   "%%beta = input \"beta\" f32[24]\n"
                   "%%unused = weight \"running\" f32[24]\n"
                   "%%0 = conv(%%x, %%expand)\n"
                   "%%1 = batch_norm(%%0, %%gamma, %%beta, %%unused, %%unused) training=true "
                   "epsilon=0.01\n"
                   "%%2 = tanh(%%1)\n"
                   "%%3 = conv(%%2, %%taps) stride=[%d, %d] before=[1, 1] after=[1, 1] groups=24\n"
                   "%%4 = batch_norm(%%3, %%beta, %%gamma, %%unused, %%unused) training=true "
                   "epsilon=0.01\n"
                   "%%5 = relu(%%4)\n"
                   "%%6 = conv(%%5, %%project)\n"
                   "%%7 = sin(%%6)\n"
                   "%%8 = sum(%%7) axes=[0, 1, 2, 3]\n"
                   "%%9 = reshape(%%8) shape=[]\n",
                   stride, stride));
    Node *loss = graph->outputs.items[0].node;
    gradients_add(loss, op_like(loss, 1), &(GradientRequest){is_parameter, .receive = give_out});
    return pass_expand_norms(graph);
}

static void assert_near(const Tensor *actual, const Tensor *expected) {
    double error = 0, size = 0;
    for (int64_t i = 0; i < tensor_count(expected); i++) {
        error = hypot(error, tensor_get(actual, i) - tensor_get(expected, i));
        size = hypot(size, tensor_get(expected, i));
    }
    assert_true(error <= 2e-5 * size);
}

TEST(a_training_step_in_bands_matches_the_interpreter) {
    for (int stride = 1; stride <= 2; stride++) {
        const Graph *graph = block_gradients(arena, stride);
        CompileOptions options = options_with(arena, SMALL_CACHE, 3 - stride);
        assert_true(count_loops(build_create(arena, graph, &options)) >= 4);
        const Tensor *inputs = random_inputs(arena, graph, NULL, 3);
        const Tensor *expected = interpreted(arena, graph, inputs);
        const Tensor *actual =
            run_instance(arena, compiled_instance(arena, graph, &options), graph, inputs);
        for (int i = 0; i < graph->outputs.count; i++)
            assert_near(&actual[i], &expected[i]);
    }
}

TEST(no_band_of_a_training_step_races_with_another) {
    Trials *trials = trials_create(arena, false);
    for (uint64_t seed = 0; seed < 4; seed++)
        trials_add(trials, block_gradients(arena, 1 + (int)(seed % 2)), seed);
    trials_finish(trials);
}

TEST(a_layers_input_is_made_again_for_its_gradient) {
    const Graph *graph = block_gradients(arena, 1);
    CompileOptions small = options_with(arena, SMALL_CACHE, 2),
                   huge = options_with(arena, HUGE_CACHE, 2);
    const Build *banded = build_create(arena, graph, &small),
                *whole = build_create(arena, graph, &huge);
    assert_int_equal(count_loops(whole), 0);
    assert_int_equal(count_launches(banded, "tanh"), count_launches(whole, "tanh") + 1);
    const int64_t padded = (int64_t)8 * 16 * 12 * 24; /* the depthwise layer's input */
    assert_true(count_buffers(whole, padded) > 0);
    assert_int_equal(count_buffers(banded, padded), 0);
}

static const Build *two_products(Arena *arena, const char *second) {
    CompileOptions options = options_with(arena, 1 << 16, 2);
    return build_create(arena,
                        graph_of_text(arena, string_format(arena,
                                                           "%%x = input \"x\" f32[4096, 16]\n"
                                                           "%%up = weight \"up\" f32[16, 64]\n"
                                                           "%%wide = matmul(%%x, %%up)\n%s",
                                                           second)),
                        &options);
}

TEST(a_tensor_between_two_products_is_never_whole_unless_a_band_needs_anothers_rows) {
    const int64_t whole = (int64_t)sizeof(float) * 4096 * 64;
    const Build *by_rows = two_products(arena, "%down = weight \"down\" f32[64, 16]\n"
                                               "%y = matmul(%wide, %down)\n");
    assert_int_equal(count_loops(by_rows), 1);
    assert_true(by_rows->arena_bytes <= whole / 16);
    const Build *flipped =
        two_products(arena, "%down = weight \"down\" f32[64, 16]\n"
                            "%back = slice(%wide) axis=0 start=4095 count=4096 step=-1\n"
                            "%y = matmul(%back, %down)\n");
    assert_int_equal(count_loops(flipped), 0);
}

TEST(a_band_reuses_its_memory_from_layer_to_layer) {
    Text text = text_start(arena);
    text_add(&text, "%%square = weight \"square\" f32[64, 64]\n%%0 = tanh(%%wide)\n");
    int64_t bytes[6];
    for (int i = 0; i < COUNT_OF(bytes); i++) {
        text_add(&text, "%%%d = matmul(%%%d, %%square)\n", i + 1, i);
        bytes[i] = two_products(arena, text.chars)->arena_bytes;
    }
    assert_int_equal(bytes[5], bytes[1]);
}

/* A band is a sample. */
static const Graph *block_of_any_batch(Arena *arena) {
    return graph_of_text(arena, "symbol s0 from 0 example 2\n"
                                "%x = input \"x\" f32[s0, 8, 32, 24]\n"
                                "%expand = weight \"expand\" f32[24, 8, 1, 1]\n"
                                "%taps = weight \"taps\" f32[24, 1, 3, 3]\n"
                                "%project = weight \"project\" f32[8, 24, 1, 1]\n"
                                "%0 = conv(%x, %expand)\n"
                                "%1 = silu(%0)\n"
                                "%2 = conv(%1, %taps) before=[1, 1] after=[1, 1] groups=24\n"
                                "%3 = conv(%2, %project)\n");
}

/* A band is a part of one. */
static const Graph *products_of_any_batch(Arena *arena) {
    return graph_of_text(arena, "symbol s0 from 0 example 2\n"
                                "%x = input \"x\" f32[s0, 1024, 8]\n"
                                "%up = weight \"up\" f32[1, 8, 32]\n"
                                "%down = weight \"down\" f32[1, 32, 8]\n"
                                "%0 = broadcast(%up) shape=[s0, 8, 32]\n"
                                "%1 = broadcast(%down) shape=[s0, 32, 8]\n"
                                "%2 = matmul(%x, %0)\n"
                                "%3 = matmul(%2, %1)\n");
}

TEST(a_dynamic_batch_goes_in_bands_whether_or_not_the_threads_divide_it) {
    const Graph *graphs[] = {block_of_any_batch(arena), products_of_any_batch(arena)};
    for (int i = 0; i < COUNT_OF(graphs); i++) {
        CompileOptions options = options_with(arena, SMALL_CACHE * 4, 3);
        assert_int_equal(count_loops(build_create(arena, graphs[i], &options)), 1);
        Instance *instance = compiled_instance(arena, graphs[i], &options);
        for (int64_t batch = 0; batch <= 5; batch++) {
            const Tensor *x = random_inputs(arena, graphs[i], &batch, 3);
            assert_near(run_instance(arena, instance, graphs[i], x),
                        interpreted(arena, graphs[i], x));
        }
    }
}

/* Long enough for two stages. */
TEST(a_batch_norm_keeps_the_spread_of_a_channel_whose_mean_is_far_greater) {
    const Graph *graph =
        graph_of_text(arena, "%x = input \"x\" f32[40, 15, 15, 2]\n"
                             "%p = permute(%x) order=[0, 3, 1, 2]\n"
                             "%one = constant() dtype=f32 value=1\n"
                             "%r = reshape(%one) shape=[1]\n"
                             "%w = broadcast(%r) shape=[2]\n"
                             "%y = batch_norm(%p, %w, %w, %w, %w) training=true epsilon=1e-5\n");
    Tensor *x = random_inputs(arena, graph, NULL, 1);
    for (int64_t i = 0; i < tensor_count(x); i++)
        tensor_set(x, i, i % 2 ? 1234.567 : 10000 + tensor_get(x, i));
    CompileOptions options = options_with(arena, SMALL_CACHE, 2);
    const Tensor *y = run_instance(arena, compiled_instance(arena, graph, &options), graph, x);
    const Tensor *expected = interpreted(arena, pass_expand_norms(graph), x);
    for (int64_t i = 0; i < tensor_count(y); i++) {
        bool is_constant = i / 225 % 2;
        assert_true(fabs(tensor_get(y, i) - tensor_get(expected, i)) <= (is_constant ? 0 : 1e-5));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_training_step_in_bands_matches_the_interpreter),
        cmocka_unit_test(no_band_of_a_training_step_races_with_another),
        cmocka_unit_test(a_layers_input_is_made_again_for_its_gradient),
        cmocka_unit_test(
            a_tensor_between_two_products_is_never_whole_unless_a_band_needs_anothers_rows),
        cmocka_unit_test(a_band_reuses_its_memory_from_layer_to_layer),
        cmocka_unit_test(a_dynamic_batch_goes_in_bands_whether_or_not_the_threads_divide_it),
        cmocka_unit_test(a_batch_norm_keeps_the_spread_of_a_channel_whose_mean_is_far_greater),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
