/* The way from a batch norm back to the convolution or linear layer that it can be folded into. */
#ifndef TAPER_PASSES_NORM_PATHS_H
#define TAPER_PASSES_NORM_PATHS_H

#include "graph/graph.h"

/* Far more views and biases than an importer puts between a layer and its norm. */
enum { LONGEST_PATH = 16 };

/* A view, or the addition of a bias. */
typedef struct {
    const Node *node;
    int onward; /* the operand that leads to the layer */
} PathStep;

typedef struct {
    const char *obstacle; /* why it cannot be folded, or NULL; and only then is the rest set */
    const Node *layer;    /* conv, conv_transpose or matmul */
    int axis;             /* of the layer's result, that holds the norm's channels */
    int count;
    PathStep steps[LONGEST_PATH]; /* from the norm's input on */
} NormPath;

/* For each node by id, whether it is the same in every run. */
bool *find_frozen(Arena *arena, const Graph *graph);
/* Whether it is a table that a formula gives, such as a Fourier transform's matrix: it is made of
 * positions, and of no input or weight. Its errors would not average out as a layer's do. */
bool *find_tables(Arena *arena, const Graph *graph);
/* `uses` is as graph_count_uses gives it. */
NormPath norm_path(const Node *norm, const bool *frozen, const int *uses);

/* A value for each output channel of a conv or conv_transpose, shaped to multiply its weight. */
Node *along_filters(const Node *conv, Node *vector);

static inline const Node *before_broadcast(const Node *node) {
    return node->op == OP_broadcast ? node->inputs[0] : node;
}

#endif
