/* The small linear maps of Winograd's method. */
#ifndef TAPER_LOWER_TRANSFORMS_H
#define TAPER_LOWER_TRANSFORMS_H

#include "graph/graph.h"

/* Along one axis. */
typedef struct {
    int from, to;
    void (*apply)(Node *const *in, Node **out);
} Transform;

/* The two factors become values at some points, and the products there become the result. */
typedef struct {
    Transform inputs, factor, result;
} Winograd;

/* F(2, 3) and F(4, 3); and F(3, 4), whose factor is the outputs' gradient. */
extern const Winograd winograd_2, winograd_4, winograd_gradient;

/* From [from, from, ...] or [from * from, ...] to [to * to, ...], in one kernel. */
Node *transform_tiles(Node *x, Transform transform);

#endif
