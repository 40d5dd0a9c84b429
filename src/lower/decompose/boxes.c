/* Non-maximum suppression, as a sweep over boxes in the order of their left edges. Classes that
 * were moved apart then never meet, and the work grows with the overlaps, not with all pairs. */
#include "lower/decompose/decomposer.h"

#include <math.h>

/* The greatest float32 that is no greater, which every float32 compares with in the same way. */
static double rounded_down(double threshold) {
    float nearest = (float)threshold;
    return nearest > threshold ? nextafterf(nearest, -INFINITY) : nearest;
}

Node *decompose_nms(const Node *old, Node *boxes) {
    Node *lefts = op_cast(op_select(boxes, 1, fixed(0)), F64);
    Node *order = op_make(OP_argsort, (Attributes){.sort = {0}}, lefts);
    Node *sides = op_transpose(op_take(boxes, 0, order, false), 0, 1);
    Node *rights = op_slice(sides, 0, fixed(2), fixed(1), 1);
    rights = op_where(op_binary(OP_eq, rights, rights), rights, op_like(boxes, -INFINITY));
    Node *table = op_concat(2, (Node *[]){sides, op_scan(rights, 1, COMBINE_MAX)}, 0);
    Node *zeros = op_broadcast(op_like(order, 0), order->type.shape);
    Node *turns = op_scatter(zeros, op_iota(boxes->graph, extent_of(order, 0)), 1, &order, false,
                             COMBINE_REPLACE);
    double threshold = old->at->threshold;
    Attributes at = {.threshold = dtype_of(boxes) == F32 ? rounded_down(threshold) : threshold};
    return op_take(op_make(OP_suppress, at, table, turns), 0, turns, false);
}
