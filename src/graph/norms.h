/* Norms, written out. Their gradients and their lowering both take the pieces from here, so that a
 * graph computes each piece once. */
#ifndef TAPER_GRAPH_NORMS_H
#define TAPER_GRAPH_NORMS_H

#include "graph/graph.h"

/* The statistics keep the input's rank, and all is in float32 at least. */
typedef struct {
    Axes axes;
    Node *mean;     /* NULL for an RMS norm */
    Node *variance; /* biased */
    Node *scale;    /* 1 / sqrt(variance + epsilon) */
    Node *centered; /* the input less the mean */
    Node *gain;     /* what multiplies that: the scale, and a batch norm's weight */
    double share;   /* of the elements that the statistics take in, if ranks share them; else 0 */
} Norm;

/* Of a normalize or batch_norm like `node`, with these inputs. */
Norm norm_of(const Node *node, Node *const *inputs);

/* The axes along which a batch_norm takes statistics when it trains. */
Axes norm_training_axes(const Node *norm);

/* How many elements a reduction along the axes takes in. */
Expr count_along_axes(const Node *x, Axes axes);

/* The first element along the axes, or 0 at sizes with none. NULL if the example has none. */
Node *first_along_axes(Node *x, Axes axes);

#endif
