/* Which elements of a matrix instruction's operands and sums each lane holds, as NVIDIA's PTX
 * manual and AMD's matrix instruction calculator give them. */
#include "stand_in/stand_in.h"

#include "base/dtype.h"

#include <math.h>
#include <string.h>

typedef struct {
    int row, column;
} Element;

static bool is_integer(EmulatedMatrix shape) {
    return shape.operands == OPERANDS_I8 || shape.operands == OPERANDS_U8_I8;
}

static int wave_of(EmulatedMatrix shape) {
    return shape.kind == KIND_MFMA ? 64 : 32;
}

static DType dtype_of(EmulatedMatrix shape, int side) {
    static const DType dtypes[] = {[OPERANDS_F32] = F32,
                                   [OPERANDS_F16] = F16,
                                   [OPERANDS_BF16] = BF16,
                                   [OPERANDS_I8] = I8,
                                   [OPERANDS_U8_I8] = I8};
    return shape.operands == OPERANDS_U8_I8 && !side ? U8 : dtypes[shape.operands];
}

/* Of an operand of so many rows. RDNA 3's two half waves each hold all of it. */
static int count_elements(EmulatedMatrix shape, int rows) {
    return shape.kind == KIND_WMMA ? shape.k : rows * shape.k / wave_of(shape);
}

/* Of a, as (m, k), or of b, as (n, k). `rows` is its m or n. */
static Element operand_element(EmulatedMatrix shape, int rows, int lane, int index) {
    if (shape.kind != KIND_MMA)
        return (Element){lane % rows,
                         (lane / rows * count_elements(shape, rows) + index) % shape.k};
    int in_register = 4 / dtype_info[dtype_of(shape, 1)].bytes;
    int word = index / in_register, halves = rows / 8;
    return (Element){lane / 4 + 8 * (word % halves),
                     shape.k / 2 * (word / halves) + lane % 4 * in_register + index % in_register};
}

static Element sum_element(EmulatedMatrix shape, int lane, int index) {
    switch (shape.kind) {
    case KIND_MFMA:
        return (Element){8 * (index / 4) + 4 * (lane / shape.n) + index % 4, lane % shape.n};
    case KIND_WMMA: return (Element){2 * index + lane / 16, lane % 16};
    case KIND_WMMA_4: return (Element){8 * (lane / 16) + index, lane % 16};
    default: return (Element){lane / 4 + 8 * (index / 2), 2 * (lane % 4) + index % 2};
    }
}

static float element_of(EmulatedMatrix shape, DType dtype, const void *from, int index) {
    if (dtype == F32 && shape.kind == KIND_MMA) { /* TF32 ignores the low bits */
        uint32_t bits = ((const uint32_t *)from)[index] & ~0x1fffU;
        float value;
        memcpy(&value, &bits, sizeof value);
        return value;
    }
    Scalar value = scalar_load(dtype, from, index);
    double least_normal = dtype == F16 ? 0x1p-14 : 0x1p-126;
    if (shape.flushes && is_half(dtype) && fabs(value.real) < least_normal)
        return 0;
    return is_integer(shape) ? (float)value.integer : (float)value.real;
}

static void give(float (*to)[32], EmulatedMatrix shape, int side, int lane, const void *from) {
    int rows = side ? shape.n : shape.m;
    for (int i = 0; i < count_elements(shape, rows); i++) {
        Element at = operand_element(shape, rows, lane, i);
        to[at.row][at.column] = element_of(shape, dtype_of(shape, side), from, i);
    }
}

void matrix_give(Operands *operands, EmulatedMatrix shape, int lane, const void *a, const void *b) {
    give(operands->a, shape, 0, lane, a);
    give(operands->b, shape, 1, lane, b);
}

/* Sums of 32 products of bytes are exact in a float. */
static void add_products(EmulatedMatrix shape, const float *a, const float *b, void *d, int index) {
    float sum = 0;
    for (int k = 0; k < shape.k; k++)
        sum += a[k] * b[k];
    if (is_integer(shape))
        ((uint32_t *)d)[index] += (uint32_t)(int32_t)sum;
    else
        ((float *)d)[index] += sum;
}

void matrix_take(const Operands *operands, EmulatedMatrix shape, int lane, void *d) {
    for (int i = 0; i < shape.m * shape.n / wave_of(shape); i++) {
        Element at = sum_element(shape, lane, i);
        add_products(shape, operands->a[at.row], operands->b[at.column], d, i);
    }
}
