/* The text form, the type rules, the constructors, the verifier and signatures. */
#include "support/graph_parse.h"
#include "support/graph_verify.h"
#include "support/graphs.h"

#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/signature.h"

#include <math.h>

static const char every_kind_of_line[] =
    "symbol s0 from 1 example 2\n"
    "symbol s1 from 0 to 64 example 8\n"
    "guard div(s1, 2) - 1 >= 0 in \"conv\"\n"
    "%0 = input \"x \\\"\\u001b\" f32[s0, 4, s1 + 1]\n"
    "%1 = weight \"w\" f32[6, 2, 3] strides=[1, 6, 12] offset=2 seed=5 range=[0.5, 2]\n"
    "%2 = conv(%0, %1) stride=[2] groups=2 : f32[s0, 6, div(s1, 2)] in \"conv\"\n"
    "%3 = pad(%2) before=[0, 0, s0] value=-inf : f32[s0, 6, s0 + div(s1, 2)]\n"
    "%4 = sum(%3) axes=[0, 2] : f32[1, 6, 1]\n"
    "%5 = weight \"count\" i64[2] role=buffer values=[-9223372036854775808, 7]\n"
    "%6 = slice(%5) axis=0 start=1 count=2 step=-1 : i64[2]\n"
    "%7 = constant() dtype=f16 value=-0 : f16[]\n"
    "output \"y\" %4\n"
    "output \"zero\" %7\n"
    "update %5 %6\n"
    "note \"50% off\" in \"conv\"\n";

TEST(text_prints_as_it_was_read) {
    Graph *graph = graph_of_text(arena, every_kind_of_line);
    assert_string_equal(graph_text(arena, graph), every_kind_of_line);
    assert_string_equal(graph_text(arena, graph_copy(arena, graph, NULL, NULL)),
                        every_kind_of_line);
    assert_string_equal(graph_text(arena, graph_rewrite(graph, NULL, NULL)), every_kind_of_line);
}

TEST(names_comments_and_types_are_optional) {
    assert_string_equal(graph_text(arena, graph_of_text(arena, "# A comment\n\n"
                                                               "%x = input \"x\" f32[2*3 - 1]\n"
                                                               "%unused = neg(%x)\n"
                                                               "  %y = abs( %x )  # more")),
                        "%0 = input \"x\" f32[5]\n%1 = abs(%0) : f32[5]\noutput \"y\" %1\n");
}

static void parse_damaged(void *argument) {
    const Text *text = argument;
    graph_text(text->arena, graph_parse(text->arena, text->chars));
}

TEST(damaged_text_is_parsed_or_refused) {
    static const char bytes[] = "0123456789-%\"[](),=s_ \n\\";
    for (uint64_t random = 1, round = 0; round < 3000; round++) {
        Text text = text_start(arena_create(arena));
        text_add(&text, "%s", every_kind_of_line);
        text.chars[random_int(&random, 0, (int64_t)text.length - 1)] =
            bytes[random_int(&random, 0, COUNT_OF(bytes) - 1)];
        Error error;
        if (!attempt(parse_damaged, &text, &error) &&
            (error.kind != ERROR_INVALID || !string_starts_with(error.message, "line ")))
            fail_msg("%s\n%s", error.message, text.chars);
        arena_free(text.arena);
    }
}

