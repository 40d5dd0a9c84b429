#include "base/map.h"

#include <string.h>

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

uint64_t hash_bytes(const void *bytes, size_t count) {
    uint64_t hash = count;
    for (size_t at = 0; at < count; at += 8) {
        uint64_t word = 0;
        if (count - at >= 8)
            memcpy(&word, (const char *)bytes + at, 8);
        else
            memcpy(&word, (const char *)bytes + at, count - at);
        hash = hash_mix(hash, word);
    }
    return hash_mix(hash, 0);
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
    uint64_t hash = hash_bytes(key, key_bytes);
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
    MapEntry *entry = find_entry(map, hash_bytes(key, key_bytes), key, key_bytes);
    return entry ? entry->value : NULL;
}

void map_put(Map *map, const char *name, void *value) {
    *map_slot(map, name, strlen(name)) = value;
}

void *map_get(const Map *map, const char *name) {
    return map_find(map, name, strlen(name));
}
