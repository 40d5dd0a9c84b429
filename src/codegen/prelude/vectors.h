/* The types of generated code, and the few operations that need the processor's own instructions.
 * LANES is defined before this. No header is included: immintrin.h alone takes longer to read than
 * a kernel takes to compile. */
#define INLINE static inline __attribute__((always_inline))

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

/* Every vector has LANES elements; the compiler splits those wider than a register. */
#define VECTOR(type) typedef type v##type __attribute__((vector_size(LANES * sizeof(type))))
VECTOR(i8);
VECTOR(u8);
VECTOR(i16);
VECTOR(u16);
VECTOR(i32);
VECTOR(u32);
VECTOR(i64);
VECTOR(f32);
VECTOR(f64);
#define CONVERT __builtin_convertvector

#define FOUR_LANES(f, x, i) f(x, i), f(x, i + 1), f(x, i + 2), f(x, i + 3)
#if LANES == 4
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#elif LANES == 8
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4)
#else
#define EACH_LANE(f, x) \
    FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4), FOUR_LANES(f, x, 8), FOUR_LANES(f, x, 12)
#endif
#define SAME(x, lane) x
#define LANE_NUMBER(x, lane) lane

/* A condition is all ones or all zeros in 32 bits. */
#define ARITHMETIC(type, bits) \
    INLINE v##type splat_##type(type x) { \
        return (v##type){EACH_LANE(SAME, x)}; \
    } \
    INLINE v##type select_##type(vi32 condition, v##type a, v##type b) { \
        v##bits mask = CONVERT(condition, v##bits); \
        return (v##type)(((v##bits)a & mask) | ((v##bits)b & ~mask)); \
    } \
    INLINE type maximum_##type(type a, type b) { \
        return a != a || a > b ? a : b; \
    } \
    INLINE type minimum_##type(type a, type b) { \
        return a != a || a < b ? a : b; \
    }
ARITHMETIC(i32, i32)
ARITHMETIC(i64, i64)
ARITHMETIC(f32, i32)
ARITHMETIC(f64, i64)

INLINE vi32 lane_numbers(void) {
    return (vi32){EACH_LANE(LANE_NUMBER, 0)};
}

INLINE vi32 first_lanes(i64 count) {
    return lane_numbers() < splat_i32((i32)count);
}

#if defined(__x86_64__) && defined(__AVX__)
#define X86_BINARY(name, result, a, b) __asm__(name " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b))
#define X86_UNARY(name, result, a) __asm__(name " %1, %0" : "=v"(result) : "v"(a))
#endif

#if defined(__has_builtin)
#define HAS_BUILTIN __has_builtin
#else
#define HAS_BUILTIN(name) 0
#endif

/* a * b + c */
INLINE vf32 vfma_f32(vf32 a, vf32 b, vf32 c) {
#if defined(X86_BINARY) && defined(__FMA__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
#elif defined(__aarch64__) && HAS_BUILTIN(__builtin_aarch64_fmav4sf)
    return __builtin_aarch64_fmav4sf(a, b, c); /* GCC then multiplies by a lane, with no splat */
#elif defined(__aarch64__)
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    return a * b + c;
#endif
}

/* x, but no less than `bound`. A NaN in x stays, and one in `bound` is ignored. */
INLINE vf32 vat_least_f32(vf32 x, vf32 bound) {
#if defined(X86_BINARY)
    X86_BINARY("vmaxps", x, bound, x);
    return x;
#elif defined(__x86_64__)
    __asm__("maxps %1, %0" : "+x"(bound) : "x"(x));
    return bound;
#else
    return select_f32(bound > x, bound, x);
#endif
}

INLINE vf32 vat_most_f32(vf32 x, vf32 bound) {
#if defined(X86_BINARY)
    X86_BINARY("vminps", x, bound, x);
    return x;
#elif defined(__x86_64__)
    __asm__("minps %1, %0" : "+x"(bound) : "x"(x));
    return bound;
#else
    return select_f32(bound < x, bound, x);
#endif
}

