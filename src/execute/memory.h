/* Where buffers lie, and the pages and threads that an arena owns. */
#ifndef TAPER_EXECUTE_MEMORY_H
#define TAPER_EXECUTE_MEMORY_H

#include "execute/buffer.h"
#include "runtime/layout.h"
#include "runtime/pages.h"
#include "runtime/pool.h"

/* Fills a block for each buffer, and returns the bytes of them all. */
int64_t plan_layout(const Buffers *buffers, const int64_t *sizes, int threads, Block *blocks);
/* The same with a multiple of BLOCK_ALIGNMENT. */
int64_t plan_layout_aligned(const Buffers *buffers, const int64_t *sizes, int threads,
                            int alignment, Block *blocks);
/* For one thread. */
int64_t buffer_bytes(const Buffer *buffer, const int64_t *sizes);

/* Empty pages that are released with the arena. */
Pages *pages_in(Arena *arena);
/* Leaves at least `bytes`, whose contents are lost. */
void pages_reserve(Pages *pages, int64_t bytes, const char *purpose);
Pool *pool_in(Arena *arena, int threads);

#endif
