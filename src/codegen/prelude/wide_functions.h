/* float32 functions that are worked out in float64, where plain Taylor series are exact enough.
 * They are rare in a contraction's epilogue, and large, so they are called and not inlined. */
#define CALLED static __attribute__((noinline, unused))

/* Adding it rounds to a whole number, which is then the sum's low bits. */
#define ROUNDER 0x1.8p52

/* 2^x for |x| <= 300 */
INLINE vf64 wide_exp2(vf64 x) {
    vf64 shifted = x + ROUNDER, r = (x - (shifted - ROUNDER)) * 0.6931471805599453;
    vf64 sum = splat_f64(1.0 / 362880);
    sum = (((sum * r + 1.0 / 40320) * r + 1.0 / 5040) * r + 1.0 / 720) * r + 1.0 / 120;
    sum = ((((sum * r + 1.0 / 24) * r + 1.0 / 6) * r + 0.5) * r + 1.0) * r + 1.0;
    return (vf64)((vi64)sum + ((vi64)shifted << 52));
}

/* For x that is positive, normal and finite. */
INLINE vf64 wide_log2(vf32 x) {
    vi32 bits = (vi32)x - 0x3f3504f3; /* the root of 1/2 */
    vf64 m = CONVERT((vf32)((bits & 0x7fffff) + 0x3f3504f3), vf64), s = (m - 1.0) / (m + 1.0),
         z = s * s;
    vf64 sum = ((z * (1.0 / 13) + 1.0 / 11) * z + 1.0 / 9) * z + 1.0 / 7;
    sum = ((sum * z + 1.0 / 5) * z + 1.0 / 3) * z + 1.0;
    return CONVERT(bits >> 23, vf64) + sum * s * 2.8853900817779268;
}

INLINE vi32 is_ordinary(vf32 x) {
    return (x >= 0x1p-126f) & (x < INFINITE);
}

/* The C library does the lanes that are out of the ordinary, and only those, so that an element's
 * value never depends on its neighbours. */
#define MEND_LANES(y, ordinary, value) \
    if (!fold_maximum_i32(~(ordinary)&1)) \
        return y; \
    for (int lane = 0; lane < LANES; lane++) \
        if (!(ordinary)[lane]) \
            y[lane] = value; \
    return y

CALLED vf32 vexp2_f32(vf32 x) {
    vf32 bounded = vat_least_f32(vat_most_f32(x, splat_f32(200)), splat_f32(-200));
    return select_f32(x != x, x, CONVERT(wide_exp2(CONVERT(bounded, vf64)), vf32));
}

CALLED vf32 vlog2_f32(vf32 x) {
    vf32 y = CONVERT(wide_log2(x), vf32);
    vi32 ordinary = is_ordinary(x);
    MEND_LANES(y, ordinary, __builtin_log2f(x[lane]));
}

CALLED vf32 vlog10_f32(vf32 x) {
    vf32 y = CONVERT(wide_log2(x) * 0.30102999566398120, vf32);
    vi32 ordinary = is_ordinary(x);
    MEND_LANES(y, ordinary, __builtin_log10f(x[lane]));
}

CALLED vf32 vpow_f32(vf32 x, vf32 exponent) {
    vf64 power = wide_log2(x) * CONVERT(exponent, vf64);
    vf32 y = CONVERT(wide_exp2(power), vf32);
    vi32 ordinary = is_ordinary(x) & (vabs_f32(CONVERT(power, vf32)) < 200.0f);
    MEND_LANES(y, ordinary, __builtin_powf(x[lane], exponent[lane]));
}

/* sin(x + turns * pi) for |x| <= 2^20, where `turns` is 0 or 1/2. The first part of pi has 33 bits,
 * so its product is exact. */
INLINE vf32 wide_sin(vf32 narrow, f64 turns) {
    vf64 x = CONVERT(narrow, vf64), shifted = x * 0.3183098861837907 + turns + ROUNDER;
    vf64 n = shifted - ROUNDER - turns, r = x - n * 3.1415926534682512 - n * 1.2154201013012384e-10;
    vf64 z = r * r, sum = (z * (1.0 / 6227020800) - 1.0 / 39916800) * z + 1.0 / 362880;
    sum = (((sum * z - 1.0 / 5040) * z + 1.0 / 120) * z - 1.0 / 6) * z + 1.0;
    return CONVERT((vf64)((vi64)(sum * r) ^ (vi64)shifted << 63), vf32);
}

CALLED vf32 vsin_f32(vf32 x) {
    vf32 y = select_f32(x == 0.0f, x, wide_sin(x, 0));
    vi32 ordinary = vabs_f32(x) <= 0x1p20f;
    MEND_LANES(y, ordinary, __builtin_sinf(x[lane]));
}

CALLED vf32 vcos_f32(vf32 x) {
    vf32 y = wide_sin(x, 0.5);
    vi32 ordinary = vabs_f32(x) <= 0x1p20f;
    MEND_LANES(y, ordinary, __builtin_cosf(x[lane]));
}
