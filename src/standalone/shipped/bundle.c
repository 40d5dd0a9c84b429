/* Finds the weights, and prepares them for one target. */
#include "standalone/shipped/bundle.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The kernel's list names the file that this code came from, library or program, wherever the
 * process has moved since. */
static const char *path_beside_code(Arena *arena) {
    char line[PATH_MAX + 128] = "", *path = NULL;
    FILE *maps = fopen("/proc/self/maps", "re");
    while (maps && !path && fgets(line, sizeof line, maps)) { /* "start-end ... /path" */
        char *rest;
        uintptr_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, NULL, 16);
        if (start <= (uintptr_t)path_beside_code && (uintptr_t)path_beside_code < end)
            path = strchr(line, '/');
    }
    if (maps)
        fclose(maps);
    if (!path)
        fail_with(ERROR_IO, "cannot tell which folder holds %s; set the option 'weights'",
                  bundle.file);
    return string_format(arena, "%.*s/%s", (int)(strrchr(path, '/') - path), path, bundle.file);
}

static const char *map_weights(Arena *arena, const char *path) {
    Pages *pages = pages_in(arena);
    Blame blame;
    blame_push(&blame, NULL, path);
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        fail_with(ERROR_IO, "cannot open the weights: %s", strerror(errno));
    struct stat status;
    bool fits = fstat(file, &status) == 0 && status.st_size == bundle.weight_bytes;
    if (fits)
        *pages = pages_map(file, (size_t)bundle.weight_bytes);
    int cause = errno;
    close(file);
    if (!fits)
        reject("these are not the library's weights, which take %" PRId64 " bytes",
               bundle.weight_bytes);
    const char *start = pages->start;
    if (!start)
        fail_with(ERROR_IO, "cannot map the weights: %s", strerror(cause));
    if (strncmp(start + bundle.weight_bytes - STAMP_BYTES, bundle.stamp, STAMP_BYTES) != 0)
        reject("these are not the weights that the library was compiled with");
    blame_pop(&blame);
    return start;
}

typedef struct {
    const char *start;
    const StoredWeight *table;
} Weights;

static void unpack_nibbles(const uint8_t *restrict pairs, int8_t *restrict codes, int64_t count) {
    for (int64_t i = 0; i < (count + 1) / 2; i++) { /* the room's padding takes an odd one */
        codes[2 * i] = (int8_t)(((pairs[i] & 15) ^ 8) - 8);
        codes[2 * i + 1] = (int8_t)(((pairs[i] >> 4) ^ 8) - 8);
    }
}

static char *find_weight(const void *context, Arena *scratch, const Buffer *buffer, char *room) {
    (void)scratch;
    const Weights *weights = context;
    StoredWeight stored = weights->table[buffer->id];
    const char *values = weights->start + stored.offset;
    if (stored.as == STORED_NIBBLES)
        unpack_nibbles((const uint8_t *)values, (int8_t *)room, expr_hint(buffer->count));
    if (stored.as == STORED_ZEROS && buffer->kind == BUFFER_FROZEN && !buffer->kept)
        memset(room, 0, (size_t)buffer_bytes(buffer, NULL));
    return stored.as == STORED_PLAIN ? (char *)values : room;
}

const Prepared *bundle_prepare(Arena *arena, const Variant *variant, int threads,
                               const char *path) {
    if (bundle.embedded && path)
        reject("the option 'weights' does not apply, since this library holds its own");
    Weights weights = {.start = bundle.embedded};
    if (!bundle.embedded)
        weights.start = map_weights(arena, path ? path : path_beside_code(arena));
    Prepared *prepared = NEW_ARRAY(arena, Prepared, variant->methods.count);
    for (int i = 0; i < variant->methods.count; i++) {
        const BundledMethod *method = &variant->methods.items[i];
        weights.table = method->weights;
        prepared[i] =
            routine_prepare(arena, method->routine, threads, find_weight, &weights, prepared);
    }
    /* What has just been packed is not read again. What runs need comes back when it is touched. */
    if (!bundle.embedded)
        madvise((void *)weights.start, (size_t)bundle.weight_bytes, MADV_DONTNEED);
    return prepared;
}
