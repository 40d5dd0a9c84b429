#include "evaluate/source.h"

#include "base/integer.h"
#include "data/loader.h"

typedef struct {
    Source source;
    Arena *arena, *loader_arena;
    Sampling sampling;
    int threads;
    Loader *loader;
    int64_t number, end; /* of the next batch, and of the next epoch's first */
} Sampler;

static void seek(Source *source, int64_t epoch, int64_t place) {
    Sampler *sampler = (Sampler *)source;
    int64_t number = checked_mul(epoch, source->batches) + place;
    sampler->end = number - place + source->batches;
    if (sampler->loader && number == sampler->number)
        return;
    arena_free(sampler->loader_arena);
    sampler->loader = NULL;
    sampler->loader_arena = arena_create(sampler->arena);
    sampler->number = number;
    sampler->loader = loader_start(sampler->loader_arena, &sampler->sampling, number, INT64_MAX,
                                   sampler->threads);
}

static bool next(Source *source, Batch *batch) {
    Sampler *sampler = (Sampler *)source;
    if (sampler->number == sampler->end)
        return false;
    *batch = batch_of(sampler->sampling.dataset, loader_next(sampler->loader),
                      sampling_shard(&sampler->sampling, sampler->number));
    sampler->number++;
    return true;
}

Source *source_open(Arena *arena, const Data *data, const Sampling *sampling, int threads) {
    if (data->batches)
        return batches_source(arena, data->batches, sampling->dealing);
    Sampler *sampler = NEW(arena, Sampler);
    *sampler = (Sampler){
        {&sampler->sampling, sampling_batches_per_epoch(sampling), true, seek, .next = next},
        arena,
        .sampling = *sampling,
        .threads = threads};
    return &sampler->source;
}
