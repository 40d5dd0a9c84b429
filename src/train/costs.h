/* Where in a quantized model the noise comes from. Both work on a few of a trial's samples, in one
 * process. */
#ifndef TAPER_TRAIN_COSTS_H
#define TAPER_TRAIN_COSTS_H

#include "train/trial.h"

/* Fills in each record's result_snr, and returns the number of samples behind it. */
int64_t measure_layers(Arena *arena, const Trial *trial, Candidate candidate, LayerRecords records);

typedef struct {
    const char *layer; /* a file's text, so escape it */
    double snr;        /* the least of any output or part, while no other layer is rounded */
} Cost;

typedef LIST(Cost) Costs;

/* From the costliest. */
void sort_costs(Costs costs);

/* The costliest layers, from the first. It takes one compilation and a few dozen runs. */
Costs find_costliest(Arena *arena, const Trial *trial, Candidate candidate, int wanted);

#endif
