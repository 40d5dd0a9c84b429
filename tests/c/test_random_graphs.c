/* Random graphs, shapes and layouts, compiled against interpreted. TAPER_SEEDS runs more. */
#include "graph/loops.h"
#include "support/random_graphs.h"
#include "support/trials.h"

#include <stdlib.h>

typedef Graph *Generator(Arena *arena, uint64_t seed, bool tiny);

static void try_seeds(Arena *arena, Generator *generate, bool compiles, int usual) {
    Trials *trials = trials_create(arena, compiles);
    Seeds seeds = seeds_to_try(usual);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++)
        trials_add(trials, generate(trials_arena(trials), seed, !compiles), seed);
    trials_finish(trials);
}

TEST(simulated_kernels_match_the_interpreter) {
    try_seeds(arena, random_graph, false, 500);
}

TEST(compiled_kernels_match_the_interpreter) {
    try_seeds(arena, random_graph, true, 60);
}

TEST(simulated_kernels_keep_within_counts) {
    try_seeds(arena, random_graph_with_counts, false, 200);
}

TEST(compiled_kernels_keep_within_counts) {
    try_seeds(arena, random_graph_with_counts, true, 12);
}

TEST(the_graphs_have_every_operator_and_dtype) {
    bool ops[OP_COUNT] = {0}, dtypes[DTYPE_COUNT] = {0};
    for (uint64_t seed = 0; seed < 2000; seed++) {
        Arena *scratch = arena_create(arena);
        const Graph *graph =
            (seed % 10 ? random_graph : random_graph_with_counts)(scratch, seed, true);
        const bool *live = graph_live_nodes(scratch, graph);
        FOR_EACH (node, graph->nodes)
            if (live[(*node)->id])
                ops[(*node)->op] = dtypes[dtype_of(*node)] = true;
        arena_free(scratch);
    }
    ops[OP_random] = true;                     /* it is written out before lowering */
    ops[OP_ctc_loss] = ops[OP_trellis] = true; /* test_ctc.py verifies these */
    ops[OP_attention_adjoint] = true; /* only GPUs have it; test_gpu_attention.c draws it */
    ops[OP_nms] = true; /* GPUs run these graphs too, and refuse it; test_lowering.c has it */
    for (int op = 0; op < OP_COUNT; op++) /* test_loops.c draws the loops */
        if (!ops[op] && !is_loop_op((Op)op) && op_info[op].class != CLASS_LOWERED &&
            op != OP_exchange && op != OP_await)
            fail_msg("no graph has %s", op_info[op].name);
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++)
        assert_true(dtypes[dtype]);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_graphs_have_every_operator_and_dtype),
        cmocka_unit_test(simulated_kernels_match_the_interpreter),
        cmocka_unit_test(compiled_kernels_match_the_interpreter),
        cmocka_unit_test(simulated_kernels_keep_within_counts),
        cmocka_unit_test(compiled_kernels_keep_within_counts),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
