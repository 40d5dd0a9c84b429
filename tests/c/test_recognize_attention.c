/* Attention written out in the ways that models and decompositions write it. */
#include "support/graphs.h"

#include "graph/build.h"
#include "passes/passes.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* Each letter is one step between the two matmuls; see take_step. */
typedef struct {
    const char *steps;
    const char *obstacle; /* NULL if it must be fused */
} Case;

enum { HEADS = 6, DEPTH = 4 };

typedef struct {
    Graph *graph;
    Shape shape; /* of the scores */
    bool flat;   /* whether matmuls take three axes, as after decomposition */
} Writer;

static Node *add_input(Writer *writer, DType dtype, Shape shape) {
    return graph_add_input(writer->graph, "x", (Type){dtype, 0, shape});
}

static Node *merge_batch(Node *x) {
    return op_reshape(
        x, SHAPE(expr_mul(extent_of(x, 0), extent_of(x, 1)), extent_of(x, 2), extent_of(x, 3)));
}

static Node *multiply(const Writer *writer, Node *a, Node *b) {
    if (!writer->flat)
        return op_matmul(a, b);
    Shape shape = a->type.shape;
    shape.dim[3] = extent_of(b, 3);
    return op_reshape(op_matmul(merge_batch(a), merge_batch(b)), shape);
}

static Node *repeated_heads(Writer *writer, int64_t groups, int64_t depth) {
    Expr batch = writer->shape.dim[0], keys = writer->shape.dim[3];
    Node *x = add_input(writer, F32, SHAPE(batch, fixed(groups), fixed(1), keys, fixed(depth)));
    x = op_broadcast(x, SHAPE(batch, fixed(groups), fixed(HEADS / groups), keys, fixed(depth)));
    return op_reshape(x, SHAPE(batch, fixed(HEADS), keys, fixed(depth)));
}

/* True for about half the keys, and for every key of the first query. */
static Node *hidden_keys(Writer *writer) {
    Shape shape = SHAPE(writer->shape.dim[0], fixed(1), writer->shape.dim[2], writer->shape.dim[3]);
    Node *query = op_position(writer->graph, shape, 2);
    return op_binary(OP_bit_or, add_input(writer, BOOL, shape),
                     op_binary(OP_eq, query, op_like(query, 0)));
}

static Node *safe_softmax(Node *x) {
    Node *present = op_unary(OP_bit_not, op_binary(OP_eq, x, op_like(x, -INFINITY)));
    return op_where(op_unary(OP_bit_not, op_reduce(OP_max, present, AXIS(3))), op_like(x, 0),
                    op_on_axis(OP_softmax, x, 3));
}

/* As Swin adds a mask for each window. */
static Node *add_in_five_axes(Writer *writer, Node *x) {
    const Expr *dim = writer->shape.dim;
    Node *bias = add_input(writer, F32, SHAPE(fixed(2), fixed(1), dim[2], dim[3]));
    x = op_reshape(x, SHAPE(dim[0], fixed(2), fixed(HEADS / 2), dim[2], dim[3]));
    return op_reshape(op_add(x, bias), writer->shape);
}

static Node *take_step(Writer *writer, Node *x, char step) {
    Expr keys = writer->shape.dim[3];
    switch (step) {
    case '*': return op_mul(op_like(x, 0.25), x);
    case '/': return op_div(x, op_like(x, 3));
    case 'n': return op_mul(x, op_like(x, -2));
    case 'h': return op_mul(x, add_input(writer, F32, SHAPE(fixed(HEADS), fixed(1), fixed(1))));
    case 'k': return op_mul(x, add_input(writer, F32, SHAPE(keys)));
    case '+': return op_add(add_input(writer, F32, shape_part(&writer->shape, 1, 4)), x);
    case '-': return op_sub(x, add_input(writer, F32, SHAPE(keys)));
    case '5': return add_in_five_axes(writer, x);
    case 'a': return op_add(x, op_where(hidden_keys(writer), op_like(x, -FLT_MAX), op_like(x, 0)));
    case 'A': return op_add(x, op_where(hidden_keys(writer), op_like(x, -INFINITY), op_like(x, 0)));
    case 'f': return op_where(hidden_keys(writer), op_like(x, -FLT_MAX), x);
    case 'F': return op_where(hidden_keys(writer), op_like(x, -INFINITY), x);
    case 'w': return op_where(op_unary(OP_bit_not, hidden_keys(writer)), x, op_like(x, -1e9));
    case '0': return op_where(hidden_keys(writer), op_like(x, 0), x);
    case 's': return op_on_axis(OP_softmax, x, 3);
    case 'S': return safe_softmax(x);
    case 'q': return op_on_axis(OP_softmax, x, 2);
    case 't': return op_unary(OP_tanh, x);
    case 'c': return op_cast(op_cast(x, BF16), F32);
    default: graph_add_output(writer->graph, "also", x); return x;
    }
}

