/* Dequantized tensors: the operators that can work on their codes instead. */
#ifndef TAPER_LOWER_INT8_CODES_H
#define TAPER_LOWER_INT8_CODES_H

#include "graph/quantize.h"

/* A node like `old` on these inputs, as a dequantize of the same thing done to their codes; or
 * NULL if that would give other values. */
Node *move_codes(const Node *old, Node *const *inputs);

/* Whether both are per tensor, with the same constants, and the scale is a positive number. */
bool same_qparams(const Quantization *a, const Quantization *b);

#endif
