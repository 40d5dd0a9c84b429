/* How large a file may make things. Each is far above what real models need, and past it comes a
 * quick refusal in place of a long wait or an exhausted machine. docs/safety.md lists them all. */
#ifndef TAPER_BASE_LIMITS_H
#define TAPER_BASE_LIMITS_H

#include <stdint.h>

enum {
    MAX_JSON_DEPTH = 200,        /* a subgraph lies eight levels below its parent */
    MAX_PARSED_VALUES = 1 << 25, /* in one piece of JSON or one pickle */
    MAX_PARSED_BYTES = 1 << 30,  /* that a compressed one may unpack to */
    MAX_NAME_BYTES = 4096,       /* of an input, an output or a weight */
    MAX_NODES = 1 << 21,
    MAX_TURNS = 1 << 20,    /* of a loop, each time that it is entered */
    MAX_COMPRESSION = 1032, /* deflate's best, so a member that claims more is lying */
};

/* Of one tensor. Its bytes, and sums of many such, then fit in 64 bits. */
#define MAX_ELEMENTS ((int64_t)1 << 48)

/* That a tensor whose size depends on data may come to. */
#define MAX_BOUNDED_BYTES ((int64_t)1 << 34)

#endif
