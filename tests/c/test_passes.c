/* Eval mode and norm folding. */
#include "support/graphs.h"

#include "passes/passes.h"

#include <string.h>

/* Random statistics for six channels: the usual zeros and ones would hide most faults. */
#define STATISTICS \
    "%gamma = weight \"bn.weight\" f32[6] values=[1, 0, -0.5, 1e-12, 2, 0.3]\n" \
    "%beta = weight \"bn.bias\" f32[6]\n" \
    "%mean = weight \"bn.running_mean\" f32[6] role=buffer\n" \
    "%variance = weight \"bn.running_var\" f32[6] role=buffer range=[0.001, 0.5]\n"
#define NORM(x) "batch_norm(" x ", %gamma, %beta, %mean, %variance) epsilon=0.02 in \"bn\"\n"
#define CONV \
    "symbol s0 from 1 example 2\n" \
    "%x = input \"x\" f32[s0, 4, 7, 6]\n" \
    "%w = weight \"w\" f32[6, 4, 3, 2]\n" \
    "%bias = weight \"bias\" f32[6] range=[4, 6]\n"
#define LINEAR \
    "%x = input \"x\" f32[6, 6]\n" \
    "%w = weight \"w\" f32[6, 6]\n" \
    "%bias = weight \"bias\" f32[1, 6]\n" \
    "%biases = broadcast(%bias) shape=[6, 6]\n"

static Graph *fold(Arena *arena, const char *text) {
    Graph *before = graph_of_text(arena, string_format(arena, "%s%s", STATISTICS, text));
    Graph *after = pass_fold_norms(before);
    assert_same_results(arena, before, after, (int64_t[]){3}, 2e-5);
    assert_int_equal(after->guards.count, before->guards.count);
    return after;
}

TEST(norms_fold_into_the_layer_before) {
    static const char *const cases[] = {
        CONV "%c = conv(%x, %w)\n%y = " NORM("%c"),
        CONV "%c = conv(%x, %w, %bias) stride=[2, 1] dilation=[1, 2] before=[0, 2]\n"
             "%y = " NORM("%c"),
        CONV "%t = weight \"t\" f32[4, 3, 2, 2]\n"
             "%c = conv_transpose(%x, %t, %bias) stride=[2, 2] groups=2\n%y = " NORM("%c"),
        "%x = input \"x\" f32[1, 6, 5]\n%w = weight \"w\" f32[6, 6, 2]\n"
        "%c = conv_transpose(%x, %w)\n%y = " NORM("%c"),
        "%x = input \"x\" f32[1, 6, 5]\n%w = weight \"w\" f32[6, 1, 2]\n"
        "%c = conv_transpose(%x, %w) groups=6\n%y = " NORM("%c"),
        LINEAR "%m = matmul(%x, %w)\n%a = add(%m, %biases)\n%y = " NORM("%a"),
        LINEAR "%m = matmul(%w, %x)\n%p = permute(%m) order=[1, 0]\n%y = " NORM("%p"),
        LINEAR "%m = matmul(%x, %w)\n%a = add(%biases, %m)\n%r = reshape(%a) shape=[2, 3, 6]\n"
               "%p = permute(%r) order=[0, 2, 1]\n%y = " NORM("%p"),
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Graph *after = fold(arena, cases[i]);
        if (count_op(arena, after, OP_batch_norm) || after->notes.count)
            fail_msg("case %d is not folded:\n%s", i, graph_text(arena, after));
    }
}

TEST(a_layer_used_twice_gets_one_set_of_weights) {
    Graph *after = fold(arena, CONV "%other = neg(%x)\n%a = conv(%x, %w)\n%b = conv(%other, %w)\n"
                                    "%m = " NORM("%a") "%n = " NORM("%b") "%y = add(%m, %n)");
    Node *const *convs = after->outputs.items[0].node->inputs;
    assert_int_equal(convs[0]->op, OP_conv);
    assert_ptr_equal(convs[0]->inputs[1], convs[1]->inputs[1]);
}

