#include "data/sampling.h"

#include "base/integer.h"
#include "data/array_file.h"
#include "data/random.h"

#include <string.h>

enum { STREAM_ORDER, STREAM_AUGMENTATION };

/* With narrower halves or fewer rounds, the orders of a small data set are far from uniform. */
enum { LEAST_HALF_BITS = 4, ROUNDS = 8 };

static uint64_t epoch_key(const Sampling *sampling, int stream, int64_t number) {
    int64_t epoch = number / sampling_batches_per_epoch(sampling);
    return random_bits(random_bits(sampling->seed, (uint64_t)stream), (uint64_t)epoch);
}

/* A Feistel network permutes a power of four; repeating it until the value is in range permutes
 * `count`. Unlike a shuffled list, it needs no memory and no work when an epoch begins. */
static int64_t permute(uint64_t key, int64_t count, int64_t position) {
    int half = LEAST_HALF_BITS;
    while (half < 32 && (uint64_t)count > (uint64_t)1 << 2 * half)
        half++;
    uint64_t mask = ((uint64_t)1 << half) - 1, value = (uint64_t)position;
    do {
        for (uint64_t round = 0; round < ROUNDS; round++) {
            uint64_t low = value & mask, high = value >> half;
            value = low << half | (high ^ (random_bits(key, low * ROUNDS + round) & mask));
        }
    } while (value >= (uint64_t)count);
    return (int64_t)value;
}

int64_t sampling_batches_per_epoch(const Sampling *sampling) {
    return ceil_div(sampling->per_epoch, sampling->batch);
}

static int64_t first_position(const Sampling *sampling, int64_t number) {
    return number % sampling_batches_per_epoch(sampling) * sampling->batch;
}

int64_t sampling_rows(const Sampling *sampling, int64_t number) {
    return min_int(sampling->batch, sampling->per_epoch - first_position(sampling, number));
}

int64_t sampling_sample(const Sampling *sampling, int64_t number, int64_t row) {
    int64_t position = sampling->skipped + first_position(sampling, number) + row;
    if (!sampling->shuffle)
        return position;
    return permute(epoch_key(sampling, STREAM_ORDER, number), sampling->dataset->count, position);
}

int64_t sampling_widest_shard(const Sampling *sampling) {
    return ceil_div(sampling->batch, max_int(sampling->dealing.ranks, 1));
}

Shard sampling_shard(const Sampling *sampling, int64_t number) {
    int64_t all = sampling_rows(sampling, number), widest = sampling_widest_shard(sampling);
    int64_t busy = ceil_div(all, widest);
    bool is_idle = sampling->dealing.rank >= busy;
    int64_t rank = is_idle ? 0 : sampling->dealing.rank;
    if (sampling->dealing.fills_shards)
        return (Shard){rank * widest, min_int(widest, all - rank * widest), all, is_idle};
    int64_t each = all / busy, longer = all % busy;
    return (Shard){rank * each + min_int(rank, longer), each + (rank < longer), all, is_idle};
}

void sampling_read(Arena *arena, const Sampling *sampling, int64_t number, int64_t row,
                   Tensor *columns) {
    int64_t sample =
        sampling_sample(sampling, number, sampling_shard(sampling, number).first + row);
    uint64_t noise =
        random_bits(epoch_key(sampling, STREAM_AUGMENTATION, number), (uint64_t)sample);
    dataset_read(arena, sampling->dataset, sample, sampling->augmentation, noise, columns, row);
}

static void add_pictures(Sha256 *hash, const Sampling *sampling, int64_t end) {
    const Dataset *dataset = sampling->dataset;
    for (int64_t i = 0; i < dataset->count; i++) {
        const char *name = dataset->pictures[i].path + strlen(dataset->path);
        sha256_add_string(hash, name + strspn(name, "/"));
    }
    for (int64_t number = 0; number < min_int(end, sampling_batches_per_epoch(sampling)); number++)
        for (int64_t row = 0; row < sampling_rows(sampling, number); row++)
            sha256_add(hash, &dataset->pictures[sampling_sample(sampling, number, row)].bytes,
                       sizeof(int64_t));
}

Digest sampling_digest(Arena *arena, const Sampling *sampling, int64_t number, bool by_entries) {
    Sha256 hash = sha256_start();
    FOR_EACH (column, sampling->dataset->columns) {
        if (column->array) {
            sha256_add_string(&hash, array_describe(arena, column->array));
            uint32_t checksum =
                by_entries ? column->array->entry_checksum : column->array->checksum;
            sha256_add(&hash, &checksum, sizeof checksum);
        } else {
            add_pictures(&hash, sampling, number);
        }
    }
    return sha256_finish(hash);
}
