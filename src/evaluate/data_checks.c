#include "evaluate/data_checks.h"

#include "base/integer.h"
#include "data/array_file.h"
#include "evaluate/teacher.h"
#include "graph/signature.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { LABELS_AT_ONCE = 1 << 16 };

Tensor *output_shapes(Arena *arena, const Graph *graph, const int64_t *sizes) {
    Tensor *shapes = NEW_ARRAY(arena, Tensor, graph->outputs.count);
    for (int i = 0; i < graph->outputs.count; i++)
        shapes[i] = type_resolve(&graph->outputs.items[i].node->type, sizes);
    return shapes;
}

Fit fit_batch(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows) {
    if (!graph->outputs.count)
        reject("the model has no output");
    const Tensor *inputs = dataset_shapes(arena, dataset, rows);
    Blame blame;
    blame_push(&blame, NULL, dataset->path);
    Fit fit = fit_rows(arena, graph, dataset->input_count, inputs, false);
    blame_pop(&blame);
    return fit;
}

typedef struct {
    Arena *arena;
    const Graph *graph;
    const Dataset *dataset;
    int64_t rows;
} BatchSize;

static void try_batch(void *argument) {
    const BatchSize *size = argument;
    fit_batch(size->arena, size->graph, size->dataset, size->rows);
}

bool batch_fits(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows) {
    BatchSize size = {arena_create(arena), graph, dataset, rows};
    Error error;
    bool fits = attempt(try_batch, &size, &error);
    arena_free(size.arena);
    if (!fits && error.kind != ERROR_INVALID)
        fail_again(&error);
    return fits;
}

int64_t choose_batch(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t wanted) {
    if (graph_exported_batch(graph))
        return graph_exported_batch(graph);
    wanted = min_int(wanted, dataset->count);
    const Node *input = graph->inputs.items[0].node;
    int64_t example = rank_of(input) ? expr_hint(extent_of(input, 0)) : 0;
    bool needs_example = example > 0 && !batch_fits(arena, graph, dataset, wanted) &&
                         batch_fits(arena, graph, dataset, example);
    return needs_example ? example : wanted;
}

void require_batch(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows,
                   bool resizes) {
    Arena *scratch = arena_create(arena);
    Blame blame;
    blame_push(&blame, NULL, dataset->path);
    require_sizes(scratch, graph, dataset->input_count, dataset_shapes(scratch, dataset, rows),
                  resizes);
    blame_pop(&blame);
    arena_free(scratch);
}

bool batch_can_be_filled(Arena *arena, const Fit *fit, int outputs, Mode mode) {
    Arena *scratch = arena_create(arena);
    Graph scored = *fit->graph;
    scored.outputs.count = outputs;
    bool can = mode_keeps_rows_apart(scratch, &scored, fit->sizes, mode);
    arena_free(scratch);
    return can;
}

void require_objective(Arena *arena, const Objective *objective, const Batch *batch,
                       const Graph *graph, int64_t filled) {
    int64_t rows = batch_rows(batch);
    Tensor *inputs = arena_copy(arena, batch->inputs, (size_t)batch->input_count, sizeof *inputs);
    for (int i = 0; i < batch->input_count; i++)
        inputs[i] = trim_rows(inputs[i], rows, filled);
    const int64_t *sizes = sizes_of_inputs(arena, graph, batch->input_count, inputs);
    if (!objective_takes(objective, batch->target_count))
        return;
    Tensor *outputs = output_shapes(arena, graph, sizes);
    for (int i = 0; i < graph->outputs.count; i++)
        outputs[i] = trim_rows(outputs[i], filled, rows);
    const Tensor *taught = teacher_shapes(arena, objective->teacher.runner, batch);
    objective_weigh(arena, objective, &(Operands){outputs, batch, .taught = taught});
}

typedef struct {
    Arena *arena;
    const Objective *objective;
    Batch batch;
    const Graph *graph;
    int64_t filled;
} LastBatch;

static void try_last_batch(void *argument) {
    const LastBatch *last = argument;
    require_objective(last->arena, last->objective, &last->batch, last->graph, last->filled);
}

int64_t samples_that_fit(Arena *arena, const Objective *objective, const Dataset *dataset,
                         int64_t rows, Mode mode) {
    int64_t rest = dataset->count % rows;
    if (!rest)
        return dataset->count;
    Arena *scratch = arena_create(arena);
    Fit fit = fit_batch(scratch, objective->model, dataset, rows);
    LastBatch last = {scratch, objective,
                      batch_of(dataset, dataset_shapes(scratch, dataset, rest), (Shard){0}),
                      fit.graph, rest};
    Error error;
    bool fits = accepts(try_last_batch, &last, &error);
    last.filled = rows;
    fits = fits || (batch_can_be_filled(scratch, &fit, objective_outputs_read(objective), mode) &&
                    accepts(try_last_batch, &last, &error));
    arena_free(scratch);
    return fits ? dataset->count : dataset->count - rest;
}

