/* Attention over a KV cache: its results, what it leaves unread, fewer bits, and a full cache. */
#include "compile/build.h"
#include "graph/build.h"
#include "graph/signature.h"
#include "passes/caches.h"
#include "support/gpus.h"
#include "support/trials.h"

#include <math.h>
#include <string.h>

typedef enum { KEPT_BY_MASK, ADDED_MASK, FINITE_MASK, NO_MASK, MASK_KINDS } MaskKind;

typedef struct {
    int64_t batch, groups, sharing, depth, width, room, most_tokens;
    MaskKind mask;
} Decoder;

static Node *add_buffer(Graph *graph, const char *name, DType dtype, int rank,
                        const int64_t *shape) {
    Tensor zeros = tensor_create(graph->arena, dtype, rank, shape);
    Weight *weight = weight_of_tensor(graph->arena, name, &zeros);
    weight->role = WEIGHT_BUFFER;
    return op_weight(graph, weight);
}

static Node *add_heads(Graph *graph, const char *name, const Decoder *d, int64_t heads, Expr tokens,
                       int64_t width) {
    Shape shape = SHAPE(fixed(d->batch), tokens, fixed(heads), fixed(width));
    return op_transpose(graph_add_input(graph, name, (Type){F32, 0, shape}), 1, 2);
}

/* The cache after the write, with its heads repeated as transformers does. */
static Node *cached(const Decoder *d, const char *name, Node *positions, int64_t width) {
    Graph *graph = positions->graph;
    Node *buffer =
        add_buffer(graph, name, F32, 4, (int64_t[]){d->batch, d->groups, d->room, width});
    Node *rows = add_heads(graph, name, d, d->groups, extent_of(positions, 0), width);
    Node *all = op_scatter(op_move_axis(buffer, 2, 0), op_move_axis(rows, 2, 0), 1, &positions,
                           false, COMBINE_REPLACE);
    all = op_move_axis(all, 0, 2);
    graph_add_update(graph, buffer, all);
    all = op_broadcast(op_unsqueeze(all, 2), shape_with(&all->type.shape, 2, fixed(d->sharing)));
    return op_reshape(
        all, shape_fixed(4, (int64_t[]){d->batch, d->groups * d->sharing, d->room, width}));
}

static Graph *decoder_graph(Arena *arena, const Decoder *d) {
    Graph *graph = graph_create(arena);
    Expr tokens = graph_add_symbol(graph, 1, d->most_tokens, d->most_tokens);
    Node *q = add_heads(graph, "q", d, d->groups * d->sharing, tokens, d->depth);
    Node *length = add_buffer(graph, "length", I64, 0, NULL);
    Node *positions = op_add(op_iota(graph, tokens), length);
    graph_add_update(graph, length, op_add(length, op_extent(graph, tokens)));
    Node *keys = cached(d, "keys", positions, d->depth),
         *values = cached(d, "values", positions, d->width);
    Node *mask = op_binary(OP_le, op_iota(graph, fixed(d->room)), op_along(positions, 0, 2));
    if (d->mask != KEPT_BY_MASK)
        mask = op_where(mask, op_like(q, 0), op_like(q, d->mask == ADDED_MASK ? -INFINITY : -3e38));
    Shape scores = q->type.shape;
    scores.dim[3] = fixed(d->room);
    Attributes at = {.attention = {.scale = 0.3, .zero_empty = true}};
    graph_add_output(graph, "y",
                     op_make(OP_attention, at, q, keys, values,
                             d->mask == NO_MASK ? NULL : op_broadcast(mask, scores)));
    return graph;
}

static void try_decoders(Trials *trials, uint64_t count, int64_t most_tokens) {
    for (uint64_t seed = 0; seed < count; seed++) {
        uint64_t random = seed;
        Decoder d = {.mask = (MaskKind)(seed % MASK_KINDS), .most_tokens = most_tokens};
        d.batch = random_int(&random, 1, 2);
        d.groups = random_int(&random, 1, 2);
        d.sharing = random_int(&random, 1, 5);
        d.depth = seed % 2 ? 32 : random_int(&random, 2, 20);
        d.width = seed % 2 ? 32 : random_int(&random, 2, 40);
        d.room = 8 * most_tokens + (seed % 3 ? random_int(&random, 1, 7) : 0);
        Graph *graph = decoder_graph(trials_arena(trials), &d);
        trials_add(trials, pass_narrow_caches(graph, (int[]){32, 16, 32, 8, 32}[seed % 5]), seed);
    }
    trials_finish(trials);
}

TEST(decoders_equal_the_interpreter) {
    try_decoders(trials_create(arena, false), 20, 3);
    try_decoders(trials_create(arena, true), 6, 36);
}

TEST(masked_decoders_run_on_a_gpu) {
    CompileOptions options = {gpu_for_tests(arena, "opencl"), .threads = 1};
    try_decoders(trials_create_on_gpu(arena, &options), NO_MASK, 18);
}

