/* Element types, and single values of them. */
#ifndef TAPER_BASE_DTYPE_H
#define TAPER_BASE_DTYPE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { BOOL, U8, I8, I16, I32, I64, F16, BF16, F32, F64, DTYPE_COUNT } DType;

typedef struct {
    const char *name;       /* as PyTorch and NumPy say it: float32 */
    const char *short_name; /* in the graph's text and in generated source: f32 */
    int bytes;
    bool is_float;
} DTypeInfo;

extern const DTypeInfo dtype_info[DTYPE_COUNT];

static inline bool is_float(DType dtype) {
    return dtype_info[dtype].is_float;
}

static inline bool is_half(DType dtype) {
    return dtype == F16 || dtype == BF16;
}

/* What generated code does its arithmetic in, and holds in registers. */
static inline DType register_dtype(DType dtype) {
    return is_half(dtype) ? F32 : dtype_info[dtype].bytes < 4 ? I32 : dtype;
}

/* `real` for the float dtypes; `integer` for the others, bool included. */
typedef union {
    double real;
    int64_t integer;
} Scalar;

Scalar scalar_load(DType dtype, const void *data, int64_t index);
void scalar_store(DType dtype, void *data, int64_t index, Scalar value);
/* As a cast does it: floats round to nearest even, integers wrap, and a float becomes an integer
 * by truncation to int64 (its least value when out of range or NaN) and then wrapping. */
Scalar scalar_convert(Scalar value, DType from, DType to);
/* The least and greatest values, which are infinite for floats. */
Scalar scalar_lowest(DType dtype);
Scalar scalar_highest(DType dtype);

#endif
