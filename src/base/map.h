/* A hash table from byte strings to pointers. It cannot be iterated, so that no result can come
 * to depend on its order. A struct used as a key must have no padding. */
#ifndef TAPER_BASE_MAP_H
#define TAPER_BASE_MAP_H

#include "base/arena.h"

typedef struct MapEntry MapEntry;

typedef struct {
    Arena *arena;
    MapEntry **buckets;
    size_t count, capacity;
} Map;

Map map_start(Arena *arena);
/* Where the key's value is kept, NULL at first. The key is copied and the address stays valid. */
void **map_slot(Map *map, const void *key, size_t key_bytes);
void *map_find(const Map *map, const void *key, size_t key_bytes);
void map_put(Map *map, const char *name, void *value);
void *map_get(const Map *map, const char *name);

/* Quick, and not for keys that outlive the process or that an adversary gains by colliding. */
uint64_t hash_mix(uint64_t hash, uint64_t word);
uint64_t hash_bytes(const void *bytes, size_t count);

#endif
