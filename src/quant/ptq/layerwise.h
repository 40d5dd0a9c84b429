/* Calibration a segment at a time. Each goes through all the samples, and its weights are rounded
 * before the next begins. */
#ifndef TAPER_QUANT_PTQ_LAYERWISE_H
#define TAPER_QUANT_PTQ_LAYERWISE_H

#include "quant/ptq/testbed.h"

typedef struct Layerwise Layerwise;

/* NULL where one pass serves: for a stream, or where few Hessians could be dropped early. The
 * quantizer has observed nothing yet, and the samples must outlive the result. */
Layerwise *layerwise_start(Arena *arena, Quantizer *quantizer, const CompileOptions *compile,
                           const Samples *samples);
/* Does one batch of one segment, and says whether more remain. */
bool layerwise_advance(Layerwise *layerwise);
/* In samples, as if each went through all the segments at once. */
int64_t layerwise_progress(const Layerwise *layerwise);

#endif
