/* Places blocks in one piece of memory, so that those never needed together can share it. */
#ifndef TAPER_RUNTIME_LAYOUT_H
#define TAPER_RUNTIME_LAYOUT_H

#include <stdint.h>

enum { BLOCK_ALIGNMENT = 64 };

typedef struct Block {
    int64_t bytes;
    int first, last; /* the steps that need it */
    int64_t offset;  /* filled in */
    struct Block *above;
} Block;

/* The blocks are in order of `first`. Returns the bytes needed, or -1 if they pass 2^62. */
int64_t layout_blocks(Block *blocks, int count);

#endif
