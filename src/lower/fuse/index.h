/* Indices: one expression for each axis of a node. */
#ifndef TAPER_LOWER_FUSE_INDEX_H
#define TAPER_LOWER_FUSE_INDEX_H

#include "graph/graph.h"

/* Variable i for axis i. */
Shape index_of_all(ExprPool *pool, const Shape *shape);
Variables index_variables(const Shape *index);
/* The quotients, remainders and extremes of variables in it, as it would be written out. */
int count_index_steps(Expr e);
/* The element of its input that a view, or a pack, shows at `index`. */
Shape index_in_input(const Node *view, const Shape *index);
/* Where a permute or reshape shows its input's element `index`. */
Shape index_in_view(const Node *view, const Shape *index);

static inline bool is_one_to_one(Op op) {
    return op == OP_permute || op == OP_reshape;
}

#endif
