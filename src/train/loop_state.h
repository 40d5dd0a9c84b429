/* What loop.c and resume.c share. */
#ifndef TAPER_TRAIN_LOOP_STATE_H
#define TAPER_TRAIN_LOOP_STATE_H

#include "train/best.h"
#include "train/log.h"
#include "train/loop.h"

/* A mean in the making. */
typedef struct {
    double sum, weight;
} Tally;

struct Loop {
    Arena *arena;
    const Model *model;
    LoopOptions options;
    Progress progress;
    Trainer *trainer;
    Sampling sampling;
    Source *source;
    Batch batch;        /* the one in hand, */
    bool has_batch;     /* unless the epoch had no more */
    int64_t place;      /* how many batches of the latest epoch are done */
    bool epoch_is_over; /* so the next batch begins another */
    bool is_placed;     /* the source is at that position */
    bool has_run_out;   /* a caller's batches have ended before the plan */
    bool is_unreported; /* there are batches that no report has covered */
    Tally step_loss, epoch_loss;
    Best best;
    PropertyList settings; /* what a checkpoint must agree with; empty until one is needed */
    Log *log;
    bool is_saved, is_finished;
    double step_seconds, saved_at;
    int profiled_phase, profiled_launches;
    const Build *validation_build;
    Arena *validation_arena;
    Evaluation *validation; /* the one under way */
};

static inline double mean_of(Tally tally) {
    return tally.sum / tally.weight;
}

static inline bool tracks_best(const LoopOptions *options) {
    return options->keeps_best || options->patience;
}

/* Takes the state and the position from the checkpoint. Rejects one of another run. */
void loop_resume(Loop *loop);

#endif
