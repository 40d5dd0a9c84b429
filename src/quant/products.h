/* The linear algebra that rounding needs. Large products run as generated kernels. */
#ifndef TAPER_QUANT_PRODUCTS_H
#define TAPER_QUANT_PRODUCTS_H

#include "program/program.h"

typedef struct Gemm Gemm;

enum { GEMM_ROWS = 64 }; /* at most */

/* It compiles for its first large product. */
Gemm *gemm_create(Arena *arena, const CompileOptions *compile);
/* a [rows, depth] times b [depth, columns]. The result lasts until the next call. */
const float *gemm_run(Gemm *gemm, int64_t rows, int64_t depth, int64_t columns, const float *a,
                      const float *b);

/* to += factor * from */
void add_scaled(float *to, float factor, const float *from, int64_t count);

#endif
