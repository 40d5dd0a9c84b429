/* A model's loss and accuracy over a data set, in eval mode. */
#ifndef TAPER_TRAIN_EVALUATE_H
#define TAPER_TRAIN_EVALUATE_H

#include "compile/program.h"
#include "data/sampling.h"
#include "train/score.h"

typedef struct Evaluation Evaluation;

/* The program takes batches of that many rows, and the labels have been through fit_labels. Where
 * it takes no other number, copies of the last sample fill the last batch and are not counted;
 * samples_that_fit gives the `samples` for which that is exact.
 * With the build's ranks, it takes the widest shard of such a batch, every rank must advance alike,
 * and scores are of them all. */
Evaluation *evaluation_start(Arena *arena, const Build *build, const Program *program,
                             const Dataset *dataset, const Loss *loss, int64_t batch,
                             int64_t samples);
/* Does one batch, and says whether more remain. */
bool evaluation_advance(Evaluation *evaluation);
/* Of the batches so far. */
Score evaluation_score(const Evaluation *evaluation);

#endif
