/* A model's loss and accuracy over a data set, in eval mode. */
#ifndef TAPER_TRAIN_EVALUATE_H
#define TAPER_TRAIN_EVALUATE_H

#include "autograd/method.h"
#include "compile/program.h"
#include "data/sampling.h"

/* Means over the labels that count. */
typedef struct {
    int64_t samples;
    double loss;
    double accuracy; /* NaN unless the loss has classes */
} Score;

typedef struct Evaluation Evaluation;

/* The program takes batches of that many rows, and the labels have been through fit_labels. Where
 * it takes no other number, copies of the last sample fill the last batch and are not counted;
 * samples_that_fit gives the `samples` for which that is exact.
 * With the build's ranks, it takes the widest shard of such a batch, every rank must advance alike,
 * and scores are of them all. */
Evaluation *evaluation_start(Arena *arena, const Build *build, const Program *program,
                             const Dataset *dataset, const Loss *loss, int64_t batch,
                             int64_t samples);
/* The same over one epoch of a sampling. Without labels there is no loss or accuracy. */
Evaluation *evaluation_of_samples(Arena *arena, const Build *build, const Program *program,
                                  const Sampling *sampling, const Loss *loss);
/* Does one batch, and says whether more remain. */
bool evaluation_advance(Evaluation *evaluation);
/* The latest shard's first output, less any copies' rows. It lasts until the next batch. Sets
 * *class_axis to the axis that the labels choose along, or to -1. */
Tensor evaluation_output(const Evaluation *evaluation, int *class_axis);
/* Of the batches so far. */
Score evaluation_score(const Evaluation *evaluation);

#endif