/* The lengths of all RNNs and all attention, added up. */
static int64_t sequence_lengths(Arena *arena, const Graph *graph, const int64_t *sizes) {
    const bool *live = graph_live_nodes(arena, graph);
    int64_t total = 0;
    FOR_EACH (each, graph->nodes) {
        const Node *node = *each;
        if (live[node->id] && node->op == OP_rnn)
            total += type_resolve(&node->inputs[0]->type, sizes).shape[0];
        if (live[node->id] && node->op == OP_attention)
            total += type_resolve(&node->inputs[1]->type, sizes).shape[2];
    }
    return total;
}

static bool changes_a_later_axis(const Graph *graph, const Dataset *dataset) {
    for (int i = 0; i < graph->inputs.count; i++) {
        const Node *input = graph->inputs.items[i].node;
        for (int axis = 1; axis < rank_of(input); axis++)
            if (expr_is_fixed(extent_of(input, axis)) &&
                !expr_is(extent_of(input, axis), dataset->columns.items[i].sample.shape[axis]))
                return true;
    }
    return false;
}

void require_batch_first(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows) {
    Arena *scratch = arena_create(arena);
    int64_t exported = sequence_lengths(scratch, graph, NULL);
    bool swapped = false;
    if (exported) {
        Fit fit = fit_batch(scratch, graph, dataset, rows);
        int64_t lengths = sequence_lengths(scratch, fit.graph, fit.sizes);
        /* A fixed axis that could change, and was no length, was the batch. */
        swapped = lengths == exported && changes_a_later_axis(graph, dataset);
        int64_t other = rows > 2 && !graph_exported_batch(graph) ? rows - 1 : rows + 1;
        if (batch_fits(scratch, graph, dataset, other)) {
            fit = fit_batch(scratch, graph, dataset, other);
            swapped |= sequence_lengths(scratch, fit.graph, fit.sizes) != lengths;
        }
    }
    if (swapped)
        reject("its inputs' first axis is a sequence's length, and data has a sample on each row; "
               "export it with batch_first=True, or inside a module that transposes them");
    arena_free(scratch);
}

static bool same_shape(const Tensor *a, const Tensor *b) {
    return a->rank == b->rank && memcmp(a->shape, b->shape, (size_t)a->rank * sizeof(int64_t)) == 0;
}

/* Keeps the first axis, which is the batch's. */
static Tensor squeeze(Tensor tensor) {
    int rank = tensor.rank ? 1 : 0;
    for (int axis = 1; axis < tensor.rank; axis++)
        if (tensor.shape[axis] != 1)
            tensor.shape[rank++] = tensor.shape[axis];
    tensor.rank = rank;
    return tensor;
}

static Tensor without_axis(Tensor tensor, int dropped) {
    tensor.rank--;
    for (int axis = dropped; axis < tensor.rank; axis++)
        tensor.shape[axis] = tensor.shape[axis + 1];
    return tensor;
}

/* Whether the two differ only in axes of extent 1, as a column does from a vector. */
static bool can_reshape(Tensor from, Tensor to) {
    from = squeeze(from);
    to = squeeze(to);
    return same_shape(&from, &to);
}

/* The shape that the loss takes for these labels, or rank 0 if there is none. */
static Tensor wanted_labels(const Loss *loss, const Tensor *output, Tensor labels) {
    if (loss->kind != LOSS_CROSS_ENTROPY || is_float(labels.dtype))
        return can_reshape(labels, *output) ? *output : (Tensor){0};
    labels.dtype = I64;
    if (output->rank < 2)
        return (Tensor){0};
    if (loss_class_axis(loss, output, &labels) >= 0)
        return labels;
    for (int i = 0; i < 2; i++) {
        Tensor wanted = without_axis(*output, i ? 1 : output->rank - 1);
        wanted.dtype = I64;
        if (can_reshape(labels, wanted))
            return wanted;
    }
    return (Tensor){0};
}

static void check_range(Arena *arena, const Column *column, const Loss *loss, int64_t classes) {
    Arena *scratch = arena_create(arena);
    int64_t *labels = NEW_ARRAY(scratch, int64_t, LABELS_AT_ONCE);
    int64_t total = tensor_count(&column->array->tensor), counted = 0;
    for (int64_t first = 0; first < total; first += LABELS_AT_ONCE) {
        int64_t count = min_int(total - first, LABELS_AT_ONCE);
        array_read(scratch, column->array, first, count, I64, labels);
        for (int64_t i = 0; i < count; i++) {
            if (labels[i] == loss->ignore_index)
                continue;
            counted++;
            if (labels[i] < 0 || labels[i] >= classes)
                reject("the label %" PRId64 " of sample %" PRId64 " is out of range: the model has "
                       "%" PRId64 " class%s, from 0 to %" PRId64,
                       labels[i], (first + i) / tensor_count(&column->sample), classes,
                       classes == 1 ? "" : "es", classes - 1);
        }
    }
    if (!counted)
        reject("every label is the ignored one, %" PRId64, loss->ignore_index);
    arena_free(scratch);
}

