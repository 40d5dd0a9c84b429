/* Maps an old graph to a new one, leaving unused nodes behind. */
#ifndef TAPER_GRAPH_REWRITE_H
#define TAPER_GRAPH_REWRITE_H

#include "graph/graph.h"

typedef struct {
    const Graph *from;
    Graph *to;
    Node **mapped; /* by old id */
    int *uses;     /* by old id, as graph_count_uses gives them */
    void *context;
} Rewrite;

/* Gives the new node for `old`, with the same type, or NULL to copy it. `inputs` are new nodes. */
typedef Node *Rule(Rewrite *rewrite, const Node *old, Node **inputs);

/* For a rule: copies a node that the walk has not reached yet, with all that it needs, and gives
 * the rule no say in those. */
Node *rewrite_ahead(Rewrite *rewrite, const Node *old);

/* An empty graph that shares this one's arena, expressions and symbols. */
Graph *graph_with_symbols_of(const Graph *graph);
/* The new graph shares the old one's arena and expressions. */
Graph *graph_rewrite(const Graph *graph, Rule *rule, void *context);

/* A copy in `arena` that shares only weights and strings with the original, which is not touched,
 * so several threads may copy one graph. With `sizes`, symbol i becomes the constant sizes[i],
 * unless that is negative or the symbol is a count.
 * With `only`, that node of the original is the one output, and there are no updates or
 * assertions. */
Graph *graph_copy(Arena *arena, const Graph *graph, const int64_t *sizes, const Node *only);
/* The same with the unused nodes and the axis notes. */
Graph *graph_copy_whole(Arena *arena, const Graph *graph);

/* Adds the work of `from` to another graph, with its guards, notes, updates and assertions, and
 * returns its outputs. `inputs` stand for its own, and each that is NULL becomes a new input of
 * `to`. A symbol that no given input settles becomes sizes[i], or a new symbol if that is negative.
 * Rejects inputs that do not fit at the example's sizes. `from` is only read. */
Node **graph_inline(Graph *to, const Graph *from, Node *const *inputs, const int64_t *sizes);

#endif
