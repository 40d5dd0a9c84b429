#include "graph/blocks.h"

#include "graph/build.h"

static Node *parameter_as(Node *values, DType dtype, Shape shape) {
    return op_reshape(op_cast(values, dtype), shape);
}

static void fit_parameters(Quantization *q, Shape shape) {
    Graph *graph = q->scale->graph;
    Scalar zero = {0};
    q->scale = parameter_as(q->scale, dtype_of(q->scale) == F64 ? F64 : F32, shape);
    q->zero_point = !q->zero_point || node_is_constant(op_cast(q->zero_point, I32), &zero)
                        ? op_constant(graph, I32, zero)
                        : parameter_as(q->zero_point, I32, shape);
}

static Node *convert(Op op, Node *x, const Quantization *q, DType real) {
    return op == OP_quantize ? op_quantize(x, q) : op_dequantize(x, q, real);
}

static Node *convert_blocks(Op op, Node *x, Axes within, Quantization q, DType real) {
    int order[MAX_RANK] = {0}, back[MAX_RANK] = {0}, outer = 0;
    Expr count = fixed(1), size = fixed(1);
    for (int axis = 0; axis < rank_of(x); axis++) {
        if (within & AXIS(axis))
            continue;
        order[outer++] = axis;
        count = expr_mul(count, extent_of(x, axis));
    }
    fit_parameters(&q, outer ? SHAPE(count) : (Shape){0});
    q.axis = outer == 1 ? order[0] : 0;
    if (outer < 2)
        return convert(op, x, &q, real);

    for (int axis = 0, next = outer; axis < rank_of(x); axis++) {
        if (!(within & AXIS(axis)))
            continue;
        order[next++] = axis;
        size = expr_mul(size, extent_of(x, axis));
    }
    for (int axis = 0; axis < rank_of(x); axis++)
        back[order[axis]] = axis;
    x = op_permute(x, order);
    Node *rows = convert(op, op_reshape(x, SHAPE(count, size)), &q, real);
    return op_permute(op_reshape(rows, x->type.shape), back);
}

Node *quantize_blocks(Node *x, Axes within, Quantization q) {
    return convert_blocks(OP_quantize, x, within, q, dtype_of(x));
}

Node *dequantize_blocks(Node *codes, Axes within, Quantization q, DType real) {
    return convert_blocks(OP_dequantize, codes, within, q, real);
}

Node *round_to_codes(Node *steps, Quantization q) {
    steps = widened(steps);
    q.scale = op_like(steps, 1);
    q.zero_point = op_integer(steps->graph, I32, 0);
    return op_quantize(steps, &q);
}
