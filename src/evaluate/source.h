/* Where batches come from: a data set, which is read in any order, or a caller that hands them over
 * one by one. Training, evaluating and calibrating see no difference. */
#ifndef TAPER_EVALUATE_SOURCE_H
#define TAPER_EVALUATE_SOURCE_H

#include "evaluate/data_checks.h"
#include "ranks/ranks.h"

/* ---- A caller's batches: batches.c ---- */

typedef struct {
    void *context;
    int64_t count; /* in an epoch, as far as the caller knows; or 0 */
    bool repeats;  /* there can be more than one epoch */
    void (*start)(void *context, int64_t epoch);
    /* False at the epoch's end. The arrays' data lasts until the next call. */
    bool (*next)(void *context, Arena *arena, StoredArrays *arrays);
} BatchReader;

typedef struct Batches Batches;

typedef struct {
    const char *name; /* for messages */
    const Graph *model;
    bool resizes;
    Ranks *ranks;
    void (*note)(void *context, const char *text);
    void *context;
} BatchesOptions;

/* Reads the first batch, which still begins the first epoch. */
Batches *batches_open(Arena *arena, const BatchReader *reader, const BatchesOptions *options);
ArrayFile *batches_first(const Batches *batches);
/* Once the first has become a data set, which says how to read the others. Returns the rows of a
 * full batch, on all ranks together. Ranks that have the same batches each take a part of them. */
int64_t batches_settle(Batches *batches, const Dataset *first);
/* Lets classes and soft labels take turns, as where only some batches are mixed up. */
void batches_mix_labels(Batches *batches, DType soft);
/* The rows of this rank's part of the first. */
int64_t batches_own_rows(const Batches *batches);
const BatchReader *batches_reader(const Batches *batches);

/* ---- Both kinds ---- */

typedef struct {
    Dataset *dataset; /* NULL for no data. Of a caller's batches, the first */
    Batches *batches; /* or NULL */
    int64_t batch;    /* of all ranks together */
    int64_t rows;     /* of one rank's part of that */
    int64_t samples;  /* that inference can take (see samples_that_fit); 0 if it is not known */
    Fit fit;          /* for `rows` */
    const Tensor *outputs; /* of that, without data */
    bool fills;            /* copies can fill up a caller's short batch */
    Objective objective;
} Data;

typedef struct Source Source;

struct Source {
    const Sampling *sampling; /* NULL for a caller's batches */
    int64_t batches;          /* in an epoch; of a caller's only a forecast, or 0 */
    bool repeats;
    /* The next batch is the one at this place of that epoch. Both count from 0. */
    void (*seek)(Source *source, int64_t epoch, int64_t place);
    /* False at the epoch's end. The batch lasts until the next call, and its columns lie in one
     * array, with room for a full batch. */
    bool (*next)(Source *source, Batch *batch);
    /* If not NULL, it may reject a caller's short batch, which is left out if it is the last. */
    void (*check)(void *context, const Batch *batch);
    void *context;
};

/* Of `sampling`, a caller's batches heed only the dealing. */
Source *source_open(Arena *arena, const Data *data, const Sampling *sampling, int threads);
Source *batches_source(Arena *arena, Batches *batches, Dealing dealing);

#endif
