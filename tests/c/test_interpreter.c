/* The interpreter, on cases small enough to work out on paper. */
#include "support/graphs.h"

#include "graph/interpret.h"

#include <string.h>

typedef struct {
    const char *operands[8]; /* %0, %1, ...: a type, a space, and the values */
    const char *operation;
    const char *result; /* likewise, or words of the error */
} Case;

#define MATRIX "f32[2, 3] 1, 2, 3, 4, 5, 6"
#define ROW "f32[1, 1, 5] 1, 2, 3, 4, 5"
#define LN2 "0.69314718"

static const Case elementwise[] = {
    {{"f32[4] nan, 1, 2, -inf", "f32[4] 0, nan, 3, 0"}, "maximum(%0, %1)", "f32[4] nan, nan, 3, 0"},
    {{"f32[3] nan, 1, -0", "f32[3] nan, 2, 0"}, "ne(%0, %1)", "bool[3] 1, 1, 0"},
    {{"f32[3] nan, 1, -0", "f32[3] nan, 2, 0"}, "le(%0, %1)", "bool[3] 0, 1, 1"},
    {{"i8[3] -7, 7, -128", "i8[3] 2, -2, -1"}, "div(%0, %1)", "i8[3] -3, -3, -128"},
    {{"i8[3] -7, 7, -128", "i8[3] 2, -2, -1"}, "fmod(%0, %1)", "i8[3] -1, 1, 0"},
    {{"u8[2] 200, 16", "u8[2] 2, 16"}, "mul(%0, %1)", "u8[2] 144, 0"},
    {{"i32[4] 2, -1, 3, 0", "i32[4] -1, -3, 4, 0"}, "pow(%0, %1)", "i32[4] 0, -1, 81, 1"},
    {{"i8[3] -8, -8, 64", "i8[3] 1, 8, -1"}, "shift_right(%0, %1)", "i8[3] -4, -1, 0"},
    {{"i8[3] -8, -8, 64", "i8[3] 1, 8, 1"}, "shift_left(%0, %1)", "i8[3] -16, 0, -128"},
    {{"bool[2] 0, 1"}, "bit_not(%0)", "bool[2] 1, 0"},
    {{"bf16[2] 256, 258", "bf16[2] 1, 1"}, "add(%0, %1)", "bf16[2] 256, 260"},
    {{"f32[3] -1.5, 2.5, 300"}, "cast(%0) dtype=u8", "u8[3] 255, 2, 44"},
    {{"f32[3] 0.5, 1.5, -2.5"}, "rint(%0)", "f32[3] 0, 2, -2"},
    {{"bool[2] 1, 0", "i16[2] 1, 2", "i16[2] 3, 4"}, "where(%0, %1, %2)", "i16[2] 1, 4"},
    {{"f32[3] nan, -1, 2"}, "relu(%0)", "f32[3] nan, 0, 2"},
    {{"f32[3] -inf, " LN2 ", inf"}, "sigmoid(%0)", "f32[3] 0, 0.6666667, 1"},
    {{"f32[2] -1, 1"}, "gelu(%0)", "f32[2] -0.1586553, 0.8413447"},
    {{"f32[2] -1, 1"}, "gelu_tanh(%0)", "f32[2] -0.1588080, 0.8411920"},
    {{"f32[3] -4, 1.5, 4"}, "hardswish(%0)", "f32[3] 0, 1.125, 4"},
};

