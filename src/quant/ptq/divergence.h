/* A language model's KL divergence from the float one, and which layers' 4-bit weights it is due
 * to. */
#ifndef TAPER_QUANT_PTQ_DIVERGENCE_H
#define TAPER_QUANT_PTQ_DIVERGENCE_H

#include "quant/ptq/costs.h"

typedef struct {
    double sum, tokens; /* in nats */
} Divergence;

/* Adds some of the tokens, whose scores lie along the last axis. */
void divergence_add(Divergence *divergence, const Tensor *exact, const Tensor *found);

/* One for each weight that `wide` has in 8 bits and `narrow` in groups of 4, with the nats that it
 * adds for its noise. It takes some dozens of runs on a few hundred tokens, in integers. */
Costs measure_divergences(Arena *arena, const Testbed *testbed, const Conversion *narrow,
                          const Conversion *wide);

#endif
