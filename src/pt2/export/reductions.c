/* Reductions, and the other operators that work along an axis. */
#include "pt2/export/spell.h"

#include "graph/norms.h"

static Item *spell_product(Listing *listing, Node *node, int count, const int64_t *axes) {
    Item *item = spelled(listing, node->inputs[0]);
    for (int i = 0; i < count; i++) {
        Type type = item->type;
        type.shape.dim[axes[i]] = fixed(1);
        item = CALL(type, "aten.prod.dim_int", TENSOR("self", item), INT("dim", axes[i]),
                    FLAG("keepdim", true), DTYPE("*dtype", type.dtype));
    }
    return item;
}

/* PyTorch has no extreme of nothing, so an axis that data may leave empty gets one more element. */
static Node *never_empty(Node *x, Axes axes, Scalar neutral) {
    Expr before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int axis = 0; axis < rank_of(x); axis++)
        after[axis] = fixed(axes & AXIS(axis) && expr_has_count(extent_of(x, axis)) &&
                            expr_low(extent_of(x, axis)) < 1);
    return op_pad(x, before, after, neutral);
}

Item *spell_reduction(Listing *listing, Node *node) {
    Node *x = node->inputs[0];
    DType dtype = dtype_of(node);
    int64_t axes[MAX_RANK];
    int count = 0;
    for (int axis = 0; axis < rank_of(x); axis++)
        if (node->at->axes & AXIS(axis))
            axes[count++] = axis;
    if (!count)
        return spelled(listing, x);
    if (node->op == OP_product)
        return spell_product(listing, node, count, axes);
    if (node->op == OP_sum)
        return CALL(node->type, "aten.sum.dim_IntList", NODE("self", x), INTS("dim", count, axes),
                    FLAG("keepdim", true),
                    is_float(dtype) ? LITERAL("*dtype", NULL) : DTYPE("*dtype", dtype));
    bool is_empty = expr_is(count_along_axes(x, node->at->axes), 0);
    Scalar neutral = (node->op == OP_max ? scalar_lowest : scalar_highest)(dtype);
    if (node->op != OP_mean && is_empty)
        return spell_filled(listing, node, neutral);
    if (node->op != OP_mean && dtype != BOOL)
        x = never_empty(x, node->at->axes, neutral);
    if (node->op == OP_mean && rank_of(x) == 4 && node->at->axes == (AXIS(2) | AXIS(3)) &&
        !is_empty && !expr_has_count(count_along_axes(x, node->at->axes)))
        return CALL(node->type, "aten.adaptive_avg_pool2d.default", NODE("self", x),
                    INTS("output_size", 2, ((int64_t[]){1, 1})));
    const char *target = node->op == OP_mean ? "aten.mean.dim"
                         : dtype == BOOL ? (node->op == OP_max ? "aten.any.dims" : "aten.all.dims")
                         : node->op == OP_max ? "aten.amax.default"
                                              : "aten.amin.default";
    return CALL(node->type, target, NODE("self", x), INTS("dim", count, axes),
                FLAG("keepdim", true));
}

static Item *spell_scan(Listing *listing, Node *node) {
    Given self = NODE("self", node->inputs[0]), dim = INT("dim", node->at->scan.axis);
    int64_t combine = node->at->scan.combine;
    if (combine == COMBINE_ADD || combine == COMBINE_MUL)
        return CALL(node->type,
                    combine == COMBINE_ADD ? "aten.cumsum.default" : "aten.cumprod.default", self,
                    dim, DTYPE("*dtype", dtype_of(node)));
    Item *values =
        CALL(node->type, combine == COMBINE_MAX ? "aten.cummax.default" : "aten.cummin.default",
             self, dim);
    listing_next_result(listing, values, (Type){.dtype = I64, .shape = node->type.shape});
    return values;
}

Item *spell_along_axis(Listing *listing, Node *node) {
    Node *x = node->inputs[0];
    switch (node->op) {
    case OP_scan: return spell_scan(listing, node);
    case OP_argsort:
        return CALL(node->type, "aten.argsort.stable", NODE("self", x), FLAG("*stable", true),
                    INT("*dim", node->at->sort.axis),
                    FLAG("*descending", node->at->sort.descending));
    case OP_argmax:
    case OP_argmin:
        return CALL(node->type,
                    node->op == OP_argmax ? "aten.argmax.default" : "aten.argmin.default",
                    NODE("self", dtype_of(x) == BOOL ? op_cast(x, U8) : x),
                    INT("dim", node->at->axis), FLAG("keepdim", true));
    default:
        return CALL(node->type,
                    node->op == OP_softmax ? "aten.softmax.int" : "aten.log_softmax.int",
                    NODE("self", x), INT("dim", node->at->axis));
    }
}
