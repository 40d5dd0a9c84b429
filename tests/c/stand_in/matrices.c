/* Which elements of a matrix instruction's operands and sums each lane holds, as NVIDIA's PTX
 * manual and AMD's matrix instruction calculator give them. */
#include "stand_in/stand_in.h"

#include "base/dtype.h"

#include <math.h>

typedef struct {
    int row, column;
} Element;

static bool is_integer(EmulatedMatrix shape) {
    return shape.operands == OPERANDS_I8 || shape.operands == OPERANDS_U8_I8;
}

static int wave_of(EmulatedMatrix shape) {
    return shape.is_mfma ? 64 : 32;
}

/* Of a, as (m, k), or of b, as (n, k). `rows` is its m or n. */
static Element operand_element(EmulatedMatrix shape, int rows, int lane, int index) {
    if (shape.is_mfma)
        return (Element){lane % rows, lane / rows * (shape.k * rows / 64) + index};
    int in_register = is_integer(shape) ? 4 : 2, word = index / in_register, halves = rows / 8;
    return (Element){lane / 4 + 8 * (word % halves),
                     shape.k / 2 * (word / halves) + lane % 4 * in_register + index % in_register};
}

static Element sum_element(EmulatedMatrix shape, int lane, int index) {
    if (shape.is_mfma)
        return (Element){8 * (index / 4) + 4 * (lane / shape.n) + index % 4, lane % shape.n};
    return (Element){lane / 4 + 8 * (index / 2), 2 * (lane % 4) + index % 2};
}

static void give(float (*to)[32], EmulatedMatrix shape, DType dtype, int rows, int lane,
                 const void *from) {
    for (int i = 0; i < rows * shape.k / wave_of(shape); i++) {
        Element at = operand_element(shape, rows, lane, i);
        Scalar value = scalar_load(dtype, from, i);
        double least_normal = dtype == F16 ? 0x1p-14 : 0x1p-126;
        if (shape.flushes && is_half(dtype) && fabs(value.real) < least_normal)
            value.real = 0;
        to[at.row][at.column] = is_integer(shape) ? (float)value.integer : (float)value.real;
    }
}

void matrix_give(Operands *operands, EmulatedMatrix shape, int lane, const void *a, const void *b) {
    static const DType dtypes[] = {[OPERANDS_F32] = F32,
                                   [OPERANDS_F16] = F16,
                                   [OPERANDS_BF16] = BF16,
                                   [OPERANDS_I8] = I8,
                                   [OPERANDS_U8_I8] = I8};
    DType dtype = dtypes[shape.operands];
    give(operands->a, shape, shape.operands == OPERANDS_U8_I8 ? U8 : dtype, shape.m, lane, a);
    give(operands->b, shape, dtype, shape.n, lane, b);
}

/* Sums of 32 products of bytes are exact in a float. */
void matrix_take(const Operands *operands, EmulatedMatrix shape, int lane, void *d) {
    for (int i = 0; i < shape.m * shape.n / wave_of(shape); i++) {
        Element at = sum_element(shape, lane, i);
        float sum = 0;
        for (int k = 0; k < shape.k; k++)
            sum += operands->a[at.row][k] * operands->b[at.column][k];
        if (is_integer(shape))
            ((uint32_t *)d)[i] += (uint32_t)(int32_t)sum;
        else
            ((float *)d)[i] += sum;
    }
}
