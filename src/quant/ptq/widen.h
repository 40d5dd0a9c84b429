/* Mixed precision: finds the narrowest plan whose model keeps the bounds. */
#ifndef TAPER_QUANT_PTQ_WIDEN_H
#define TAPER_QUANT_PTQ_WIDEN_H

#include "quant/ptq/compare.h"

/* A plan that was tried. */
typedef struct {
    int widened; /* how many layers */
    double weight_bytes;
    double integer_work; /* the share of the work whose inputs have 8 bits */
    double snr;          /* the least of any part, with its mean or less it */
    int64_t samples;
    bool is_chosen;
} Attempt;

typedef LIST(Attempt) Attempts;

/* What calibration alone gives. */
typedef struct {
    const Conversion *conversion;
    const Difference *difference; /* on all the testbed's samples, or NULL if it was not compared */
    Attempts attempts;
} Calibrated;

/* For a settled quantizer. If no plan keeps the bounds, it gives the first. The plain method has
 * only that, and with `takes_histograms` its ranges are theirs, whatever the observer is. */
Calibrated calibrated_model(Arena *arena, const Testbed *testbed, bool takes_histograms);

#endif
