#include "data/dataset.h"

#include "base/text.h"
#include "data/array_file.h"
#include "data/matching.h"
#include "graph/signature.h"

#include <inttypes.h>

static bool is_used(const Dataset *dataset, const StoredArray *array) {
    FOR_EACH (column, dataset->columns)
        if (column->array == array)
            return true;
    return false;
}

static const char *list_unused(ArrayFile *file, const Dataset *dataset, const Graph *graph) {
    bool *used = NEW_ARRAY(file->arena, bool, file->arrays.count);
    for (int i = 0; i < file->arrays.count; i++) {
        const StoredArray *array = &file->arrays.items[i];
        const Constant *constant =
            is_used(dataset, array) ? NULL : match_constant(graph, array->name);
        if (constant)
            require_constant(file->arena, constant, array_file_take(file, array->name));
        used[i] = constant || is_used(dataset, array);
    }
    return list_arrays_named(file->arena, file->arrays, used);
}

static void add_column(Arena *arena, Dataset *dataset, const StoredArray *array) {
    Tensor sample = array->tensor;
    if (!sample.rank || !sample.shape[0])
        reject("'%.300s' is %s, which holds no samples", array->name, array_describe(arena, array));
    if (dataset->columns.count && sample.shape[0] != dataset->count)
        reject("its arrays have different lengths: '%.300s' has %" PRId64
               " samples, and '%.300s' has %" PRId64,
               dataset->columns.items[0].array->name, dataset->count, array->name, sample.shape[0]);
    dataset->count = sample.shape[0];
    sample.shape[0] = 1;
    sample.data = NULL;
    PUSH(arena, dataset->columns, (Column){sample, array});
}

static void add_input(Dataset *dataset, ArrayFile *file, const Graph *graph, int index) {
    Arena *arena = file->arena;
    const Port *input = &graph->inputs.items[index];
    if (input_is_number(input->node))
        unsupported("the input '%.300s' is a dynamic Python int, which has no value for each "
                    "sample; export the model with it fixed",
                    input->name);
    const StoredArray *array =
        array_file_take(file, match_array(arena, graph, index, file->arrays)->name);
    add_column(arena, dataset, array);
    const char *note = match_dtype(arena, input, array);
    if (note)
        PUSH(arena, dataset->notes, note);
    dataset->columns.items[index].sample.dtype = dtype_of(input->node);
}

/* An input may have one of these names, as in forward(x, y). */
static const StoredArray *take_labels(const Dataset *dataset, ArrayFile *file) {
    const char *names[] = {"y", "target", "labels",
                           string_format(file->arena, "arr_%d", dataset->input_count)};
    for (int i = 0; i < COUNT_OF(names); i++)
        FOR_EACH (array, file->arrays)
            if (string_equal(array->name, names[i]) && !is_used(dataset, array))
                return array_file_take(file, names[i]);
    return NULL;
}

/* As a Hugging Face model does that is to return its own loss. */
static bool takes_labels(const Graph *graph) {
    FOR_EACH (input, graph->inputs)
        if (string_equal(input->name, "labels"))
            return !rank_of(graph->outputs.count ? graph->outputs.items[0].node : input->node);
    return false;
}

Dataset *dataset_of_arrays(Arena *arena, const char *path, const Graph *graph) {
    if (!graph->inputs.count)
        reject("the model takes no input, so it cannot take data");
    Blame blame;
    blame_push(&blame, NULL, path);
    ArrayFile *file = array_file_open(arena, path);
    Dataset *dataset = NEW(arena, Dataset);
    *dataset = (Dataset){.path = string_copy(arena, path), .input_count = graph->inputs.count};
    for (int i = 0; i < graph->inputs.count; i++)
        add_input(dataset, file, graph, i);
    const StoredArray *labels = take_labels(dataset, file);
    if (labels)
        add_column(arena, dataset, labels);
    else if (takes_labels(graph))
        dataset->unlabelled =
            "it has no labels, since 'labels' is one of the model's inputs. taper "
            "computes the loss itself: export the model without that input, so "
            "that its first output is the scores";
    else
        dataset->unlabelled = string_format(
            arena, "it has no labels, which are the array 'y', 'labels' or 'target'; it holds %s",
            list_arrays_named(arena, file->arrays, NULL));
    const char *unused = list_unused(file, dataset, graph);
    if (unused[0])
        PUSH(arena, dataset->notes, string_format(arena, "the model has no input for %s", unused));
    blame_pop(&blame);
    return dataset;
}

Column *dataset_labels(const Dataset *dataset) {
    if (dataset->unlabelled)
        reject("%s", dataset->unlabelled);
    return &dataset->columns.items[dataset->input_count];
}

Tensor *dataset_shapes(Arena *arena, const Dataset *dataset, int64_t rows) {
    Tensor *shapes = NEW_ARRAY(arena, Tensor, dataset->columns.count);
    for (int i = 0; i < dataset->columns.count; i++) {
        shapes[i] = dataset->columns.items[i].sample;
        shapes[i].shape[0] = rows;
    }
    return shapes;
}

static void read_picture(Arena *arena, const Dataset *dataset, int64_t sample,
                         Augmentation augmentation, uint64_t noise, Tensor *batch, int64_t row) {
    const char *path = dataset->pictures[sample].path;
    Arena *scratch = arena_create(arena);
    Bytes bytes = file_read(scratch, path);
    Blame blame;
    blame_push(&blame, NULL, path);
    Picture picture = picture_decode(scratch, bytes);
    PictureLayout layout = dataset->layout;
    if (augmentation.crop) /* the random window takes the central one's place */
        layout.crop = 0;
    picture = augment_picture(scratch, picture, &layout, augmentation, noise);
    picture_store(scratch, picture, &layout, batch, row);
    blame_pop(&blame);
    arena_free(scratch);
}

void dataset_read(Arena *arena, const Dataset *dataset, int64_t sample, Augmentation augmentation,
                  uint64_t noise, Tensor *columns, int64_t row) {
    for (int i = 0; i < dataset->columns.count; i++) {
        const Column *column = &dataset->columns.items[i];
        if (!column->array) {
            read_picture(arena, dataset, sample, augmentation, noise, &columns[i], row);
            continue;
        }
        int64_t count = tensor_count(&column->sample);
        Blame blame;
        blame_push(&blame, NULL, dataset->path);
        array_read(arena, column->array, sample * count, count, column->sample.dtype,
                   (char *)columns[i].data + row * tensor_bytes(&column->sample));
        blame_pop(&blame);
    }
}
