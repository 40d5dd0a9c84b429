/* Builds a `repeat`. The nodes that are made between opening and closing it are its body. */
#ifndef TAPER_LOWER_DECOMPOSE_REPEAT_H
#define TAPER_LOWER_DECOMPOSE_REPEAT_H

#include "graph/graph.h"

typedef struct {
    Graph *graph;
    Expr iteration;
    Attributes attributes;
    Map outer_nodes;
    int count;
    Node *inputs[13];
} Loop;

/* Memory of `like`'s dtype for loops to fill. */
Node *loop_reserve(Node *like, Shape shape);
Loop loop_open(Node *memory, Expr count, bool parallel);
/* `view` is a view of the loop's memory. */
void loop_write(Loop *loop, Node *view, Node *value);
Node *loop_close(Loop *loop);
/* The same loop, as it fills other memory too. The two are closed one just after the other. */
Loop loop_beside(const Loop *loop, Node *memory);

/* Opens a body that runs at most once, and seldom. It overwrites memory that a loop has filled. */
Loop loop_open_repair(Node *filled);
/* The memory as it was if `is_sound`, a bool scalar from before the opening, holds. */
Node *loop_close_repair(Loop *loop, Node *is_sound);
/* Whether that made the node. */
bool is_repair(const Node *node);

#endif
