/* A language model gives the scores of its last token alone, so only that row is multiplied. */
#include "passes/passes.h"

#include "graph/build.h"
#include "graph/rewrite.h"

enum { FURTHEST_PRODUCT = 12 };

typedef struct {
    const Rewrite *rewrite;
    Expr row, count; /* which is 1, or 0 of no rows */
} Selection;

static Node *sliced(const Selection *selection, const Node *old, int axis) {
    return op_slice(selection->rewrite->mapped[old->id], axis, selection->row, selection->count, 1);
}

/* The input's axis that is this one of the reshape's, or -1. */
static int axis_before(const Node *reshape, int axis) {
    const Node *x = reshape->inputs[0];
    for (int i = 0; i < rank_of(x); i++)
        if (expr_same(extent_of(x, i), extent_of(reshape, axis)) &&
            expr_same(shape_count_after(&x->type.shape, i),
                      shape_count_after(&reshape->type.shape, axis)))
            return i;
    return -1;
}

static bool takes_rows_from(const Node *node, int input) {
    if (node->op == OP_contract_groups)
        return input != GROUPED_PANELS && input != GROUPED_SCALES;
    return node->op != OP_matmul || input == 0;
}

/* The node's selected row, from a product of that row alone; or NULL. */
static Node *select_row(const Selection *selection, const Node *old, int axis, int steps) {
    if (!steps || selection->rewrite->uses[old->id] > 1)
        return NULL;
    if (old->op == OP_reshape) {
        int before = axis_before(old, axis);
        Node *row = before < 0 ? NULL : select_row(selection, old->inputs[0], before, steps - 1);
        Shape shape = old->type.shape;
        shape.dim[axis] = selection->count;
        return row ? op_reshape(row, shape) : NULL;
    }
    bool found =
        (old->op == OP_matmul || old->op == OP_contract_groups) && axis == rank_of(old) - 2;
    if (!found && !is_elementwise(old->op))
        return NULL;
    Node *inputs[GROUPED_OFFSETS + 1] = {0};
    for (int i = 0; i < old->input_count && !found; i++) {
        inputs[i] = select_row(selection, old->inputs[i], axis, steps - 1);
        found = inputs[i];
    }
    for (int i = 0; i < old->input_count && found; i++)
        if (!inputs[i] && old->inputs[i])
            inputs[i] = takes_rows_from(old, i) ? sliced(selection, old->inputs[i], axis)
                                                : selection->rewrite->mapped[old->inputs[i]->id];
    return found ? op_make_from(old->op, old->at, old->input_count, inputs) : NULL;
}

static Node *select_node(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)inputs;
    if (old->op != OP_slice || expr_hint(old->at->slice.count) != 1 || old->at->slice.step != 1 ||
        expr_same(old->at->slice.count, extent_of(old->inputs[0], (int)old->at->slice.axis)))
        return NULL;
    graph_stand_at(rewrite->to, old->inputs[0]);
    Node *row = select_row(&(Selection){rewrite, old->at->slice.start, old->at->slice.count},
                           old->inputs[0], (int)old->at->slice.axis, FURTHEST_PRODUCT);
    if (!row)
        graph_stand_at(rewrite->to, old);
    return row;
}

Graph *pass_select_early(const Graph *graph) {
    return graph_rewrite(graph, select_node, NULL);
}