static const Case movement[] = {
    {{MATRIX}, "permute(%0) order=[1, 0]", "f32[3, 2] 1, 4, 2, 5, 3, 6"},
    {{"i8[2, 1] 1, 2"}, "broadcast(%0) shape=[2, 2]", "i8[2, 2] 1, 1, 2, 2"},
    {{MATRIX}, "slice(%0) axis=1 start=2 count=2 step=-2", "f32[2, 2] 3, 1, 6, 4"},
    {{ROW}, "unfold(%0) axis=2 size=2 stride=2 dilation=2", "f32[1, 1, 2, 2] 1, 3, 3, 5"},
    {{"i8[1, 2] 1, 2"}, "pad(%0) before=[1, 0] after=[0, 1] value=9", "i8[2, 3] 9, 9, 9, 1, 2, 9"},
    {{"f32[2, 1] 7, 8", MATRIX}, "concat(%0, %1) axis=1", "f32[2, 4] 7, 1, 2, 3, 8, 4, 5, 6"},
    {{MATRIX, "i64[1] -1"}, "gather(%0, %1) wraps=true", "f32[1, 3] 4, 5, 6"},
    {{MATRIX, "i64[2] 1, 0", "i64[2] 0, 2"}, "gather(%0, %1, %2)", "f32[2] 4, 3"},
    {{"i8[3] 1, 2, 3", "i8[2] 7, 8", "i64[2] 1, 1"}, "scatter(%0, %1, %2)", "i8[3] 1, 8, 3"},
    {{"f32[1] 16777216", "f32[2] 1, -16777216", "i64[2] 0, 0"},
     "scatter(%0, %1, %2) combine=add",
     "f32[1] 0"},
    {{"i8[3] 1, 2, 3", "i8[2] 7, 8", "i64[2] 1, 1"},
     "scatter(%0, %1, %2) combine=add",
     "i8[3] 1, 17, 3"},
    {{"bool[] 0", "i8[] 1", "i8[] 0"}, "div(%1, %2)\n%z = choose(%0, %y, %1)", "i8[] 1"},
    {{0}, "iota() extent=3", "i64[3] 0, 1, 2"},
    {{0},
     "weight \"w\" i8[2, 2] strides=[1, 2] offset=1 values=[0, 1, 2, 3, 4]",
     "i8[2, 2] 1, 3, 2, 4"},
};

static const Case rows[] = {
    {{MATRIX}, "sum(%0) axes=[0]", "f32[1, 3] 5, 7, 9"},
    {{MATRIX}, "product(%0) axes=[1]", "f32[2, 1] 6, 120"},
    {{MATRIX}, "mean(%0) axes=[0, 1]", "f32[1, 1] 3.5"},
    {{"f32[0] "}, "mean(%0) axes=[0]", "f32[1] nan"},
    {{"i8[0] "}, "max(%0) axes=[0]", "i8[1] -128"},
    {{"f32[2, 3] 1, nan, 0, 2, 1, 3"}, "min(%0) axes=[1]", "f32[2, 1] nan, 1"},
    {{"f32[2, 3] 1, nan, nan, 2, 5, 5"}, "argmax(%0) axis=1", "i64[2, 1] 1, 1"},
    {{"f32[2, 3] 1, 0, nan, 2, 2, 5"}, "argmin(%0) axis=1", "i64[2, 1] 2, 0"},
    {{MATRIX}, "scan(%0) axis=1 combine=mul", "f32[2, 3] 1, 2, 6, 4, 20, 120"},
    {{"f32[4] 2, nan, 1, 2"}, "argsort(%0) axis=0", "i64[4] 2, 0, 3, 1"},
    {{"f32[4] 2, nan, 1, 2"}, "argsort(%0) axis=0 descending=true", "i64[4] 1, 0, 3, 2"},
    {{"f32[4, 4] 0, 0, 4, 1, 1, 0, 5, 1, 2, 0, 6, 1, 0, 0, nan, 1"},
     "nms(%0) threshold=0.5",
     "bool[4] 1, 0, 1, 1"},
    {{"f32[2] 50001, 50005"},
     "normalize(%0) axes=[0] centered=true epsilon=12",
     "f32[2] -0.5, 0.5"},
    {{"f32[2] 1, 7"}, "normalize(%0) axes=[0]", "f32[2] 0.2, 1.4"},
    {{"f32[3, 2] 0, " LN2 ", -inf, -inf, 1e14, 0"},
     "softmax(%0) axis=1",
     "f32[3, 2] 0.3333333, 0.6666667, nan, nan, 1, 0"},
    {{"f32[3] 5, -inf, 5"}, "log_softmax(%0) axis=0", "f32[3] -" LN2 ", -inf, -" LN2},
};

/* Scores of 0 and ln 2 weigh the values 3 and 6 as one to two. */
#define QKV "f32[1, 1, 2, 1] 2, 2", "f32[1, 1, 2, 1] 0, " LN2, "f32[1, 1, 2, 1] 3, 6"

