/* From --data and --val to data sets that fit the model and the loss. */
#ifndef TAPER_CLI_DATA_H
#define TAPER_CLI_DATA_H

#include "cli/job.h"
#include "train/fitting.h"

/* What the first data set settles, and later ones keep to. */
typedef struct {
    const Model *model;
    Loss loss;
    DataFacts facts;
    bool labels_are_optional; /* those that do not fit the model are then left out, with a note */
    int opened;               /* how many data sets */
    PictureLayout layout;
    Tensor picture; /* the input for one; of rank 0 until there is a folder */
} Task;

typedef struct {
    Dataset *dataset;
    int64_t batch;   /* of all ranks together */
    int64_t samples; /* that inference can take: see samples_that_fit */
    Fit fit;         /* for one rank's shard of a batch */
} Data;

Task task_start(const Job *job, const Model *model);
/* Prints the classes of a folder, and any notes. */
Data task_open(const Job *job, Task *task, const char *path);
/* Says so if evaluating will have to leave out the last batch, and fails if it is the only one. */
void task_note_leftover(const Job *job, const Data *data);
/* The member "classes": their names, or null. */
void json_classes(Text *json, const DataFacts *facts);

#endif
