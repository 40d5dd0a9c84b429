#include "passes/passes.h"

#include "graph/build.h"
#include "graph/norms.h"
#include "graph/rewrite.h"

static Node *expand_norm(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)rewrite;
    if (old->op != OP_normalize && old->op != OP_batch_norm)
        return NULL;
    Norm norm = norm_of(old, inputs);
    Node *y = op_mul(norm.centered, norm.gain);
    if (old->op == OP_batch_norm)
        y = op_add(y, op_along(op_cast(inputs[2], dtype_of(y)), 1, rank_of(y)));
    return op_cast(y, dtype_of(old));
}

Graph *pass_expand_norms(const Graph *graph) {
    return graph_rewrite(graph, expand_norm, NULL);
}