static const Case layers[] = {
    {{MATRIX, "f32[3, 2] 1, 0, 0, 1, -1, 2"}, "matmul(%0, %1)", "f32[2, 2] -2, 8, -2, 17"},
    {{"f32[1, 0] ", "f32[0, 2] "}, "matmul(%0, %1)", "f32[1, 2] 0, 0"},
    {{ROW, "f32[1, 1, 2] 10, 1", "f32[1] 0.5"},
     "conv(%0, %1, %2) stride=[2] dilation=[2] before=[1] after=[1]",
     "f32[1, 1, 3] 2.5, 24.5, 40.5"},
    {{"i32[1, 2, 2, 2] 1, 2, 3, 4, 5, 6, 7, 8", "i32[2, 1, 2, 1] 1, 10, 1, -1"},
     "conv(%0, %1) groups=2",
     "i32[1, 2, 1, 2] 31, 42, -2, -2"},
    {{"f32[1, 1, 2] 1, 10", "f32[1, 1, 3] 1, 2, 3"},
     "conv_transpose(%0, %1) stride=[2] before=[1] after=[-1]",
     "f32[1, 1, 5] 2, 13, 20, 30, 0"},
    {{"f32[1, 2, 1] 1, 10", "f32[2, 2, 1] 1, 2, 3, 4"},
     "conv_transpose(%0, %1) groups=2",
     "f32[1, 4, 1] 1, 2, 30, 40"},
    {{"f32[1, 1, 5] -1, nan, -3, -4, -5"},
     "max_pool(%0) size=[2] stride=[2] ceil_mode=true",
     "f32[1, 1, 3] nan, -3, -5"},
    {{ROW}, "avg_pool(%0) size=[3] stride=[3] before=[1] after=[1]", "f32[1, 1, 2] 1.5, 4"},
    {{ROW},
     "avg_pool(%0) size=[4] stride=[2] before=[1] after=[1] ceil_mode=true counts_padding=true",
     "f32[1, 1, 3] 1.5, 3.5, 3"},
    {{ROW}, "avg_pool(%0) size=[5] divisor=2", "f32[1, 1, 1] 7.5"},
    {{"f32[1, 2] 5, 5", "f32[2] 2, 3", "f32[2] 1, 0", "f32[2] 1, 2", "f32[2] 3, 8"},
     "batch_norm(%0, %1, %2, %3, %4) epsilon=1",
     "f32[1, 2] 5, 3"},
    {{QKV}, "attention(%0, %1, %2) scale=0.5", "f32[1, 1, 2, 1] 5, 5"},
    {{QKV}, "attention(%0, %1, %2) scale=0.5 causal=true", "f32[1, 1, 2, 1] 3, 5"},
    {{QKV, "bool[1, 1, 2, 2] 0, 1, 0, 0"},
     "attention(%0, %1, %2, %3) scale=0.5 zero_empty=true",
     "f32[1, 1, 2, 1] 6, 0"},
    {{QKV, "f32[1, 1, 2, 2] -1e38, -1e38, -inf, -inf"},
     "attention(%0, %1, %2, %3) scale=0.5",
     "f32[1, 1, 2, 1] 4.5, nan"},
    {{"f32[1, 4, 1, 1] 0, 0, 0, 0", "f32[1, 2, 1, 1] 0, 0", "f32[1, 2, 1, 1] 7, 8"},
     "attention(%0, %1, %2) scale=1",
     "f32[1, 4, 1, 1] 7, 7, 8, 8"},
    {{"f32[3, 1, 1] -99, 2, 3", "f32[1, 1] 1", "f32[1, 1] 1", "f32[1, 1] 2", "f32[1] 1"},
     "rnn(%0, %1, _, %2, %3, %4, _, _) cell=relu reverse=true",
     "f32[3, 1, 1] 0, 15, 6"},
    /* The gates are 1/2, 2/3, tanh(ln 2) = 0.6 and 1/3, so c = 0.7, and h = 6 tanh(c) / 3. */
    {{"f32[1, 1, 1] 0.69314718", "f32[1, 1] 0", "f32[1, 1] 0.6", "f32[4, 1] 0, 1, 1, -1",
      "f32[1, 1] 6"},
     "rnn(%0, %1, %2, %3, %3, _, _, %4) cell=lstm",
     "f32[1, 1, 2] 1.2087356, 0.7"},
    /* r = 1/2 halves the recurrent part, so n = 0.6; z = 2/3. */
    {{"f32[1, 1, 1] " LN2, "f32[1, 1] " LN2, "f32[3, 1] 0, 1, 0", "f32[3, 1] 0, 0, 2"},
     "rnn(%0, %1, _, %2, %3, _, _, _) cell=gru",
     "f32[1, 1, 1] 0.6620981"},
};

