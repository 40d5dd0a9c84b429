/* Decides whether a quantized model is fit to be written. docs/quantization.md has the rules. */
#ifndef TAPER_QUANT_PTQ_JUDGE_H
#define TAPER_QUANT_PTQ_JUDGE_H

#include "quant/ptq/compare.h"

/* Rejects bounds that the testbed's samples cannot test, so that no time is spent in vain. */
void require_evidence(const Testbed *testbed);
/* Rejects samples in which the model finds nothing. Ranges from those would hide what it seeks. */
void require_findings(const Testbed *testbed, const Difference *difference);

/* What is wrong with a model, or NULL if it keeps the bounds. */
const char *find_fault(Arena *arena, const Testbed *testbed, const Difference *difference,
                       bool was_trained);
/* The part of an output with the least SNR, or NULL if nothing was compared. */
const Part *weakest_part(const Difference *difference);
/* Whether widening goes on past the bounds, to an aim of its own, since the user has set none. */
bool has_aim(const Testbed *testbed);
/* By how many decibels a calibrated model misses the bounds, or with `aims` that aim too; or 0. */
double find_shortfall(Arena *arena, const Testbed *testbed, const Difference *difference,
                      bool aims);
/* Whether the calibrated model is to be written in place of the trained one. */
bool prefers_calibration(Arena *arena, const Testbed *testbed, const Difference *trained,
                         const Difference *calibrated);

/* Fails with the fault, the layers that cost most, and what to try. */
_Noreturn void refuse_candidate(Arena *arena, const Testbed *testbed, Candidate candidate,
                                const Difference *difference, const char *fault, bool has_trained);
/* For a testbed without samples: rejects weights that their rounding has ruined. */
void require_sound_weights(Arena *arena, const Testbed *testbed, LayerRecords records);

#endif
