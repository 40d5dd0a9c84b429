#include "passes/repeats.h"

#include "graph/build.h"
#include "graph/norms.h"

static bool is_empty(const Node *node) {
    return expr_hint(shape_count(&node->type.shape)) == 0;
}

static void follow_reshape(const Node *reshape, const Shape *index, Shape *source) {
    Expr offset = fixed(0);
    for (int i = 0; i < index->rank; i++)
        offset = expr_add(expr_mul(offset, extent_of(reshape, i)), index->dim[i]);
    offset = expr_rejoin(offset);
    for (int i = source->rank - 1; i >= 0; i--) {
        source->dim[i] = expr_mod(offset, extent_of(reshape->inputs[0], i));
        offset = expr_div(offset, extent_of(reshape->inputs[0], i));
    }
}

/* The element of its input that a view shows at `index`. */
static Shape follow_view(const Node *view, const Shape *index) {
    Shape source = {.rank = rank_of(view->inputs[0])};
    if (view->op == OP_reshape)
        follow_reshape(view, index, &source);
    for (int i = 0; view->op == OP_permute && i < source.rank; i++)
        source.dim[view->at->order[i]] = index->dim[i];
    for (int i = 0; view->op == OP_broadcast && i < source.rank; i++)
        source.dim[i] = expr_is(extent_of(view->inputs[0], i), 1) ? fixed(0) : index->dim[i];
    return source;
}

bool repeats_along(const Node *node, int axis, Expr run) {
    /* Importers put a few views after a broadcast; many more would only swell the expressions. */
    enum { MOST_VIEWS = 6, WITHIN_RUN = MAX_RANK };
    if (is_empty(node))
        return false;
    ExprPool *pool = node->graph->pool;
    Shape index = {0};
    for (int i = 0; i < rank_of(node); i++)
        shape_push(&index, expr_variable(pool, i, extent_of(node, i)));
    Expr runs = expr_variable(pool, axis, expr_div(extent_of(node, axis), run));
    index.dim[axis] = expr_add(expr_mul(runs, run), expr_variable(pool, WITHIN_RUN, run));
    for (int views = 0;; views++, node = node->inputs[0]) {
        Variables used = 0;
        for (int i = 0; i < index.rank; i++)
            used |= expr_variables(index.dim[i]);
        if (!(used >> WITHIN_RUN))
            return true;
        if (views == MOST_VIEWS ||
            (node->op != OP_reshape && node->op != OP_permute && node->op != OP_broadcast))
            return false;
        index = follow_view(node, &index);
    }
}

Node *without_repeats(Node *node) {
    if (node->op == OP_broadcast)
        node = node->inputs[0];
    Node *result = node;
    for (int axis = 0; axis < rank_of(node); axis++)
        if (expr_hint(extent_of(node, axis)) > 0 &&
            repeats_along(node, axis, extent_of(node, axis)))
            result = expr_has_count(extent_of(node, axis)) /* which may be 0 */
                         ? first_along_axes(result, AXIS(axis))
                         : op_slice(result, axis, fixed(0), fixed(1), 1);
    return result;
}
