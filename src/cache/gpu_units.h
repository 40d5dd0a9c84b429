/* A GPU's unit of the cache: a line of its kernels' keys, a line with a size, and then a binary of
 * that size. A driver cannot be asked for a kernel that may be missing without an error. */
#ifndef TAPER_CACHE_GPU_UNITS_H
#define TAPER_CACHE_GPU_UNITS_H

#include "base/bytes.h"
#include "base/text.h"
#include "cache/toolchain.h"

typedef struct {
    Text source;
    Words keys;
} SourceUnit;

/* Writes each unit to its compilation's library, on up to `jobs` threads. */
void gpu_units_compile(Arena *arena, const Device *device, int jobs, int count,
                       const SourceUnit *units, const Compilation *compilations);

typedef struct {
    const char *keys;
    Bytes binary;
} GpuUnit;

GpuUnit gpu_unit_read(Arena *arena, const char *path);

#endif
