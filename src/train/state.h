/* The memory that training changes: parameters, buffers, and the optimizer's state. */
#ifndef TAPER_TRAIN_STATE_H
#define TAPER_TRAIN_STATE_H

#include "step/step.h"
#include "train/trainer.h"

typedef struct {
    int64_t *updates, *batches; /* so far */
    /* The batches' weight since the last update: the second where it may be no whole number. */
    int64_t *labels;
    double *weight;
} Counters;

typedef struct {
    Method method;
    Workspace *workspace; /* of all the programs. Claim an entry from it before touching its data */
    Counters counters;
    Scaling scaling;
    LIST(StateEntry) entries;
    const Weight **weights, **loss_weights; /* as trainer_weights and trainer_loss_weights */
    Map replacements, snapshots; /* by a model's weight: the live one, and that of `weights` */
    int fixed_count;             /* parameters that were exported with requires_grad off */
    bool all_fixed; /* as in a model made ready for inference, which says nothing about training */
} TrainState;

TrainState *train_state_create(Arena *arena, const Model *model, const TrainOptions *options);
/* For a live weight that is listed among the entries already. It has no decay. */
void train_state_add_parameter(Arena *arena, TrainState *state, const Weight *value,
                               double rate_factor);
void train_state_add_scaling(Arena *arena, TrainState *state);

/* The parameter that trains one of the model's or the module's weights, or NULL. */
Parameter *train_state_parameter(const TrainState *state, const Weight *weight);
/* groups.c */
_Noreturn void reject_pattern(const Model *model, const char *pattern, const char *purpose);
/* Its place among the groups, of which it may become one. */
int group_place(Arena *arena, Optimizer *optimizer, ParameterGroup wanted);
/* Gives each parameter its group. Rejects a pattern that matches nothing. */
void train_state_group(Arena *arena, TrainState *state, const Model *model,
                       const TrainOptions *options);

#endif
