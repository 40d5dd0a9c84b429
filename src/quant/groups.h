/* Group-wise quantization: neighbours along a linear layer's depth share a scale. A weight's scales
 * have 16 bits and either sign, and an activation's are found at run time. */
#ifndef TAPER_QUANT_GROUPS_H
#define TAPER_QUANT_GROUPS_H

#include "quant/annotation.h"

#define LEAST_GROUP_SCALE 0x1p-24

/* For a layer's weight with so many bits, or 0 if it has a scale for each channel. */
int64_t weight_group(const QuantOptions *options, const Node *layer, const Node *weight,
                     int output_axis, int bits);
/* For the inputs of the model's linear layers, or 0. */
int64_t input_group(Arena *arena, const QuantOptions *options, const Graph *graph);
/* The activation gets signed codes, and a scale for each group of each token. */
void set_input_group(QParams *qparams, int64_t group);

/* A weight or an activation with a row for each group; or as it is, if the qparams have none. */
Node *as_groups(const QParams *qparams, Node *x);
/* The way back, to that shape. */
Node *from_groups(const QParams *qparams, Node *groups, Shape shape);
/* A weight's scales as they are stored, with the signs of `stretch`, which may be NULL. */
Node *group_scales(const QParams *qparams, Node *scales, Node *stretch);
/* The nearest scale that can be stored. */
float stored_group_scale(double scale);

#endif
