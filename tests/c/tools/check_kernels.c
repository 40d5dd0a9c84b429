/* Holds one kind of kernel to the interpreter on a real device, for the GPU check.
 * Usage: check_kernels TARGET KIND SEEDS, or with no argument to list the kinds. */
#include "support/attention_cases.h"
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

/* Random layers of a maker's, or one graph, or graphs that are drawn whole, or else random graphs.
 * The plainest come first. */
static const struct {
    const char *name;
    Maker *maker;
    const char *text;
    Graph *(*draw)(Arena *arena, uint64_t seed);
    int large; /* so many seeds, which get the defaults for this GPU and for one of a single unit */
} kinds[] = {
    {"elementwise", .text = "%0 = input \"x\" f32[1001]\n%1 = neg(%0)\n"},
    {"matmul", .maker = make_matmul},
    {"large-matmul-f32", .text = PRODUCT("f32", "f32", "dtype=f32", "cast")},
    {"large-matmul-f16", .text = PRODUCT("f16", "f16", "dtype=f32", "cast")},
    {"large-matmul-bf16", .text = PRODUCT("bf16", "bf16", "dtype=f32", "cast")},
    {"large-matmul-int8", .text = PRODUCT("u8", "i8", "dtype=i32", "cast")},
    {"large-matmul-tf32", .text = PRODUCT("f32", "f32", "", "rint")}, /* which TF32 holds exactly */
    {"int8-and-16-bit-layers", .maker = make_narrow_layer},
    {"convolution", .maker = make_conv},
    {"transposed-convolution", .maker = make_conv_transpose},
    {"weight-gradient", .maker = make_correlate},
    {"pooling", .maker = make_pool},
    {"norms-and-softmax", .maker = make_norm},
    {"long-sums", .maker = make_long_sum},
    {"attention", .maker = make_attention},
    {"masked-attention", .draw = random_attention},
    {"attention-gradient", .draw = random_attention_gradients},
    {"attention-tf32", .draw = random_tf32_attention},
    {"large-attention", .draw = large_attention, 16},
    {"large-attention-gradient", .draw = large_attention_gradients, 8},
    {"rnn", .maker = make_rnn},
    {"rnn-gradient", .maker = make_rnn_adjoint},
    {"quantization", .maker = make_quantization},
    {"packed-layers", .maker = make_packed_layer},
    {"packed-prompts", .maker = make_packed_prompt},
    {"packed-tokens", .maker = make_packed_token},
    {"gather-scatter-scan-sort",
     .text =
         "%0 = input \"x\" f32[37, 300]\n"
         "%1 = input \"below 37\" i64[37]\n"
         "%2 = gather(%0, %1)\n"
         "%3 = scatter(%0, %0, %1) combine=add\n"
         "%4 = scan(%0) axis=1 combine=add\n"
         "%5 = argsort(%0) axis=1\n"
         "output \"gather\" %2\noutput \"scatter\" %3\noutput \"scan\" %4\noutput \"sort\" %5\n"},
    {"random-graphs", .maker = NULL},
};

static const char *target;
static int kind, seed_count;

TEST(kernels_agree_with_the_interpreter) {
    Shaker shaker = {.device = device_find(arena, NULL, target)};
    CompileOptions options = {shaker.device, 1, .adjust_gpu_schedule = shake,
                              .adjust_context = &shaker};
    options.autocast = strstr(kinds[kind].name, "tf32") ? AUTOCAST_TF32 : AUTOCAST_OFF;
    Trials *trials = trials_create_on_gpu(arena, &options);
    int large = kinds[kind].large;
    Seeds seeds = seeds_to_try(large              ? large
                               : kinds[kind].text ? (seed_count + 1) / 2
                                                  : seed_count);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        shaker.random = seed;
        shaker.shakes = kinds[kind].text ? seed > 0 : seed % 2 && !large;
        shaker.units = large && seed % 2;
        Arena *batch = trials_arena(trials);
        trials_add(trials,
                   kinds[kind].text    ? graph_of_text(batch, kinds[kind].text)
                   : kinds[kind].draw  ? kinds[kind].draw(batch, seed)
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
