/* The loss and the metrics of a model's outputs, added up batch by batch. The objective that
 * training differentiates is compiled here by itself, so that it sees no rows that only fill up. */
#ifndef TAPER_EVALUATE_SCORE_H
#define TAPER_EVALUATE_SCORE_H

#include "evaluate/metrics.h"
#include "program/program.h"

typedef struct Scorer Scorer;

/* `trained`, unless it is NULL, replaces the module's weights, as in pass_replace_weights. */
Scorer *scorer_create(Arena *arena, const Objective *objective, Metric asked, const Map *trained,
                      const CompileOptions *compile);
/* `outputs` are the model's for this batch. An idle rank's counts for nothing. Returns a guess for
 * each class label that counts, until the next call. */
Guesses scorer_add(Scorer *scorer, const Batch *batch, const Tensor *outputs);
/* Of all the ranks' batches. */
Score scorer_score(const Scorer *scorer, int64_t samples, Ranks *ranks);

#endif
