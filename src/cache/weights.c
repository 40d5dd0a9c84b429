/* An entry is its parts and then a checksum of them and of its key. It gets its name only when it
 * is complete and is never changed, so replacing or evicting it leaves a mapping of it as it was.
 */
#include "cache/weights.h"

#include "base/bytes.h"
#include "base/checksum.h"
#include "base/file.h"
#include "base/integer.h"
#include "base/text.h"
#include "cache/folder.h"
#include "execute/memory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum {
    CHUNK_BYTES = 2 << 20,
    SPARED_DISK_BYTES = 1 << 30, /* a copy that only saves time must not fill the disk */
};

static const char suffix[] = ".weights";

static int64_t file_bytes(const WeightEntry *entry) {
    int64_t bytes = sizeof(uint32_t);
    FOR_EACH (part, entry->parts)
        bytes += (int64_t)part->size;
    return bytes;
}

static const char *entry_path(Arena *arena, const char *folder, const WeightEntry *entry) {
    return string_format(arena, "%s/%s%s", folder, entry->key.hex, suffix);
}

typedef struct {
    Bytes bytes;
    uint32_t checksum;
} Chunk;

static void sum_chunks(void *chunks, int64_t begin, int64_t end, int thread) {
    (void)thread;
    for (Chunk *chunk = (Chunk *)chunks + begin; chunk < (Chunk *)chunks + end; chunk++)
        chunk->checksum = checksum_add(0, chunk->bytes.data, chunk->bytes.size);
}

/* Adds the parts that are rare, or the others. */
static uint32_t add_parts(Arena *scratch, uint32_t checksum, const WeightEntry *entry, bool rare) {
    LIST(Chunk) chunks = {0};
    FOR_EACH (part, entry->parts) {
        for (size_t at = 0; part->is_rare == rare && at < part->size; at += CHUNK_BYTES) {
            size_t size = (size_t)min_int((int64_t)(part->size - at), CHUNK_BYTES);
            PUSH(scratch, chunks, (Chunk){.bytes = {part->data + at, size}});
        }
    }
    if (chunks.count)
        pool_run(pool_in(scratch, entry->threads), chunks.count, 1, sum_chunks, chunks.items);
    FOR_EACH (chunk, chunks)
        checksum = checksum_add(checksum, &chunk->checksum, sizeof chunk->checksum);
    return checksum;
}

/* The rare parts leave the `mapping`, if they lie in one, before the others come in. */
static uint32_t checksum_of(Arena *scratch, const WeightEntry *entry, const Pages *mapping) {
    uint32_t checksum = checksum_add(0, entry->key.hex, SHA256_HEX_DIGITS);
    checksum = add_parts(scratch, checksum, entry, true);
    if (mapping)
        madvise(mapping->start, mapping->bytes, MADV_DONTNEED);
    return add_parts(scratch, checksum, entry, false);
}

static void close_descriptor(void *descriptor) {
    close(*(int *)descriptor);
}

