#include "lower/int8/coded.h"

#include "graph/quantize.h"

static bool is_per_tensor_node(const Node *dequantize) {
    Quantization q = quantization_of(dequantize, dequantize->inputs);
    return is_per_tensor(&q);
}

/* x is any reshape of a dequantized tensor, and stands for rows of `depth`. */
static CodedMatrix along_rows(const Node *x, Expr depth) {
    while (x->op == OP_reshape)
        x = x->inputs[0];
    if (x->op != OP_dequantize || !expr_is_fixed(depth) || !depth.constant)
        return (CodedMatrix){0};
    if (is_per_tensor_node(x))
        return (CodedMatrix){x, depth.constant, .group = depth.constant};
    int axis = (int)x->at->codes.axis;
    Shape before = shape_part(&x->type.shape, 0, axis);
    Expr group = shape_count_after(&x->type.shape, axis);
    if (!expr_is(shape_count(&before), 1) || !expr_is_fixed(group) || group.constant < 2 ||
        depth.constant % group.constant)
        return (CodedMatrix){0};
    return (CodedMatrix){x, depth.constant, .group = group.constant};
}

CodedMatrix coded_table(const Node *table) {
    bool is_matrix = rank_of(table) == 2 && expr_is_fixed(extent_of(table, 0));
    return is_matrix ? along_rows(table, extent_of(table, 1)) : (CodedMatrix){0};
}

CodedMatrix coded_input(const Node *matmul) {
    return along_rows(matmul->inputs[0], extent_of(matmul->inputs[0], -1));
}

CodedMatrix coded_weight(const Node *matmul) {
    const Node *w = matmul->inputs[1];
    Expr depth = extent_of(w, -2), columns = extent_of(w, -1);
    w = w->op == OP_broadcast ? w->inputs[0] : w;
    w = w->op == OP_reshape && rank_of(w) > 2 ? w->inputs[0] : w;
    if (rank_of(w) != 2 || !expr_same(extent_of(w, 0), depth) ||
        !expr_same(extent_of(w, 1), columns) || !expr_is_fixed(depth) || !expr_is_fixed(columns))
        return (CodedMatrix){0};
    bool is_swapped = false;
    for (; w->op == OP_permute; w = w->inputs[0])
        is_swapped ^= w->at->order[0] == 1;
    if (is_swapped)
        return coded_table(w);
    if (w->op != OP_dequantize || !(is_per_tensor_node(w) || w->at->codes.axis == 1))
        return (CodedMatrix){0};
    return (CodedMatrix){w, depth.constant, depth.constant, true};
}

int coded_bits(const CodedMatrix *matrix) {
    const Attributes *at = matrix->dequantize->at;
    return at->codes.least >= -8 && at->codes.most <= 7 ? 4 : 8;
}
