/* Non-maximum suppression, as torchvision's operator. That lists the boxes which it keeps. */
#include "pt2/export/spell.h"

#include "graph/counts.h"

Item *spell_nms(Listing *listing, Node *node) {
    Node *boxes = node->inputs[0];
    Expr all = extent_of(boxes, 0);
    Node *scores = op_unary(OP_neg, op_cast(op_iota(listing->graph, all), dtype_of(boxes)));
    Node *total = op_squeeze(op_reduce(OP_sum, op_cast(node, I64), AXIS(0)), 0);
    Type type = {.dtype = I64, .shape = SHAPE(op_count(total, all))};
    Item *kept = CALL(type, "torchvision.nms.default", NODE("dets", boxes), NODE("scores", scores),
                      REAL("iou_threshold", node->at->threshold));
    return CALL(node->type, "aten.index_fill.int_Scalar",
                TENSOR("self", spell_filled(listing, node, (Scalar){0})), INT("dim", 0),
                TENSOR("index", kept), FLAG("value", true));
}
