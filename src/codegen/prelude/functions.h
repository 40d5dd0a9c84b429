/* Elementwise functions. scripts/fit_polynomials.py gives the coefficients, and
 * tests/c/test_functions.c holds each function to its error bound. */

#define INFINITE __builtin_inff()
#define HORNER(sum, x, next) vfma_f32(sum, x, splat_f32(next))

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

/* exp(r) - 1 for |r| <= 0.35 */
INLINE vf32 small_expm1(vf32 r) {
    vf32 p = HORNER(splat_f32(0.00138131612f), r, 0.00836941075f);
    p = HORNER(HORNER(HORNER(p, r, 0.041668456f), r, 0.166665149f), r, 0.499999931f);
    return vfma_f32(p, r * r, r);
}

/* For -104 <= x <= 89, or NaN. */
INLINE vf32 bounded_exp(vf32 x) {
    vf32 shifted = HORNER(x, splat_f32(1.44269504f), 0x1.8p23f), n = shifted - 0x1.8p23f;
    vf32 r = vfma_f32(n, splat_f32(2.12194440e-4f), vfma_f32(n, splat_f32(-0.693359375f), x));
    vf32 power = small_expm1(r) + 1.0f;
#if LANES == 16 && defined(__AVX512F__)
    X86_BINARY("vscalefps", power, power, n);
    return power;
#else
    vi32 whole = (vi32)shifted - 0x4b400000, half = whole >> 1; /* 2^n itself may not fit */
    return power * (vf32)((half + 127) << 23) * (vf32)((whole - half + 127) << 23);
#endif
}

/* Masked scores are common, and working out their underflow would be slow on some processors. */
INLINE vf32 vexp_f32(vf32 x) {
    vi32 vanishes = x < -104.0f;
    vf32 zero = {0};
    return select_f32(vanishes, zero,
                      bounded_exp(select_f32(vanishes, zero, vat_most_f32(x, splat_f32(89)))));
}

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

INLINE vf32 vtanh_f32(vf32 x) {
    vf32 size = vat_most_f32(vabs_f32(x), splat_f32(10)), z = size * size;
    vf32 p = HORNER(HORNER(splat_f32(-0.00571659208f), z, 0.0206502007f), z, -0.0537433859f);
    p = HORNER(HORNER(p, z, 0.1333149f), z, -0.333332839f);
    vf32 far = 1.0f - 2.0f / (bounded_exp(size + size) + 1.0f);
    return vcopysign_f32(select_f32(size < 0.625f, vfma_f32(size, z * p, size), far), x);
}

INLINE vf32 verf_f32(vf32 x) {
    vf32 size = vat_most_f32(vabs_f32(x), splat_f32(4)), z = size * size;
    vf32 p = HORNER(HORNER(splat_f32(7.88912301e-05f), z, -0.000802084232f), z, 0.00518953546f);
    p = HORNER(HORNER(p, z, -0.0268544447f), z, 0.112836002f);
    p = HORNER(HORNER(p, z, -0.376126271f), z, 0.128379166f);
    vf32 q = HORNER(HORNER(splat_f32(0.000185574025f), size, -0.00293960745f), size, 0.0218053189f);
    q = HORNER(HORNER(q, size, -0.10303737f), size, -0.638225676f);
    q = HORNER(HORNER(q, size, -1.12704004f), size, -0.000353719308f);
    return vcopysign_f32(select_f32(size < 1.0f, vfma_f32(size, p, size), 1.0f - bounded_exp(q)),
                         x);
}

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
