/* A training run on the command line, which `taper quantize` makes too. */
#ifndef TAPER_CLI_TRAIN_H
#define TAPER_CLI_TRAIN_H

#include "cli/data.h"
#include "train/loop.h"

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
    int notes_shown; /* of the trainer's */
} TrainingRun;

/* Checks the files that the command will write, and with `trains` settles the checkpoint's name. */
void training_check_paths(TrainingRun *run, bool trains);
/* Opens --data and --val for the run's task. */
void training_open_data(TrainingRun *run);
TrainOptions train_options(const TrainingRun *run);
/* Trains and saves. From here on, failures no longer name the model's file. */
void training_carry_out(TrainingRun *run);
/* The run's JSON members, or its lines but for the file's name. Without a loop it made no step. */
void training_report(const TrainingRun *run, Score validation);

#endif
