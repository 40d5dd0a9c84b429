/* Elementwise functions. scripts/fit_polynomials.py gives the coefficients, and
 * tests/c/test_functions.c holds each function to its error bound. */

#define INFINITE __builtin_inff()
#define HORNER(sum, x, next) horner_step(sum, x, splat_f32(next))

/* A processor overlaps only two or three long chains by itself. So a function named each_f takes n
 * vectors through every step together, and leaves its results in their place. */
enum { MOST_TOGETHER = 4 };
#define EACH _Pragma("GCC unroll 4") for (int i = 0; i < n; i++)
#define SINGLY(name) \
    INLINE vf32 v##name##_f32(vf32 x) { \
        each_##name##_f32(&x, 1); \
        return x; \
    }

/* As vfma_f32, but it overwrites a factor, so that the coefficient needs no copy. */
INLINE vf32 horner_step(vf32 sum, vf32 x, vf32 next) {
#if defined(X86_BINARY) && defined(__FMA__)
    __asm__("vfmadd213ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(next));
    return sum;
#else
    return vfma_f32(sum, x, next);
#endif
}

INLINE vf32 vabs_f32(vf32 x) {
    return (vf32)((vi32)x & 0x7fffffff);
}

INLINE vf64 vabs_f64(vf64 x) {
    return (vf64)((vi64)x & 0x7fffffffffffffff);
}

INLINE vi32 vabs_i32(vi32 x) {
    return select_i32(x < 0, -x, x);
}

INLINE vi64 vabs_i64(vi64 x) {
    return select_i64(CONVERT(x < 0, vi32), -x, x);
}

INLINE vf32 vcopysign_f32(vf32 x, vf32 sign) {
    return (vf32)((vi32)vabs_f32(x) | ((vi32)sign & ~0x7fffffff));
}

/* From 2^23 up every float is whole, and below it adding 2^23 rounds to the nearest whole one. */
INLINE vf32 vrint_f32(vf32 x) {
#if LANES == 16 && defined(X86_UNARY)
    X86_UNARY("vrndscaleps $8,", x, x);
#elif defined(X86_UNARY)
    X86_UNARY("vroundps $8,", x, x);
#elif defined(__aarch64__)
    __asm__("frintn %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
    vf32 size = vabs_f32(x);
    x = vcopysign_f32(select_f32(size < 0x1p23f, size + 0x1p23f - 0x1p23f, size), x);
#endif
    return x;
}

INLINE vi32 vround_within_f32(vf32 x, vf32 low, vf32 high) {
    x = vat_most_f32(vat_least_f32(low, x), high);
#if defined(X86_UNARY)
    vi32 whole;
    X86_UNARY("vcvtps2dq", whole, x);
    return whole;
#elif defined(__aarch64__)
    vi32 whole;
    __asm__("fcvtns %0.4s, %1.4s" : "=w"(whole) : "w"(x));
    return whole;
#else
    return CONVERT(vrint_f32(x), vi32);
#endif
}

INLINE vf32 vfloor_f32(vf32 x) {
    vf32 nearest = vrint_f32(x);
    return select_f32(nearest > x, nearest - 1.0f, nearest);
}

INLINE vf32 vceil_f32(vf32 x) {
    return -vfloor_f32(-x);
}

INLINE vf32 vtrunc_f32(vf32 x) {
    return vcopysign_f32(vfloor_f32(vabs_f32(x)), x);
}

/* (exp(r) - 1 - r) / r^2 for |r| <= 0.35 */
INLINE void exp_series(vf32 *p, const vf32 *r, int n) {
    EACH p[i] = HORNER(splat_f32(0.00138131612f), r[i], 0.00836941075f);
    EACH p[i] = HORNER(p[i], r[i], 0.041668456f);
    EACH p[i] = HORNER(p[i], r[i], 0.166665149f);
    EACH p[i] = HORNER(p[i], r[i], 0.499999931f);
}

INLINE vf32 small_expm1(vf32 r) {
    vf32 p;
    exp_series(&p, &r, 1);
    return vfma_f32(p, r * r, r);
}

/* For -104 <= x <= 89, or NaN. */
INLINE void bounded_exp(vf32 *x, int n) {
    vf32 whole[MOST_TOGETHER], p[MOST_TOGETHER], shifted[MOST_TOGETHER];
    EACH shifted[i] = HORNER(x[i], splat_f32(1.44269504f), 0x1.8p23f);
    EACH whole[i] = shifted[i] - 0x1.8p23f;
    EACH x[i] = vfma_f32(whole[i], splat_f32(-0.693359375f), x[i]);
    EACH x[i] = vfma_f32(whole[i], splat_f32(2.12194440e-4f), x[i]);
    exp_series(p, x, n);
    EACH x[i] = vfma_f32(p[i], x[i] * x[i], x[i]) + 1.0f;
    EACH {
#if LANES == 16 && defined(__AVX512F__)
        X86_BINARY("vscalefps", x[i], x[i], whole[i]);
#else
        vi32 all = (vi32)shifted[i] - 0x4b400000, half = all >> 1; /* 2^all itself may not fit */
        x[i] = x[i] * (vf32)((half + 127) << 23) * (vf32)((all - half + 127) << 23);
#endif
    }
}

/* Masked scores are common, and working out their underflow would be slow on some processors. */
INLINE void each_exp_f32(vf32 *x, int n) {
    vi32 vanishes[MOST_TOGETHER];
    vf32 zero = {0};
    EACH vanishes[i] = x[i] < -104.0f;
    EACH x[i] = select_f32(vanishes[i], zero, vat_most_f32(x[i], splat_f32(89)));
    bounded_exp(x, n);
    EACH x[i] = select_f32(vanishes[i], zero, x[i]);
}
SINGLY(exp)

/* Adding this rounds to a whole number k, and leaves the exponent field of 2^k in the low bits. */
#define EXPONENT_SHIFT (0x1.8p23f + 127)
#define POWER_OF_TWO(shifted) ((vf32)((vi32)(shifted) << 23))

/* 1 + exp(-x), which needs no care for what underflows. It is infinite from -88.4 down. */
INLINE void logistic_divisor(vf32 *y, const vf32 *x, int n) {
    vf32 shifted[MOST_TOGETHER], r[MOST_TOGETHER];
    EACH r[i] = vat_least_f32(vat_most_f32(-x[i], splat_f32(88.7f)), splat_f32(-30));
    EACH shifted[i] = HORNER(r[i], splat_f32(1.44269504f), EXPONENT_SHIFT);
    EACH y[i] = shifted[i] - EXPONENT_SHIFT;
    EACH r[i] = vfma_f32(y[i], splat_f32(-0.693359375f), r[i]);
    EACH r[i] = vfma_f32(y[i], splat_f32(2.12194440e-4f), r[i]);
    exp_series(y, r, n);
    EACH y[i] = HORNER(y[i], r[i], 1);
    EACH y[i] = HORNER(y[i], r[i], 1);
    EACH y[i] = HORNER(y[i], POWER_OF_TWO(shifted[i]), 1);
}

INLINE void each_sigmoid_f32(vf32 *x, int n) {
    vf32 divisor[MOST_TOGETHER];
    logistic_divisor(divisor, x, n);
    EACH x[i] = 1.0f / divisor[i];
}
SINGLY(sigmoid)

INLINE void each_silu_f32(vf32 *x, int n) {
    vf32 divisor[MOST_TOGETHER];
    logistic_divisor(divisor, x, n);
    EACH x[i] /= divisor[i];
}
SINGLY(silu)

/* |x| times (1 if x >= 0, less the normal distribution's tail beyond |x|). The tail's logarithm is
 * a polynomial that keeps falling, so a far tail is exactly 0. */
INLINE void each_gelu_f32(vf32 *x, int n) {
    vf32 size[MOST_TOGETHER], r[MOST_TOGETHER], p[MOST_TOGETHER], shifted[MOST_TOGETHER];
    EACH size[i] = vabs_f32(x[i]);
    EACH r[i] = HORNER(splat_f32(-2.33494856e-06f), size[i], 3.37378108e-05f);
    EACH r[i] = HORNER(r[i], size[i], -0.000161293808f);
    EACH r[i] = HORNER(r[i], size[i], -0.000191703612f);
    EACH r[i] = HORNER(r[i], size[i], 0.00712686524f);
    EACH r[i] = HORNER(r[i], size[i], -0.0525336132f);
    EACH r[i] = HORNER(r[i], size[i], -0.459198282f);
    EACH r[i] = HORNER(r[i], size[i], -1.15110604f);
    EACH r[i] = vat_least_f32(HORNER(r[i], size[i], -1), splat_f32(-127));
    EACH shifted[i] = r[i] + EXPONENT_SHIFT;
    EACH r[i] -= shifted[i] - EXPONENT_SHIFT;
    EACH p[i] = HORNER(splat_f32(-0.00132647271f), r[i], -0.00967151265f); /* -2^r */
    EACH p[i] = HORNER(p[i], r[i], -0.0555073374f);
    EACH p[i] = HORNER(p[i], r[i], -0.240222421f);
    EACH p[i] = HORNER(p[i], r[i], -0.693146978f);
    EACH p[i] = HORNER(p[i], r[i], -1);
    EACH p[i] = vfma_f32(p[i], POWER_OF_TWO(shifted[i]), (vf32)((x[i] >= 0.0f) & 0x3f800000));
    EACH x[i] = vabs_f32(x[i]) * p[i];
}
SINGLY(gelu)

INLINE vf32 vexpm1_f32(vf32 x) {
    return vcopysign_f32(select_f32(vabs_f32(x) < 0.35f, small_expm1(x), vexp_f32(x) - 1.0f), x);
}

INLINE vf32 vlog_f32(vf32 x) {
    vi32 subnormal = x < 0x1p-126f;
    vi32 bits = (vi32)select_f32(subnormal, x * 0x1p23f, x) - 0x3f3504f3; /* the root of 1/2 */
    vf32 exponent = CONVERT((bits >> 23) - (subnormal & 23), vf32);
    vf32 f = (vf32)((bits & 0x7fffff) + 0x3f3504f3) - 1.0f, s = f / (f + 2.0f), z = s * s;
    vf32 series = HORNER(HORNER(splat_f32(0.29874596f), z, 0.399774435f), z, 0.666667771f) * z;
    /* 2s = f - sf, which leaves the leading term exact */
    vf32 y = vfma_f32(exponent, splat_f32(-2.12194440e-4f), vfma_f32(s, series - f, f));
    y = vfma_f32(exponent, splat_f32(0.693359375f), y);
    y = select_f32(x < INFINITE, y, x);
    return (vf32)((vi32)select_f32(x == 0.0f, splat_f32(-INFINITE), y) | (x < 0.0f));
}

INLINE vf32 vlog1p_f32(vf32 x) {
    vf32 sum = x + 1.0f, lost = (x - (sum - 1.0f)) / sum;
    vf32 y = vlog_f32(sum) + select_f32((sum > 0.0f) & (sum < INFINITE), lost, splat_f32(0));
    return select_f32(sum == 1.0f, x, y);
}

INLINE void each_tanh_f32(vf32 *x, int n) {
    vf32 power[MOST_TOGETHER];
    EACH power[i] = vat_most_f32(vabs_f32(x[i]), splat_f32(10)) * 2.0f;
    bounded_exp(power, n);
    EACH {
        vf32 size = vabs_f32(x[i]), z = size * size, far = 1.0f - 2.0f / (power[i] + 1.0f);
        vf32 p = HORNER(HORNER(splat_f32(-0.00571659208f), z, 0.0206502007f), z, -0.0537433859f);
        p = HORNER(HORNER(p, z, 0.1333149f), z, -0.333332839f);
        x[i] = vcopysign_f32(select_f32(size < 0.625f, vfma_f32(size, z * p, size), far), x[i]);
    }
}
SINGLY(tanh)

INLINE void each_erf_f32(vf32 *x, int n) {
    vf32 size[MOST_TOGETHER], q[MOST_TOGETHER];
    EACH size[i] = vat_most_f32(vabs_f32(x[i]), splat_f32(4));
    EACH q[i] = HORNER(splat_f32(0.000185574025f), size[i], -0.00293960745f);
    EACH q[i] = HORNER(HORNER(q[i], size[i], 0.0218053189f), size[i], -0.10303737f);
    EACH q[i] = HORNER(HORNER(q[i], size[i], -0.638225676f), size[i], -1.12704004f);
    EACH q[i] = HORNER(q[i], size[i], -0.000353719308f);
    bounded_exp(q, n);
    EACH {
        vf32 z = size[i] * size[i];
        vf32 p = HORNER(HORNER(splat_f32(7.88912301e-05f), z, -0.000802084232f), z, 0.00518953546f);
        p = HORNER(HORNER(p, z, -0.0268544447f), z, 0.112836002f);
        p = HORNER(HORNER(p, z, -0.376126271f), z, 0.128379166f);
        p = select_f32(size[i] < 1.0f, vfma_f32(size[i], p, size[i]), 1.0f - q[i]);
        x[i] = vcopysign_f32(p, x[i]);
    }
}
SINGLY(erf)

/* What does not fit becomes the least integer, as on x86. */
#define TRUNCATION(type) \
    INLINE vi64 vtruncate_##type(v##type x) { \
        vi32 fits = CONVERT(vabs_##type(x) < (type)0x1p63, vi32); \
        return CONVERT(select_##type(fits, x, splat_##type(-0x1p63)), vi64); \
    }
TRUNCATION(f32)
TRUNCATION(f64)

/* lgamma itself writes a global. */
double lgamma_r(double, int *);
INLINE f64 log_gamma(f64 x) {
    int sign;
    return lgamma_r(x, &sign);
}

#define INTEGER_FUNCTIONS(type, bits) \
    INLINE type div_##type(type a, type b) { \
        return b == -1 ? -a : a / b; \
    } \
    INLINE type fmod_##type(type a, type b) { \
        return b == -1 ? 0 : a % b; \
    } \
    INLINE type shift_left_##type(type a, type count) { \
        return (u64)count < bits ? (type)((u64)a << count) : 0; \
    } \
    INLINE type shift_right_##type(type a, type count) { \
        return a >> ((u64)count < bits ? count : bits - 1); \
    } \
    INLINE type pow_##type(type base, type exponent) { \
        if (exponent < 0) \
            return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0; \
        type power = 1; \
        for (; exponent; exponent >>= 1, base *= base) \
            power *= exponent & 1 ? base : 1; \
        return power; \
    }
INTEGER_FUNCTIONS(i32, 32)
INTEGER_FUNCTIONS(i64, 64)
