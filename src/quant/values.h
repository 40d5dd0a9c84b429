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

/* The value of a node that is the same in every run; in float32, if it has 16 bits. */
Tensor frozen_value(Arena *arena, const Node *node);

/* Each is for the layer with annotation `id` in `graph`, and rounds as torchao's fold does. The
 * weight is any that the layer has, and the bias is only for a layer that has its own. */
Tensor folded_weight(Arena *arena, const Quantizer *quantizer, const Graph *graph, int id,
                     int weight);
Tensor folded_bias(Arena *arena, const Quantizer *quantizer, const Graph *graph, int id);

/* What a weight's qparams round: with training's offset, folded, and times its input's balance. */
Tensor weight_to_round(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                       const QParams *qparams);
/* Does those two to values that are shaped like the weight. */
void fold_and_balance(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                      const QParams *qparams, Tensor *values);
/* For each output channel, what the layer's norm multiplies it by. The node is of `formula`. */
Node *norm_factors(Graph *formula, const Quantizer *quantizer, const Graph *graph, int id);
/* A constant of the graph. The tensor must outlive it. */
Node *tensor_node(Graph *graph, const char *name, const Tensor *tensor);
/* Fits the codes to the range that training has learned: `range` times the qparams' stretch, which
 * may be NULL. */
void fit_stretched(Quantization *quantization, const QParams *qparams, ValueRange range,
                   Node *stretch);
/* A group's stretch also holds its scale's sign. */
Node *size_of_stretch(const QParams *qparams, Node *stretch);

/* How many elements in a row have one scale. */
int64_t run_length(const QParams *qparams, const Tensor *weight);
/* Which of the `count` scales is that of such a run. */
int64_t scale_of_run(const QParams *qparams, const Tensor *weight, int64_t run, int64_t count);
/* Sets the ends, shaped like the qparams', to the weight's. Rejects a NaN or an infinity. */
void measure_weight(const QParams *qparams, const Tensor *weight, Tensor *ends);
/* The scales, and through *zero_point the one zero point, for qparams with these ends. */
Tensor scales_for(Arena *arena, const QParams *qparams, const Tensor *ends, int64_t *zero_point);

/* A weight keeps its held code until it is this many steps away: while ranges move, and after. */
#define EARLY_HYSTERESIS 0.55F
#define HYSTERESIS 0.9F

Tensor weight_codes(Arena *arena, const QParams *qparams, const Tensor *weight,
                    const Tensor *scales, Fidelity *fidelity);

#endif
