#include "support/packed_layers.h"

#include "graph/build.h"
#include "graph/quantize.h"
#include "support/draft.h"
#include "support/graphs.h"

Node *weight_between(Graph *graph, DType dtype, Shape shape, double low, double high) {
    int64_t extents[MAX_RANK];
    for (int i = 0; i < shape.rank; i++)
        extents[i] = shape.dim[i].constant;
    Tensor tensor = tensor_create(graph->arena, dtype, shape.rank, extents);
    uint64_t seed = (uint64_t)graph->nodes.count;
    for (int64_t i = 0; i < tensor_count(&tensor); i++)
        tensor_set(&tensor, i, low + (high - low) * (random_real(&seed) + 1) / 2);
    return op_weight(graph, weight_of_tensor(graph->arena, "w", &tensor));
}

Node *grouped(Node *codes, Node *scales, int bits, Shape shape) {
    Quantization q = {
        widened(scales),      op_integer(codes->graph, I32, 0), 0, I8, -(1 << (bits - 1)),
        (1 << (bits - 1)) - 1};
    return op_reshape(op_dequantize(codes, &q, F32), shape);
}

Node *random_weight(Graph *graph, int64_t rows, int64_t depth, int64_t group, int bits,
                    DType scales) {
    Expr groups = fixed(rows * depth / group);
    double most = (1 << (bits - 1)) - 0.01;
    return grouped(weight_between(graph, I8, SHAPE(groups, fixed(group)), -most - 1, most),
                   weight_between(graph, scales, SHAPE(groups), -0.1, 0.1), bits,
                   SHAPE(fixed(rows), fixed(depth)));
}

Node *add_input(Graph *graph, const char *name, DType dtype, Shape shape) {
    return graph_add_input(graph, name, (Type){dtype, 0, shape});
}

Node *input_of_kind(Graph *graph, InputKind kind, Expr rows, int64_t depth, int64_t group) {
    Shape shape = SHAPE(rows, fixed(depth));
    if (kind == FLOATS)
        return add_input(graph, "x", F32, shape);
    DType dtype = kind >= UNSIGNED_BY_ROW ? U8 : I8;
    Node *codes = add_input(graph, "special codes", dtype, shape);
    Quantization q = {op_real(graph, F32, 0.25),
                      op_integer(graph, I32, kind == BY_GROUP ? 0 : 3),
                      0,
                      dtype,
                      scalar_lowest(dtype).integer,
                      scalar_highest(dtype).integer};
    if (kind == BY_GROUP)
        codes = op_reshape(codes, SHAPE(expr_times(rows, depth / group), fixed(group)));
    if (kind != BY_TENSOR)
        q.scale = add_input(graph, "scales", F32, SHAPE(extent_of(codes, 0)));
    if (kind == BY_ROW)
        q.zero_point = add_input(graph, "zero points", I32, SHAPE(rows));
    return op_reshape(op_dequantize(codes, &q, F32), shape);
}

Node *linear(Node *x, Node *w) {
    return op_matmul(x, op_transpose(w, 0, 1));
}

Graph *random_packed_layers(Arena *arena, uint64_t seed) {
    static const int64_t groups[] = {32, 32, 8, 16, 24, 64};
    uint64_t random = seed;
    Graph *graph = graph_create(arena);
    InputKind kind = (InputKind)(seed % INPUT_KINDS);
    int64_t group = groups[random_int(&random, 0, COUNT_OF(groups) - 1)];
    int64_t depth = group * random_int(&random, 1, 3), outputs = random_int(&random, 1, 40);
    if (random_int(&random, 0, 3) == 0 && kind != BY_GROUP) /* a scale for each channel */
        group = depth = random_int(&random, 2, 70);
    Expr rows = random_int(&random, 0, 1) ? graph_add_symbol(graph, 0, 40, 9)
                                          : fixed(random_int(&random, 1, 11));
    Node *x = input_of_kind(graph, kind, rows, depth, group % 16 ? 8 : 16), *w = NULL;
    for (int64_t layers = random_int(&random, 1, 3); layers > 0; layers--, outputs += 3) {
        int bits = random_int(&random, 0, 2) ? 4 : 8;
        w = random_weight(graph, outputs, depth, group, bits, (DType[]){F16, BF16, F32}[seed % 3]);
        graph_add_output(graph, "y", op_unary(OP_relu, linear(x, w)));
    }
    if (random_int(&random, 0, 1)) {
        Node *tokens =
            add_input(graph, string_format(arena, "below %d", (int)outputs - 3), I64, SHAPE(rows));
        graph_add_output(graph, "rows", op_take(w, 0, tokens, false));
    }
    return graph;
}

/* One that a GPU's tiles can take, with a bias and a residual. The three sizes are bounds. */
static Node *tiled_layer(GraphDraft *draft, int tokens, int deepest, int widest) {
    Graph *graph = draft->graph;
    /* Half have the sizes that models do, which allow the widest loads. */
    bool is_aligned = one_in(draft, 2);
    int group = one_in(draft, 4) ? 64 : 32, unit = is_aligned ? 128 : group;
    int64_t depth = (int64_t)unit * (1 + draw(draft, deepest / unit));
    int64_t outputs = is_aligned ? 16 * (1 + draw(draft, widest / 16)) : 1 + draw(draft, widest);
    int64_t example = 1 + draw(draft, one_in(draft, 3) ? 4 : tokens);
    Expr rows = one_in(draft, 3) ? graph_add_symbol(graph, 1, tokens, example) : fixed(example);
    InputKind kind = one_in(draft, 3) ? BY_ROW : BY_GROUP;
    Node *x = input_of_kind(graph, kind, rows, depth, one_in(draft, 4) ? group : 32);
    int bits = one_in(draft, 4) ? 8 : 4;
    DType scales = (DType[]){F16, F16, BF16, F32}[draw(draft, 4)];
    Node *w = random_weight(graph, outputs, depth,
                            one_in(draft, kind == BY_ROW ? 2 : 5) ? depth : group, bits, scales);
    Node *y = op_add(linear(x, w), weight_between(graph, F32, SHAPE(fixed(outputs)), -1, 1));
    return op_add(y, add_input(graph, "residual", F32, y->type.shape));
}

Node *make_packed_layer(GraphDraft *draft) {
    return tiled_layer(draft, 40, 384, 80);
}

Node *make_packed_prompt(GraphDraft *draft) {
    return tiled_layer(draft, 160, 1024, 320);
}

Node *make_packed_token(GraphDraft *draft) {
    return tiled_layer(draft, 4, 16384, 128);
}
