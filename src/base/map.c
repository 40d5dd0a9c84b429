#include "base/map.h"

#include <string.h>
#include <sys/random.h>

struct MapEntry {
    MapEntry *next;
    uint64_t hash;
    size_t key_bytes;
    void *value;
    char key[];
};

uint64_t hash_mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15U + 0x632be59bd9b4e019U;
    return hash ^ hash >> 29;
}

static inline uint64_t hash_words(uint64_t (*mix)(uint64_t, uint64_t), const void *bytes,
                                  size_t count) {
    uint64_t hash = count;
    for (size_t at = 0; at < count; at += 8) {
        uint64_t word = 0;
        if (count - at >= 8)
            memcpy(&word, (const char *)bytes + at, 8);
        else
            memcpy(&word, (const char *)bytes + at, count - at);
        hash = mix(hash, word);
    }
    return hash;
}

uint64_t hash_bytes(const void *bytes, size_t count) {
    return hash_mix(hash_words(hash_mix, bytes, count), 0);
}

/* A file chooses many keys, and could make them all collide under a hash that it knows. */
static uint64_t secrets[2] = {0x2d358dccaa6c78a5U, 0x8bb84b93962eacc9U};

__attribute__((constructor)) static void draw_secrets(void) {
    if (getrandom(secrets, sizeof secrets, GRND_NONBLOCK) < 0)
        secrets[0] ^= (uintptr_t)secrets; /* which varies from run to run */
}

static uint64_t fold(uint64_t a, uint64_t b) {
    __extension__ unsigned __int128 product =
        (unsigned __int128)(a ^ secrets[0]) * (b ^ secrets[1]);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static uint64_t hash_key(const void *key, size_t count) {
    return fold(hash_words(fold, key, count), count);
}

Map map_start(Arena *arena) {
    return (Map){.arena = arena};
}

static MapEntry *find_entry(const Map *map, uint64_t hash, const void *key, size_t key_bytes) {
    MapEntry *entry = map->capacity ? map->buckets[hash & (map->capacity - 1)] : NULL;
    while (entry && (entry->hash != hash || entry->key_bytes != key_bytes ||
                     memcmp(entry->key, key, key_bytes) != 0))
        entry = entry->next;
    return entry;
}

static void link_entry(Map *map, MapEntry *entry) {
    MapEntry **bucket = &map->buckets[entry->hash & (map->capacity - 1)];
    entry->next = *bucket;
    *bucket = entry;
}

static void grow(Map *map) {
    Map old = *map;
    size_t capacity = old.capacity ? old.capacity * 4 : 16;
    map->buckets = NEW_ARRAY(map->arena, MapEntry *, capacity);
    map->capacity = capacity;
    for (size_t i = 0; i < old.capacity; i++)
        for (MapEntry *entry = old.buckets[i], *next; entry; entry = next) {
            next = entry->next;
            link_entry(map, entry);
        }
}

void **map_slot(Map *map, const void *key, size_t key_bytes) {
    uint64_t hash = hash_key(key, key_bytes);
    MapEntry *entry = find_entry(map, hash, key, key_bytes);
    if (!entry) {
        if (map->count >= map->capacity)
            grow(map);
        entry = arena_alloc(map->arena, 1, sizeof *entry + key_bytes);
        entry->hash = hash;
        entry->key_bytes = key_bytes;
        memcpy(entry->key, key, key_bytes);
        link_entry(map, entry);
        map->count++;
    }
    return &entry->value;
}

void *map_find(const Map *map, const void *key, size_t key_bytes) {
    MapEntry *entry = find_entry(map, hash_key(key, key_bytes), key, key_bytes);
    return entry ? entry->value : NULL;
}

void map_put(Map *map, const char *name, void *value) {
    *map_slot(map, name, strlen(name)) = value;
}

void *map_get(const Map *map, const char *name) {
    return map_find(map, name, strlen(name));
}
