/* Holds one kind of kernel to the interpreter on a real device, for the GPU check.
 * Usage: check_kernels TARGET KIND SEEDS, or with no argument to list the kinds. */
#include "support/packed_layers.h"
#include "support/random_graphs.h"
#include "support/shaker.h"
#include "support/trials.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each operand lies along the depth in one product, and across it in another. */
#define PRODUCT(left, right, wide, exact) \
    "%0 = input \"a\" " left "[208, 208]\n" \
    "%1 = input \"b\" " right "[208, 144]\n" \
    "%2 = weight \"w\" " right "[208, 80]\n" \
    "%3 = " exact "(%0) " wide "\n%4 = " exact "(%1) " wide "\n%5 = " exact "(%2) " wide "\n" \
    "%6 = permute(%3) order=[1, 0]\n" \
    "%7 = matmul(%3, %4)\n%8 = matmul(%6, %5)\n%9 = permute(%8) order=[1, 0]\n" \
    "output \"y\" %7\noutput \"z\" %9\n"

/* Random layers of a maker's, or one graph, or else random graphs. The plainest come first. */
static const struct {
    const char *name;
    Maker *maker;
    const char *text;
} kinds[] = {
    {"elementwise", NULL, "%0 = input \"x\" f32[1001]\n%1 = neg(%0)\n"},
    {"matmul", make_matmul, NULL},
    {"large-matmul-f32", NULL, PRODUCT("f32", "f32", "dtype=f32", "cast")},
    {"large-matmul-f16", NULL, PRODUCT("f16", "f16", "dtype=f32", "cast")},
    {"large-matmul-bf16", NULL, PRODUCT("bf16", "bf16", "dtype=f32", "cast")},
    {"large-matmul-int8", NULL, PRODUCT("u8", "i8", "dtype=i32", "cast")},
    {"large-matmul-tf32", NULL, PRODUCT("f32", "f32", "", "rint")}, /* which TF32 holds exactly */
    {"int8-and-16-bit-layers", make_narrow_layer, NULL},
    {"convolution", make_conv, NULL},
    {"transposed-convolution", make_conv_transpose, NULL},
    {"weight-gradient", make_correlate, NULL},
    {"pooling", make_pool, NULL},
    {"norms-and-softmax", make_norm, NULL},
    {"long-sums", make_long_sum, NULL},
    {"attention", make_attention, NULL},
    {"rnn", make_rnn, NULL},
    {"rnn-gradient", make_rnn_adjoint, NULL},
    {"quantization", make_quantization, NULL},
    {"packed-layers", make_packed_layer, NULL},
    {"packed-prompts", make_packed_prompt, NULL},
    {"packed-tokens", make_packed_token, NULL},
    {"gather-scatter-scan-sort", NULL,
     "%0 = input \"x\" f32[37, 300]\n"
     "%1 = input \"below 37\" i64[37]\n"
     "%2 = gather(%0, %1)\n"
     "%3 = scatter(%0, %0, %1) combine=add\n"
     "%4 = scan(%0) axis=1 combine=add\n"
     "%5 = argsort(%0) axis=1\n"
     "output \"gather\" %2\noutput \"scatter\" %3\noutput \"scan\" %4\noutput \"sort\" %5\n"},
    {"random-graphs", NULL, NULL},
};

static const char *target;
static int kind, seed_count;

TEST(kernels_agree_with_the_interpreter) {
    Shaker shaker = {.device = device_find(arena, NULL, target)};
    CompileOptions options = {shaker.device, 1, .adjust_gpu_schedule = shake,
                              .adjust_context = &shaker};
    options.autocast = strstr(kinds[kind].name, "tf32") ? AUTOCAST_TF32 : AUTOCAST_OFF;
    Trials *trials = trials_create_on_gpu(arena, &options);
    Seeds seeds = seeds_to_try(kinds[kind].text ? (seed_count + 1) / 2 : seed_count);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        shaker.random = seed;
        shaker.shakes = kinds[kind].text ? seed > 0 : seed % 2;
        Arena *batch = trials_arena(trials);
        trials_add(trials,
                   kinds[kind].text    ? graph_of_text(batch, kinds[kind].text)
                   : kinds[kind].maker ? random_layer(batch, seed, kinds[kind].maker)
                                       : random_graph(batch, seed, false),
                   seed);
    }
    trials_finish(trials);
}

int main(int count, char **arguments) {
    if (count == 1) {
        for (int i = 0; i < COUNT_OF(kinds); i++)
            puts(kinds[i].name);
        return 0;
    }
    while (count == 4 && kind < COUNT_OF(kinds) && !string_equal(kinds[kind].name, arguments[2]))
        kind++;
    if (count != 4 || kind == COUNT_OF(kinds)) {
        fputs("Usage: check_kernels TARGET KIND SEEDS, or with no argument to list the kinds\n",
              stderr);
        return 2;
    }
    target = arguments[1];
    seed_count = (int)strtol(arguments[3], NULL, 10);
    const struct CMUnitTest tests[] = {cmocka_unit_test(kernels_agree_with_the_interpreter)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