/* Half of the rows are fully masked. */
TEST(a_long_causal_attention_is_one_kernel) {
    static const char *const text =
        "symbol s0 from 0 to 270 example 260\n"
        "%0 = input \"q\" f32[1, 2, s0, 6]\n"
        "%1 = input \"k\" f32[1, 1, s0, 6]\n"
        "%2 = input \"v\" f32[1, 1, s0, 5]\n"
        "%3 = input \"kept rows\" bool[1, 1, s0, 1]\n"
        "%4 = broadcast(%3) shape=[1, 2, s0, s0]\n"
        "%5 = attention(%0, %1, %2, %4) scale=0.4 causal=true zero_empty=true\n";
    Trials *trials = trials_create(arena, true);
    trials_add(trials, graph_of_text(trials_arena(trials), text), 0);
    trials_finish(trials);
    const Build *build =
        build_create(arena, graph_of_text(arena, text),
                     &(CompileOptions){runnable_targets(arena).items[0], .threads = 1});
    assert_in_range(build->arena_bytes, 0, 260 * 8);
}

TEST(a_run_copies_nothing_of_a_cache) {
    Decoder d = {1, 2, 3, 64, 64, 4096, 1, KEPT_BY_MASK};
    for (int bits = 8; bits <= 32; bits *= 2) {
        const Build *build =
            build_create(arena, pass_narrow_caches(decoder_graph(arena, &d), bits),
                         &(CompileOptions){runnable_targets(arena).items[0], .threads = 1});
        assert_in_range(build->arena_bytes, 0, 2 * d.room); /* the mask, and a few rows */
    }
    for (int bits = 8; bits <= 16; bits *= 2) {
        const Build *build =
            build_create(arena, pass_narrow_caches(decoder_graph(arena, &d), bits),
                         &(CompileOptions){gpu_for_tests(arena, "sm_90"), .threads = 1});
        assert_in_range(build->arena_bytes, 0, 2 * d.room);
    }
}

typedef struct {
    Arena *arena;
    Instance *instance;
    const Graph *graph;
    int64_t tokens;
    uint64_t seed;
    Tensor result;
} Step;

static void take_step(void *argument) {
    Step *step = argument;
    Tensor *inputs = random_inputs(step->arena, step->graph, &step->tokens, step->seed);
    step->result = *run_instance(step->arena, step->instance, step->graph, inputs);
}

static Tensor result_after(Arena *arena, const Device *device, const Graph *graph, bool overflows) {
    Step step = {arena, compiled_instance(arena, graph, &(CompileOptions){device, .threads = 1}),
                 graph, .tokens = 4};
    take_step(&step);
    Error error;
    step.seed++;
    if (overflows) {
        assert_false(attempt(take_step, &step, &error));
        assert_non_null(strstr(error.message, "the KV cache is full, as it holds 6 tokens"));
    }
    step.seed++;
    step.tokens = 1;
    take_step(&step);
    return step.result;
}

/* Without a mask, the result shows every row of the cache. */
TEST(a_full_cache_is_refused_and_leaves_the_state_as_it_was) {
    const Graph *graph = decoder_graph(arena, &(Decoder){1, 1, 2, 4, 4, 6, 4, NO_MASK});
    const Device *devices[] = {runnable_targets(arena).items[0], gpu_for_tests(arena, "opencl")};
    for (int i = 0; i < COUNT_OF(devices); i++) {
        Tensor expected = result_after(arena, devices[i], graph, false),
               found = result_after(arena, devices[i], graph, true);
        assert_memory_equal(found.data, expected.data, (size_t)tensor_bytes(&expected));
    }
}

TEST(a_narrow_cache_stays_near_the_wide_one) {
    Graph *wide = decoder_graph(arena, &(Decoder){1, 2, 2, 16, 16, 6, 4, KEPT_BY_MASK});
    const Device *device = runnable_targets(arena).items[0];
    Tensor expected = result_after(arena, device, wide, false);
    for (int bits = 8; bits <= 16; bits *= 2) {
        Graph *narrow = pass_narrow_caches(wide, bits);
        assert_true(graph_weight_bytes(arena, narrow) <=
                    graph_weight_bytes(arena, wide) * (bits + 3) / 32);
        Tensor found = result_after(arena, device, narrow, true);
        for (int64_t i = 0; i < tensor_count(&found); i++)
            assert_true(fabs(tensor_get(&found, i) - tensor_get(&expected, i)) <
                        (bits == 8 ? 0.03 : 0.002));
    }
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decoders_equal_the_interpreter),
        cmocka_unit_test(masked_decoders_run_on_a_gpu),
        cmocka_unit_test(a_long_causal_attention_is_one_kernel),
        cmocka_unit_test(a_run_copies_nothing_of_a_cache),
        cmocka_unit_test(a_full_cache_is_refused_and_leaves_the_state_as_it_was),
        cmocka_unit_test(a_narrow_cache_stays_near_the_wide_one),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