/* Negative if it cannot be opened. */
static int open_in(Arena *arena, const char *path, int flags) {
    int *descriptor = NEW(arena, int);
    *descriptor = open(path, flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (*descriptor >= 0)
        arena_defer(arena, close_descriptor, descriptor);
    return *descriptor;
}

static bool map_entry(Arena *arena, Arena *scratch, const char *path, WeightEntry *entry) {
    int64_t bytes = file_bytes(entry);
    int file = open_in(scratch, path, O_RDONLY);
    struct stat status;
    if (file < 0 || fstat(file, &status) != 0 || !S_ISREG(status.st_mode) ||
        status.st_size != bytes || !is_private(path))
        return false;
    Pages *pages = pages_in(arena);
    *pages = pages_map(file, (size_t)bytes);
    char *at = pages->start;
    if (!at)
        return false;
    FOR_EACH (part, entry->parts) {
        part->data = at;
        at += part->size;
    }
    uint32_t checksum = checksum_of(scratch, entry, pages);
    if (memcmp(at, &checksum, sizeof checksum) != 0) {
        pages_release(pages);
        return false;
    }
    futimens(file, NULL); /* eviction goes by this */
    return true;
}

bool cache_map_weights(Arena *arena, WeightEntry *entry) {
    Arena *scratch = arena_create(arena);
    CacheFolder cache = cache_folder_open(scratch, entry->directory);
    const char *folder = cache_folder_part(&cache, "weights");
    bool found = folder && map_entry(arena, scratch, entry_path(scratch, folder, entry), entry);
    arena_free(scratch);
    return found;
}

typedef struct {
    const char *path;
    int64_t bytes;
    double used;
} Resident;

static int latest_first(const void *first, const void *second) {
    const Resident *a = first, *b = second;
    return (a->used < b->used) - (a->used > b->used);
}

static void close_listing(void *listing) {
    closedir(listing);
}

/* Returns 0 or an errno. */
static int evict_down_to(Arena *scratch, const char *folder, int64_t bytes) {
    DIR *listing = opendir(folder);
    if (!listing)
        return errno;
    arena_defer(scratch, close_listing, listing);
    LIST(Resident) all = {0};
    for (const struct dirent *file; (file = readdir(listing));) {
        const char *path = string_format(scratch, "%s/%s", folder, file->d_name);
        struct stat status;
        if (strlen(file->d_name) != SHA256_HEX_DIGITS + strlen(suffix) ||
            !string_ends_with(path, suffix) || lstat(path, &status) != 0)
            continue;
        double used = (double)status.st_mtim.tv_sec + (double)status.st_mtim.tv_nsec / 1e9;
        PUSH(scratch, all, (Resident){path, status.st_size, used});
    }
    if (all.count)
        qsort(all.items, (size_t)all.count, sizeof *all.items, latest_first);
    FOR_EACH (resident, all) {
        bytes -= resident->bytes;
        if (bytes < 0 && unlink(resident->path) != 0 && errno != ENOENT)
            return errno;
    }
    return 0;
}

/* Whole parts are written at once, so that the system can hold them in huge pages. Nothing is
 * synced, since the checksum finds what a power cut tore. Returns 0 or an errno. */
static int write_entry(Arena *scratch, const char *path, const WeightEntry *entry) {
    uint32_t checksum = checksum_of(scratch, entry, NULL);
    int cause = 0;
    for (int i = 0; i <= entry->parts.count && !cause; i++) {
        WeightPart part = i < entry->parts.count
                              ? entry->parts.items[i]
                              : (WeightPart){(char *)&checksum, .size = sizeof checksum};
        int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
        cause = file < 0 ? errno : file_write_and_close(file, part.data, part.size, false);
    }
    return cause;
}

static const char *lack_of_room(Arena *scratch, const char *folder, const WeightEntry *entry) {
    int64_t bytes = file_bytes(entry);
    struct statvfs system;
    struct rlimit limit;
    if (bytes > entry->limit)
        return string_format(scratch,
                             "they take %" PRId64 " MiB, and the option cache_limit is %" PRId64,
                             ceil_div(bytes, 1 << 20), entry->limit >> 20);
    if (statvfs(folder, &system) == 0 && system.f_blocks &&
        (uint64_t)system.f_bavail * system.f_frsize < (uint64_t)bytes + SPARED_DISK_BYTES)
        return "the cache's file system is nearly full";
    /* Writing past this limit would end the process. */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < (rlim_t)bytes)
        return "this process may not write so large a file";
    return NULL;
}

/* A forked child would otherwise hold the lock for as long as it has the descriptor. */
static void unlock(void *descriptor) {
    flock(*(int *)descriptor, LOCK_UN);
}

/* One process writes at a time, so that together they keep the limit. None waits for another. */
static bool is_our_turn(Arena *scratch, const char *folder) {
    int *descriptor = NEW(scratch, int);
    *descriptor = open_in(scratch, folder, O_RDONLY | O_DIRECTORY);
    arena_defer(scratch, unlock, descriptor);
    return flock(*descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

static const char *keep(Arena *scratch, const WeightEntry *entry) {
    CacheFolder cache = cache_folder_open(scratch, entry->directory);
    const char *folder = cache_folder_part(&cache, "weights");
    cache_folder_start_work_inside(&cache);
    const char *problem = cache.problem ? cache.problem : lack_of_room(scratch, folder, entry);
    if (problem || !is_our_turn(scratch, folder))
        return problem;
    const char *draft = string_format(scratch, "%s/entry", cache.work);
    const char *path = entry_path(scratch, folder, entry);
    unlink(path); /* a damaged one must not push others out */
    int cause = evict_down_to(scratch, folder, entry->limit - file_bytes(entry));
    cause = cause ? cause : write_entry(scratch, draft, entry);
    if (!cause && rename(draft, path) != 0)
        cause = errno;
    return cause ? string_format(scratch, "%s: %s", folder, strerror(cause)) : NULL;
}

const char *cache_keep_weights(Arena *arena, const WeightEntry *entry) {
    Arena *scratch = arena_create(arena);
    const char *problem = keep(scratch, entry);
    if (problem)
        problem =
            string_format(arena, "the next start will prepare the weights again: %s", problem);
    arena_free(scratch);
    return problem;
}
