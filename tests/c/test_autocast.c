/* The autocast pass: what it rounds, what it leaves alone, and its graphs against the interpreter.
 */
#include "support/random_graphs.h"
#include "support/trials.h"

#include "graph/rewrite.h"
#include "passes/passes.h"

#include <string.h>

#define LAYER \
    "%x = input \"x\" f32[2, 2]\n" \
    "%w = weight \"w\" f32[2, 2]\n" \
    "%p = matmul(%x, %w)\n"

static Graph *cast(Arena *arena, const char *text) {
    Graph *before = graph_of_text(arena, text), *after = pass_autocast(before, BF16);
    assert_same_results(arena, before, after, NULL, 0.05);
    return graph_copy(arena, after, NULL, NULL);
}

static const Node *output_of(const Graph *graph, int index) {
    return graph->outputs.items[index].node;
}

static bool is_rounded(const Node *node) {
    return node->op == OP_cast && dtype_of(node->inputs[0]) == BF16;
}

TEST(a_residual_reads_the_copy_that_the_next_layer_needs) {
    Graph *after = cast(arena, LAYER "%biased = add(%p, %w)\n%r = relu(%biased)\n"
                                     "%t = permute(%r) order=[1, 0]\n"
                                     "%q = matmul(%t, %w)\n%y = add(%q, %r)\n");
    assert_string_equal(graph_text(arena, after), "%0 = input \"x\" f32[2, 2]\n"
                                                  "%1 = weight \"w\" f32[2, 2]\n"
                                                  "%2 = cast(%0) dtype=bf16 : bf16[2, 2]\n"
                                                  "%3 = cast(%2) dtype=f32 : f32[2, 2]\n"
                                                  "%4 = cast(%1) dtype=bf16 : bf16[2, 2]\n"
                                                  "%5 = cast(%4) dtype=f32 : f32[2, 2]\n"
                                                  "%6 = matmul(%3, %5) : f32[2, 2]\n"
                                                  "%7 = add(%6, %1) : f32[2, 2]\n"
                                                  "%8 = relu(%7) : f32[2, 2]\n"
                                                  "%9 = cast(%8) dtype=bf16 : bf16[2, 2]\n"
                                                  "%10 = cast(%9) dtype=f32 : f32[2, 2]\n"
                                                  "%11 = permute(%9) order=[1, 0] : bf16[2, 2]\n"
                                                  "%12 = cast(%11) dtype=f32 : f32[2, 2]\n"
                                                  "%13 = matmul(%12, %5) : f32[2, 2]\n"
                                                  "%14 = add(%13, %10) : f32[2, 2]\n"
                                                  "output \"y\" %14\n");
}

TEST(each_policy_decides_what_other_users_read) {
    static const struct {
        const char *node;
        bool rounded;
    } cases[] = {{"relu(%p)", true},     {"mul(%p, %p)", true},  {"mul(%p, %w)", true},
                 {"mul(%p, %x)", false}, {"sigmoid(%p)", false}, {"softmax(%p) axis=1", false},
                 {"relu(%x)", false}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Graph *after = cast(arena, string_format(arena,
                                                 "%s%%v = %s\n%%q = matmul(%%v, %%w)\n"
                                                 "output \"v\" %%v\noutput \"q\" %%q\n",
                                                 LAYER, cases[i].node));
        assert_int_equal(is_rounded(output_of(after, 0)), cases[i].rounded);
        assert_true(is_rounded(output_of(after, 1)->inputs[0]));
    }
}

TEST(a_greatest_element_still_equals_the_maximum) {
    cast(arena, LAYER "%m = max(%p) axes=[0]\n%q = matmul(%m, %w)\n"
                      "%all = broadcast(%m) shape=[2, 2]\n%won = eq(%p, %all)\n"
                      "output \"q\" %q\noutput \"won\" %won\n");
}

TEST(weights_are_merged_in_float32_and_tables_are_rounded) {
    Graph *after = cast(arena, "%i = input \"i\" i64[3]\n%w = weight \"w\" f32[4, 4]\n"
                               "%merged = matmul(%w, %w)\n%e = gather(%w, %i)\n"
                               "%y = matmul(%e, %merged)\n");
    const Node *y = output_of(after, 0), *merged = y->inputs[1]->inputs[0]->inputs[0];
    assert_int_equal(merged->inputs[0]->op, OP_weight);
    assert_int_equal(y->inputs[0]->inputs[0]->op, OP_gather);
    assert_int_equal(after->notes.count, 0);
}

TEST(what_is_left_alone_says_why) {
    static const char *const cases[][2] = {
        {"%x = input \"x\" f64[2, 2]\n%y = matmul(%x, %x)\n", "another dtype"},
        {"%x = input \"x\" f32[1, 1]\n%y = matmul(%x, %x)\n", "outer product"},
        {"%x = input \"x\" f32[2, 2]\n%c = weight \"c\" i8[2, 2]\n%w = cast(%c) dtype=f32\n"
         "%y = matmul(%x, %w)\n",
         "quantized"},
        {"%x = input \"x\" f32[1, 1, 2, 2]\n%cache = weight \"cache\" f32[1, 1, 2, 2] role=buffer\n"
         "%k = add(%cache, %x)\n%y = attention(%x, %k, %k) scale=1\nupdate %cache %k\n",
         "float32 buffer"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Graph *after = cast(arena, cases[i][0]);
        assert_int_equal(after->notes.count, 1);
        assert_non_null(strstr(after->notes.items[0].text, cases[i][1]));
        assert_null(strstr(graph_text(arena, after), "bf16"));
    }
}

static void try_seeds(Arena *arena, bool compiles, int usual) {
    Trials *trials = trials_create(arena, compiles);
    Seeds seeds = seeds_to_try(usual);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        const Graph *graph = random_graph(trials_arena(trials), seed, !compiles);
        trials_add(trials, pass_autocast(graph, seed % 2 ? F16 : BF16), seed);
    }
    trials_finish(trials);
}

TEST(simulated_kernels_match_the_interpreter) {
    try_seeds(arena, false, 300);
}

TEST(compiled_kernels_match_the_interpreter) {
    try_seeds(arena, true, 20);
}

TEST(simulated_kernels_keep_within_counts) {
    Trials *trials = trials_create(arena, false);
    Seeds seeds = seeds_to_try(100);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        const Graph *graph = random_graph_with_counts(trials_arena(trials), seed, true);
        trials_add(trials, pass_autocast(graph, seed % 2 ? F16 : BF16), seed);
    }
    trials_finish(trials);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_residual_reads_the_copy_that_the_next_layer_needs),
        cmocka_unit_test(each_policy_decides_what_other_users_read),
        cmocka_unit_test(a_greatest_element_still_equals_the_maximum),
        cmocka_unit_test(weights_are_merged_in_float32_and_tables_are_rounded),
        cmocka_unit_test(what_is_left_alone_says_why),
        cmocka_unit_test(simulated_kernels_match_the_interpreter),
        cmocka_unit_test(compiled_kernels_match_the_interpreter),
        cmocka_unit_test(simulated_kernels_keep_within_counts),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
