/* The arrays of a .npz or .safetensors file that may be larger than memory. Failures leave naming
 * the file to the caller's blame. */
#ifndef TAPER_DATA_ARRAY_FILE_H
#define TAPER_DATA_ARRAY_FILE_H

#include "data/stored.h"

#include <stdio.h>

typedef struct {
    Arena *arena;
    int descriptor;  /* negative for arrays in memory */
    bool is_passing; /* they are one batch of a caller's, and get no checksums */
    int64_t bytes;
    struct zip *zip; /* NULL for safetensors */
    FILE *stream;    /* what the zip reads */
    /* Until it is taken, an array may have only its name. */
    StoredArrays arrays;
} ArrayFile;

/* The file stays open until the arena is freed. */
ArrayFile *array_file_open(Arena *arena, const char *path);
/* The same for arrays whose data is in memory, and outlives it. */
ArrayFile *array_file_of(Arena *arena, StoredArrays arrays);
/* Reads the array through once, for its checksum. It is then held in memory only if it is
 * compressed, big-endian or in column-major order. NULL if no array has the name. */
const StoredArray *array_file_take(ArrayFile *file, const char *name);

/* Copies `count` elements from `first` on, as `dtype`, and rejects a value that does not fit.
 * Any thread may call it, with an arena of its own. */
void array_read(Arena *arena, const StoredArray *array, int64_t first, int64_t count, DType dtype,
                void *destination);
/* All of it, in the same way. */
Tensor array_as(Arena *arena, const StoredArray *array, DType dtype);
/* "uint16[60000, 128]" */
const char *array_describe(Arena *arena, const StoredArray *array);

/* The parts for each format. The first two fill in `arrays`, and the last completes one of them. */
void safetensors_list(ArrayFile *file);
void npz_list(ArrayFile *file);
void npz_locate(ArrayFile *file, int index);

#endif
