/* Where the elements of a tile lie in shared memory.
 *
 * A tile has lines, and a depth along each. One of the two directions is innermost, and is cut into
 * spans of at most 128 bytes. All the first spans come first. The offset is then swizzled: its bits
 * from the eighth on are XORed into those that number a span's grains. So whole lines and whole
 * columns of grains both lie in different banks, and nothing is padded. Every extent is a power of
 * two. */
#ifndef TAPER_CODEGEN_GPU_LAYOUT_H
#define TAPER_CODEGEN_GPU_LAYOUT_H

#include "base/dtype.h"

#include <stdbool.h>

enum { BANK_ROW_BYTES = 128 };

typedef struct {
    DType dtype;
    int lines, depth;
    bool is_across;   /* the lines are innermost */
    int grain;        /* bytes */
    int offset;       /* in a stage */
    bool mixes_spans; /* the swizzle may move a grain to another of the spans in 128 bytes */
    /* If narrow elements are stored one by one, from runs that lie across, the lines of
     * neighbouring runs are a multiple of 8 apart. These bits of the offset then flip for every
     * other run. */
    int parting;
} Layout;

static inline int layout_bytes(const Layout *l) {
    return l->lines * l->depth * dtype_info[l->dtype].bytes;
}

static inline int layout_inner(const Layout *l) {
    return l->is_across ? l->lines : l->depth;
}

static inline int layout_outer(const Layout *l) {
    return l->is_across ? l->depth : l->lines;
}

static inline int layout_span(const Layout *l) {
    int bytes = layout_inner(l) * dtype_info[l->dtype].bytes;
    return bytes < BANK_ROW_BYTES ? bytes : BANK_ROW_BYTES;
}

#endif
