/* Gradients of reductions, scans, softmax and norms. */
#include "autograd/rules.h"

#include "graph/exchange.h"
#include "graph/norms.h"

static Node *per_element(Node *total, const Node *x, Axes axes) {
    return op_div(total, op_cast(op_extent(x->graph, count_along_axes(x, axes)), dtype_of(total)));
}

/* The first true element along the axes, in row-major order. */
static Node *first_of(Node *mask, Axes axes) {
    Graph *graph = mask->graph;
    DType dtype = expr_high(count_along_axes(mask, axes)) < INT32_MAX ? I32 : I64;
    Shape shape = mask->type.shape;
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dim[axis] = axes & AXIS(axis) ? shape.dim[axis] : fixed(1);
    Node *place = op_reshape(op_cast(op_iota(graph, shape_count(&shape)), dtype), shape);
    Node *never = op_constant(graph, dtype, scalar_highest(dtype));
    return op_binary(OP_eq, place, op_reduce(OP_min, op_where(mask, place, never), axes));
}

static Node *reduction_gradient(const Backward *step) {
    Node *x = step->in[0], *g = step->gradient;
    Axes axes = step->at->axes;
    if (step->node->op == OP_sum || step->node->op == OP_mean)
        return op_broadcast(step->node->op == OP_sum ? g : per_element(g, x, axes), x->type.shape);
    if (step->node->op == OP_product) { /* of the other factors, found without dividing by a zero */
        Node *vanishes = compare_with(OP_eq, x, 0), *zero = op_cast(vanishes, dtype_of(x));
        Node *factor = op_where(vanishes, op_like(x, 1), x);
        return only_where(op_binary(OP_eq, op_reduce(OP_sum, zero, axes), zero),
                          op_div(op_mul(g, op_reduce(OP_product, factor, axes)), factor));
    }
    Node *won = op_binary(OP_bit_or, op_binary(OP_eq, x, step->node), op_binary(OP_ne, x, x));
    if (step->at->to_first)
        return only_where(first_of(won, axes), g);
    return only_where(won, op_div(g, op_reduce(OP_sum, op_cast(won, dtype_of(x)), axes)));
}

static Node *sums_from_end(Node *x, int axis) {
    return op_flip(op_scan(op_flip(x, axis), axis, COMBINE_ADD), axis);
}

/* Nothing after a row's first zero has a slope, and that zero's own is found with 1 in its place.
 */
static Node *running_product_gradient(Node *x, Node *y, Node *g, int axis) {
    Node *vanishes = compare_with(OP_eq, x, 0),
         *zeros = op_scan(op_cast(vanishes, I32), axis, COMBINE_ADD);
    Node *first = op_binary(OP_bit_and, vanishes, compare_with(OP_eq, zeros, 1));
    Node *without = op_scan(op_where(first, op_like(x, 1), x), axis, COMBINE_MUL);
    Node *before =
        only_where(compare_with(OP_eq, zeros, 0), op_div(sums_from_end(op_mul(g, y), axis), x));
    return op_where(first, sums_from_end(op_mul(g, without), axis), before);
}

/* Each result's gradient goes to the latest element that equals it. */
static Node *running_extreme_gradient(Node *x, Node *y, Node *g, int axis) {
    Node *places[MAX_RANK];
    for (int i = 0; i < rank_of(x); i++)
        places[i] = op_position(x->graph, x->type.shape, i);
    places[axis] = op_scan(only_where(op_binary(OP_eq, x, y), places[axis]), axis, COMBINE_MAX);
    return op_scatter(zeros_like(x), g, rank_of(x), places, false, COMBINE_ADD);
}

static Node *scan_gradient(const Backward *step) {
    int axis = (int)step->at->scan.axis;
    switch (step->at->scan.combine) {
    case COMBINE_ADD: return sums_from_end(step->gradient, axis);
    case COMBINE_MUL:
        return running_product_gradient(step->in[0], step->node, step->gradient, axis);
    default: return running_extreme_gradient(step->in[0], step->node, step->gradient, axis);
    }
}

static Node *softmax_gradient(const Backward *step) {
    Node *y = step->node, *g = step->gradient;
    Axes axes = AXIS(step->at->axis);
    if (y->op == OP_softmax) /* a row of NaN that the loss survives was masked out whole */
        return only_where(op_binary(OP_eq, y, y),
                          op_mul(op_sub(g, op_reduce(OP_sum, op_mul(g, y), axes)), y));
    Node *total = op_reduce(OP_sum, g, axes);
    return op_sub(g, op_mul(op_unary(OP_exp, y), total));
}

/* A batch norm's two sums serve its input's gradient and are its parameters' gradients too. */
static void norm_rule(const Backward *step) {
    Norm norm = norm_of(step->node, step->in);
    Node *x = step->in[0], *g = op_cast(step->gradient, dtype_of(norm.centered));
    Node *total = op_reduce(OP_sum, g, norm.axes);
    Node *aligned = op_mul(op_reduce(OP_sum, op_mul(g, norm.centered), norm.axes), norm.scale);
    bool by_channel = step->node->op == OP_batch_norm;
    if (by_channel) {
        GIVE(step, step->in[1], op_reduce(OP_sum, aligned, AXIS(0)));
        GIVE(step, step->in[2], op_reduce(OP_sum, total, AXIS(0)));
        if (wants(step, step->in[3]) || wants(step, step->in[4]))
            unsupported("a batch norm's running statistics have no gradient");
    }
    if (norm.share > 0 && wants(step, x)) {
        Node *sums[] = {total, aligned};
        exchange_now(COMBINE_ADD, COUNT_OF(sums), sums);
        total = scaled_by(sums[0], norm.share);
        aligned = scaled_by(sums[1], norm.share);
    }
    if (!by_channel || step->at->batch_norm.training) {
        Node *mean = per_element(total, x, norm.axes), *slope = per_element(aligned, x, norm.axes);
        g = op_sub(norm.mean ? op_sub(g, mean) : g,
                   op_mul(norm.centered, op_mul(slope, norm.scale)));
    }
    GIVE(step, x, op_mul(g, norm.gain));
}

void rows_rule(const Backward *step) {
    Op op = step->node->op;
    if (op_info[op].class == CLASS_REDUCTION)
        GIVE(step, step->in[0], reduction_gradient(step));
    else if (op == OP_scan)
        GIVE(step, step->in[0], scan_gradient(step));
    else if (op == OP_softmax || op == OP_log_softmax)
        GIVE(step, step->in[0], softmax_gradient(step));
    else if (op == OP_normalize || op == OP_batch_norm)
        norm_rule(step);
    else
        unsupported("%s has no gradient", op_info[op].name);
}
