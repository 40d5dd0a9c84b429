#include "cli/data.h"

#include "base/integer.h"
#include "cli/classes.h"
#include "cli/pictures.h"
#include "cli/team.h"
#include "data/folder.h"
#include "graph/signature.h"
#include "passes/passes.h"
#include "train/agreement.h"
#include "train/label_kinds.h"
#include "train/settings.h"

#include <inttypes.h>
#include <sys/stat.h>

enum { DEFAULT_BATCH = 32, LINE_WIDTH = 90 };

Task task_start(const Job *job, const Model *model) {
    const Training *given = &job->options.training;
    Task task = {.model = model, .loss = named_loss(given->loss), .facts = model->facts};
    task.loss.ignore_index = given->ignore_index;
    task.loss.smoothing = given->smoothing;
    task.loss.classes = loss_class_place(model->graph);
    return task;
}

static void take_labels_file(const Job *job, Task *task, int64_t classes) {
    if (!job->options.labels || task->opened)
        return;
    if (!classes)
        reject("--labels names classes, and %s", task->loss.kind == LOSS_MSE
                                                     ? "the loss is mse, which has none"
                                                     : "the model's first output has none");
    task->facts.class_names = classes_read_labels(job, classes);
    task->facts.class_count = (int)classes;
}

static void plan_pictures(const Job *job, Task *task) {
    const Graph *graph = task->model->graph;
    if (graph->inputs.count != 1 || rank_of(graph->inputs.items[0].node) != 4)
        reject(
            "a folder of pictures needs a model with one input, in [N, C, H, W] or [N, H, W, C]");
    task->picture = type_resolve(&graph->inputs.items[0].node->type, NULL);
    task->picture.shape[0] = 1;
    task->layout = pictures_layout(job, graph->inputs.items);
    preprocess_record(&task->layout, &task->facts);
}

static void show_classes(const Job *job, const Folder *folder, const int64_t *indices) {
    job_note(job,
             "%s: its folders are these classes (with their numbers of pictures):", folder->path);
    Text line = text_start(job->arena);
    for (int i = 0; i < folder->classes.count; i++) {
        const ClassFolder *class = &folder->classes.items[i];
        text_add(&line, "  %" PRId64 " = %s (%" PRId64 ")", indices[i], class->name,
                 class->picture_count);
        if (line.length >= LINE_WIDTH || i + 1 == folder->classes.count) {
            job_note(job, "%s", line.chars);
            line = text_start(job->arena);
        }
    }
}

static const char *advise(const Job *job, const Task *task, const Folder *folder) {
    if (task->opened && task->facts.class_count)
        return "its folders must be named as the training data's classes are";
    if (job->options.labels)
        return "each folder must have the name of a line in the file of --labels";
    const char *advice = "give the model's classes in order with --labels FILE";
    if (job->options.command != COMMAND_train || task->opened)
        return advice;
    return string_format(job->arena, "%s, or train a new last layer with --classes %d", advice,
                         folder->classes.count);
}

/* A step that needs labels which fit the model. */
typedef struct {
    const Job *job;
    Task *task;
    const Folder *folder;
    const int64_t *indices; /* of its classes */
    const Data *data;
} Labelling;

/* False if it failed, and the task can do without. */
static bool try_labels(void (*step)(void *), Labelling *labelling) {
    Error error;
    if (attempt(step, labelling, &error))
        return true;
    const Options *options = &labelling->job->options;
    if (!labelling->task->labels_are_optional || error.kind != ERROR_INVALID || options->labels)
        fail_again(&error);
    job_note(labelling->job, "accuracy is not measured: %s", error_cause(&error));
    return false;
}

static void match_classes(void *argument) {
    Labelling *labelling = argument;
    const Job *job = labelling->job;
    const Folder *folder = labelling->folder;
    Task *task = labelling->task;
    Arena *arena = job->arena;
    const Graph *graph = task->model->graph;
    if (folder->loose_count)
        reject("%s: some of its pictures are in no class folder", folder->path);
    Tensor scores = graph->outputs.count ? type_resolve(&graph->outputs.items[0].node->type, NULL)
                                         : (Tensor){0};
    int64_t classes = scores.rank > 1 ? class_count(&scores) : 0;
    if (!classes || task->loss.kind != LOSS_CROSS_ENTROPY)
        reject("class folders need cross-entropy, and a first output of floats in [N, classes]");
    take_labels_file(job, task, classes);

    DataFacts *facts = &task->facts;
    bool named = facts->class_count == classes;
    const int64_t *indices = folder_match(arena, folder, classes, named ? facts->class_names : NULL,
                                          advise(job, task, folder));
    show_classes(job, folder, indices);
    if (!named) {
        const char **names = NEW_ARRAY(arena, const char *, classes);
        for (int64_t i = 0; i < classes; i++)
            names[i] = folder->classes.items[i].name;
        facts->class_names = names;
        facts->class_count = (int)classes;
    }
    labelling->indices = indices;
}

static Dataset *open_folder(const Job *job, Task *task, const char *path) {
    const Folder *folder = folder_list(job->arena, path, task->labels_are_optional);
    if (!task->picture.rank)
        plan_pictures(job, task);
    Labelling labelling = {.job = job, .task = task, .folder = folder};
    if (folder->loose_count < folder->pictures.count)
        try_labels(match_classes, &labelling);
    return dataset_of_folder(job->arena, folder, labelling.indices, &task->picture, &task->layout);
}

