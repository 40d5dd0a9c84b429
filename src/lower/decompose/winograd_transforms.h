/* The small linear maps of Winograd's method. */
#ifndef TAPER_LOWER_DECOMPOSE_WINOGRAD_TRANSFORMS_H
#define TAPER_LOWER_DECOMPOSE_WINOGRAD_TRANSFORMS_H

#include "graph/graph.h"

/* Along one axis. */
typedef struct {
    int from, to;
    void (*apply)(Node *const *in, Node **out);
    Node *(*finish)(Node *x); /* for each element, after both axes; or NULL */
} Transform;

/* The two factors become values at some points, and the products there become the result. */
typedef struct {
    Transform inputs, factor, result;
    int sum_bits; /* with integers, a result is exact while its magnitude fits in so many */
} Winograd;

/* F(2, 3) and F(4, 3); and F(3, 4), whose factor is the outputs' gradient. */
extern const Winograd winograd_2, winograd_4, winograd_gradient;
/* The first two for 8-bit codes. They work in i32, and their points are i16. */
extern const Winograd winograd_codes_2, winograd_codes_4;

/* From [from, from, ...] or [from * from, ...] to [to * to, ...], in one kernel. */
Node *transform_tiles(Node *x, Transform transform);

#endif
