#include "runtime/layout.h"

#include <stddef.h>

static int64_t end_of(const Block *block) {
    return block->offset + (block->bytes + BLOCK_ALIGNMENT - 1) / BLOCK_ALIGNMENT * BLOCK_ALIGNMENT;
}

/* Each block takes the lowest gap that fits, which is the likeliest to be in a cache still. */
int64_t layout_blocks(Block *blocks, int count) {
    const int64_t limit = (int64_t)1 << 62;
    Block *lowest = NULL;
    int64_t total = 0;
    for (Block *block = blocks; block < blocks + count; block++) {
        Block **link = &lowest;
        block->offset = 0;
        while (*link) {
            if ((*link)->last < block->first) {
                *link = (*link)->above;
            } else if ((*link)->offset - block->offset >= block->bytes) {
                break;
            } else {
                block->offset = end_of(*link);
                link = &(*link)->above;
            }
        }
        if (block->bytes > limit - block->offset)
            return -1;
        block->above = *link;
        *link = block;
        total = end_of(block) > total ? end_of(block) : total;
    }
    return total;
}
