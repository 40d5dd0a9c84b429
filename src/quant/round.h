/* A weight's codes: a searched range, then GPTQ, then a correction for the bias. */
#ifndef TAPER_QUANT_ROUND_H
#define TAPER_QUANT_ROUND_H

#include "quant/products.h"
#include "quant/statistics.h"

/* Zeros of the right shapes. `moments` may be NULL. */
RoundedWeight *rounded_create(Arena *arena, const Quantizer *quantizer, const QParams *qparams,
                              const Moments *moments);
/* `weight` is as weight_to_round gives it. Rejects a NaN or an infinity. */
void round_weight(Arena *arena, Gemm *gemm, const QParams *qparams, const Tensor *weight,
                  const Moments *moments, RoundedWeight *rounded);
/* Rounds the layers of the passing moments that have been taken, as the options ask, and frees
 * those moments. With ranks, all make the call. */
void round_early(Quantizer *observer, Gemm *gemm, Ranks *ranks);

/* The weight with a row for each output, which may be its own data. */
const float *weight_rows(Arena *arena, const QParams *qparams, const Tensor *weight);

#endif
