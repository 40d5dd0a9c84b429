/* Trains a model a step at a time. A trainer owns the parameters and the optimizer's state, and
 * serves one thread at a time. It compiles a program the first time that it meets a batch size. */
#ifndef TAPER_TRAIN_TRAINER_H
#define TAPER_TRAIN_TRAINER_H

#include "program/program.h"
#include "step/objective.h"
#include "step/optimizer.h"
#include "train/scaling.h"

/* What the names of a loss's own weights begin with, in patterns and in checkpoints. */
#define LOSS_PREFIX "loss/"

typedef struct {
    const char *pattern; /* as for `freeze` */
    ParameterGroup group;
} GroupRule;

typedef struct {
    Objective objective;    /* settled. Its module and its teacher must outlive the trainer */
    Optimizer optimizer;    /* without groups */
    LIST(GroupRule) groups; /* a parameter is in the first that matches it */
    bool spares_norms;      /* and biases, the weight decay */
    bool accumulates;       /* whether an update may span several batches */
    bool freezes_norms;     /* batch norms use their running statistics, and leave them alone */
    bool syncs_norms;       /* with ranks, they use the statistics of the whole batch */
    bool resets_state;      /* the buffers that inference writes keep the file's values */
    uint64_t seed;
    /* Patterns, as fnmatch takes them, for the parameters to leave alone. A module's name stands
     * for everything in it. One that matches nothing is rejected. */
    int freeze_count;
    const char *const *freeze;
    /* If not NULL, training is quantization-aware (QAT) and moves its ranges. It must be of the
     * same model, and outlive the trainer. */
    struct Quantizer *quantizer;
} TrainOptions;

typedef struct Trainer Trainer;

/* The model must outlive the trainer, and the options need not. With compile->ranks, every rank
 * must take the same steps, each on its shard, and all then hold the same state. */
Trainer *trainer_create(Arena *arena, const Model *model, const TrainOptions *options,
                        const CompileOptions *compile);

/* Tells it how many steps there will be, by which quantization's freezes are placed by default.
 * Otherwise such a freeze never comes. */
void trainer_plan(Trainer *trainer, int64_t steps);
/* A number that changes when a freeze has come, and steps need another build. */
int trainer_phase(const Trainer *trainer);

/* Compiles for this batch's shapes ahead of its step, reading no data. The build lasts until the
 * next call with another shape. */
const Build *trainer_prepare(Trainer *trainer, const Batch *batch);

typedef struct {
    double loss;   /* the batch's mean, before the update */
    double weight; /* as objective_weigh gives it, of all ranks */
} BatchLoss;

/* The update takes in any batches accumulated since the last. A bad batch, or a loss that is not
 * finite, is rejected and changes nothing. But where the loss is scaled, a batch whose loss or
 * gradients are not finite is only skipped. If `seconds` is not NULL, the time of each of the
 * build's launches is added to its entry. */
BatchLoss trainer_step(Trainer *trainer, const Batch *batch, double learning_rate, double *seconds);
/* Only adds the batch's gradient to the next step's, by the batch's weight. */
BatchLoss trainer_accumulate(Trainer *trainer, const Batch *batch);
/* The update alone, for the batches that were accumulated. */
void trainer_update(Trainer *trainer, double learning_rate);

/* Those so far, skipped ones included. */
int64_t trainer_batches(const Trainer *trainer);
/* The step at which a freeze comes in a run of so many, if the option asks for `wanted`. */
int64_t freezing_step(int64_t wanted, int64_t steps);

/* For the tuner: a step whose new state is more outputs and is not written, and inputs for it. */
const Graph *trainer_rehearsal(Arena *arena, Trainer *trainer, const Batch *batch, Tensor **inputs);

const Scaling *trainer_scaling(const Trainer *trainer);

typedef struct {
    const char *name;
    Tensor tensor;
    bool is_optional; /* a checkpoint may lack it, and it then keeps its first value */
} StateEntry;

/* All that steps change, under distinct names, in the trainer's own memory until the next step.
 * Writing back what was read, into a trainer of the same model and options, continues to the same
 * bits. */
const StateEntry *trainer_state(const Trainer *trainer, int *count);
/* A gradient may be NaN while the loss is finite, so call this before the state is kept. */
void trainer_require_finite(const Trainer *trainer);

/* One for each of model->weights. Reading one gives its value at that time. Tied entries are
 * views of one storage. */
const Weight *const *trainer_weights(const Trainer *trainer);
/* The same for the objective's module. */
const Weight *const *trainer_loss_weights(const Trainer *trainer);
/* Both of those, for pass_replace_weights. This and trainer_state bring all that steps change back
 * from a GPU; a quantizer's ranges cannot be read after a step until one has. */
const Map *trainer_snapshots(const Trainer *trainer);
/* The model's graph as the trainer reads it, which has its quantizer's tracked nodes. */
const Graph *trainer_source(const Trainer *trainer);

/* What a user should know. The list grows as programs are compiled, and repeats nothing. */
const Note *trainer_notes(const Trainer *trainer, int *count);

#endif
