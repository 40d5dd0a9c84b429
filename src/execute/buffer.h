/* What kernels work on, and when they run. */
#ifndef TAPER_EXECUTE_BUFFER_H
#define TAPER_EXECUTE_BUFFER_H

#include "graph/graph.h"

typedef enum {
    BUFFER_INPUT,
    BUFFER_OUTPUT,
    BUFFER_STATE,   /* an instance's own, kept between runs */
    BUFFER_FROZEN,  /* a weight, or made from weights alone */
    BUFFER_WORKING, /* in the instance's arena */
    BUFFER_LOCAL,   /* in the arena, once for each thread of a parallel loop */
} BufferKind;

typedef struct {
    int id;
    BufferKind kind;
    DType dtype;
    Expr count;
    int port;             /* of an input or output */
    const Weight *weight; /* what it starts as, in row-major order; or NULL */
    /* The first and last kernels that need it, among those of its phase; last is -1 if none does.
     * A frozen buffer is `kept` if a run reads it, and `is_usual` if not only in rare branches. */
    int first, last;
    bool kept, is_usual;
} Buffer;

typedef LIST(const Buffer *) Buffers;

/* What to blame for a kernel's fault. */
typedef struct {
    const char *layer;
    const char *assertion; /* its message; NULL for an index or a division */
} FaultSite;

typedef enum { REGION_RUN, REGION_PREPARE, REGION_BRANCH, REGION_LOOP, REGION_WHILE } RegionKind;

/* When a kernel runs. A loop holds no other region, and a while holds any. The kernels of either
 * are consecutive. */
typedef struct Region {
    RegionKind kind;
    struct Region *parent;
    int depth;
    const Node *condition; /* a branch runs, or a while turns, if this equals `expected` */
    bool expected;
    Buffer *flag; /* holds the condition */
    Expr count;   /* a loop's */
    bool parallel;
    bool splits_rest;  /* iterations that are left over go in turn, with each call shared out */
    bool is_rare;      /* a branch that ordinary inputs never take */
    int first, end;    /* a while's kernels */
    const char *layer; /* a while's */
} Region;

/* The outermost while that holds the region and lies inside `outer`, which may be NULL; or NULL. */
static inline const Region *while_around(const Region *region, const Region *outer) {
    const Region *found = NULL;
    for (; region != outer; region = region->parent)
        found = region->kind == REGION_WHILE ? region : found;
    return found;
}

#endif
