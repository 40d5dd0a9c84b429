/* Quantization with a scale for each block of a tensor: a group of weights, or a token. The graph's
 * operators know only one axis, so the blocks become the rows of a matrix and are put back. */
#ifndef TAPER_GRAPH_BLOCKS_H
#define TAPER_GRAPH_BLOCKS_H

#include "graph/quantize.h"

/* A block is all that lies along the axes `within`. The scale and zero point have any shape, with
 * an element for each block in row-major order. The zero point may be NULL, or any dtype that holds
 * whole numbers, and the scale any float. The quantization's axis is not read. */
Node *quantize_blocks(Node *x, Axes within, Quantization q);
Node *dequantize_blocks(Node *codes, Axes within, Quantization q, DType real);

/* The codes of values that are in steps already, with their zero point added. */
Node *round_to_codes(Node *steps, Quantization q);

#endif
