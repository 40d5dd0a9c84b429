/* Builds a `repeat`. The nodes that are made between opening and closing it are its body. */
#ifndef TAPER_LOWER_LOOP_H
#define TAPER_LOWER_LOOP_H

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

#endif