/* With a negative axis, each label is a probability by itself. */
static void check_probabilities(Arena *arena, const Column *column, int axis) {
    Arena *scratch = arena_create(arena);
    Tensor labels = column->sample;
    int64_t each = tensor_count(&labels), samples = column->array->tensor.shape[0];
    int64_t rows = labels.shape[0] = ceil_div(LABELS_AT_ONCE, each);
    labels = tensor_create(scratch, F32, labels.rank, labels.shape);
    for (int64_t first = 0; first < samples; first += rows) {
        labels.shape[0] = min_int(samples - first, rows);
        array_read(scratch, column->array, first * each, labels.shape[0] * each, F32, labels.data);
        int64_t wrong = axis < 0 ? find_outside_unit(&labels) : find_improbable(&labels, axis);
        if (wrong >= 0 && axis < 0)
            reject("bce takes labels from 0 to 1, and sample %" PRId64 " has %g",
                   first + wrong / each, tensor_get(&labels, wrong));
        if (wrong >= 0)
            reject("the labels of sample %" PRId64 " are floats, but no probabilities that add up "
                   "to 1 along dimension %d; the loss for real targets is mse, and for several "
                   "labels a sample bce",
                   first + wrong / each, axis);
    }
    arena_free(scratch);
}

int64_t fit_labels(Arena *arena, Dataset *dataset, const Loss *loss, const Tensor *output,
                   int64_t rows) {
    if (!is_float(output->dtype))
        reject("a loss needs floats, and the model's first output is %s",
               tensor_describe(arena, output));
    Blame blame;
    blame_push(&blame, NULL, dataset->path);
    Column *column = dataset_labels(dataset);
    const char *name = column->array->name, *described = array_describe(arena, column->array);
    bool classifies = loss->kind == LOSS_CROSS_ENTROPY;
    bool is_soft = classifies && is_float(column->array->tensor.dtype);
    Tensor labels =
        wanted_labels(loss, output, dataset_shapes(arena, dataset, rows)[dataset->input_count]);
    if (is_soft && labels.rank < 2)
        reject("'%s' is %s, and cross-entropy takes the classes' indices as integers, or "
               "probabilities shaped like the model's %s; the loss for real targets is mse",
               name, described, tensor_describe(arena, output));
    if (!labels.rank)
        reject("'%s' is %s, and the model gives %s for a batch of %" PRId64 "; %s takes %s", name,
               described, tensor_describe(arena, output), rows, loss_name(loss),
               classifies ? "labels shaped like that, less its axis of classes"
                          : "targets shaped like that");
    column->sample = labels;
    if (!column->is_whole)
        column->sample.shape[0] = 1;
    int64_t classes = classifies ? output->shape[loss_class_axis(loss, output, &labels)] : 0;
    if (classifies && classes < 2)
        reject("cross-entropy needs two classes or more, and the model gives %s",
               tensor_describe(arena, output));
    labels.data = NULL;
    loss_check_labels(arena, loss, output, &labels);
    bool is_all = !dataset->file->is_passing; /* a caller's batches are checked as they come */
    if (is_all && (is_soft || loss->kind == LOSS_BCE))
        check_probabilities(arena, column, is_soft ? loss_class_axis(loss, output, &labels) : -1);
    else if (is_all && classifies)
        check_range(arena, column, loss, classes);
    blame_pop(&blame);
    return classes;
}

int64_t find_not_finite(const Tensor *tensor) {
    for (int64_t i = 0, count = is_float(tensor->dtype) ? tensor_count(tensor) : 0; i < count; i++)
        if (!isfinite(tensor_get(tensor, i)))
            return i;
    return -1;
}

const char *describe_not_finite(Arena *arena, const Sampling *sampling, int64_t number) {
    const Dataset *dataset = sampling->dataset;
    if (dataset->pictures)
        return NULL;
    Tensor *columns = dataset_shapes(arena, dataset, 1);
    for (Tensor *column = columns; column < columns + dataset->columns.count; column++)
        *column = tensor_create(arena, column->dtype, column->rank, column->shape);
    for (int64_t row = 0; row < sampling_rows(sampling, number); row++) {
        int64_t sample = sampling_sample(sampling, number, row);
        dataset_read(arena, dataset, sample, (Augmentation){0}, 0, columns, 0);
        for (int i = 0; i < dataset->columns.count; i++)
            if (find_not_finite(&columns[i]) >= 0)
                return string_format(
                    arena, "%s: sample %" PRId64 " of '%.300s' holds a NaN or an infinity",
                    dataset->path, sample, dataset->columns.items[i].array->name);
    }
    return NULL;
}
