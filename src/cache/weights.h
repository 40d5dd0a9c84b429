/* Prepared weights in the cache, which processes map and so share. docs/cache.md has the rules. */
#ifndef TAPER_CACHE_WEIGHTS_H
#define TAPER_CACHE_WEIGHTS_H

#include "base/arena.h"
#include "base/sha256.h"

typedef struct {
    char *data;
    size_t size;  /* a whole number of aligned blocks */
    bool is_rare; /* ordinary runs never read it, so a mapping leaves it out of memory */
} WeightPart;

typedef struct {
    const char *directory; /* as in CacheRequest */
    int64_t limit;         /* on the bytes of all entries */
    int threads;
    Digest key;
    LIST(WeightPart) parts;
} WeightEntry;

/* If the entry is there and intact, points its parts at a read-only mapping that `arena` owns. */
bool cache_map_weights(Arena *arena, WeightEntry *entry);
/* Evicts the least recently used to make room. Returns why the entry was not kept, or NULL. */
const char *cache_keep_weights(Arena *arena, const WeightEntry *entry);

#endif
