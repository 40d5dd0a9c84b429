/* HIP's own instructions and wrappers, with or without hiprtc's own header. */
#ifndef __global__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#endif

#define INLINE static __device__ inline __attribute__((always_inline))
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
/* An array that is only copied would stay in memory. */
#define ELEMENTS(type, count) typedef type type##s##count __attribute__((ext_vector_type(count)))

#ifndef TAPER_EMULATED
#define UNARY(type, name) type MATH_##type(name)(type)
#define BINARY(type, name) type MATH_##type(name)(type, type)
#define TERNARY(type, name) type MATH_##type(name)(type, type, type)
#define DECLARE(kind, name) \
    extern "C" __device__ __attribute__((pure)) kind(f32, name); \
    extern "C" __device__ __attribute__((pure)) kind(f64, name)
DECLARE(UNARY, sqrt);
DECLARE(UNARY, floor);
DECLARE(UNARY, ceil);
DECLARE(UNARY, trunc);
DECLARE(UNARY, rint);
DECLARE(UNARY, exp);
DECLARE(UNARY, exp2);
DECLARE(UNARY, expm1);
DECLARE(UNARY, log);
DECLARE(UNARY, log2);
DECLARE(UNARY, log10);
DECLARE(UNARY, log1p);
DECLARE(UNARY, sin);
DECLARE(UNARY, cos);
DECLARE(UNARY, tan);
DECLARE(UNARY, asin);
DECLARE(UNARY, acos);
DECLARE(UNARY, atan);
DECLARE(UNARY, sinh);
DECLARE(UNARY, cosh);
DECLARE(UNARY, tanh);
DECLARE(UNARY, asinh);
DECLARE(UNARY, acosh);
DECLARE(UNARY, atanh);
DECLARE(UNARY, erf);
DECLARE(UNARY, erfc);
DECLARE(UNARY, lgamma);
DECLARE(UNARY, fabs);
DECLARE(BINARY, atan2);
DECLARE(BINARY, hypot);
DECLARE(BINARY, copysign);
DECLARE(BINARY, fmax);
DECLARE(BINARY, fmod);
DECLARE(BINARY, pow);
DECLARE(TERNARY, fma);
#endif

INLINE void sync_block(void) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

INLINE u32 shuffle_xor(u32 x, i32 mask) {
    i32 lane = __builtin_amdgcn_workitem_id_x() & (WAVE - 1);
    return __builtin_amdgcn_ds_bpermute((lane ^ mask) * 4, x);
}

INLINE i32 claim(i32 *word, i32 value) {
    i32 none = 0;
    return __atomic_compare_exchange_n(word, &none, value, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

INLINE f32 from_f16(u16 bits) {
    return __builtin_bit_cast(_Float16, bits);
}

INLINE u16 to_f16(f32 x) {
    return __builtin_bit_cast(u16, (_Float16)x);
}

INLINE i32 dot_bytes(u32 a, u32 b, i32 sum) {
#ifdef __GFX11__
    return __builtin_amdgcn_sudot4(false, a, true, b, sum, false);
#else
    for (int shift = 0; shift < 32; shift += 8)
        sum += (u8)(a >> shift) * (i8)(b >> shift);
    return sum;
#endif
}

INLINE i32 dot_signed_bytes(u32 a, u32 b, i32 sum) {
#if defined(__GFX11__) || defined(__GFX12__)
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#else
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#endif
}

/* d += a b, each in the instruction's own registers. A target compiles only those that it uses. */
#define VECTOR(type, count) type __attribute__((ext_vector_type(count)))
#define ANY_MATRIX(name, sum, count, operand, call) \
    INLINE void matrix_##name(sum *d, const u32 *a, const u32 *b) { \
        typedef VECTOR(sum, count) Sums; \
        Sums all; \
        operand left, right; \
        __builtin_memcpy(&left, a, sizeof left); \
        __builtin_memcpy(&right, b, sizeof right); \
        _Pragma("unroll") for (int i = 0; i < count; i++) all[i] = d[i]; \
        all = call; \
        _Pragma("unroll") for (int i = 0; i < count; i++) d[i] = all[i]; \
    }

#if defined(__GFX11__) || defined(__GFX12__)
#ifdef __GFX11__
#define LANE_DEPTH 16
#define WMMA(name) __builtin_amdgcn_wmma_##name##_w32
#else
#define LANE_DEPTH 8
#define WMMA(name) __builtin_amdgcn_wmma_##name##_w32_gfx12
#endif
typedef VECTOR(_Float16, LANE_DEPTH) Halves;
typedef VECTOR(i16, LANE_DEPTH) Shorts;
typedef VECTOR(i32, LANE_DEPTH / 4) Bytes;
ANY_MATRIX(16x16x16_f16, f32, 8, Halves, WMMA(f32_16x16x16_f16)(left, right, all))
ANY_MATRIX(16x16x16_bf16, f32, 8, Shorts, WMMA(f32_16x16x16_bf16)(left, right, all))
ANY_MATRIX(16x16x16_i8, i32, 8, Bytes, WMMA(i32_16x16x16_iu8)(true, left, true, right, all, false))
ANY_MATRIX(16x16x16_u8, i32, 8, Bytes, WMMA(i32_16x16x16_iu8)(false, left, true, right, all, false))
#else
typedef VECTOR(_Float16, 4) Halves;
typedef VECTOR(i16, 4) Shorts;
#define MATRIX(name, sum, count, operand, instruction) \
    ANY_MATRIX(name, sum, count, operand, \
               __builtin_amdgcn_mfma_##instruction(left, right, all, 0, 0, 0))
/* CDNA 2's instructions for f16 take subnormal numbers, those below 6e-5, for zeros. Its f32 ones
 * have the same layout, with one element in a lane where those have four. */
#define WIDENED_MATRIX(name, count, instruction) \
    INLINE void matrix_##name(f32 *d, const u32 *a, const u32 *b) { \
        typedef f32 Sums __attribute__((ext_vector_type(count))); \
        Sums all; \
        _Pragma("unroll") for (int i = 0; i < count; i++) all[i] = d[i]; \
        _Pragma("unroll") for (int i = 0; i < 4; i++) all = __builtin_amdgcn_mfma_##instruction( \
            from_f16(a[i / 2] >> i % 2 * 16), from_f16(b[i / 2] >> i % 2 * 16), all, 0, 0, 0); \
        _Pragma("unroll") for (int i = 0; i < count; i++) d[i] = all[i]; \
    }
#ifdef __gfx90a__
WIDENED_MATRIX(16x16x16_f16, 4, f32_16x16x4f32)
WIDENED_MATRIX(32x32x8_f16, 16, f32_32x32x2f32)
#else
MATRIX(16x16x16_f16, f32, 4, Halves, f32_16x16x16f16)
MATRIX(32x32x8_f16, f32, 16, Halves, f32_32x32x8f16)
#endif
MATRIX(16x16x16_bf16, f32, 4, Shorts, f32_16x16x16bf16_1k)
MATRIX(32x32x8_bf16, f32, 16, Shorts, f32_32x32x8bf16_1k)
MATRIX(16x16x16_i8, i32, 4, i32, i32_16x16x16i8)
MATRIX(32x32x8_i8, i32, 16, i32, i32_32x32x8i8)
MATRIX(16x16x32_i8, i32, 4, i64, i32_16x16x32_i8)
MATRIX(32x32x16_i8, i32, 16, i64, i32_32x32x16_i8)
#endif
