/* The meaning of each elementwise operator, one element at a time. */
#include "graph/interpret.h"

#include <math.h>

static double greater(double a, double b) {
    return isnan(a) || a > b ? a : b;
}

static double lesser(double a, double b) {
    return isnan(a) || a < b ? a : b;
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double hardsigmoid(double x) {
    return lesser(greater(x + 3, 0), 6) / 6;
}

/* (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision far below zero. */
static double gelu_tanh(double x) {
    return x * sigmoid(M_2_SQRTPI * M_SQRT2 * (x + 0.044715 * x * x * x));
}

/* lgamma itself writes a global. */
static double log_gamma(double x) {
    int sign;
    return lgamma_r(x, &sign);
}

static int64_t integer_power(int64_t base, int64_t exponent) {
    if (exponent < 0)
        return base == 1 || base == -1 ? (exponent % 2 ? base : 1) : 0;
    uint64_t power = 1, square = (uint64_t)base;
    for (; exponent; exponent /= 2, square *= square)
        power *= exponent % 2 ? square : 1;
    return (int64_t)power;
}

static int64_t shift(Op op, DType dtype, int64_t value, int64_t count) {
    if (count < 0 || count >= (int64_t)dtype_info[dtype].bytes * 8)
        return op == OP_shift_right && value < 0 ? -1 : 0;
    return op == OP_shift_right ? value >> count : (int64_t)((uint64_t)value << count);
}

static Scalar real(double value) {
    return (Scalar){.real = value};
}

static Scalar integer(int64_t value) {
    return (Scalar){.integer = value};
}

static Scalar wrapped(uint64_t bits) {
    return integer((int64_t)bits);
}

/* The result before rounding. Each operand is read both ways, and `floats` says which holds. */
static Scalar evaluate_wide(Op op, DType dtype, Scalar first, Scalar second) {
    bool floats = is_float(dtype);
    double x = first.real, y = second.real;
    int64_t a = first.integer, b = second.integer;
    uint64_t u = (uint64_t)a, v = (uint64_t)b;
    switch (op) {
    case OP_detach:
    case OP_surrogate: return first;
    case OP_maximum: return floats ? real(greater(x, y)) : integer(a > b ? a : b);
    case OP_minimum: return floats ? real(lesser(x, y)) : integer(a < b ? a : b);
    case OP_eq: return integer(floats ? x == y : a == b);
    case OP_ne: return integer(floats ? x != y : a != b);
    case OP_lt: return integer(floats ? x < y : a < b);
    case OP_le: return integer(floats ? x <= y : a <= b);
    case OP_neg: return floats ? real(-x) : wrapped(-u);
    case OP_abs: return floats ? real(fabs(x)) : wrapped(a < 0 ? -u : u);
    case OP_add: return floats ? real(x + y) : wrapped(u + v);
    case OP_sub: return floats ? real(x - y) : wrapped(u - v);
    case OP_mul: return floats ? real(x * y) : wrapped(u * v);
    case OP_div: return floats ? real(x / y) : b == -1 ? wrapped(-u) : integer(a / b);
    case OP_fmod: return floats ? real(fmod(x, y)) : integer(b == -1 ? 0 : a % b);
    case OP_pow: return floats ? real(pow(x, y)) : integer(integer_power(a, b));
    case OP_bit_not: return dtype == BOOL ? integer(!a) : wrapped(~u);
    case OP_bit_and: return wrapped(u & v);
    case OP_bit_or: return wrapped(u | v);
    case OP_bit_xor: return wrapped(u ^ v);
    case OP_shift_left:
    case OP_shift_right: return integer(shift(op, dtype, a, b));
    case OP_sqrt: return real(sqrt(x));
    case OP_floor: return real(floor(x));
    case OP_ceil: return real(ceil(x));
    case OP_trunc: return real(trunc(x));
    case OP_rint: return real(rint(x));
    case OP_exp: return real(exp(x));
    case OP_exp2: return real(exp2(x));
    case OP_expm1: return real(expm1(x));
    case OP_log: return real(log(x));
    case OP_log2: return real(log2(x));
    case OP_log10: return real(log10(x));
    case OP_log1p: return real(log1p(x));
    case OP_sin: return real(sin(x));
    case OP_cos: return real(cos(x));
    case OP_tan: return real(tan(x));
    case OP_asin: return real(asin(x));
    case OP_acos: return real(acos(x));
    case OP_atan: return real(atan(x));
    case OP_sinh: return real(sinh(x));
    case OP_cosh: return real(cosh(x));
    case OP_tanh: return real(tanh(x));
    case OP_asinh: return real(asinh(x));
    case OP_acosh: return real(acosh(x));
    case OP_atanh: return real(atanh(x));
    case OP_erf: return real(erf(x));
    case OP_erfc: return real(erfc(x));
    case OP_lgamma: return real(log_gamma(x));
    case OP_atan2: return real(atan2(x, y));
    case OP_hypot: return real(hypot(x, y));
    case OP_copysign: return real(copysign(x, y));
    case OP_relu: return real(greater(x, 0));
    case OP_sigmoid: return real(sigmoid(x));
    case OP_silu: return real(x * sigmoid(x));
    case OP_gelu: return real(x * 0.5 * erfc(-x * M_SQRT1_2));
    case OP_gelu_tanh: return real(gelu_tanh(x));
    case OP_hardsigmoid: return real(hardsigmoid(x));
    case OP_hardswish: return real(x * hardsigmoid(x));
    default: unreachable(); /* a test evaluates every elementwise row of the table */
    }
}

bool evaluate_element(Op op, DType dtype, DType result, const Scalar *operands, Scalar *value) {
    if (op == OP_cast) {
        *value = scalar_convert(operands[0], dtype, result);
    } else if (op == OP_where) {
        *value = operands[operands[0].integer ? 1 : 2];
    } else if (op == OP_fma) {
        value->real =
            fmaf((float)operands[0].real, (float)operands[1].real, (float)operands[2].real);
    } else if (op == OP_round_within) {
        double within = fmin(fmax(rint(operands[0].real), operands[1].real), operands[2].real);
        *value = scalar_convert(real(within), F32, I32);
    } else {
        Scalar second = operands[op_info[op].least_inputs - 1];
        if ((op == OP_div || op == OP_fmod) && !is_float(dtype) && second.integer == 0)
            return false;
        *value = scalar_convert(evaluate_wide(op, dtype, operands[0], second), result, result);
    }
    return true;
}