/* Real targets are for regression, unless the options say otherwise. */
static void choose_loss(const Job *job, Task *task, const Dataset *dataset) {
    const Training *given = &job->options.training;
    if (task->opened || given->loss >= 0 || given->smoothing > 0 || dataset->unlabelled ||
        !is_float(dataset_labels(dataset)->sample.dtype))
        return;
    task->loss.kind = LOSS_MSE;
}

static int64_t usual_batch(const Job *job, const Graph *graph, const Dataset *dataset) {
    Arena *arena = job->arena;
    int64_t resized = min_int(DEFAULT_BATCH, dataset->count);
    int64_t batch = job->options.resize && batch_fits(arena, graph, dataset, resized)
                        ? resized
                        : choose_batch(arena, graph, dataset, DEFAULT_BATCH);
    if (!job->options.resize && graph_exported_batch(graph) && batch < DEFAULT_BATCH &&
        batch < dataset->count && batch_fits(arena, graph, dataset, resized))
        job_note(job, "%s goes at the export's batch of %" PRId64 "; --resize allows a larger one",
                 dataset->path, batch);
    bool splits = !job->ranks || batch_fits(arena, graph, dataset, team_shard_rows(job, batch));
    return splits ? batch : batch * ranks_count(job->ranks);
}

static Data settle_batch(const Job *job, const Graph *graph, Dataset *dataset) {
    Arena *arena = job->arena;
    int64_t given = job->options.training.batch, exported = graph_exported_batch(graph);
    int64_t batch = given ? given : usual_batch(job, graph, dataset);
    bool shrinks = dataset->count < batch &&
                   batch_fits(arena, graph, dataset, team_shard_rows(job, dataset->count));
    Data data = {.dataset = dataset, .batch = shrinks ? dataset->count : batch};
    int64_t rows = team_shard_rows(job, data.batch);
    data.fit = fit_batch(arena, graph, dataset, rows);
    require_batch_first(arena, graph, dataset, rows);
    /* Ranks may share the exported batch, or take one each. */
    bool is_whole =
        batch == exported || (exported && !job->options.resize && batch % ranks_count(job->ranks));
    require_batch(arena, graph, dataset,
                  is_whole   ? batch
                  : exported ? team_shard_rows(job, batch)
                             : rows,
                  job->options.resize);
    data.samples = samples_that_fit(arena, graph, dataset, rows, job_compile_options(job).mode);
    return data;
}

static void check_labels(void *argument) {
    const Labelling *labelling = argument;
    const Data *data = labelling->data;
    int64_t classes = fit_labels(labelling->job->arena, data->dataset, &labelling->task->loss,
                                 &data->fit.output, team_shard_rows(labelling->job, data->batch));
    const Job *job = labelling->job;
    const Loss *loss = &labelling->task->loss;
    if (job->options.training.loss < 0)
        require_plain_label_column(job->arena, loss, data->dataset);
    if (job->options.training.loss < 0 && loss->kind == LOSS_MSE && !labelling->task->opened)
        job_note(job, "%s: the loss is mse, since the labels are floats", data->dataset->path);
    if (!data->dataset->pictures)
        take_labels_file(labelling->job, labelling->task, classes);
}

static bool is_folder(const char *path) {
    struct stat status;
    return path && stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

Data task_open(const Job *job, Task *task, const char *path) {
    Arena *arena = job->arena;
    const Options *options = &job->options;
    const char *flag = preprocess_flag(&options->preprocessing);
    if (flag && !is_folder(options->training.data) && !is_folder(options->training.validation))
        reject("%s: %s applies to pictures, and arrays are taken as they are", path, flag);
    Dataset *dataset = is_folder(path) ? open_folder(job, task, path)
                                       : dataset_of_arrays(arena, path, task->model->graph);
    FOR_EACH (note, dataset->notes)
        job_note(job, "%s: %s", path, *note);
    choose_loss(job, task, dataset);
    Data data = settle_batch(job, task->model->graph, dataset);
    Labelling labelling = {.job = job, .task = task, .data = &data};
    if (!(dataset->unlabelled && task->labels_are_optional) &&
        !try_labels(check_labels, &labelling)) {
        dataset->columns.count = dataset->input_count;
        dataset->unlabelled = "its labels do not fit the model";
    }
    if (dataset->unlabelled)
        take_labels_file(job, task, class_count(&data.fit.output));
    require_same_data(arena, job->ranks, dataset, &task->facts);
    task->opened++;
    return data;
}

void task_note_leftover(const Job *job, const Data *data) {
    int64_t rest = data->dataset->count - data->samples;
    static const char why[] = "the model cannot take so few, and copies that filled up the batch "
                              "might change their results";
    if (!data->samples)
        reject("%s: it has %" PRId64 " sample%s: %s", data->dataset->path, rest, plural(rest), why);
    if (rest)
        job_note(job, "%s: the last batch, of %" PRId64 ", is left out: %s", data->dataset->path,
                 rest, why);
}

void json_classes(Text *json, const DataFacts *facts) {
    if (!facts->class_count) {
        json_add_string(json, "classes", NULL);
        return;
    }
    json_open(json, "classes", '[');
    for (int i = 0; i < facts->class_count; i++)
        json_add_string(json, NULL, facts->class_names[i]);
    json_close(json, ']');
}