TEST(what_does_not_fit_is_refused) {
    static const char *const cases[][2] = {
        {"%y = frob(%x)", "line 5: expected an operator before 'frob(%x)'"},
        {"%y = neg(%z)", "%z is not defined"},
        {"%x = neg(%x)", "%x is defined twice"},
        {"%y = neg(%x) : f32[2]", "the result is float32[2, 3], not float32[2]"},
        {"%y = softmax(%x)", "expected 'axis='"},
        {"%y = iota() extent=s0", "symbol s0 is not declared"},
        {"%y = constant() dtype=i8 value=128", "128 does not fit in i8"},
        {"%y = weight \"w\" f32[2] values=[1]", "has 1 values and needs 2"},
        {"%y = add(%x)", "the number of inputs is wrong"},
        {"%y = add(%x, _)", "an input is missing"},
        {"%y = add(%x, %i)", "add of float32[2, 3], int64[2, 3]: the dtypes differ"},
        {"%y = add(%x, %image)", "the shapes differ"},
        {"%y = exp(%i)", "it takes only floats"},
        {"%y = bit_not(%x)", "it takes no floats"},
        {"%y = where(%x, %x, %x)", "the condition must be bool"},
        {"%y = reshape(%x) shape=[7]", "its elements do not fill [7]"},
        {"%y = reshape(%x) shape=[-2, -3]", "an extent is negative"},
        {"%y = broadcast(%x) shape=[4, 3]", "it cannot become [4, 3]"},
        {"%y = permute(%x) order=[1, 1]", "an axis is repeated"},
        {"%y = slice(%x) axis=1 start=1 count=2 step=2", "it reaches outside the axis"},
        {"%y = slice(%x) axis=1 count=2 step=-1", "it reaches outside the axis"},
        {"%y = unfold(%x) axis=1 size=2 dilation=3", "the window is larger than the axis"},
        {"%y = pad(%x) before=[0, -1]", "the padding is negative"},
        {"%y = concat(%x, %image) axis=0", "the ranks differ"},
        {"%y = gather(%x, %x)", "indices must be int64"},
        {"%y = scatter(%x, %x, %i)", "the updates do not match the indices"},
        {"%y = sum(%x) axes=[2]", "there is no such axis"},
        {"%y = matmul(%x, %x)", "the shapes do not match"},
        {"%y = conv(%image, %kernel) groups=2", "channels do not match the weight"},
        {"%y = conv(%image, %kernel) dilation=[3]", "the window is larger than the padded input"},
        {"%y = max_pool(%image) size=[2] stride=[0]", "a stride or dilation is out of range"},
        {"%y = attention(%x, %x, %x) scale=1", "it needs four axes"},
        {"%y = input \"y\" f32[4294967296, 4294967296]", "does not fit in 64 bits"},
        {"update %kernel %x", "buffer 'k' is float32[2, 2, 3], and float32[2, 3] is written"},
        {"symbol s0 from 2 to 5 example 6", "the example 6 and the range 2 to 5"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_text_fails(arena,
                          string_format(arena,
                                        "%%x = input \"x\" f32[2, 3]\n"
                                        "%%i = input \"i\" i64[2, 3]\n"
                                        "%%image = input \"image\" f32[1, 2, 5]\n"
                                        "%%kernel = weight \"k\" f32[2, 2, 3]\n%s",
                                        cases[i][0]),
                          cases[i][1]);
}

TEST(constructors_skip_only_what_changes_nothing) {
    Graph *graph = graph_create(arena);
    Node *x = graph_add_input(graph, "x", (Type){F32, 0, SHAPE(fixed(2), fixed(3))});
    Node *i = op_cast(x, I32), *negative = op_unary(OP_neg, x);
    assert_ptr_equal(op_unary(OP_neg, x), negative);
    assert_ptr_equal(op_mul(op_like(x, 1), x), x);
    assert_ptr_equal(op_add(i, op_like(i, 0)), i);
    assert_ptr_equal(op_cast(op_cast(x, F64), F32), x);
    assert_ptr_equal(op_transpose(op_transpose(x, 0, 1), 0, 1), x);
    assert_ptr_equal(op_squeeze(op_unsqueeze(x, 1), 1), x);
    assert_ptr_equal(op_slice(op_concat(2, (Node *[]){x, negative}, 1), 1, fixed(3), fixed(3), 1),
                     negative);
    assert_ptr_not_equal(op_add(x, op_like(x, 0)), x);
    assert_int_equal(op_mul(x, op_like(x, 0))->op, OP_mul);
    assert_ptr_not_equal(op_cast(op_cast(x, BF16), F32), x);
    assert_ptr_not_equal(op_like(x, 0), op_like(x, -0.0));
    Attributes dropout = {.dropout = {true, 0.5, 0}};
    assert_ptr_not_equal(op_make(OP_dropout, dropout, x), op_make(OP_dropout, dropout, x));
    Scalar value;
    assert_true(node_is_constant(op_div(op_like(x, -1), op_like(x, 0)), &value));
    assert_true(value.real == -INFINITY);
    assert_false(node_is_constant(op_div(op_like(i, 1), op_like(i, 0)), &value));
}

static void verify(void *argument) {
    const Graph *graph = argument;
    graph_verify(graph->arena, graph);
}

TEST(the_verifier_finds_broken_graphs) {
    static const char *const faults[] = {
        "its type does not follow",     "an input does not come before it", "out of place",
        "an output is not one of its",  "no input's shape determines",      "breaks a guard",
        "not among the graph's inputs", "not in the graph's own symbols"};
    const Graph *other = graph_of_text(arena, every_kind_of_line);
    for (int i = 0; i < COUNT_OF(faults); i++) {
        Graph *graph = graph_of_text(arena, every_kind_of_line);
        Node **nodes = graph->nodes.items;
        switch (i) {
        case 0: nodes[4]->type.dtype = F64; break;
        case 1: nodes[3]->inputs[0] = nodes[4]; break;
        case 2: nodes[3]->id = 2; break;
        case 3: graph->outputs.items[0].node = other->nodes.items[4]; break;
        case 4: graph_add_symbol(graph, 0, 9, 1); break;
        case 5: graph->guards.items[0].exact = true; break;
        case 6: graph->inputs.count = 0; break;
        default: nodes[3]->at = other->nodes.items[3]->at;
        }
        assert_fails(verify, graph, ERROR_INTERNAL, faults[i]);
    }
}

typedef struct {
    const Graph *graph;
    int count;
    Tensor inputs[2];
    int64_t sizes[2];
} Call;

static void match(void *argument) {
    Call *call = argument;
    signature_match(call->graph->arena, call->graph, call->count, call->inputs, call->sizes);
}

static void specialize(void *argument) {
    Call *call = argument;
    graph_copy(call->graph->arena, call->graph, call->sizes, NULL);
}

TEST(signatures_solve_symbols_and_explain_mismatches) {
    const Graph *graph = graph_of_text(arena, "symbol s0 from 1 to 8 example 2\n"
                                              "symbol s1 from 0 example 4\n"
                                              "guard mod(s1, 2) == 0 in \"pairs\"\n"
                                              "%x = input \"x\" f32[s0, 2*s1 + 1]\n"
                                              "%m = input \"m\" bool[s0]\n");
    const Call good = {graph, 2, {{F32, 2, {5, 13}, NULL}, {BOOL, 1, {5}, NULL}}, {0}};
    Call call = good;
    match(&call);
    assert_int_equal(call.sizes[0], 5);
    assert_int_equal(call.sizes[1], 6);
    assert_string_equal(graph_text(arena, graph_copy(arena, graph, call.sizes, NULL)),
                        "%0 = input \"x\" f32[5, 13]\n%1 = input \"m\" bool[5]\noutput \"y\" %1\n");
    call.sizes[1] = 3;
    assert_fails(specialize, &call, ERROR_INVALID, "layer 'pairs': it does not allow these sizes");

    static const char *const faults[] = {
        "1 input was given, but the model takes 2: 'x' float32[s0, 2*s1 + 1], 'm' bool[s0]",
        "but is float64[5, 13]",
        "input 'x' must be float32[s0, 2*s1 + 1] with s0 from 1 to 8 and s1 at least 0, but is",
        "but is float32[5, 12]",
        "input 'm' must be bool[s0] with s0 = 5 (from dimension 0 of input 'x'), but is bool[4]",
        "layer 'pairs': the input sizes must satisfy mod(s1, 2) == 0, but s1 = 5"};
    for (int i = 0; i < COUNT_OF(faults); i++) {
        call = good;
        switch (i) {
        case 0: call.count = 1; break;
        case 1: call.inputs[0].dtype = F64; break;
        case 2: call.inputs[0].shape[0] = 9; break;
        case 3: call.inputs[0].shape[1] = 12; break;
        case 4: call.inputs[1].shape[0] = 4; break;
        default: call.inputs[0].shape[1] = 11;
        }
        assert_fails(match, &call, ERROR_INVALID, faults[i]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_prints_as_it_was_read),
        cmocka_unit_test(names_comments_and_types_are_optional),
        cmocka_unit_test(damaged_text_is_parsed_or_refused),
        cmocka_unit_test(what_does_not_fit_is_refused),
        cmocka_unit_test(constructors_skip_only_what_changes_nothing),
        cmocka_unit_test(the_verifier_finds_broken_graphs),
        cmocka_unit_test(signatures_solve_symbols_and_explain_mismatches),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
