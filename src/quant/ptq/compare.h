/* Measures quantized models against the float one, on samples that need no labels. */
#ifndef TAPER_QUANT_PTQ_COMPARE_H
#define TAPER_QUANT_PTQ_COMPARE_H

#include "evaluate/score.h"
#include "quant/parts.h"
#include "quant/ptq/testbed.h"

/* What cannot be told is NaN. */
typedef struct {
    Score reference, other;
    double agreement; /* the share of samples that get the same likeliest class */
    /* Where there are classes for labels: how many count, how many only one of the models gets
     * right, and the share of the commonest. */
    double labels, disputed, commonest;
    /* For a language model: the mean KL divergence of a token's prediction, in nats. */
    double divergence;
    double cosine;        /* the mean, of the first output's vectors along its last axis */
    bool finds_nothing;   /* the float model selects its results, and always none */
    const double *errors; /* for each sample, its squared error where its rows can be told */
    Parts parts;          /* of every output, in order, */
    int first_parts;      /* of which so many are the first output's, if that has floats */
    int read_parts;       /* and so many are of the outputs that the objective reads */
} Difference;

/* One for each candidate, of all the ranks' samples. */
Difference *compare_candidates(Arena *arena, const Testbed *testbed, int count,
                               const Candidate *candidates);

/* Of any part, with its mean or less it. */
double least_snr(const Difference *difference);

/* For each output of a graph from graph_to_compare that is compared; NULL for the others. */
PartSums **start_part_sums(Arena *arena, const Graph *graph, const int *origins);

#endif
