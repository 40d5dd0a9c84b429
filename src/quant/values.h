/* Weights as numbers: folded, measured and rounded on the host. */
#ifndef TAPER_QUANT_VALUES_H
#define TAPER_QUANT_VALUES_H

#include "quant/annotation.h"

typedef struct {
    float low, high;
} Extremes;

#define NO_EXTREMES ((Extremes){INFINITY, -INFINITY})

/* False if a value is a NaN or an infinity. */
bool extremes_add(Extremes *extremes, const float *values, int64_t count);

/* The value of a node that is the same in every run. */
Tensor frozen_value(Arena *arena, const Node *node);

/* Each is for the layer with annotation `id` in `graph`, and rounds as torchao's fold does. The
 * weight is any that the layer has, and the bias is only for a layer with a norm. */
Tensor folded_weight(Arena *arena, const Quantizer *quantizer, const Graph *graph, int id,
                     int weight);
Tensor folded_bias(Arena *arena, const Quantizer *quantizer, const Graph *graph, int id);

/* Sets the ends, which are shaped like the grid's, to the weight's. Rejects a NaN or an infinity.
 */
void measure_weight(const Grid *grid, const Tensor *weight, Tensor *ends);
/* The scales, and through *zero_point the one zero point, for a grid with these ends. */
Tensor scales_for(Arena *arena, const Grid *grid, const Tensor *ends, int64_t *zero_point);

Tensor weight_codes(Arena *arena, const Grid *grid, const Tensor *weight, const Tensor *scales,
                    Fidelity *fidelity);

#endif
