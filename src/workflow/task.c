#include "workflow/task.h"

#include "base/integer.h"
#include "data/matching.h"
#include "evaluate/teacher.h"
#include "train/agreement.h"
#include "workflow/classes.h"

#include <inttypes.h>
#include <sys/stat.h>

enum { DEFAULT_BATCH = 32 };

Task task_start(const Job *job, const Model *model) {
    CompileOptions compile = job_compile_options(job);
    Task task = {model, objective_open(job->arena, &job->options, model, &compile),
                 .metadata = model->metadata};
    require_same_model(job->arena, job->ranks, "their losses", task.objective.module);
    require_same_model(job->arena, job->ranks, "their teachers", task.objective.teacher.model);
    /* Labels that have no share of the loss serve only to measure. */
    task.drops_labels =
        job->options.teacher && job->options.teacher_weight == 1 && !task.objective.module;
    return task;
}

/* One data set on its way. */
typedef struct {
    const Job *job;
    Task *task;
    Data data;
} Opening;

/* ---- Its columns ---- */

static bool is_folder(const char *path) {
    struct stat status;
    return path && stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

static void tell(void *job, const char *text) {
    job_note(job, "%s", text);
}

static void open_arrays(Opening *opening, const DataOption *given) {
    const Job *job = opening->job;
    const Graph *graph = opening->task->model->graph;
    Data *data = &opening->data;
    Blame blame;
    blame_push(&blame, NULL, given->name);
    if (given->batches)
        data->batches = batches_open(job->arena, given->batches,
                                     &(BatchesOptions){given->name, graph, job->options.resize,
                                                       job->ranks, tell, (void *)job});
    ArrayFile *file = given->batches ? batches_first(data->batches)
                      : given->path  ? array_file_open(job->arena, given->path)
                                     : array_file_of(job->arena, given->arrays);
    data->dataset = dataset_of_arrays(given->name, file, graph);
    blame_pop(&blame);
}

/* For a module: a refusal lists what it takes beside what there is. */
static void with_both_sides(Opening *opening, void (*step)(void *)) {
    Arena *arena = opening->job->arena;
    Error error;
    if (accepts(step, opening, &error))
        return;
    if (!opening->task->objective.module)
        fail_again(&error);
    const char *sides = objective_describe_sides(arena, &opening->task->objective);
    fail_with(error.kind, "%s\n%s\nthe data holds %s", error_cause(&error), sides,
              dataset_describe(arena, opening->data.dataset));
}

static void add_module_targets(void *argument) {
    const Opening *opening = argument;
    const Objective *objective = &opening->task->objective;
    const Graph *module = objective->module->graph;
    Dataset *dataset = opening->data.dataset;
    int outputs = objective->model->outputs.count;
    for (int i = 0; i < outputs && i < module->inputs.count; i++) {
        const char *name = module->inputs.items[i].name,
                   *array = dataset_spare_array(dataset, name);
        if (array)
            reject("the loss's input '%.300s' would get the model's output %d, and not the array "
                   "'%.300s': a loss takes all the outputs in order, and then its targets",
                   name, i, array);
    }
    for (int i = 0, count = objective_target_count(objective); i < count; i++)
        dataset_add_target(dataset, objective->model, objective_target(objective, i),
                           i + 1 == count);
}

/* As a Hugging Face model does that is to return its own loss. */
static bool takes_labels(const Graph *graph) {
    FOR_EACH (input, graph->inputs)
        if (string_equal(input->name, "labels"))
            return !rank_of(graph->outputs.items[0].node);
    return false;
}

static void do_without_labels(const Job *job, Task *task, const Dataset *dataset) {
    Objective *objective = &task->objective;
    if (!task->drops_labels && !task->opened && HAS(&job->options, teacher_weight))
        reject("it has no labels to take the share of the loss that %s leaves them",
               SPELT(&job->options, teacher_weight));
    if (task->drops_labels || objective->teacher.model)
        return;
    if (takes_labels(objective->model))
        reject("it has no labels, since 'labels' is one of the model's inputs. Give --loss output "
               "to take the model's own loss, or export the model without that input");
    if (dataset->pictures && (!task->teaches_itself || task->opened))
        reject("its pictures have no labels");
    if (!task->teaches_itself || task->opened)
        reject("it has no labels, which are the array 'y', 'labels' or 'target'; it holds %s",
               list_arrays_named(job->arena, dataset->file->arrays, NULL));
    CompileOptions compile = job_compile_options(job);
    objective_set_teacher(job->arena, objective, &job->options, task->model, &compile);
    /* That suits outputs of any kind. */
    objective->teacher.matches_all = !job->options.loss && !HAS(&job->options, temperature);
    objective->teacher.kind = objective->teacher.matches_all ? LOSS_MSE : objective->teacher.kind;
    job_note(job, "%s has no labels, so the model learns from its float self", dataset->path);
}

/* Real targets are for regression, unless the options say otherwise. */
static void choose_loss(const Job *job, Task *task, const Dataset *dataset) {
    const Options *options = &job->options;
    if (task->has_met_labels || options->loss || options->label_smoothing > 0 ||
        HAS(options, class_weights) || !is_float(dataset_labels(dataset)->sample.dtype))
        return;
    if (HAS(options, temperature) && !task->opened)
        reject("its labels are floats, and %s is for classes: give --loss cross-entropy or bce",
               SPELT(options, temperature));
    task->objective.loss.kind = LOSS_MSE;
    if (!task->opened)
        task->objective.teacher.kind = LOSS_MSE;
}

static void add_targets(Opening *opening) {
    const Job *job = opening->job;
    Task *task = opening->task;
    Dataset *dataset = opening->data.dataset;
    Blame blame;
    blame_push(&blame, NULL, dataset->path);
    if (task->objective.module)
        with_both_sides(opening, add_module_targets);
    else if (task->objective.loss.kind != LOSS_OUTPUT && dataset_add_labels(dataset))
        choose_loss(job, task, dataset);
    else if (task->objective.loss.kind != LOSS_OUTPUT)
        do_without_labels(job, task, dataset);
    dataset_note_unused(dataset, task->model->graph);
    blame_pop(&blame);
    FOR_EACH (note, dataset->notes)
        job_note(job, "%s: %s", dataset->path, *note);
    opening->data.objective = task->objective;
    if (task->objective.teacher.model == task->model && dataset_target_count(dataset))
        opening->data.objective.teacher = (Distillation){0};
}

/* ---- Its batches ---- */

static int64_t usual_batch(const Job *job, const Objective *objective, const Dataset *dataset) {
    Arena *arena = job->arena;
    const Graph *graph = objective->model;
    int64_t resized = min_int(DEFAULT_BATCH, dataset->count);
    int64_t of_loss = objective->module ? graph_exported_batch(objective->module->graph) : 0;
    if (of_loss && (job->options.resize || !graph_exported_batch(graph)) &&
        batch_fits(arena, graph, dataset, of_loss))
        return of_loss * ranks_count(job->ranks);
    int64_t batch = job->options.resize && batch_fits(arena, graph, dataset, resized)
                        ? resized
                        : choose_batch(arena, graph, dataset, DEFAULT_BATCH);
    if (!job->options.resize && graph_exported_batch(graph) && batch < DEFAULT_BATCH &&
        batch < dataset->count && batch_fits(arena, graph, dataset, resized))
        job_info(job, "%s goes at the export's batch of %" PRId64 "; --resize allows a larger one",
                 dataset->path, batch);
    bool splits =
        !job->ranks || (!of_loss && batch_fits(arena, graph, dataset, job_shard_rows(job, batch)));
    return splits ? batch : batch * ranks_count(job->ranks);
}

static void settle_dataset(const Job *job, Data *data) {
    Arena *arena = job->arena;
    const Graph *graph = data->objective.model;
    const Dataset *dataset = data->dataset;
    int64_t given = job->options.batch, exported = graph_exported_batch(graph);
    int64_t batch = given ? given : usual_batch(job, &data->objective, dataset);
    bool shrinks = dataset->count < batch &&
                   batch_fits(arena, graph, dataset, job_shard_rows(job, dataset->count));
    data->batch = shrinks ? dataset->count : batch;
    data->rows = job_shard_rows(job, data->batch);
    data->fit = fit_batch(arena, graph, dataset, data->rows);
    data->outputs = output_shapes(arena, data->fit.graph, data->fit.sizes);
    require_batch_first(arena, graph, dataset, data->rows);
    /* Ranks may share the exported batch, or take one each. */
    bool is_whole =
        batch == exported || (exported && !job->options.resize && batch % ranks_count(job->ranks));
    require_batch(arena, graph, dataset,
                  is_whole   ? batch
                  : exported ? job_shard_rows(job, batch)
                             : data->rows,
                  job->options.resize);
}

static void settle_batches(const Job *job, Data *data) {
    const Graph *graph = data->objective.model;
    data->batch = batches_settle(data->batches, data->dataset);
    data->rows = batches_own_rows(data->batches);
    require_batch(job->arena, graph, data->dataset,
                  data->batch == graph_exported_batch(graph) ? data->batch : data->rows,
                  job->options.resize);
    data->fit = fit_batch(job->arena, graph, data->dataset, data->rows);
    data->outputs = output_shapes(job->arena, data->fit.graph, data->fit.sizes);
    data->fills =
        batch_can_be_filled(job->arena, &data->fit, objective_outputs_read(&data->objective),
                            job_compile_options(job).mode);
    if (job->ranks)
        job_info(job, "%s: %s", data->dataset->path,
                 data->batch == data->dataset->count
                     ? "every rank has the same batches, and takes a part of each"
                     : "each rank has batches of its own");
}

/* ---- Its fit with the objective ---- */

static void check_labels(void *argument) {
    const Opening *opening = argument;
    const Job *job = opening->job;
    const Data *data = &opening->data;
    const Loss *loss = &data->objective.loss;
    objective_require_known_size(&data->objective, 0);
    int64_t classes = fit_labels(job->arena, data->dataset, loss, data->outputs, data->rows);
    if (!job->options.loss)
        require_plain_label_column(job->arena, loss, data->dataset);
    if (!job->options.loss && loss->kind == LOSS_MSE && !opening->task->has_met_labels)
        job_info(job, "%s: the loss is mse, since the labels are floats", data->dataset->path);
    if (data->batches && loss->kind == LOSS_CROSS_ENTROPY)
        batches_mix_labels(data->batches, data->outputs->dtype);
    if (!data->dataset->pictures)
        task_take_names(job, opening->task, classes);
    opening->task->has_met_labels = true;
}

static Batch first_shapes(Arena *arena, const Data *data) {
    return batch_of(data->dataset, dataset_shapes(arena, data->dataset, data->rows), (Shard){0});
}

static void check_objective(void *argument) {
    const Opening *opening = argument;
    const Data *data = &opening->data;
    Batch batch = first_shapes(opening->job->arena, data);
    require_objective(opening->job->arena, &data->objective, &batch, data->fit.graph, data->rows);
}

static void fit_objective(Opening *opening) {
    const Job *job = opening->job;
    Dataset *dataset = opening->data.dataset;
    bool has_labels =
        opening->data.objective.loss.kind < LOSS_OUTPUT && dataset_target_count(dataset);
    if (has_labels && !task_try_labels(job, opening->task, check_labels, opening))
        dataset->columns.count = dataset->input_count;
    if (!has_labels || !dataset_target_count(dataset))
        task_take_names(job, opening->task,
                        class_count_of(opening->data.fit.graph, opening->data.outputs));
    Blame blame;
    blame_push(&blame, NULL, dataset->path);
    with_both_sides(opening, check_objective);
    blame_pop(&blame);
    if (job->ranks && opening->data.objective.loss.kind >= LOSS_OUTPUT && !opening->task->opened)
        job_info(job, "each rank takes the loss of its own samples, as under PyTorch's "
                      "DistributedDataParallel");
}

Data task_open(const Job *job, Task *task, const DataOption *given) {
    const Options *options = &job->options;
    Preprocessing wanted = preprocessing(options);
    const char *flag = preprocess_flag(&wanted);
    if (flag && !is_folder(options->data.path) && !is_folder(options->val.path))
        reject("%s: %s applies to pictures, and arrays are taken as they are", given->name, flag);
    Opening opening = {job, .task = task};
    Data *data = &opening.data;
    if (is_folder(given->path))
        data->dataset = task_open_folder(job, task, given->path);
    else
        open_arrays(&opening, given);
    add_targets(&opening);
    (data->batches ? settle_batches : settle_dataset)(job, data);
    fit_objective(&opening);
    if (!data->batches)
        data->samples = samples_that_fit(job->arena, &data->objective, data->dataset, data->rows,
                                         job_compile_options(job).mode);
    require_same_data(job->arena, job->ranks, data->dataset, &task->metadata);
    task->opened++;
    return *data;
}

void task_plan_evaluation(const Job *job, const Data *data) {
    const Objective *objective = &data->objective;
    Batch batch = first_shapes(job->arena, data);
    if (HAS(&job->options, metric) && !objective_takes(objective, batch.target_count))
        reject("%s: it has no labels to measure a metric by", data->dataset->path);
    if (HAS(&job->options, metric))
        metrics_plan(
            job->arena, objective,
            &(Operands){data->outputs, &batch,
                        .taught = teacher_shapes(job->arena, objective->teacher.runner, &batch)},
            (Metric)job->options.metric);
    if (data->batches)
        return;
    int64_t rest = data->dataset->count - data->samples;
    const char *why =
        objective->module
            ? "the model or the loss cannot take so few; export both with a dynamic batch"
            : "the model cannot take so few, and copies that filled up the batch "
              "might change their results";
    if (!data->samples)
        reject("%s: it has %" PRId64 " sample%s: %s", data->dataset->path, rest, plural(rest), why);
    if (rest)
        job_note(job, "%s: the last batch, of %" PRId64 ", is left out: %s", data->dataset->path,
                 rest, why);
}

void json_classes(Text *json, const ModelMetadata *metadata) {
    if (!metadata->class_count) {
        json_add_string(json, "classes", NULL);
        return;
    }
    json_open(json, "classes", '[');
    for (int i = 0; i < metadata->class_count; i++)
        json_add_string(json, NULL, metadata->class_names[i]);
    json_close(json, ']');
}
