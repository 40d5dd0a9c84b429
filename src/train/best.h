/* The best validation of a run so far, and a copy of the weights that gave it. */
#ifndef TAPER_TRAIN_BEST_H
#define TAPER_TRAIN_BEST_H

#include "evaluate/metrics.h"
#include "train/checkpoint.h"

typedef struct {
    Metric metric;
    Score score;
    int64_t step;      /* 0 until there is one */
    int64_t misses;    /* validations since, which were no better */
    TensorList copies; /* none unless the weights are kept */
    bool is_swapped;   /* the trainer has the best weights, and the copies its latest */
} Best;

Best best_start(Arena *arena, Metric metric, const Trainer *trainer, bool keeps_weights);
/* After a validation. Every rank must call it. */
void best_offer(Best *best, const Trainer *trainer, Ranks *ranks, int64_t step, Score score);
/* Exchanges the trainer's weights with the copies, if there are any. */
void best_swap(Best *best, const Trainer *trainer);

void best_record(Arena *arena, const Best *best, PropertyList *properties, TensorList *extras);
void best_restore(Arena *arena, Best *best, const Checkpoint *checkpoint);

#endif
