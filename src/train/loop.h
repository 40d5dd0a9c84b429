/* A training run. Its caller drives it a batch at a time, and may stop or write a checkpoint
 * between any two. A step is one update, of one batch or of several. */
#ifndef TAPER_TRAIN_LOOP_H
#define TAPER_TRAIN_LOOP_H

#include "evaluate/evaluate.h"
#include "evaluate/samples.h"
#include "train/schedule.h"
#include "train/trainer.h"

/* With compile.ranks, the batches are those of all ranks together, every rank must advance alike,
 * and only rank 0 writes. */
typedef struct {
    TrainOptions train;
    CompileOptions compile;
    const Data *data, *validation; /* the second may be NULL */
    bool shuffles, drops_last;     /* these three are for a data set */
    Augmentation augmentation;
    RateSchedule schedule;
    int64_t epochs, steps;        /* one of them is 0 */
    int64_t accumulate;           /* batches a step; an epoch's last step may have fewer */
    int64_t validation_steps;     /* between validations, beside those after each epoch; or 0 */
    Metric metric;                /* by which one validation is better than another */
    int64_t patience;             /* how many in a row may be no better before the run ends; or 0 */
    bool keeps_best;              /* it ends with the weights of the best */
    const char *log, *checkpoint; /* each may be NULL */
    int64_t checkpoint_steps;     /* between checkpoints; 0 to go by the clock */
    bool resume, profile;
    Samples *first_batches; /* if not NULL, it gets copies of the first batches */
} LoopOptions;

typedef struct {
    int64_t steps, epochs, batches; /* as planned; 0 where a caller's batches leave that open */
    int64_t step, batch;            /* how many are done */
    int64_t epoch;                  /* of the latest, from 1 */
    int64_t saved_step;             /* that of the checkpoint on disk, or -1 */
    double loss, epoch_loss;        /* means: of the latest step, and of its epoch so far */
    /* Of the latest one, or of the one under way. At the end, of the weights that are kept. */
    Score validation;
    int64_t best_step; /* at the end, that of those weights if they are the best; or 0 */
    bool stopped_early;
    /* Since this process began or resumed the run. */
    int64_t samples;
    int64_t exchanged_bytes; /* that a rank gives to all-reduces, in the first batch */
    LIST(double) step_seconds;
    /* With `profile`: totals for each launch, over that many batches of the full size. */
    double *launch_seconds;
    int64_t batches_profiled;
    LIST(const char *) notes; /* for the user, beside the trainer's */
} Progress;

typedef enum {
    LOOP_TRAINED,   /* a batch, if there was another */
    LOOP_VALIDATED, /* a batch */
    LOOP_REPORTED,  /* the end of an epoch, of a validation or of the run */
    LOOP_FINISHED,
} LoopEvent;

typedef struct Loop Loop;

/* Compiles, and resumes if asked to. The model and what the options point to must outlive it. */
Loop *loop_create(Arena *arena, const Model *model, const LoopOptions *options);
/* Before it fails on unreadable data, it writes a checkpoint. Weights that have stopped being
 * finite never reach one, and nor does such a run finish. After a failure, only the progress is of
 * use. */
LoopEvent loop_advance(Loop *loop);
/* Does nothing if there is no path for one, or nothing new to put in it. */
void loop_checkpoint(Loop *loop);
/* The same once the run's result is written, which the checkpoint then says. */
void loop_checkpoint_finished(Loop *loop);

const Progress *loop_progress(const Loop *loop);
/* The errno with which a line of the log was lost, or 0. The run goes on without it. */
int loop_log_fault(const Loop *loop);
const Trainer *loop_trainer(const Loop *loop);
/* That of a batch of the full size. It lasts until the loop next advances. */
const Build *loop_build(Loop *loop);

#endif
