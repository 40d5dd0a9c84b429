/* The one rule of int8: a contraction of dequantized operands is an i32 contraction times scales.
 */
#ifndef TAPER_LOWER_INT8_INTEGERS_H
#define TAPER_LOWER_INT8_INTEGERS_H

#include "device/device.h"
#include "graph/graph.h"

/* Applies that rule, and keeps tensors as codes wherever it can. This changes rounding. A layer
 * with quantized operands that must run in float gets a note. Of the weights, it reads only zero
 * points, and a few codes where the device has short sums. */
Graph *lower_integers(const Graph *graph, const Device *device);

/* What the device's dot products take. Codes that it would widen at every use are kept wide. */
static inline DType activation_codes(const Device *device) {
    return device->has_signed_dots ? I8 : device->int8_depth == 2 ? I16 : U8;
}

/* How many neighbours along the depth lie side by side in a lane of a panel of codes. */
static inline int code_group(const Device *device) {
    return 4 / dtype_info[activation_codes(device)].bytes;
}

/* The same for a device that takes pairs of rows, where it divides the depth. */
enum { ROW_PAIR_GROUP = 8 };

#endif
