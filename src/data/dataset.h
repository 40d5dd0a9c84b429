/* Samples for a model, which stay on disk until they are read. A data set does not change once it
 * is in use, so threads may share it. */
#ifndef TAPER_DATA_DATASET_H
#define TAPER_DATA_DATASET_H

#include "data/augment.h"
#include "data/stored.h"
#include "graph/graph.h"

/* One of the model's inputs, or the labels. */
typedef struct {
    Tensor sample;            /* what reading gives: a batch of one, without data */
    const StoredArray *array; /* a row for each sample; NULL for pictures */
} Column;

typedef struct {
    const char *path;
    int64_t bytes;
} PictureFile;

typedef struct {
    const char *path;
    int64_t count;
    int input_count;
    LIST(Column) columns;   /* the inputs, and then the labels if there are any */
    const char *unlabelled; /* why there are none, or NULL */
    const PictureFile *pictures;
    PictureLayout layout;
    LIST(const char *) notes; /* for the user; a file's text, so escape them */
} Dataset;

/* A .npz or .safetensors file with the graph's inputs by name (or `x` for the only one), and
 * perhaps the labels, `y`. Each has a row for each sample. */
Dataset *dataset_of_arrays(Arena *arena, const char *path, const Graph *graph);

/* Rejects a data set with none. Before use, the caller may give them another dtype, or another
 * shape with as many elements. */
Column *dataset_labels(const Dataset *dataset);
/* For each column, a tensor of that many rows, without data. */
Tensor *dataset_shapes(Arena *arena, const Dataset *dataset, int64_t rows);
/* Writes a sample into one row of each column's tensor. `noise` picks the augmentation. */
void dataset_read(Arena *arena, const Dataset *dataset, int64_t sample, Augmentation augmentation,
                  uint64_t noise, Tensor *columns, int64_t row);

#endif
