/* A training run, which `taper quantize` makes too. */
#ifndef TAPER_WORKFLOW_TRAIN_H
#define TAPER_WORKFLOW_TRAIN_H

#include "train/loop.h"
#include "workflow/task.h"

typedef struct {
    int64_t step;
    double value;
} Point;

typedef LIST(Point) Curve;

typedef struct TrainingRun {
    Job *job;
    Task task;
    struct Quantizer *quantizer;        /* or NULL */
    void (*save)(struct TrainingRun *); /* writes the output, once the loop has finished */
    void *context;                      /* for `save` */
    Data data, validation;
    LoopOptions options;
    Loop *loop;
    /* One that was asked for by name stays, so that the run can be made longer. `save` may set it.
     */
    bool keeps_checkpoint;
    double compile_seconds, seconds;
    int trainer_notes, loop_notes; /* how many have been shown */
    Curve losses, validations;     /* of this process's steps */
} TrainingRun;

/* ---- train.c ---- */

/* Opens the options `data` and `val` for the run's task. */
void training_open_data(TrainingRun *run);
/* Trains and saves. From here on, failures no longer name the model's file. */
void training_carry_out(TrainingRun *run);
/* Writes the loss's module, if that was asked for. */
void training_save_loss(const TrainingRun *run);

/* ---- train_files.c ---- */

/* Checks the files that the job will write, and with `trains` settles the checkpoint's name. */
void training_check_paths(TrainingRun *run, bool trains);
void set_old_checkpoint_aside(const Job *job, const char *path);

/* ---- train_report.c ---- */

/* The run's JSON members, and its lines but for the file's name. Without a loop it made no step. */
void training_report(const TrainingRun *run, Score validation);
/* A chart of its losses, if it has any. */
void page_add_curves(Text *page, const TrainingRun *run);

#endif
