/* What a standalone library's generated tables hold. */
#ifndef TAPER_STANDALONE_SHIPPED_BUNDLE_H
#define TAPER_STANDALONE_SHIPPED_BUNDLE_H

#include "execute/routine.h"
#include "runtime/cpu.h"

typedef enum {
    STORED_NOWHERE, /* the buffer does not start as a weight */
    STORED_PLAIN,   /* as the buffer has it, which may be prepacked */
    STORED_NIBBLES, /* codes from -8 to 7, two to a byte with the first in the low half */
    STORED_ZEROS,   /* in no bytes, as an empty KV cache is */
} StoredAs;

typedef struct {
    StoredAs as;
    int64_t offset;
} StoredWeight;

typedef struct {
    const Graph *signature; /* only its ports, symbols and guards */
    const Routine *routine;
    const StoredWeight *weights; /* by buffer id */
} BundledMethod;

/* The model as compiled for one target. */
typedef struct {
    const char *target, *about;
    CpuNeeds needs;
    LIST(BundledMethod) methods;
} Variant;

/* A weight lies in row-major order, which serves all targets, or else prepacked for each. All are
 * padded as a block is. The stamp follows them: a text that tells them from another model's. */
enum { STAMP_BYTES = 64 };

typedef struct {
    LIST(const Variant *) variants; /* best first */
    int threads;                    /* 0 for all that the process may use */
    const char *embedded;           /* the weights; or NULL, and they are in the file */
    const char *file, *stamp;
    int64_t weight_bytes; /* with the stamp */
} Bundle;

extern const Bundle bundle;

/* routine_prepare of each method, on the bundle's weights. `path` is NULL for the default. */
const Prepared *bundle_prepare(Arena *arena, const Variant *variant, int threads, const char *path);

#endif
