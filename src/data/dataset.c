#include "data/dataset.h"

#include "base/text.h"
#include "data/matching.h"
#include "graph/signature.h"

#include <inttypes.h>
#include <string.h>

static bool is_used(const Dataset *dataset, const StoredArray *array) {
    FOR_EACH (column, dataset->columns)
        if (column->array == array)
            return true;
    return false;
}

static bool is_spare(const Dataset *dataset, const char *name) {
    FOR_EACH (array, dataset->file->arrays)
        if (string_equal(array->name, name))
            return !is_used(dataset, array);
    return false;
}

static void add_column(Dataset *dataset, const char *name) {
    Arena *arena = dataset->file->arena;
    const StoredArray *array = array_file_take(dataset->file, name);
    Tensor sample = array->tensor;
    sample.data = NULL;
    if (!dataset->columns.count)
        dataset->count = sample.rank ? sample.shape[0] : 1;
    bool has_rows = sample.rank && sample.shape[0] == dataset->count;
    if (!dataset->count || (!sample.rank && !dataset->file->is_passing))
        reject("'%.300s' is %s, which holds no samples", name, array_describe(arena, array));
    if (!has_rows && !dataset->file->is_passing)
        reject("its arrays have different lengths: '%.300s' has %" PRId64
               " samples, and '%.300s' has %" PRId64,
               dataset->columns.items[0].array->name, dataset->count, name, sample.shape[0]);
    if (has_rows)
        sample.shape[0] = 1;
    PUSH(arena, dataset->columns, (Column){sample, array, !has_rows});
}

/* The latest column is read as the port takes it. */
static void convert_column(Dataset *dataset, const Port *port) {
    Column *column = &dataset->columns.items[dataset->columns.count - 1];
    const char *note = match_dtype(dataset->file->arena, port, column->array);
    if (note)
        PUSH(dataset->file->arena, dataset->notes, note);
    column->sample.dtype = dtype_of(port->node);
}

static void require_tensor(const Port *port) {
    if (input_is_number(port->node))
        unsupported("the input '%.300s' is a dynamic Python int, which has no value for each "
                    "sample; export the model with it fixed",
                    port->name);
}

Dataset *dataset_of_arrays(const char *path, ArrayFile *file, const Graph *graph) {
    if (!graph->inputs.count)
        reject("the model takes no input, so it cannot take data");
    Arena *arena = file->arena;
    Dataset *dataset = NEW(arena, Dataset);
    *dataset =
        (Dataset){string_copy(arena, path), .input_count = graph->inputs.count, .file = file};
    for (int i = 0; i < graph->inputs.count; i++) {
        require_tensor(&graph->inputs.items[i]);
        add_column(dataset, match_array(arena, graph, i, file->arrays)->name);
        convert_column(dataset, &graph->inputs.items[i]);
    }
    return dataset;
}

static const char *const label_names[] = {"y", "target", "labels"};

/* As numpy.savez names those that it is given in order. */
static const char *next_by_position(const Dataset *dataset) {
    for (int i = dataset->input_count; i <= dataset->columns.count; i++) {
        const char *name = string_format(dataset->file->arena, "arr_%d", i);
        if (is_spare(dataset, name))
            return name;
    }
    return NULL;
}

/* An input may have one of these names, as in forward(x, y). */
static const char *find_labels(const Dataset *dataset) {
    for (int i = 0; i < COUNT_OF(label_names); i++)
        if (is_spare(dataset, label_names[i]))
            return label_names[i];
    return next_by_position(dataset);
}

bool dataset_add_labels(Dataset *dataset) {
    const char *name = find_labels(dataset);
    if (name)
        add_column(dataset, name);
    return name;
}

const char *dataset_spare_array(const Dataset *dataset, const char *name) {
    if (is_spare(dataset, name))
        return name;
    for (int i = 0; i < COUNT_OF(label_names); i++)
        if (string_equal(name, label_names[i]))
            return find_labels(dataset);
    return NULL;
}

