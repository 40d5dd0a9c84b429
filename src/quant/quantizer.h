/* A model on its way to integers: what is to be quantized, and the ranges observed so far. */
#ifndef TAPER_QUANT_QUANTIZER_H
#define TAPER_QUANT_QUANTIZER_H

#include "graph/model.h"
#include "quant/options.h"
#include "quant/record.h"

typedef struct Quantizer Quantizer;

/* Rejects a model with nothing to quantize. The model must outlive it, and the options need not. */
Quantizer *quantizer_create(Arena *arena, const Model *model, const QuantOptions *options);
/* Whether a calibration must come first. */
bool quantizer_needs_data(const Quantizer *quantizer, bool trains);

#endif
