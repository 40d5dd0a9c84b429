/* Each layer over awkward sizes, compiled against interpreted. TAPER_SEEDS runs more. */
#include "support/random_graphs.h"
#include "support/trials.h"

static void sweep(Arena *arena, Maker *maker, int usual) {
    Trials *trials = trials_create(arena, true);
    Seeds seeds = seeds_to_try(usual);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++)
        trials_add(trials, random_layer(trials_arena(trials), seed, maker), seed);
    trials_finish(trials);
}

TEST(matmul) {
    sweep(arena, make_matmul, 16);
}

TEST(convolution) {
    sweep(arena, make_conv, 16);
}

TEST(transposed_convolution) {
    sweep(arena, make_conv_transpose, 8);
}

TEST(operands_of_8_and_16_bits) {
    sweep(arena, make_narrow_layer, 36);
}

TEST(correlation) {
    sweep(arena, make_correlate, 6);
}

TEST(pooling) {
    sweep(arena, make_pool, 8);
}

TEST(norms_and_softmax) {
    sweep(arena, make_norm, 12);
}

TEST(long_sums) {
    sweep(arena, make_long_sum, 6);
}

TEST(attention) {
    sweep(arena, make_attention, 12);
}

TEST(rnn) {
    sweep(arena, make_rnn, 8);
}

TEST(rnn_adjoint) {
    sweep(arena, make_rnn_adjoint, 4);
}

/* Operands that outgrow the caches are split into blocks, which small ones never are. */
TEST(operands_larger_than_a_cache) {
    Trials *trials = trials_create(arena, true);
    trials_add_text(trials, "symbol s0 from 1 to 300 example 131\n"
                            "%%0 = input \"x\" f32[s0, 1030]\n"
                            "%%1 = weight \"w\" f32[1030, 70]\n"
                            "%%2 = matmul(%%0, %%1)\n");
    trials_add_text(trials, "%%0 = input \"x\" f32[1, 130, 29, 31]\n"
                            "%%1 = weight \"w\" f32[40, 130, 3, 3]\n"
                            "%%2 = conv(%%0, %%1) stride=[2, 1] before=[1, 1] after=[1, 1]\n");
    trials_add_text(trials, "symbol s0 from 1 to 5 example 3\n"
                            "%%0 = input \"x\" f32[s0, 3, 5]\n"
                            "%%1 = input \"h\" f32[3, 256]\n"
                            "%%2 = weight \"w_ih\" f32[1024, 5]\n"
                            "%%3 = weight \"w_hh\" f32[1024, 256] seed=1 range=[-0.1, 0.1]\n"
                            "%%4 = rnn(%%0, %%1, %%1, %%2, %%3, _, _, _) cell=lstm\n");
    trials_finish(trials);
}

/* Several groups share a vector, which the last ones do not fill. */
TEST(narrow_groups) {
    static const int shapes[][3] = {{9, 4, 4}, {5, 8, 8}, {19, 1, 2}, {7, 3, 4}, {3, 5, 8}};
    Trials *trials = trials_create(arena, true);
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        int groups = shapes[i][0], inputs = shapes[i][1], outputs = shapes[i][2];
        trials_add_text(trials,
                        "%%0 = input \"x\" f32[2, %d, 5, 11]\n"
                        "%%1 = weight \"w\" f32[%d, %d, 2, 3]\n"
                        "%%2 = conv(%%0, %%1) stride=[1, 2] before=[%d, 0] groups=%d\n",
                        groups * inputs, groups * outputs, inputs, i % 2, groups);
    }
    trials_finish(trials);
}

/* A group's outputs are one vector on some target, and the rows are no multiple of a tile's. */
TEST(sliding_groups) {
    Trials *trials = trials_create(arena, true);
    for (int outputs = 4; outputs <= 16; outputs *= 2) {
        for (int stride = 1; stride <= 2; stride++) {
            bool varies = outputs == 8 * stride;
            trials_add_text(trials,
                            "%s%%0 = input \"x\" f32[2, 15, 4, %s]\n"
                            "%%1 = weight \"w\" f32[%d, 5, 2, 3]\n"
                            "%%2 = conv(%%0, %%1) stride=[1, %d] before=[1, 1] groups=3\n",
                            varies ? "symbol s0 from 3 example 19\n" : "", varies ? "s0" : "21",
                            3 * outputs, stride);
        }
    }
    trials_finish(trials);
}

/* Half of the rows are fully masked. */
TEST(attention_of_a_dynamic_length) {
    Trials *trials = trials_create(arena, true);
    trials_add_text(trials, "symbol s0 from 0 example 140\n"
                            "%%0 = input \"q\" f32[1, 4, s0, 6]\n"
                            "%%1 = input \"k\" f32[1, 2, s0, 6]\n"
                            "%%2 = input \"v\" f32[1, 2, s0, 5]\n"
                            "%%3 = input \"kept rows\" bool[1, 1, s0, 1]\n"
                            "%%4 = broadcast(%%3) shape=[1, 4, s0, s0]\n"
                            "%%5 = attention(%%0, %%1, %%2, %%4) scale=0.4 causal=true "
                            "zero_empty=true\n");
    trials_finish(trials);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmul),
        cmocka_unit_test(convolution),
        cmocka_unit_test(transposed_convolution),
        cmocka_unit_test(operands_of_8_and_16_bits),
        cmocka_unit_test(correlation),
        cmocka_unit_test(pooling),
        cmocka_unit_test(norms_and_softmax),
        cmocka_unit_test(long_sums),
        cmocka_unit_test(attention),
        cmocka_unit_test(rnn),
        cmocka_unit_test(rnn_adjoint),
        cmocka_unit_test(operands_larger_than_a_cache),
        cmocka_unit_test(narrow_groups),
        cmocka_unit_test(sliding_groups),
        cmocka_unit_test(attention_of_a_dynamic_length),
    };
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
