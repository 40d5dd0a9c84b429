#include "base/dtype.h"

#include "base/error.h"

#include <math.h>
#include <string.h>

const DTypeInfo dtype_info[DTYPE_COUNT] = {
    [BOOL] = {"bool", "bool", 1, false}, [U8] = {"uint8", "u8", 1, false},
    [I8] = {"int8", "i8", 1, false},     [I16] = {"int16", "i16", 2, false},
    [I32] = {"int32", "i32", 4, false},  [I64] = {"int64", "i64", 8, false},
    [F16] = {"float16", "f16", 2, true}, [BF16] = {"bfloat16", "bf16", 2, true},
    [F32] = {"float32", "f32", 4, true}, [F64] = {"float64", "f64", 8, true},
};

static double widen_f16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31  ? (fraction ? NAN : INFINITY)
                  : exponent == 0 ? ldexp(fraction, -24)
                                  : ldexp(fraction + 1024, exponent - 25);
    return bits & 0x8000 ? -size : size;
}

static uint16_t narrow_f16(float value) {
    int sign = signbit(value) ? 0x8000 : 0;
    float size = fabsf(value);
    if (!(size < 65520.0F))
        return (uint16_t)(sign | (isnan(size) ? 0x7e00 : 0x7c00));
    int exponent = size < 0x1p-14F ? -14 : ilogbf(size);
    /* A fraction that rounds up to 2048 carries into the exponent, as it should. */
    return (uint16_t)(sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(size, 10 - exponent))));
}

static double widen_bf16(uint16_t bits) {
    uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
}

static uint16_t narrow_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

Scalar scalar_load(DType dtype, const void *data, int64_t index) {
    switch (dtype) {
    case BOOL: return (Scalar){.integer = ((const uint8_t *)data)[index] != 0};
    case U8: return (Scalar){.integer = ((const uint8_t *)data)[index]};
    case I8: return (Scalar){.integer = (int64_t)((const int8_t *)data)[index]};
    case I16: return (Scalar){.integer = ((const int16_t *)data)[index]};
    case I32: return (Scalar){.integer = ((const int32_t *)data)[index]};
    case I64: return (Scalar){.integer = ((const int64_t *)data)[index]};
    case F16: return (Scalar){.real = widen_f16(((const uint16_t *)data)[index])};
    case BF16: return (Scalar){.real = widen_bf16(((const uint16_t *)data)[index])};
    case F32: return (Scalar){.real = ((const float *)data)[index]};
    case F64: return (Scalar){.real = ((const double *)data)[index]};
    case DTYPE_COUNT: break;
    }
    unreachable();
}

void scalar_store(DType dtype, void *data, int64_t index, Scalar value) {
    switch (dtype) {
    case BOOL: ((uint8_t *)data)[index] = value.integer != 0; return;
    case U8:
    case I8: ((uint8_t *)data)[index] = (uint8_t)value.integer; return;
    case I16: ((uint16_t *)data)[index] = (uint16_t)value.integer; return;
    case I32: ((int32_t *)data)[index] = (int32_t)value.integer; return;
    case I64: ((int64_t *)data)[index] = value.integer; return;
    case F16: ((uint16_t *)data)[index] = narrow_f16((float)value.real); return;
    case BF16: ((uint16_t *)data)[index] = narrow_bf16((float)value.real); return;
    case F32: ((float *)data)[index] = (float)value.real; return;
    case F64: ((double *)data)[index] = value.real; return;
    case DTYPE_COUNT: break;
    }
    unreachable();
}

Scalar scalar_convert(Scalar value, DType from, DType to) {
    if (is_float(from) && to == BOOL)
        value.integer = value.real != 0;
    else if (is_float(from) && !is_float(to))
        value.integer = fabs(value.real) < 0x1p63 ? (int64_t)value.real : INT64_MIN;
    else if (!is_float(from) && is_float(to))
        value.real = to == F64 ? (double)value.integer : (float)value.integer;
    union {
        uint16_t half;
        int32_t word;
        float single;
        Scalar wide;
    } cell = {0};
    scalar_store(to, &cell, 0, value);
    return scalar_load(to, &cell, 0);
}

Scalar scalar_highest(DType dtype) {
    if (is_float(dtype))
        return (Scalar){.real = INFINITY};
    int bits = dtype == BOOL ? 1 : dtype == U8 ? 8 : dtype_info[dtype].bytes * 8 - 1;
    return (Scalar){.integer = (int64_t)(((uint64_t)1 << bits) - 1)};
}

Scalar scalar_lowest(DType dtype) {
    if (is_float(dtype))
        return (Scalar){.real = -INFINITY};
    bool is_signed = dtype != BOOL && dtype != U8;
    return (Scalar){.integer = is_signed ? -scalar_highest(dtype).integer - 1 : 0};
}
