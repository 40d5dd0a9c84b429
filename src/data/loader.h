/* Reads and decodes batches on threads of its own, ahead of their use. */
#ifndef TAPER_DATA_LOADER_H
#define TAPER_DATA_LOADER_H

#include "data/sampling.h"

typedef struct Loader Loader;

/* Gives the batches from `first` up to, and not including, `end`, using at most `threads` threads.
 * They stop when the arena is freed. */
Loader *loader_start(Arena *arena, const Sampling *sampling, int64_t first, int64_t end,
                     int threads);
/* A tensor for each column of this rank's shard, which lasts until the next call. Each has room for
 * the widest shard, even if this one is short. Fails as its first unreadable sample did. */
const Tensor *loader_next(Loader *loader);

#endif
