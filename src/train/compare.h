/* Two models side by side on the same samples, which need no labels. */
#ifndef TAPER_TRAIN_COMPARE_H
#define TAPER_TRAIN_COMPARE_H

#include "train/evaluate.h"

/* Of the first output. What cannot be told is NaN. */
typedef struct {
    Score reference, other;
    double agreement; /* the share of samples that get the same likeliest class */
    double snr;       /* the reference's power over that of the difference, in decibels */
} Difference;

typedef struct Comparison Comparison;

/* The evaluations have one sampling and outputs of one shape, and have not begun. With
 * `has_classes`, the output holds the scores of classes. */
Comparison *comparison_start(Arena *arena, Evaluation *reference, Evaluation *other,
                             bool has_classes);
/* Does one batch, and says whether more remain. */
bool comparison_advance(Comparison *comparison);
/* Of the batches so far, on all the ranks. */
Difference comparison_result(const Comparison *comparison, Ranks *ranks);

#endif
