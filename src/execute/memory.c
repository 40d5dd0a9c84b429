#include "execute/memory.h"

#include "base/integer.h"

#include <inttypes.h>

int64_t buffer_bytes(const Buffer *buffer, const int64_t *sizes) {
    int64_t count = expr_at_most(buffer->count, sizes);
    int64_t bytes = checked_mul(count, dtype_info[buffer->dtype].bytes);
    return checked_mul(ceil_div(bytes, BLOCK_ALIGNMENT), BLOCK_ALIGNMENT);
}

int64_t plan_layout(const Buffers *buffers, const int64_t *sizes, int threads, Block *blocks) {
    return plan_layout_aligned(buffers, sizes, threads, BLOCK_ALIGNMENT, blocks);
}

int64_t plan_layout_aligned(const Buffers *buffers, const int64_t *sizes, int threads,
                            int alignment, Block *blocks) {
    for (int i = 0; i < buffers->count; i++) {
        const Buffer *buffer = buffers->items[i];
        bool lasts = buffer->kept || buffer->kind == BUFFER_STATE;
        int64_t bytes = checked_mul(ceil_div(buffer_bytes(buffer, sizes), alignment), alignment);
        blocks[i] = (Block){.bytes = checked_mul(bytes, buffer->kind == BUFFER_LOCAL ? threads : 1),
                            .first = lasts ? 0 : buffer->first,
                            .last = lasts ? 0 : buffer->last};
    }
    int64_t bytes = layout_blocks(blocks, buffers->count);
    if (bytes < 0)
        fail_with(ERROR_MEMORY, "the model needs more memory than can be addressed");
    return bytes;
}

static void release_pages(void *pages) {
    pages_release(pages);
}

Pages *pages_in(Arena *arena) {
    Pages *pages = NEW(arena, Pages);
    arena_defer(arena, release_pages, pages);
    return pages;
}

void pages_reserve(Pages *pages, int64_t bytes, const char *purpose) {
    if (pages->start && pages->bytes >= (size_t)bytes)
        return;
    pages_release(pages);
    *pages = pages_acquire((size_t)bytes);
    if (!pages->start)
        fail_with(ERROR_MEMORY, "out of memory: %s needs %" PRId64 " bytes", purpose, bytes);
}

static void destroy_pool(void *pool) {
    pool_destroy(pool);
}

Pool *pool_in(Arena *arena, int threads) {
    Pool *pool = pool_create(threads);
    if (!pool)
        fail_with(ERROR_MEMORY, "cannot start %d threads", threads);
    arena_defer(arena, destroy_pool, pool);
    return pool;
}
