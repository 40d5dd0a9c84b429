/* Constructors of leaves, elementwise operators, reductions and matmul. */
#include "graph/build.h"

#include "graph/interpret.h"

Node *op_make_from(Op op, const Attributes *attributes, int input_count, Node *const *inputs) {
    ensure(input_count > 0 && inputs[0]);
    return graph_make(inputs[0]->graph, op, input_count, inputs, attributes);
}

Node *op_weight(Graph *graph, const Weight *weight) {
    return graph_make(graph, OP_weight, 0, NULL, &(Attributes){.weight = weight});
}

Node *op_constant(Graph *graph, DType dtype, Scalar value) {
    return graph_make(graph, OP_constant, 0, NULL,
                      &(Attributes){.constant = {dtype, scalar_convert(value, dtype, dtype)}});
}

Node *op_real(Graph *graph, DType dtype, double value) {
    return op_constant(graph, dtype, scalar_convert((Scalar){.real = value}, F64, dtype));
}

Node *op_integer(Graph *graph, DType dtype, int64_t value) {
    return op_constant(graph, dtype, scalar_convert((Scalar){.integer = value}, I64, dtype));
}

Node *op_like(Node *x, double value) {
    return op_real(x->graph, dtype_of(x), value);
}

Node *op_extent(Graph *graph, Expr value) {
    if (expr_is_fixed(value))
        return op_integer(graph, I64, value.constant);
    return graph_make(graph, OP_extent, 0, NULL, &(Attributes){.extent = value});
}

Node *op_iota(Graph *graph, Expr count) {
    return graph_make(graph, OP_iota, 0, NULL, &(Attributes){.extent = count});
}

Node *op_position(Graph *graph, Shape shape, int axis) {
    ensure(axis >= 0 && axis < shape.rank);
    return op_broadcast(op_along(op_iota(graph, shape.dim[axis]), axis, shape.rank), shape);
}

bool node_is_constant(const Node *node, Scalar *value) {
    while (is_view(node->op))
        node = node->inputs[0];
    if (node->op == OP_constant)
        *value = node->at->constant.value;
    return node->op == OP_constant;
}

/* The constant that an elementwise node comes to, or else the node. */
static Node *fold(Node *node) {
    Scalar operands[3] = {0}, value;
    for (int i = 0; i < node->input_count; i++)
        if (!node_is_constant(node->inputs[i], &operands[i]))
            return node;
    DType dtype = dtype_of(node->inputs[node->input_count - 1]);
    if (!evaluate_element(node->op, dtype, dtype_of(node), operands, &value))
        return node;
    return op_broadcast(op_constant(node->graph, dtype_of(node), value), node->type.shape);
}

Node *op_cast(Node *x, DType dtype) {
    if (dtype_of(x) == dtype)
        return x;
    if (x->op == OP_cast && dtype_of(x->inputs[0]) == dtype && is_float(dtype) &&
        is_float(dtype_of(x)) && dtype_info[dtype_of(x)].bytes > dtype_info[dtype].bytes)
        return x->inputs[0]; /* there and back through a wider float rounds nothing */
    return fold(op_make(OP_cast, (Attributes){.cast = dtype}, x));
}

Node *widened(Node *x) {
    return x && is_half(dtype_of(x)) ? op_cast(x, F32) : x;
}

Node *op_round_to(Node *x, DType dtype) {
    return x && is_half(dtype) ? op_cast(op_cast(x, dtype), dtype_of(x)) : x;
}

Node *op_unary(Op op, Node *x) {
    return fold(graph_make(x->graph, op, 1, &x, NULL));
}

Node *op_detach(Node *x) {
    return is_float(dtype_of(x)) && x->op != OP_detach ? op_unary(OP_detach, x) : x;
}

Node *op_surrogate(Node *value, Node *stand_in) {
    if (!is_float(dtype_of(value)) || value == stand_in)
        return value;
    Node *both[] = {value, op_broadcast(stand_in, value->type.shape)};
    return graph_make(value->graph, OP_surrogate, 2, both, NULL);
}

static bool is_number(const Node *node, int number) {
    Scalar value;
    return node_is_constant(node, &value) &&
           (is_float(dtype_of(node)) ? value.real == number : value.integer == number);
}

Node *op_binary(Op op, Node *a, Node *b) {
    Shape shape = shape_broadcast(a->graph, &a->type.shape, &b->type.shape);
    Node *both[] = {op_broadcast(a, shape), op_broadcast(b, shape)};
    Node *node = graph_make(a->graph, op, 2, both, NULL);
    if ((op == OP_mul || op == OP_div) && is_number(b, 1))
        return both[0];
    if (op == OP_mul && is_number(a, 1))
        return both[1];
    /* Not for floats, where -0 + 0 is +0. */
    if ((op == OP_add || op == OP_sub) && !is_float(dtype_of(a)) && is_number(b, 0))
        return both[0];
    return fold(node);
}

Node *op_add(Node *a, Node *b) {
    return op_binary(OP_add, a, b);
}

Node *op_sub(Node *a, Node *b) {
    return op_binary(OP_sub, a, b);
}

Node *op_mul(Node *a, Node *b) {
    return op_binary(OP_mul, a, b);
}

Node *op_div(Node *a, Node *b) {
    return op_binary(OP_div, a, b);
}

Node *op_where(Node *condition, Node *a, Node *b) {
    Graph *graph = a->graph;
    Shape values = shape_broadcast(graph, &a->type.shape, &b->type.shape);
    Shape shape = shape_broadcast(graph, &condition->type.shape, &values);
    Node *all[] = {op_broadcast(condition, shape), op_broadcast(a, shape), op_broadcast(b, shape)};
    Node *node = graph_make(graph, OP_where, 3, all, NULL);
    Scalar known;
    return node_is_constant(condition, &known) ? all[known.integer ? 1 : 2] : node;
}

Node *op_clamp(Node *x, double low, double high) {
    return op_binary(OP_minimum, op_binary(OP_maximum, x, op_like(x, low)), op_like(x, high));
}

static Node *reduce(Op op, Node *x, Axes axes, bool to_first) {
    Node *node = op_make(op, ((Attributes){.axes = axes, .to_first = to_first}), x);
    return shape_same(&node->type.shape, &x->type.shape) ? graph_note_axes(x, x, axes, axes) : node;
}

Node *op_reduce(Op op, Node *x, Axes axes) {
    return reduce(op, x, axes, false);
}

Node *op_reduce_to_first(Op op, Node *x, Axes axes) {
    return reduce(op, x, axes, is_float(dtype_of(x)));
}

Node *op_scan(Node *x, int axis, Combine combine) {
    return op_make(OP_scan, ((Attributes){.scan = {axis, combine}}), x);
}

Node *op_on_axis(Op op, Node *x, int axis) {
    return op_make(op, (Attributes){.axis = axis}, x);
}

Node *op_matmul(Node *a, Node *b) {
    Node *both[] = {a, b};
    if (rank_of(a) >= 2 && rank_of(b) >= 2) {
        Shape left = shape_part(&a->type.shape, 0, rank_of(a) - 2);
        Shape right = shape_part(&b->type.shape, 0, rank_of(b) - 2);
        Shape batch = shape_broadcast(a->graph, &left, &right);
        for (int i = 0; i < 2; i++)
            both[i] = op_broadcast(
                both[i], shape_join(batch, SHAPE(extent_of(both[i], -2), extent_of(both[i], -1))));
    }
    return graph_make(a->graph, OP_matmul, 2, both, NULL);
}
