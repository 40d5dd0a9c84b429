/* A model's loss and metrics over some data, in eval mode. */
#ifndef TAPER_EVALUATE_EVALUATE_H
#define TAPER_EVALUATE_EVALUATE_H

#include "evaluate/score.h"
#include "evaluate/source.h"

typedef struct Evaluation Evaluation;

/* The program takes batches of data->rows. Where it takes no other number, copies of the last
 * sample fill a short batch and are not counted. With the build's ranks, every rank must advance
 * alike, and scores are of them all. `trained` is as for scorer_create. */
Evaluation *evaluation_start(Arena *arena, const Build *build, const Program *program,
                             const Data *data, Metric asked, const Map *trained);
/* Does one batch, and says whether more may remain. */
bool evaluation_advance(Evaluation *evaluation);
/* Of the batches so far. */
Score evaluation_score(const Evaluation *evaluation);

/* How many samples an evaluation will take, as far as is known; or 0. */
int64_t evaluation_length(const Data *data);
/* A Source's check of a short batch for inference; `data` is a Data. */
void require_short_batch(void *data, const Batch *batch);

#endif