/* The variant's bits choose three axes, dynamic sizes, shared heads, and scales on q and k. */
static Graph *write_attention(Arena *arena, const char *steps, int variant) {
    Graph *graph = graph_create(arena);
    bool dynamic = variant & 2;
    Expr batch = dynamic ? graph_add_symbol(graph, 1, 9, 2) : fixed(2);
    Expr keys = dynamic ? graph_add_symbol(graph, 1, INT64_MAX, 5) : fixed(5);
    Writer writer = {graph, SHAPE(batch, fixed(HEADS), fixed(3), keys), variant & 1};
    Node *q = add_input(&writer, F32, SHAPE(batch, fixed(HEADS), fixed(3), fixed(DEPTH)));
    Node *k = op_transpose(repeated_heads(&writer, variant & 4 ? 2 : HEADS, DEPTH), 2, 3);
    Node *v = repeated_heads(&writer, variant & 4 ? 2 : HEADS, DEPTH + 1);
    Node *x = variant & 8
                  ? multiply(&writer, take_step(&writer, q, '/'), take_step(&writer, k, '*'))
                  : multiply(&writer, q, k);
    for (const char *step = steps; *step; step++)
        x = take_step(&writer, x, *step);
    graph->layer = "attention";
    graph_add_output(graph, "y", multiply(&writer, x, v));
    return graph;
}

static const Node *find_attention(const Graph *graph) {
    FOR_EACH (node, graph->nodes)
        if ((*node)->op == OP_attention)
            return *node;
    return NULL;
}

static void check(Arena *arena, const Case *example, int variant) {
    const Graph *before = write_attention(arena, example->steps, variant);
    const Graph *after = pass_recognize_attention(before);
    assert_same_results(arena, before, after, (int64_t[]){3, 7}, 1e-6);
    assert_same_results(arena, before, after, (int64_t[]){1, 1}, 1e-6);
    assert_int_equal(after->guards.count, 0);
    const Node *attention = find_attention(after);
    bool right = example->obstacle
                     ? !attention && after->notes.count == 1 &&
                           string_equal(after->notes.items[0].layer, "attention") &&
                           strstr(after->notes.items[0].text, example->obstacle)
                     : attention && !after->notes.count && !count_op(arena, after, OP_matmul) &&
                           expr_is(extent_of(attention->inputs[1], 1), variant & 4 ? 2 : HEADS);
    if (!right)
        fail_msg("steps %s, variant %d:\n%s", example->steps, variant, graph_text(arena, after));
}

TEST(attention_is_fused_or_explained) {
    static const Case cases[] = {
        {"s", NULL},
        {"*s", NULL},
        {"/+s", NULL},
        {"*as", NULL},
        {"*As", NULL},
        {"*AS", NULL},
        {"aS", NULL},
        {"+5as", NULL},
        {"-*+/s", NULL},
        {"nh+s", NULL},
        {"/fs", NULL},
        {"/fS", NULL},
        {"Fs", NULL},
        {"FFS", NULL},
        {"w/s", NULL},
        {"*o+s", "also used elsewhere"},
        {"so", "also used elsewhere"},
        {"AoS", "also used elsewhere"},
        {"*ts", "pass through tanh"},
        {"sc", "pass through cast"},
        {"s0", "pass through where"},
        {"s*", "pass through mul"},
        {"q", "one axis of keys"},
        {"ks", "differently for each key"},
        {"+hs", "after they are masked"},
        {"Fns", "after they are masked"},
        {"0s", "not a constant of -1e9 or less"},
        {"fFs", "different fills"},
        {"f+s", "both a filled and an added mask"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        for (int variant = 0; variant < 16; variant++)
            check(arena, &cases[i], variant);
}

TEST(two_matrices_are_one_head) {
    const Graph *before = graph_of_text(arena, "%x = input \"x\" f32[3, 4]\n"
                                               "%k = permute(%x) order=[1, 0]\n"
                                               "%scores = matmul(%x, %k)\n"
                                               "%weights = softmax(%scores) axis=1\n"
                                               "%y = matmul(%weights, %x)\n");
    const Graph *after = pass_recognize_attention(before);
    assert_same_results(arena, before, after, NULL, 1e-6);
    assert_int_equal(count_op(arena, after, OP_attention), 1);
}

TEST(a_gate_is_left_alone_without_a_note) {
    const Graph *before = graph_of_text(arena, "%x = input \"x\" f32[3, 4]\n"
                                               "%w = weight \"w\" f32[4, 3]\n"
                                               "%scores = matmul(%x, %w)\n"
                                               "%weights = softmax(%scores) axis=1\n"
                                               "%y = matmul(%weights, %x)\n");
    assert_string_equal(graph_text(arena, pass_recognize_attention(before)),
                        graph_text(arena, before));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_is_fused_or_explained),
        cmocka_unit_test(two_matrices_are_one_head),
        cmocka_unit_test(a_gate_is_left_alone_without_a_note),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
