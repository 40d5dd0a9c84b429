/* Which samples make each batch. Batches are numbered through all epochs, and the number alone says
 * what one holds, so a run can start anywhere. */
#ifndef TAPER_DATA_SAMPLING_H
#define TAPER_DATA_SAMPLING_H

#include "base/sha256.h"
#include "data/dataset.h"

/* How ranks share each batch. Zero is one process, which has it all. */
typedef struct {
    int rank, ranks;
    bool fills_shards; /* each in turn, where otherwise they are as even as can be */
} Dealing;

/* One rank's rows of a batch. An idle rank has none, and these are rank 0's. */
typedef struct {
    int64_t first, rows, all_rows;
    bool is_idle;
} Shard;

/* The model's inputs in order, and then the loss's targets. */
typedef struct {
    int input_count, target_count;
    const Tensor *inputs, *targets;
    Shard shard; /* with ranks: which rows of the whole batch these are */
} Batch;

static inline Batch batch_of(const Dataset *dataset, const Tensor *columns, Shard shard) {
    return (Batch){dataset->input_count, dataset_target_count(dataset), columns,
                   columns + dataset->input_count, shard};
}

static inline int64_t batch_rows(const Batch *batch) {
    return batch->input_count && batch->inputs->rank ? batch->inputs->shape[0] : 1;
}

typedef struct {
    const Dataset *dataset;
    int64_t batch;
    int64_t per_epoch; /* samples: all of them, unless a short last batch is left out */
    uint64_t seed;
    bool shuffle;
    Augmentation augmentation;
    Dealing dealing;
    int64_t skipped; /* samples at the start of each epoch's order that are not taken */
} Sampling;

/* The last batch of an epoch may be short. */
int64_t sampling_batches_per_epoch(const Sampling *sampling);
int64_t sampling_rows(const Sampling *sampling, int64_t number);
int64_t sampling_sample(const Sampling *sampling, int64_t number, int64_t row);
/* No shard has more rows. A batch goes to as few ranks as this allows. */
int64_t sampling_widest_shard(const Sampling *sampling);
Shard sampling_shard(const Sampling *sampling, int64_t number);
/* Reads one row of this rank's shard, as dataset_read does. */
void sampling_read(Arena *arena, const Sampling *sampling, int64_t number, int64_t row,
                   Tensor *columns);

/* Stands for the data, as far as it bears on the batches before `number`. It covers the arrays'
 * values and all pictures' names, but the sizes only of pictures that those batches hold, so that
 * one that stopped a run can be mended. `by_entries` covers a .npz file's headers too, as version 2
 * of the checkpoint format does. */
Digest sampling_digest(Arena *arena, const Sampling *sampling, int64_t number, bool by_entries);

#endif