/* Which of the model's inputs goes by that name, in the model or in the data; or -1. */
static int input_named(const Dataset *dataset, const Graph *model, const char *name) {
    for (int i = 0; i < dataset->input_count; i++) {
        const StoredArray *array = dataset->columns.items[i].array;
        if (string_equal(name, model->inputs.items[i].name) ||
            string_equal(name, array ? array->name : "x"))
            return i;
    }
    return -1;
}

void dataset_add_target(Dataset *dataset, const Graph *model, const Port *port, bool is_last) {
    Arena *arena = dataset->file->arena;
    require_tensor(port);
    bool is_there = is_spare(dataset, port->name);
    int input = is_there ? -1 : input_named(dataset, model, port->name);
    const char *name = is_there  ? port->name
                       : is_last ? find_labels(dataset)
                                 : next_by_position(dataset);
    if (input >= 0) {
        Column same = dataset->columns.items[input];
        PUSH(arena, dataset->columns, same);
    } else if (name) {
        add_column(dataset, name);
    } else {
        reject("there is no array for the target '%.300s'", port->name);
    }
    if (dataset->columns.items[dataset->columns.count - 1].array)
        convert_column(dataset, port);
}

void dataset_note_unused(Dataset *dataset, const Graph *graph) {
    ArrayFile *file = dataset->file;
    bool *used = NEW_ARRAY(file->arena, bool, file->arrays.count);
    for (int i = 0; i < file->arrays.count; i++) {
        const StoredArray *array = &file->arrays.items[i];
        const Constant *constant =
            is_used(dataset, array) ? NULL : match_constant(graph, array->name);
        if (constant)
            require_constant(file->arena, constant, array_file_take(file, array->name));
        used[i] = constant || is_used(dataset, array) || dataset->pictures;
        /* Which of a caller's were meant for the labels, then? */
        if (!used[i] && file->descriptor < 0 && dataset_target_count(dataset) &&
            string_starts_with(array->name, "arr_"))
            reject("it has %d items, and the model and the loss take %d", file->arrays.count,
                   dataset->columns.count);
    }
    const char *unused = list_arrays_named(file->arena, file->arrays, used);
    if (unused[0])
        PUSH(file->arena, dataset->notes,
             string_format(file->arena, "the model has no input for %s", unused));
}

const char *dataset_describe(Arena *arena, const Dataset *dataset) {
    enum { MOST_LISTED = 12 };
    Text text = text_start(arena);
    text_add(&text, "%s", dataset->pictures ? "pictures" : "");
    StoredArrays arrays = dataset->file->arrays;
    for (int i = 0; i < arrays.count && i < MOST_LISTED; i++)
        text_add(&text, "%s'%.100s' %s", text.length ? ", " : "", arrays.items[i].name,
                 array_describe(arena, array_file_take(dataset->file, arrays.items[i].name)));
    text_add(&text, "%s", arrays.count > MOST_LISTED ? ", ..." : "");
    return text.chars;
}

Tensor *dataset_shapes(Arena *arena, const Dataset *dataset, int64_t rows) {
    Tensor *shapes = NEW_ARRAY(arena, Tensor, dataset->columns.count);
    for (int i = 0; i < dataset->columns.count; i++) {
        shapes[i] = dataset->columns.items[i].sample;
        if (!dataset->columns.items[i].is_whole)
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
        int64_t count = tensor_count(&column->sample), bytes = tensor_bytes(&column->sample);
        char *place = (char *)columns[i].data + (column->is_whole ? 0 : row * bytes);
        if (column->array) {
            Blame blame;
            blame_push(&blame, NULL, dataset->path);
            array_read(arena, column->array, column->is_whole ? 0 : sample * count, count,
                       column->sample.dtype, place);
            blame_pop(&blame);
        } else if (i) { /* the picture is a target too */
            memcpy(place, (char *)columns[0].data + row * bytes, (size_t)bytes);
        } else {
            read_picture(arena, dataset, sample, augmentation, noise, columns, row);
        }
    }
}
