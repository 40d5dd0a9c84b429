/* Memory and resources with one lifetime. An arena serves one thread at a time. */
#ifndef TAPER_BASE_ARENA_H
#define TAPER_BASE_ARENA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Arena Arena;

/* With a parent, the arena is freed along with it unless it was freed earlier. */
Arena *arena_create(Arena *parent);
void arena_free(Arena *arena);

/* For memory that another party uses in the background, and that a failure must not free as it
 * unwinds. In between these two, this thread's calls of arena_free wait. They then happen in their
 * order, or never if the memory is still in use. */
void arena_postpone_frees(void);
void arena_resume_frees(bool is_still_used);

/* Zeroed and 16-byte aligned; 64-byte aligned from 64 bytes up. Fails rather than return NULL. */
void *arena_alloc(Arena *arena, size_t count, size_t item_bytes) __attribute__((returns_nonnull));
void *arena_copy(Arena *arena, const void *source, size_t count, size_t item_bytes);
#define NEW(arena, type) ((type *)arena_alloc(arena, 1, sizeof(type)))
#define NEW_ARRAY(arena, type, count) ((type *)arena_alloc(arena, (size_t)(count), sizeof(type)))

/* Calls release(resource) when the arena is freed, latest first; at once if this call fails. */
void arena_defer(Arena *arena, void (*release)(void *), void *resource);

/* A growing array. Zero is an empty one, and growing moves its items. */
#define LIST(type) \
    struct { \
        type *items; \
        int count, capacity; \
    }
#define PUSH(arena, list, ...) \
    ((list).items = arena_make_room(arena, (list).items, (list).count, &(list).capacity, \
                                    sizeof(__typeof__(*(list).items))), \
     (list).items[(list).count] = (__VA_ARGS__), (void)(list).count++)
#define FOR_EACH(item, list) \
    for (__typeof__((list).items[0]) *item = (list).items; \
         (item) && (item) < (list).items + (list).count; (item)++)
void *arena_make_room(Arena *arena, void *items, int count, int *capacity, size_t item_bytes)
    __attribute__((returns_nonnull));

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

#endif
