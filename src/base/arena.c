#include "base/arena.h"

#include "base/error.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define ADDRESS_SANITIZER
#endif
#elif defined(__SANITIZE_ADDRESS__)
#define ADDRESS_SANITIZER
#endif

#ifdef ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
enum { GAP_BYTES = 32 }; /* poisoned space between allocations, or overruns would go unseen */
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)0)
enum { GAP_BYTES = 0 };
#endif

enum { FIRST_CHUNK_BYTES = 4096, LARGEST_CHUNK_BYTES = 1 << 20, LINE_BYTES = 64 };

typedef struct Chunk {
    struct Chunk *older;
} Chunk;

typedef struct Cleanup {
    void (*release)(void *);
    void *resource;
    struct Cleanup *older;
} Cleanup;

struct Arena {
    Chunk *chunks;
    char *next, *end;
    size_t chunk_bytes;
    Cleanup *cleanups;
    Arena *parent, *children, *older, *newer;
};

static _Thread_local struct {
    bool is_on;
    Arena *oldest, *newest;
} postponed;

static _Noreturn void out_of_memory(size_t bytes) {
    fail_with(ERROR_MEMORY, "out of memory (%zu bytes were needed)", bytes);
}

Arena *arena_create(Arena *parent) {
    Arena *arena = calloc(1, sizeof *arena);
    if (!arena)
        out_of_memory(sizeof *arena);
    arena->chunk_bytes = FIRST_CHUNK_BYTES;
    arena->parent = parent;
    if (parent) {
        arena->older = parent->children;
        if (arena->older)
            arena->older->newer = arena;
        parent->children = arena;
    }
    return arena;
}

static void destroy(Arena *arena) {
    for (Arena *child = arena->children, *older; child; child = older) {
        older = child->older;
        destroy(child);
    }
    for (Cleanup *cleanup = arena->cleanups; cleanup; cleanup = cleanup->older)
        cleanup->release(cleanup->resource);
    for (Chunk *chunk = arena->chunks, *older; chunk; chunk = older) {
        older = chunk->older;
        free(chunk);
    }
    free(arena);
}

void arena_free(Arena *arena) {
    if (!arena)
        return;
    if (arena->older)
        arena->older->newer = arena->newer;
    if (arena->newer)
        arena->newer->older = arena->older;
    else if (arena->parent)
        arena->parent->children = arena->older;
    if (!postponed.is_on) {
        destroy(arena);
        return;
    }
    arena->newer = NULL;
    *(postponed.newest ? &postponed.newest->newer : &postponed.oldest) = arena;
    postponed.newest = arena;
}

void arena_postpone_frees(void) {
    postponed.is_on = true;
}

void arena_resume_frees(bool is_still_used) {
    Arena *arena = is_still_used ? NULL : postponed.oldest;
    postponed.is_on = false;
    postponed.oldest = postponed.newest = NULL;
    for (Arena *newer; arena; arena = newer) {
        newer = arena->newer;
        destroy(arena);
    }
}

static char *align_up(char *at, size_t alignment) {
    return at + (-(uintptr_t)at & (alignment - 1));
}

static char *add_chunk(Arena *arena, size_t bytes) {
    Chunk *chunk = calloc(1, sizeof *chunk + LINE_BYTES + bytes);
    if (!chunk)
        return NULL;
    chunk->older = arena->chunks;
    arena->chunks = chunk;
    ASAN_POISON_MEMORY_REGION(chunk + 1, LINE_BYTES + bytes);
    return align_up((char *)(chunk + 1), LINE_BYTES);
}

static void *try_alloc(Arena *arena, size_t bytes) {
    size_t needed = bytes + GAP_BYTES;
    char *start = arena->next ? align_up(arena->next, bytes >= LINE_BYTES ? LINE_BYTES : 16) : NULL;
    if (start && start <= arena->end && needed <= (size_t)(arena->end - start)) {
        arena->next = start + needed;
    } else if (needed > arena->chunk_bytes / 2) {
        start = add_chunk(arena, needed);
    } else if ((start = add_chunk(arena, arena->chunk_bytes))) {
        arena->next = start + needed;
        arena->end = start + arena->chunk_bytes;
        if (arena->chunk_bytes < LARGEST_CHUNK_BYTES)
            arena->chunk_bytes *= 2;
    }
    if (start)
        ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    return start;
}

void *arena_alloc(Arena *arena, size_t count, size_t item_bytes) {
    size_t bytes;
    if (__builtin_mul_overflow(count, item_bytes, &bytes) || bytes > SIZE_MAX / 4)
        fail_with(ERROR_MEMORY, "out of memory (%zu items of %zu bytes)", count, item_bytes);
    void *memory = try_alloc(arena, bytes);
    if (!memory)
        out_of_memory(bytes);
    return memory;
}

void *arena_copy(Arena *arena, const void *source, size_t count, size_t item_bytes) {
    void *copy = arena_alloc(arena, count, item_bytes);
    if (count && item_bytes)
        memcpy(copy, source, count * item_bytes);
    return copy;
}

void arena_defer(Arena *arena, void (*release)(void *), void *resource) {
    Cleanup *cleanup = try_alloc(arena, sizeof *cleanup);
    if (!cleanup) {
        release(resource);
        out_of_memory(sizeof *cleanup);
    }
    *cleanup = (Cleanup){release, resource, arena->cleanups};
    arena->cleanups = cleanup;
}

void *arena_make_room(Arena *arena, void *items, int count, int *capacity, size_t item_bytes) {
    if (count < *capacity)
        return items;
    if (count > INT_MAX / 2)
        out_of_memory(SIZE_MAX);
    int larger = count ? count * 2 : 4;
    void *moved = arena_alloc(arena, (size_t)larger, item_bytes);
    if (count)
        memcpy(moved, items, (size_t)count * item_bytes);
    *capacity = larger;
    return moved;
}
