/* The type rules of CTC's loss and of its trellis. */
#include "graph/infer.h"

Type infer_ctc_type(const Node *node) {
    Node **in = node->inputs;
    Type type = in[0]->type;
    require(node, (type.dtype == F32 || type.dtype == F64) && type.shape.rank == 3,
            "it takes float32 or float64 of three dimensions");
    if (node->op == OP_trellis) {
        require_same_dtypes(node, 0, 2);
        require_shape(node, in[1], shape_part(&type.shape, 1, 3), "the costs do not match");
        type.shape.dim[0] = expr_plus(type.shape.dim[0], 1);
        return type;
    }
    Expr batch = extent_of(in[0], 1);
    require_same_dtypes(node, 1, 4);
    require(node, dtype_of(in[1]) == I64 && rank_of(in[1]) == 2,
            "the targets must be a matrix of int64");
    require_shape(node, in[1], SHAPE(batch, extent_of(in[1], 1)), "the targets do not match");
    for (int i = 2; i < 4; i++)
        require_shape(node, in[i], SHAPE(batch), "the lengths do not match");
    int64_t blank = node->at->ctc.blank;
    require(node,
            blank >= 0 &&
                graph_assume_le(node->graph, fixed(blank), expr_plus(extent_of(in[0], 2), -1)),
            "the blank is not among the classes");
    type.shape = SHAPE(batch);
    return type;
}
