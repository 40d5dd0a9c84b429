/* Sensitivity analysis: where in a quantized model the noise comes from. Both work on a few of a
 * testbed's samples, in one process. */
#ifndef TAPER_QUANT_PTQ_COSTS_H
#define TAPER_QUANT_PTQ_COSTS_H

#include "quant/ptq/compare.h"

/* Fills in each record's result_snr, and returns the number of samples behind it. */
int64_t measure_layers(Arena *arena, const Testbed *testbed, Candidate candidate,
                       LayerRecords records);

typedef struct {
    Switch rounding;
    double noise; /* over the signal, in the output or part where that is most, with it alone on */
} Cost;

typedef LIST(Cost) Costs;

/* One for each switch, in their order. It takes one compilation and some dozens of runs, on
 * samples that show the candidate's `difference`. Those of
 * less noise together than is `negligible` are not told apart. */
Costs measure_costs(Arena *arena, const Testbed *testbed, Candidate candidate,
                    const Difference *difference, double negligible);

#endif
