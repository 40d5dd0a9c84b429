/* A folder of pictures as a task's data, and the names of its classes. */
#include "workflow/task.h"

#include "data/folder.h"
#include "graph/signature.h"
#include "workflow/classes.h"
#include "workflow/pictures.h"

#include <inttypes.h>

enum { LINE_WIDTH = 90 };

void task_take_names(const Job *job, Task *task, int64_t classes) {
    if (!job->options.labels || task->opened)
        return;
    if (!classes)
        reject("--labels names classes, and %s",
               task->objective.loss.kind == LOSS_CROSS_ENTROPY
                   ? "the model's first output has none"
                   : string_format(job->arena, "the loss is %s, which has none",
                                   loss_name(&task->objective.loss)));
    task->metadata.class_names = classes_read_labels(job, classes);
    task->metadata.class_count = (int)classes;
}

static void plan_pictures(const Job *job, Task *task) {
    const Graph *graph = task->model->graph;
    if (graph->inputs.count != 1 || rank_of(graph->inputs.items[0].node) != 4)
        reject(
            "a folder of pictures needs a model with one input, in [N, C, H, W] or [N, H, W, C]");
    task->picture = type_resolve(&graph->inputs.items[0].node->type, NULL);
    task->picture.shape[0] = 1;
    task->layout = pictures_layout(job, graph->inputs.items);
    preprocess_record(&task->layout, &task->metadata);
}

static void show_classes(const Job *job, const Folder *folder, const int64_t *indices) {
    job_info(job,
             "%s: its folders are these classes (with their numbers of pictures):", folder->path);
    Text line = text_start(job->arena);
    for (int i = 0; i < folder->classes.count; i++) {
        const ClassFolder *class = &folder->classes.items[i];
        text_add(&line, "  %" PRId64 " = %s (%" PRId64 ")", indices[i], class->name,
                 class->picture_count);
        if (line.length >= LINE_WIDTH || i + 1 == folder->classes.count) {
            job_info(job, "%s", line.chars);
            line = text_start(job->arena);
        }
    }
}

static const char *advise(const Job *job, const Task *task, const Folder *folder) {
    if (task->opened && task->metadata.class_count)
        return "its folders must be named as the training data's classes are";
    if (job->options.labels)
        return "each folder must have the name of a line in the file of --labels";
    const char *advice = "give the model's classes in order with --labels FILE";
    if (job->workflow != WORKFLOW_train || task->opened)
        return advice;
    return string_format(job->arena, "%s, or train a new last layer with --classes %d", advice,
                         folder->classes.count);
}

bool task_try_labels(const Job *job, const Task *task, void (*step)(void *), void *argument) {
    Error error;
    if (attempt(step, argument, &error))
        return true;
    if (!task->drops_labels || error.kind != ERROR_INVALID || job->options.labels)
        fail_again(&error);
    job_note(job, "accuracy is not measured: %s", error_cause(&error));
    return false;
}

typedef struct {
    const Job *job;
    Task *task;
    const Folder *folder;
    const int64_t *indices; /* of its classes */
} Matching;

static const int64_t *match_names(const Matching *matching, ModelMetadata *metadata,
                                  int64_t classes) {
    Arena *arena = matching->job->arena;
    const Folder *folder = matching->folder;
    bool named = metadata->class_count == classes;
    const int64_t *indices =
        folder_match(arena, folder, classes, named ? metadata->class_names : NULL,
                     advise(matching->job, matching->task, folder));
    show_classes(matching->job, folder, indices);
    if (named)
        return indices;
    const char **names = NEW_ARRAY(arena, const char *, classes);
    for (int64_t i = 0; i < classes; i++)
        names[i] = folder->classes.items[i].name;
    metadata->class_names = names;
    metadata->class_count = (int)classes;
    return indices;
}

/* A module may have classes of its own, as one that compares embeddings with a centre for each. */
static bool has_own_classes(const Matching *matching, int64_t classes) {
    const Task *task = matching->task;
    if (!task->objective.module || task->opened)
        return task->folders.class_count;
    return !matching->job->options.labels && task->metadata.class_count != classes &&
           matching->folder->classes.count != classes;
}

static void match_classes(void *argument) {
    Matching *matching = argument;
    const Folder *folder = matching->folder;
    Task *task = matching->task;
    if (folder->loose_count)
        reject("%s: some of its pictures are in no class folder", folder->path);
    Tensor scores = type_resolve(&task->model->graph->outputs.items[0].node->type, NULL);
    int64_t classes = scores.rank > 1 ? class_count_of(task->model->graph, &scores) : 0;
    if (task->objective.module && (!classes || has_own_classes(matching, classes))) {
        int count = task->opened ? task->folders.class_count : folder->classes.count;
        matching->indices = match_names(matching, &task->folders, count);
        return;
    }
    if (!classes || (task->objective.loss.kind != LOSS_CROSS_ENTROPY && !task->objective.module))
        reject("class folders need cross-entropy, and a first output of floats in [N, classes]");
    task_take_names(matching->job, task, classes);
    matching->indices = match_names(matching, &task->metadata, classes);
}

/* A module's target may be the picture itself, and a teacher of values has no use for classes. */
static bool wants_classes(const Task *task) {
    const Objective *objective = &task->objective;
    const Port *target;
    for (int i = 0; (target = objective_target(objective, i)); i++)
        if (!is_float(dtype_of(target->node)))
            return true;
    if (objective->teacher.model && objective->loss.kind != LOSS_CROSS_ENTROPY)
        return false;
    return objective->loss.kind < LOSS_OUTPUT;
}

Dataset *task_open_folder(const Job *job, Task *task, const char *path) {
    bool needs_classes = wants_classes(task) && !task->drops_labels && !task->teaches_itself &&
                         !objective_takes(&task->objective, 0);
    const Folder *folder = folder_list(job->arena, path, !needs_classes);
    if (!task->picture.rank)
        plan_pictures(job, task);
    Matching matching = {job, task, .folder = folder};
    if (wants_classes(task) && folder->loose_count < folder->pictures.count)
        task_try_labels(job, task, match_classes, &matching);
    return dataset_of_folder(job->arena, folder, matching.indices, &task->picture, &task->layout);
}
