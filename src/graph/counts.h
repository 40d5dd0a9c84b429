/* Sizes that depend on data. Each is a count: a symbol with a bound, which a `count` node settles
 * during a run. Memory is planned for the bound. A node whose attributes mention a count reads that
 * `count` node, as it would an input. */
#ifndef TAPER_GRAPH_COUNTS_H
#define TAPER_GRAPH_COUNTS_H

#include "graph/graph.h"

/* An i64 scalar's value as a size. A run fails unless it is from 0 to the most that `bound` can be.
 */
Expr op_count(Node *value, Expr bound);
/* The most that counts can make an extent, in the other symbols. */
Expr extent_bound(Expr extent);
/* Only the symbol, for a graph that is a copy of another. */
Expr graph_add_count(Graph *graph, Expr bound);

static inline int symbol_of_count(const Node *count) {
    return expr_atom(count->at->extent)->id;
}

/* The `count` node after `previous`, or with NULL the first, that the node reads; or NULL. */
const Node *next_count_read(const Node *node, const Node *previous);
/* Whether an input of the node, or a count that it reads, is marked by its id. */
bool reads_any(const Node *node, const bool *marked);
void mark_reads(const Node *node, bool *marked);
bool is_sized_by_data(const Node *node);
/* Whether a branch assumes something of counts, so that its nodes are not safe outside it. */
bool graph_waives_guards(const Graph *graph);
/* Whether every count in `e` is settled before the node is computed. */
bool is_settled_before(Expr e, const Node *node);
bool outputs_mention(const Graph *graph, int count);

#endif
