/* Weights that keep to short sums (lower/int8/short_sums.h), which AVX2 multiplies fastest. */
#ifndef TAPER_QUANT_SETS_H
#define TAPER_QUANT_SETS_H

#include "lower/int8/short_sums.h"
#include "quant/annotation.h"

/* How many steps of short sums the layer could take; or 0. */
int possible_short_steps(const Quantizer *quantizer, int id);
/* The same, if the options allow them and the time that they save is worth a bit. */
int useful_short_steps(const Quantizer *quantizer, int id);

/* Of the weight as the model has it. */
Sets sets_of(const QParams *qparams, const Tensor *weight);
/* Where a set's codes of one sign pass the limit, shrinks them in proportion, towards zero. */
void fit_sets(Sets sets, int8_t *codes, int64_t count);
/* The same for a weight's codes as floats. */
Node *fitted_sets(const QParams *qparams, Node *codes);
/* The nearest to `code` that the rest of its set leaves room for at that place. */
int code_that_fits(Sets sets, const int8_t *codes, int64_t at, int code);

#endif
