/* What an archive records of a tensor: its dtype, sizes and strides. */
#ifndef TAPER_PT2_TENSOR_META_H
#define TAPER_PT2_TENSOR_META_H

#include "base/json.h"
#include "base/tensor.h"
#include "pt2/damaged.h"

/* At the example's sizes. Whatever depends on a tensor's data is UNKNOWN_SIZE. */
typedef struct {
    int rank;
    int64_t sizes[MAX_RANK], strides[MAX_RANK], offset;
} Geometry;

enum { UNKNOWN_SIZE = -1, LAYOUT_STRIDED = 7 };

/* By the schema's numbering. dtype_of_code refuses the dtypes that taper lacks. */
bool dtype_code_is_known(int64_t code);
DType dtype_of_code(int64_t code);
int64_t dtype_code(DType dtype);

/* Of complex64 or complex128. The meta may be NULL. */
bool meta_is_complex(Json *meta);
/* The code of the complex dtype whose parts have this one. */
int64_t complex_dtype_code(DType parts);
/* For a complex tensor, that of its parts. Also refuses sparse tensors. */
DType meta_dtype(Json *meta);
Geometry meta_geometry(Json *meta);
/* A complex tensor's, as that of a real one with a last axis of 2. */
Geometry geometry_in_pairs(Geometry geometry);
/* The example's value of {"as_int": n} or {"as_expr": ...}, or UNKNOWN_SIZE. */
int64_t meta_hint(Json *size);
/* Lists the axes as they lie in memory, outermost first. */
void geometry_order(const Geometry *geometry, int *order);

#endif
