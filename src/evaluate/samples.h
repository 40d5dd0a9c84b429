/* The samples that a quantizer calibrates on or is judged by: part of a data set, or copies of a
 * caller's batches. */
#ifndef TAPER_EVALUATE_SAMPLES_H
#define TAPER_EVALUATE_SAMPLES_H

#include "data/loader.h"
#include "program/runner.h"

/* The inputs and then any targets, with room for a full batch. */
typedef struct {
    Arena *arena;
    Tensor *columns;
    Shard shard;
} KeptBatch;

/* Zero is none. */
typedef struct {
    int64_t count;
    int64_t rows; /* of a rank's full batch; 0 if kept batches go as they came */
    int input_count, target_count;
    const Dataset *dataset; /* or NULL */
    int64_t first;          /* their place in its order, */
    bool shuffle;           /* which is always the same */
    LIST(KeptBatch) kept;
    KeptBatch offered;
    int64_t bytes;
} Samples;

Samples samples_of_dataset(const Dataset *dataset, int64_t first, int64_t count, int64_t rows,
                           bool shuffle);
/* None yet, for the batches of this graph. */
Samples samples_to_keep(const Graph *graph);

/* Copies a batch. It counts only once it is accepted, which cannot fail; until then the next offer
 * replaces it. */
void samples_offer(Arena *arena, Samples *samples, const Batch *batch);
void samples_accept(Samples *samples);
/* Whether they are enough to judge by, or as many as memory should hold unasked. */
bool samples_suffice(const Samples *samples);

/* The inputs of the first full batch, without data. */
Tensor *samples_shapes(Arena *arena, const Samples *samples);
/* Kept batches, one lot after the other. */
Samples samples_joined(Arena *arena, const Samples *first, const Samples *second);
/* The first batches, cut down to that many rows. */
Samples samples_fewer(Arena *arena, const Samples *samples, int64_t rows, int64_t batches);

/* Copies of inputs, each as likely as its share of `errors`, which has one for each sample; in at
 * most so many batches of that many rows. Samples that cannot be stacked give the first instead.
 * *weights gets what each one's error should count for, or NULL if they count alike. */
Samples samples_hardest(Arena *arena, const Samples *samples, const double *errors, int64_t rows,
                        int64_t batches, int threads, const double **weights);

/* One pass over samples. Ranks take a data set's batches in turn. */
typedef struct {
    const Samples *samples;
    Sampling sampling;
    Loader *loader;
    int64_t batches, done; /* so far, on all ranks */
    /* The batch in hand: its columns, its shard, and the inputs' shapes once it is filled up. */
    Tensor *columns;
    Shard shard;
    Tensor *shapes;
} BatchIterator;

BatchIterator *iterator_start(Arena *arena, const Samples *samples, int threads,
                              const Ranks *ranks);
/* False after the last. */
bool iterator_next(BatchIterator *iterator);
/* Among all the samples, of a row of the batch in hand. */
static inline int64_t iterator_place(const BatchIterator *iterator, int64_t row) {
    return iterator->done - iterator->shard.all_rows + iterator->shard.first + row;
}

/* Fills up the batch in hand with copies of its last sample, and returns its columns. */
const Tensor *iterator_fill(BatchIterator *iterator);
/* Runs it, filled up if the runner does not take it as it is. */
const Tensor *iterator_run(BatchIterator *iterator, Runner *runner);
/* A column or an output of that run, less the copies' rows if they can be told. */
Tensor iterator_trim(const BatchIterator *iterator, Tensor tensor);
/* The batch in hand without those rows. */
Batch iterator_batch(Arena *arena, const BatchIterator *iterator);

#endif
