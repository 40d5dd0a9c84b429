#include "passes/passes.h"

#include "graph/build.h"
#include "graph/norms.h"
#include "graph/rewrite.h"

static Node *expand_norm(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)rewrite;
    if (old->op != OP_normalize && old->op != OP_batch_norm)
        return NULL;
    Node *y = norm_of(old, inputs).normal;
    for (int i = 1; old->op == OP_batch_norm && i <= 2; i++)
        y = op_binary(i == 1 ? OP_mul : OP_add, y,
                      op_along(op_cast(inputs[i], dtype_of(y)), 1, rank_of(y)));
    return op_cast(y, dtype_of(old));
}

Graph *pass_expand_norms(const Graph *graph) {
    return graph_rewrite(graph, expand_norm, NULL);
}
