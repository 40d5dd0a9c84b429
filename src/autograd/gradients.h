/* Reverse-mode differentiation. The gradient's nodes are added to the graph of the loss. */
#ifndef TAPER_AUTOGRAD_GRADIENTS_H
#define TAPER_AUTOGRAD_GRADIENTS_H

#include "graph/graph.h"

typedef struct {
    bool (*wanted)(void *context, const Node *leaf);
    /* Called once for each wanted leaf that the loss depends on, as soon as its gradient is whole.
     * Nodes run in the order in which they are made, so what this adds frees the gradient early. */
    void (*receive)(void *context, Node *leaf, Node *gradient);
    void *context;
    bool recomputes_scores; /* of attention, as only a GPU can. Otherwise they are stored */
} GradientRequest;

/* For each node by id, whether a gradient could pass through it to a wanted leaf. */
bool *gradients_needed(Arena *arena, const Graph *graph, const GradientRequest *request);

/* `seed` is the gradient of `loss` itself. step/draws.h must have written out what has no rule. */
void gradients_add(Node *loss, Node *seed, const GradientRequest *request);

#endif
