/* Which array or file is which input of a model, and in what dtype. Every command goes by these. */
#ifndef TAPER_DATA_MATCHING_H
#define TAPER_DATA_MATCHING_H

#include "data/stored.h"
#include "graph/graph.h"

/* An input's array, among a file's: the one of its name, `x` for the only input, the one that
 * numpy.savez names after that position, or the only one. Rejects a file with none. */
const StoredArray *match_array(Arena *arena, const Graph *graph, int input, StoredArrays arrays);
/* "'a', 'b', ...", without those that are marked in `skipped`, which may be NULL. */
const char *list_arrays_named(Arena *arena, StoredArrays arrays, const bool *skipped);

/* Floats convert to any float, and integers to any integer; the rest is rejected. Returns a note
 * that tells of the conversion, or NULL if none is needed. */
const char *match_dtype(Arena *arena, const Port *input, const StoredArray *array);

/* A dynamic Python int comes as one integer. Gives the tensor that its input takes for that. */
Tensor match_number(Arena *arena, const Port *input, const StoredArray *array);
/* The argument of that name which the export has fixed, or NULL. */
const Constant *match_constant(const Graph *graph, const char *name);
/* Rejects an array, which has its data, that says anything else than the export did. */
void require_constant(Arena *arena, const Constant *constant, const StoredArray *array);

/* For each input, the index of its file: one for each. Files that are all named after inputs go by
 * name, and others in order. Rejects an order that a name contradicts. */
const int *match_files(Arena *arena, const Graph *graph, const char *const *paths);

#endif