TEST(a_norm_that_stays_says_why) {
    static const char *const cases[][2] = {
        {CONV "%c = conv(%x, %w)\n%n = " NORM("%c") "%y = add(%n, %c)", "also used elsewhere"},
        {CONV "%c = conv(%x, %w)\n%r = relu(%c)\n%y = " NORM("%r"), "does not follow"},
        {CONV "%c = conv(%x, %w)\n%y = " NORM("%c") "%z = neg(%w)\nupdate %w %z\noutput \"y\" %y",
         "weights of the layer before it are not constant"},
        {CONV "%c = conv(%x, %w)\n%y = " NORM("%c") "update %mean %beta",
         "statistics are not constant"},
        {LINEAR "%m = matmul(%w, %x)\n%y = " NORM("%m"), "not the features"},
        {LINEAR "%m = matmul(%x, %w)\n%a = add(%m, %w)\n%y = " NORM("%a"), "does not follow"},
        {LINEAR "%m = matmul(%x, %w)\n%r = reshape(%m) shape=[2, 6, 3]\n%y = " NORM("%r"),
         "does not follow"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Graph *after = fold(arena, cases[i][0]);
        assert_int_equal(count_op(arena, after, OP_batch_norm), 1);
        assert_int_equal(after->notes.count, 1);
        assert_string_equal(after->notes.items[0].layer, "bn");
        if (!strstr(after->notes.items[0].text, cases[i][1]))
            fail_msg("case %d: %s", i, after->notes.items[0].text);
    }
}

TEST(autocast_weights_are_folded_before_they_are_rounded) {
    Graph *after = pass_fold_norms(graph_of_text(
        arena, STATISTICS CONV "%low = cast(%x) dtype=bf16\n%half = cast(%w) dtype=bf16\n"
                               "%c = conv(%low, %half)\n%y = " NORM("%c")));
    const Node *weight = after->outputs.items[0].node->inputs[1];
    assert_int_equal(weight->op, OP_cast);
    assert_int_equal(weight->inputs[0]->op, OP_mul);
    assert_int_equal(weight->inputs[0]->inputs[0]->op, OP_weight);
}

TEST(eval_mode_keeps_constants_and_other_state) {
    Graph *after = pass_eval_mode(graph_of_text(
        arena, "%x = input \"x\" f32[1, 1, 1, 1]\n"
               "%one = weight \"bn.weight\" f32[1]\n"
               "%mean = weight \"bn.running_mean\" f32[1]\n"
               "%count = weight \"bn.num_batches_tracked\" f32[1]\n"
               "%cache = weight \"cache\" f32[1]\n"
               "%n = batch_norm(%x, %one, %one, %mean, %one) training=true momentum=0.3 epsilon=2\n"
               "%d = dropout(%n) training=true rate=0.1\n"
               "%y = attention(%d, %d, %d) scale=1 dropout_rate=0.5\n"
               "update %mean %one\nupdate %count %one\nupdate %cache %one\n"));
    assert_string_equal(
        graph_text(arena, after),
        "%0 = input \"x\" f32[1, 1, 1, 1]\n"
        "%1 = weight \"bn.weight\" f32[1]\n"
        "%2 = weight \"bn.running_mean\" f32[1]\n"
        "%3 = weight \"cache\" f32[1]\n"
        "%4 = batch_norm(%0, %1, %1, %2, %1) momentum=0.3 epsilon=2 : f32[1, 1, 1, 1]\n"
        "%5 = attention(%4, %4, %4) scale=1 : f32[1, 1, 1, 1]\n"
        "output \"y\" %5\n"
        "update %3 %1\n");
    assert_string_equal(graph_text(arena, pass_eval_mode(after)), graph_text(arena, after));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(norms_fold_into_the_layer_before),
        cmocka_unit_test(a_layer_used_twice_gets_one_set_of_weights),
        cmocka_unit_test(a_norm_that_stays_says_why),
        cmocka_unit_test(autocast_weights_are_folded_before_they_are_rounded),
        cmocka_unit_test(eval_mode_keeps_constants_and_other_state),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
