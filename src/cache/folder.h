/* The kernel cache's files: where they are, whether to trust them, and how they get there whole.
 * docs/cache.md describes the layout. */
#ifndef TAPER_CACHE_FOLDER_H
#define TAPER_CACHE_FOLDER_H

#include "base/arena.h"

#include <stdbool.h>

typedef struct {
    Arena *arena;
    const char *root;    /* or NULL if there is none to trust */
    const char *entries; /* likewise */
    const char *work;    /* set by cache_folder_start_work, and removed along with the arena */
    const char *problem; /* why new entries will not be kept, or NULL */
} CacheFolder;

/* Where the cache is or would be, or NULL. `directory` is as in CacheRequest. */
const char *cache_root(Arena *arena, const char *directory);
/* Creates the folder if need be; `directory` is as in CacheRequest. An unusable one is no failure.
 */
CacheFolder cache_folder_open(Arena *arena, const char *directory);

/* A folder in the cache, which is made if need be. NULL, with the problem set, if it is unusable.
 */
const char *cache_folder_part(CacheFolder *folder, const char *name);

/* The path of the library kept under `key`, if it is there and intact; else NULL. */
const char *cache_folder_find(const CacheFolder *folder, const char *key);

/* Waits for any other process that has done the same, and makes them wait until the arena is freed.
 * Where the file system has no locks, it does nothing. */
void cache_folder_take_turn(const CacheFolder *folder);

/* Makes a private folder to compile in: inside the cache, or else among the temporary files. */
void cache_folder_start_work(CacheFolder *folder);
/* The same, but only inside the cache. If it cannot, it sets the problem. */
void cache_folder_start_work_inside(CacheFolder *folder);
/* Writes a new file, which is in the work folder. */
void cache_folder_write(const char *path, const void *data, size_t size);
/* Adds a checksum to a library in the work folder and keeps it under each key, if that can be done.
 */
void cache_folder_keep(CacheFolder *folder, const char *library, int count,
                       const char *const *keys);

/* Whether it is this user's, and no other can write to it. */
bool is_private(const char *path);

#endif
