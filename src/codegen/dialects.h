/* All that the printer knows of a language. In a pattern, each $word or ${word} is a hole. */
#ifndef TAPER_CODEGEN_DIALECTS_H
#define TAPER_CODEGEN_DIALECTS_H

#include "codegen/ir.h"
#include "device/device.h"

typedef struct {
    const char *declaration, *definition, *end;
    const char *block, *branch, *loop, *close;
    const char *cast, *vector_cast;
    const char *mask, *vector_mask; /* a comparison that gives all ones or all zeros */
} Syntax;

typedef struct {
    const Syntax *syntax;
    const char *preludes[8];
    /* A function's head, and for each buffer and size a parameter and a first statement. */
    const char *head, *occupancy;
    /* Only what no thread writes may be `restrict`. A compiler may keep such a pointer's elements
     * in registers across a barrier, and so miss what another thread has stored. */
    const char *buffer, *read_only_buffer, *open_buffer;
    const char *size, *open_size;
    const char *shared_array;
    const char *spaces[SPACE_COUNT]; /* what stands before a pointer's type */
    const char *thread, *block, *barrier, *fault;
    const char *rare_branch; /* if it differs from any other */
    const char *unroll[UNROLL_COUNT];
    const char *math_prefix, *f32_suffix, *f64_suffix; /* around the name of C's function */
    const char *log_gamma;                             /* if that library's does not serve */
    const char *infinity, *nan;
    bool integers_wrap; /* signed ones too, so that they need no functions */
} Spelling;

extern const Spelling dialects[DIALECT_COUNT];

#endif
