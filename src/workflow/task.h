/* From the options `data` and `val` to data that fits the model and the objective. */
#ifndef TAPER_WORKFLOW_TASK_H
#define TAPER_WORKFLOW_TASK_H

#include "workflow/job.h"

/* What the first data set settles, and later ones keep to. */
typedef struct {
    const Model *model;
    Objective objective;
    ModelMetadata metadata;
    bool drops_labels; /* there need be none, and those that do not fit are left out with a note */
    bool teaches_itself; /* without labels, the model as it is becomes its own teacher */
    int opened;          /* how many data sets */
    bool has_met_labels;
    PictureLayout layout;
    Tensor picture;        /* the input for one; of rank 0 until there is a folder */
    ModelMetadata folders; /* the classes of a module, where they are not the first output's */
} Task;

Task task_start(const Job *job, const Model *model);
/* Tells of the classes of a folder, and gives any notes. */
Data task_open(const Job *job, Task *task, const DataOption *given);
/* For data that will be evaluated: rejects a metric that cannot be measured. Says so if the last
 * batch will be left out, and fails if it is the only one. */
void task_plan_evaluation(const Job *job, const Data *data);
/* The member "classes": their names, or null. */
void json_classes(Text *json, const ModelMetadata *metadata);

/* ---- class_folders.c ---- */

/* Its file has the labels, if its pictures are in class folders. */
Dataset *task_open_folder(const Job *job, Task *task, const char *path);
/* Gives the task the names of the option `labels`, if this is its first data set. */
void task_take_names(const Job *job, Task *task, int64_t classes);
/* Runs a step that needs labels which fit the model. False if they do not, and the task drops them.
 */
bool task_try_labels(const Job *job, const Task *task, void (*step)(void *), void *argument);

#endif