/* Setting every bit of a lane makes it a NaN. */
INLINE vf32 vmaximum_f32(vf32 a, vf32 b) {
    return (vf32)((vi32)vat_least_f32(a, b) | (b != b));
}

INLINE vf32 vminimum_f32(vf32 a, vf32 b) {
    return (vf32)((vi32)vat_most_f32(a, b) | (b != b));
}

#define EXTREMES(type) \
    INLINE v##type vmaximum_##type(v##type a, v##type b) { \
        return select_##type(CONVERT((a != a) | (a > b), vi32), a, b); \
    } \
    INLINE v##type vminimum_##type(v##type a, v##type b) { \
        return select_##type(CONVERT((a != a) | (a < b), vi32), a, b); \
    }
#if defined(X86_BINARY) && defined(__AVX2__)
INLINE vi32 vmaximum_i32(vi32 a, vi32 b) {
    X86_BINARY("vpmaxsd", a, a, b);
    return a;
}

INLINE vi32 vminimum_i32(vi32 a, vi32 b) {
    X86_BINARY("vpminsd", a, a, b);
    return a;
}
#elif defined(__aarch64__)
INLINE vi32 vmaximum_i32(vi32 a, vi32 b) {
    __asm__("smax %0.4s, %1.4s, %2.4s" : "=w"(a) : "w"(a), "w"(b));
    return a;
}

INLINE vi32 vminimum_i32(vi32 a, vi32 b) {
    __asm__("smin %0.4s, %1.4s, %2.4s" : "=w"(a) : "w"(a), "w"(b));
    return a;
}
#else
EXTREMES(i32)
#endif
EXTREMES(i64)
EXTREMES(f64)

INLINE vf32 vsqrt_f32(vf32 x) {
#if defined(X86_UNARY)
    X86_UNARY("vsqrtps", x, x);
#elif defined(__x86_64__)
    __asm__("sqrtps %0, %0" : "+x"(x));
#elif defined(__aarch64__)
    __asm__("fsqrt %0.4s, %0.4s" : "+w"(x));
#else
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = __builtin_sqrtf(x[lane]);
#endif
    return x;
}

/* Folds the upper half onto the lower until one lane is left. */
#if defined(__clang__) || __GNUC__ >= 12
#define LANE_ACROSS(distance, lane) ((lane) ^ distance)
#define SWAP_LANES(bits, x, distance) \
    __builtin_shufflevector(x, x, EACH_LANE(LANE_ACROSS, (distance) % LANES))
#else
#define SWAP_LANES(bits, x, distance) __builtin_shuffle(x, CONVERT(lane_numbers() ^ distance, bits))
#endif
#define FOLD_STEP(bits, combine, x, distance) \
    if (distance < LANES) \
    x = combine(x, SWAP_LANES(bits, x, distance))
#define FOLD(name, type, bits, combine) \
    INLINE type fold_##name##_##type(v##type x) { \
        FOLD_STEP(v##bits, combine, x, 8); \
        FOLD_STEP(v##bits, combine, x, 4); \
        FOLD_STEP(v##bits, combine, x, 2); \
        FOLD_STEP(v##bits, combine, x, 1); \
        return x[0]; \
    }
#define PLUS(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define FOLDS(type, bits) \
    FOLD(add, type, bits, PLUS) \
    FOLD(mul, type, bits, TIMES) \
    FOLD(maximum, type, bits, vmaximum_##type) \
    FOLD(minimum, type, bits, vminimum_##type)
FOLDS(i32, i32)
FOLDS(i64, i64)
FOLDS(f32, i32)
FOLDS(f64, i64)

/* Sizes and indices. A divisor is zero only where a tensor is empty. */
INLINE i64 floor_div_i64(i64 a, i64 b) {
    return b > 0 ? a / b - (a % b < 0) : 0;
}

INLINE i64 floor_mod_i64(i64 a, i64 b) {
    return b > 0 ? a % b + (a % b < 0 ? b : 0) : 0;
}