static const Case errors[] = {
    {{"i8[] 1", "i8[] 0"}, "fmod(%0, %1) in \"ratio\"", "layer 'ratio': integer division by zero"},
    {{MATRIX, "i64[1] -1"}, "gather(%0, %1)", "index -1 is out of range"},
    {{MATRIX, "i64[1] 2"}, "gather(%0, %1) wraps=true in \"table\"", "layer 'table': index 2"},
    {{"i8[1] 1", "i64[1] -2"}, "scatter(%0, %0, %1) wraps=true", "index -2 is out of range"},
};

static void add_weight(Text *text, int number, const char *operand) {
    const char *end = strchr(operand, ']') + 1;
    text_add(text, "%%%d = weight \"w\" %.*s values=[%s]\n", number, (int)(end - operand), operand,
             end);
}

static Graph *graph_of_case(Arena *arena, const Case *example) {
    Text text = text_start(arena);
    for (int i = 0; example->operands[i]; i++)
        add_weight(&text, i, example->operands[i]);
    text_add(&text, "%%y = %s\n", example->operation);
    return graph_of_text(arena, text.chars);
}

static void check_cases(Arena *arena, const Case *cases, int count) {
    for (const Case *example = cases; example < cases + count; example++) {
        Text text = text_start(arena);
        add_weight(&text, 0, example->result);
        Tensor expected =
            weight_read(arena, graph_of_text(arena, text.chars)->nodes.items[0]->at->weight);
        const Tensor *actual = interpreted(arena, graph_of_case(arena, example), NULL);
        assert_string_equal(tensor_describe(arena, actual), tensor_describe(arena, &expected));
        for (int64_t i = 0; i < tensor_count(actual); i++)
            if (!is_close(tensor_get(actual, i), tensor_get(&expected, i), 2e-7))
                fail_msg("%s: element %d is %.9g in %s", example->operation, (int)i,
                         tensor_get(actual, i), example->result);
    }
}

TEST(elementwise_operators) {
    check_cases(arena, elementwise, COUNT_OF(elementwise));
}

TEST(operators_that_move_elements) {
    check_cases(arena, movement, COUNT_OF(movement));
}

TEST(operators_on_rows) {
    check_cases(arena, rows, COUNT_OF(rows));
}

TEST(whole_layers) {
    check_cases(arena, layers, COUNT_OF(layers));
}

static void run(void *argument) {
    const Graph *graph = argument;
    interpreted(graph->arena, graph, NULL);
}

TEST(bad_values_are_errors) {
    for (int i = 0; i < COUNT_OF(errors); i++)
        assert_fails(run, graph_of_case(arena, &errors[i]), ERROR_INVALID, errors[i].result);
}

TEST(every_elementwise_row_has_a_meaning) {
    for (int op = 0; op < OP_COUNT; op++) {
        DType dtype = op_info[op].class == CLASS_BITWISE ? I32 : F32;
        Scalar one = scalar_convert((Scalar){.integer = 1}, I64, dtype), value;
        assert_true(!is_elementwise((Op)op) ||
                    evaluate_element((Op)op, dtype, dtype, (Scalar[]){one, one, one}, &value));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(elementwise_operators),
        cmocka_unit_test(operators_that_move_elements),
        cmocka_unit_test(operators_on_rows),
        cmocka_unit_test(whole_layers),
        cmocka_unit_test(bad_values_are_errors),
        cmocka_unit_test(every_elementwise_row_has_a_meaning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
