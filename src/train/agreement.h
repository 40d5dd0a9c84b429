/* Checks that all ranks hold the same. Each does nothing for a process that works alone. */
#ifndef TAPER_TRAIN_AGREEMENT_H
#define TAPER_TRAIN_AGREEMENT_H

#include "data/dataset.h"
#include "train/trainer.h"

/* `model` may be NULL. */
void require_same_model(Arena *arena, Ranks *ranks, const char *what, const Model *model);
/* By content, wherever each rank has it. */
void require_same_data(Arena *arena, Ranks *ranks, const Dataset *dataset,
                       const ModelMetadata *metadata);
/* It compares every bit, and says `what` differs. */
void require_same_state(Arena *arena, Ranks *ranks, const char *what, const Trainer *trainer);

#endif
