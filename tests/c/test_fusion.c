/* How many launches a graph takes, and what they do. No compiler is run. */
#include "support/trials.h"

#include <string.h>

static const Build *build_text(Arena *arena, const char *text) {
    CompileOptions options = {
        .device = device_find(arena, NULL, "x86-64-v3"), .threads = 2, .avoids_winograd = true};
    return build_create(arena, graph_of_text(arena, text), &options);
}

/* Of a run's launches, those whose summary has these words. */
static int count_launches(const Build *build, const char *words) {
    int count = 0;
    FOR_EACH (launch, build->launches)
        count += !launch->prepares && strstr(launch->summary, words);
    return count;
}

/* The input and the residual come channels last, as they would from an earlier layer. */
TEST(conv_norm_add_and_relu_are_one_launch) {
    const Build *build = build_text(arena, "%0 = input \"x\" f32[1, 14, 14, 32]\n"
                                           "%1 = permute(%0) order=[0, 3, 1, 2]\n"
                                           "%2 = weight \"w\" f32[48, 32, 3, 3]\n"
                                           "%3 = conv(%1, %2)\n"
                                           "%4 = weight \"gamma\" f32[48]\n"
                                           "%5 = weight \"beta\" f32[48]\n"
                                           "%6 = batch_norm(%3, %4, %5, %5, %4) epsilon=2\n"
                                           "%7 = input \"residual\" f32[1, 12, 12, 48]\n"
                                           "%8 = permute(%7) order=[0, 3, 1, 2]\n"
                                           "%9 = add(%6, %8)\n"
                                           "%10 = relu(%9)\n"
                                           "%11 = permute(%10) order=[0, 2, 3, 1]\n");
    assert_int_equal(count_launches(build, ""), 1);
    assert_int_equal(count_launches(build, "contract+add+maximum"), 1);
    assert_int_equal(build->arena_bytes, 0);
}

TEST(a_norm_or_softmax_of_rows_is_one_launch) {
    static const char *const layers[] = {"normalize(%2) axes=[2] centered=true epsilon=1e-5",
                                         "normalize(%2) axes=[2] epsilon=1e-5",
                                         "normalize(%2) axes=[1, 2] centered=true epsilon=1e-5",
                                         "softmax(%2) axis=2", "log_softmax(%2) axis=2"};
    for (int i = 0; i < COUNT_OF(layers); i++) {
        const Build *build = build_text(arena, string_format(arena,
                                                             "symbol s0 from 1 example 8\n"
                                                             "%%0 = input \"x\" f32[s0, 6, 384]\n"
                                                             "%%1 = input \"y\" f32[s0, 6, 384]\n"
                                                             "%%2 = neg(%%0)\n"
                                                             "%%3 = %s\n"
                                                             "%%4 = mul(%%3, %%1)\n",
                                                             layers[i]));
        if (count_launches(build, "") != 1 || build->arena_bytes)
            fail_msg("%s takes %d launches", layers[i], count_launches(build, ""));
    }
}

/* As in a dense block, the second concatenation starts with the pieces of the first. */
TEST(concatenation_copies_nothing) {
    const Build *build = build_text(arena, "%0 = input \"x\" f32[50, 32]\n"
                                           "%1 = weight \"a\" f32[32, 32]\n"
                                           "%2 = weight \"b\" f32[64, 32]\n"
                                           "%3 = matmul(%0, %1)\n"
                                           "%4 = tanh(%0)\n"
                                           "%5 = concat(%3, %4) axis=1\n"
                                           "%6 = matmul(%5, %2)\n"
                                           "%7 = concat(%3, %4, %6) axis=1\n");
    assert_int_equal(count_launches(build, ""), 3);
    assert_int_equal(count_launches(build, "copy"), 0);
    assert_int_equal(build->arena_bytes, 0);
}

static const Build *build_lstm(Arena *arena, int steps) {
    return build_text(arena, string_format(arena,
                                           "%%0 = input \"x\" f32[%d, 8, 32]\n"
                                           "%%1 = input \"h\" f32[8, 64]\n"
                                           "%%2 = input \"c\" f32[8, 64]\n"
                                           "%%3 = weight \"w_ih\" f32[256, 32]\n"
                                           "%%4 = weight \"w_hh\" f32[256, 64]\n"
                                           "%%5 = weight \"b\" f32[256]\n"
                                           "%%6 = rnn(%%0, %%1, %%2, %%3, %%4, %%5, %%5, _) "
                                           "cell=lstm\n",
                                           steps));
}

/* One product serves every step's input, and one more is a whole step. */
TEST(the_launches_of_an_rnn_do_not_grow_with_its_length) {
    const Build *brief = build_lstm(arena, 2), *lengthy = build_lstm(arena, 2000);
    assert_int_equal(brief->launches.count, lengthy->launches.count);
    assert_int_equal(count_launches(lengthy, "contract"), 2);
    assert_int_equal(count_launches(lengthy, "tanh"), 1);
}

static int copies_to_multiply(Arena *arena, int rows, int columns) {
    const char *text = string_format(arena,
                                     "%%0 = input \"dy\" f32[300, %d]\n"
                                     "%%1 = weight \"x\" f32[300, %d]\n"
                                     "%%2 = permute(%%0) order=[1, 0]\n"
                                     "%%3 = matmul(%%2, %%1)\n",
                                     rows, columns);
    return count_launches(build_text(arena, text), "copy");
}

TEST(a_transposed_operand_is_copied_if_many_panels_would_read_far_lines) {
    assert_int_equal(copies_to_multiply(arena, 2048, 512), 1);
    assert_int_equal(copies_to_multiply(arena, 2048, 32), 0);
    assert_int_equal(copies_to_multiply(arena, 200, 512), 0);
}

static int64_t attention_bytes(Arena *arena, int length) {
    return build_text(arena, string_format(arena,
                                           "%%0 = input \"q\" f32[1, 4, %d, 64]\n"
                                           "%%1 = attention(%%0, %%0, %%0) scale=0.125\n",
                                           length))
        ->arena_bytes;
}

TEST(the_memory_of_attention_grows_with_its_length_and_no_faster) {
    assert_true(attention_bytes(arena, 5120) <= 10 * attention_bytes(arena, 512));
}

TEST(a_cache_is_changed_where_it_lies) {
    const Build *build = build_text(arena, "%0 = input \"key\" f32[1, 4, 16]\n"
                                           "%1 = input \"position\" i64[1]\n"
                                           "%2 = weight \"keys\" f32[4, 512, 16] role=buffer\n"
                                           "%3 = permute(%2) order=[1, 0, 2]\n"
                                           "%4 = scatter(%3, %0, %1)\n"
                                           "%5 = permute(%4) order=[1, 0, 2]\n"
                                           "%6 = max(%5) axes=[2]\n"
                                           "output \"y\" %6\n"
                                           "update %2 %5\n");
    assert_int_equal(count_launches(build, ""), 2);
    assert_int_equal(build->arena_bytes, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(conv_norm_add_and_relu_are_one_launch),
        cmocka_unit_test(a_norm_or_softmax_of_rows_is_one_launch),
        cmocka_unit_test(concatenation_copies_nothing),
        cmocka_unit_test(the_launches_of_an_rnn_do_not_grow_with_its_length),
        cmocka_unit_test(a_transposed_operand_is_copied_if_many_panels_would_read_far_lines),
        cmocka_unit_test(the_memory_of_attention_grows_with_its_length_and_no_faster),
        cmocka_unit_test(a_cache_is_changed_where_it_lies),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
