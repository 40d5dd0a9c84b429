/* Samples for a model, which stay on disk until they are read. A data set does not change once it
 * is in use, so threads may share it. */
#ifndef TAPER_DATA_DATASET_H
#define TAPER_DATA_DATASET_H

#include "data/array_file.h"
#include "data/augment.h"
#include "graph/graph.h"

/* One of the model's inputs, or a target. */
typedef struct {
    Tensor sample;            /* what reading gives: a batch of one, without data */
    const StoredArray *array; /* a row for each sample; NULL for pictures */
    /* In a caller's batch an array may have no such rows, as a list of boxes has not. `sample` is
     * then all of it. */
    bool is_whole;
} Column;

typedef struct {
    const char *path;
    int64_t bytes;
} PictureFile;

typedef struct {
    const char *path;
    int64_t count;
    int input_count;
    LIST(Column) columns; /* the inputs, and then the targets */
    ArrayFile *file;      /* a folder's has the labels alone */
    const PictureFile *pictures;
    PictureLayout layout;
    LIST(const char *) notes; /* for the user; a file's text, so escape them */
} Dataset;

/* Finds the graph's inputs by name (or `x` for the only one). Each has a row for each sample. */
Dataset *dataset_of_arrays(const char *path, ArrayFile *file, const Graph *graph);

/* Adds the labels, `y`, as a target, and says whether there are any. Before use, the caller may
 * give them another dtype, or another shape with as many elements. */
bool dataset_add_labels(Dataset *dataset);
/* Adds the target for one of a loss's inputs: the array or the model's input of that name; else the
 * next array that has only a position for a name; else, for the last, the labels. */
void dataset_add_target(Dataset *dataset, const Graph *model, const Port *port, bool is_last);
/* The name of an array that no column reads: `name` itself, or the labels' if it is one that labels
 * go by. NULL if there is none. */
const char *dataset_spare_array(const Dataset *dataset, const char *name);
/* Once all targets are added: checks the arguments that the export fixed, and notes other arrays.
 */
void dataset_note_unused(Dataset *dataset, const Graph *graph);
/* "'x' float32[64, 3], 'y' int64[64]" */
const char *dataset_describe(Arena *arena, const Dataset *dataset);

static inline int dataset_target_count(const Dataset *dataset) {
    return dataset->columns.count - dataset->input_count;
}

static inline Column *dataset_labels(const Dataset *dataset) {
    ensure(dataset_target_count(dataset) > 0);
    return &dataset->columns.items[dataset->input_count];
}

/* For each column, a tensor of that many rows, without data. */
Tensor *dataset_shapes(Arena *arena, const Dataset *dataset, int64_t rows);
/* Writes a sample into one row of each column's tensor. `noise` picks the augmentation. */
void dataset_read(Arena *arena, const Dataset *dataset, int64_t sample, Augmentation augmentation,
                  uint64_t noise, Tensor *columns, int64_t row);

#endif
