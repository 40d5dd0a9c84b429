/* The one rule of int8: a contraction of dequantized operands is an i32 contraction times scales.
 */
#ifndef TAPER_LOWER_INTEGERS_H
#define TAPER_LOWER_INTEGERS_H

#include "device/device.h"
#include "graph/graph.h"

/* Applies that rule, and keeps tensors as codes wherever it can. This changes rounding. A layer
 * with quantized operands that must run in float gets a note. Of the weights, it reads only zero
 * points. */
Graph *lower_integers(const Graph *graph, const Device *device);

static inline DType activation_codes(const Device *device) {
    return device->has_signed_dots ? I8 : U8;
}

#endif
