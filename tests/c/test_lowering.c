/* Graphs whose order of work or use of memory is easy to get wrong. */
#include "support/trials.h"

static void assert_compiles_right(Arena *arena, const char *text) {
    for (int compiles = 0; compiles < 2; compiles++) {
        Trials *trials = trials_create(arena, compiles);
        trials_add(trials, graph_of_text(arena, text), 0);
        trials_finish(trials);
    }
}

/* %4 is stored on its own, and must wait for the contraction, whose kernel ends with %5. */
TEST(a_user_that_leaves_an_epilogue_comes_after_it) {
    assert_compiles_right(arena, "%0 = input \"x\" f32[5, 6]\n"
                                 "%1 = weight \"w\" f32[6, 7]\n"
                                 "%2 = input \"r\" f32[5, 7]\n"
                                 "%3 = matmul(%0, %1)\n"
                                 "%4 = add(%3, %2)\n"
                                 "%5 = tanh(%3)\n"
                                 "%6 = max(%3) axes=[0]\n"
                                 "%7 = max(%4) axes=[0]\n"
                                 "%8 = min(%4) axes=[1]\n"
                                 "output \"a\" %5\n"
                                 "output \"b\" %6\n"
                                 "output \"c\" %7\n"
                                 "output \"d\" %8\n");
}

TEST(a_loop_compiles_though_the_example_never_enters_it) {
    assert_compiles_right(arena, "symbol s0 from 2 to 3 example 2\n"
                                 "%0 = input \"x\" f32[s0, 2, 3, 4]\n"
                                 "%1 = slice(%0) axis=0 start=2 count=s0 - 2\n"
                                 "%2 = attention(%1, %1, %1) scale=0.5\n");
    assert_compiles_right(arena, "symbol s0 from 2 example 2\n"
                                 "%0 = input \"x\" f32[s0, 2, 3]\n"
                                 "%1 = slice(%0) axis=0 start=2 count=s0 - 2\n"
                                 "%2 = input \"h\" f32[2, 3]\n"
                                 "%3 = weight \"w\" f32[3, 3]\n"
                                 "%4 = rnn(%1, %2, _, %3, %3, _, _, _) cell=tanh reverse=true\n");
}

TEST(layers_take_operands_with_two_empty_axes) {
    assert_compiles_right(arena, "%0 = input \"q\" f32[5, 1, 3, 0]\n"
                                 "%1 = input \"k\" f32[5, 1, 0, 0]\n"
                                 "%2 = input \"v\" f32[5, 1, 0, 2]\n"
                                 "%3 = attention(%0, %1, %2) scale=1 zero_empty=true\n");
}

/* No two of these reshapes cancel, so an index through all of them would double with each. */
TEST(a_long_run_of_shuffles_compiles) {
    static const char *const shapes[] = {"[6, 35]", "[10, 21]", "[14, 15]", "[2, 105]", "[5, 42]"};
    for (int with_arithmetic = 0; with_arithmetic < 2; with_arithmetic++) {
        Text text = text_start(arena);
        text_add(&text, "%%0 = input \"x\" i32[7, 30]\n");
        for (int i = 0; i < 120; i += 3) {
            text_add(&text, "%%%d = reshape(%%%d) shape=%s\n", i + 1, i, shapes[i % 5]);
            text_add(&text, "%%%d = permute(%%%d) order=[1, 0]\n", i + 2, i + 1);
            text_add(&text,
                     with_arithmetic ? "%%%d = neg(%%%d)\n" : "%%%d = reshape(%%%d) shape=[210]\n",
                     i + 3, i + 2);
        }
        assert_compiles_right(arena, text.chars);
    }
}

/* An index along an axis of at most one element is a constant, and seems free to leave its loop. */
TEST(nothing_is_read_for_a_sum_that_turns_out_empty) {
    assert_compiles_right(arena, "symbol s0 from 0 example 3\n"
                                 "%0 = input \"below 4\" i64[s0]\n"
                                 "%1 = slice(%0) axis=0 count=min(s0, 1)\n"
                                 "%2 = weight \"w\" f32[4, 20]\n"
                                 "%3 = gather(%2, %1)\n"
                                 "%4 = sum(%3) axes=[0]\n");
}

/* One running sum in float32 would end more than a ten-thousandth off. */
TEST(a_long_column_of_equal_terms_does_not_drift) {
    assert_compiles_right(arena, "%0 = weight \"w\" f32[16000, 16] seed=1 range=[0.1, 0.1]\n"
                                 "%1 = sum(%0) axes=[0]\n");
}

TEST(suppression_stays_inside_its_table) {
    static const char *const dtypes[] = {"f32", "f64"};
    Trials *trials = trials_create(arena, true);
    for (int seed = 0; seed < 6; seed++) {
        const char *text = string_format(arena,
                                         "symbol s0 from 0 example 37\n"
                                         "%%0 = input \"boxes\" %s[s0, 4]\n"
                                         "%%1 = nms(%%0) threshold=%s\n",
                                         dtypes[seed % 2], seed < 4 ? "0.01" : "-1");
        trials_add(trials, graph_of_text(arena, text), (uint64_t)seed);
    }
    trials_finish(trials);
}

TEST(a_sort_goes_as_far_as_it_is_read) {
    assert_compiles_right(arena, "%0 = input \"x\" f32[3, 200]\n"
                                 "%1 = argsort(%0) axis=1 descending=true\n"
                                 "%2 = slice(%1) axis=1 count=5\n"
                                 "%3 = slice(%1) axis=1 start=70 count=9 step=-3\n"
                                 "output \"a\" %2\n"
                                 "output \"b\" %3\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(suppression_stays_inside_its_table),
        cmocka_unit_test(a_sort_goes_as_far_as_it_is_read),
        cmocka_unit_test(a_long_column_of_equal_terms_does_not_drift),
        cmocka_unit_test(nothing_is_read_for_a_sum_that_turns_out_empty),
        cmocka_unit_test(layers_take_operands_with_two_empty_axes),
        cmocka_unit_test(a_long_run_of_shuffles_compiles),
        cmocka_unit_test(a_loop_compiles_though_the_example_never_enters_it),
        cmocka_unit_test(a_user_that_leaves_an_epilogue_comes_after_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
