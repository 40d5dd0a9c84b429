/* What the operators of quantization share: blocks, ranges of codes and scales. */
#ifndef TAPER_PT2_OPS_CODES_H
#define TAPER_PT2_OPS_CODES_H

#include "graph/quantize.h"
#include "pt2/call.h"

typedef struct {
    Node *split; /* the tensor, in which an axis that holds several blocks has become two */
    Axes within; /* the axes along a block */
} Blocks;

/* Rejects sizes that do not divide x's. */
Blocks blocks_of(Node *x, Shape size);
/* Runs of `size` elements along the last axis; with NULL, whole rows. */
Blocks blocks_of_rows(Node *x, const Expr *size);
/* The split tensor's shape with one element for each block. */
Shape blocks_grid(const Blocks *blocks);

/* Has the dtype and the call's range, which by default is the dtype's. */
Quantization arg_code_range(Call *call, DType dtype);
/* A float64 scale that was widened from float32, in float32 again; otherwise the scale. */
Node *narrowest_scale(Node *scale);
/* Returns x, through which no gradient may be asked for. The source model passes none, while its
 * file passes one through the scales alone. */
Node *without_gradient(Call *call, Node *x);

#endif
