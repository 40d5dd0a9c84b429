/* What GPU kernels need that is the same in every dialect. In registers, f16 and bf16 are f32, the
 * narrow integers are i32, and so is a bool, which is all ones or all zeros. */
#define UNROLL _Pragma("unroll")
#define UNROLL_4 _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")

/* Elements that one instruction loads or stores. */
#ifndef TAPER_EMULATED
#define RUN_CHECK /* where the tests' emulator checks the alignment */
#endif
#ifndef ELEMENTS
#define ELEMENTS(type, count) typedef type type##s##count[count]
#endif
#define RUN(type, count) \
    ELEMENTS(type, count); \
    typedef struct ALIGNED(sizeof(type) * count) { \
        type##s##count e; \
        RUN_CHECK \
    } type##x##count;
// clang-format off
RUN(u8, 2)  RUN(u8, 4)  RUN(u8, 8)  RUN(u8, 16)
RUN(i8, 2)  RUN(i8, 4)  RUN(i8, 8)  RUN(i8, 16)
RUN(u16, 2) RUN(u16, 4) RUN(u16, 8)
RUN(i16, 2) RUN(i16, 4) RUN(i16, 8)
RUN(u32, 1) RUN(u32, 2) RUN(u32, 4)
RUN(i32, 2) RUN(i32, 4)
RUN(f32, 2) RUN(f32, 4)
RUN(i64, 2)
// clang-format on

#define REINTERPRET(from, to) \
    INLINE to to##_of_##from(from x) { \
        union { \
            from given; \
            to wanted; \
        } both; \
        both.given = x; \
        return both.wanted; \
    }
            REINTERPRET(f32, u32) REINTERPRET(u32, f32)

                INLINE f32 from_bf16(u16 bits) {
    return f32_of_u32((u32)bits << 16);
}

INLINE u16 to_bf16(f32 x) {
    u32 bits = u32_of_f32(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* Two rounded values in a word, a power that may be 0 where it is subnormal, and two hints. */
#ifndef HAS_QUICK_FORMS
#define pair_f16(low, high) (to_f16(low) | (u32)to_f16(high) << 16)
#define pair_bf16(low, high) (to_bf16(low) | (u32)to_bf16(high) << 16)
#define quick_exp2 MATH_f32(exp2)
#define pinned(shared) (shared)
#define unknown(count) (count)
#endif
#define greater_number MATH_f32(fmax) /* which passes over a NaN */

#define from_bool(x) (-((x) != 0))
#define to_bool(x) ((u8)((x)&1))

/* Casts, from register to register. */
#define round_to_f16(x) from_f16(to_f16(x))
#define round_to_bf16(x) from_bf16(to_bf16(x))
#define round_to_u8(x) ((u8)(x))
#define round_to_i8(x) ((i8)(x))
#define round_to_i16(x) ((i16)(x))

#define EXTREMES(type) \
    INLINE type maximum_##type(type a, type b) { \
        return a != a || a > b ? a : b; \
    } \
    INLINE type minimum_##type(type a, type b) { \
        return a != a || a < b ? a : b; \
    }

/* What does not fit becomes the least integer, as on the CPU. */
#define FLOATS(type) \
    EXTREMES(type) \
    INLINE i64 truncate_##type(type x) { \
        return MATH_##type(fabs)(x) < (type)9223372036854775808.0f ? (i64)x : (i64)((u64)1 << 63); \
    }
FLOATS(f32)

INLINE i32 round_within_f32(f32 x, f32 low, f32 high) {
    x = x > low ? x : low;
    return (i32)MATH_f32(rint)(x < high ? x : high);
}

#ifdef HAS_F64
RUN(f64, 2)
REINTERPRET(f64, u64)
REINTERPRET(u64, f64)
FLOATS(f64)
#endif

/* Integers wrap, which only unsigned ones do in C. A division by zero is reported elsewhere. */
#define INTEGERS(type, unsigned_type, bits) \
    EXTREMES(type) \
    INLINE type add_##type(type a, type b) { \
        return (unsigned_type)a + (unsigned_type)b; \
    } \
    INLINE type sub_##type(type a, type b) { \
        return (unsigned_type)a - (unsigned_type)b; \
    } \
    INLINE type mul_##type(type a, type b) { \
        return (unsigned_type)a * (unsigned_type)b; \
    } \
    INLINE type neg_##type(type a) { \
        return sub_##type(0, a); \
    } \
    INLINE type abs_##type(type a) { \
        return a < 0 ? neg_##type(a) : a; \
    } \
    INLINE type div_##type(type a, type b) { \
        return b == 0 || b == -1 ? mul_##type(a, b) : a / b; \
    } \
    INLINE type fmod_##type(type a, type b) { \
        return b == 0 || b == -1 ? 0 : a % b; \
    } \
    INLINE type shift_left_##type(type a, type count) { \
        return (unsigned_type)count < bits ? (type)((unsigned_type)a << count) : 0; \
    } \
    INLINE type shift_right_##type(type a, type count) { \
        return a >> ((unsigned_type)count < bits ? count : bits - 1); \
    } \
    INLINE type pow_##type(type base, type exponent) { \
        if (exponent < 0) \
            return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0; \
        type power = 1; \
        for (; exponent; exponent >>= 1, base = mul_##type(base, base)) \
            power = mul_##type(power, exponent & 1 ? base : 1); \
        return power; \
    } \
    /* For sizes and indices, whose divisor is zero only where a tensor is empty. */ \
    INLINE type floor_div_##type(type a, type b) { \
        return b > 0 ? a / b - (a % b < 0) : 0; \
    } \
    INLINE type floor_mod_##type(type a, type b) { \
        return b > 0 ? a % b + (a % b < 0 ? b : 0) : 0; \
    }
INTEGERS(i32, u32, 32)
INTEGERS(i64, u64, 64)

/* The value of the lane whose number differs from this one's by the bits of `mask`. */
#if WAVE > 1
INLINE i32 exchange_i32(i32 x, i32 mask) {
    return shuffle_xor(x, mask);
}

INLINE i64 exchange_i64(i64 x, i32 mask) {
    u64 high = shuffle_xor((u32)(x >> 32), mask);
    return high << 32 | shuffle_xor((u32)x, mask);
}

INLINE f32 exchange_f32(f32 x, i32 mask) {
    return f32_of_u32(shuffle_xor(u32_of_f32(x), mask));
}

INLINE f64 exchange_f64(f64 x, i32 mask) {
    return f64_of_u64(exchange_i64(u64_of_f64(x), mask));
}
#endif

/* A bitonic network in which every comparison has the same direction, so the row may have any
 * length. Ties go by position, which makes it stable. A group's threads sort one row together, and
 * those of an idle group only keep the barriers. */
#define SORT(idx, type) \
    INLINE void sort_##idx##_##type(GLOBAL i64 *order, GLOBAL const type *keys, idx length, \
                                    i32 descending, i32 active, i32 member, i32 threads) { \
        const idx own = active ? length : 0; \
        for (idx i = member; i < own; i += threads) \
            order[i] = i; \
        for (idx sorted = 1; sorted < length; sorted *= 2) { \
            for (idx apart = sorted; apart > 0; apart /= 2) { \
                BARRIER; \
                for (idx i = member; i < own; i += threads) { \
                    const idx j = i ^ (apart == sorted ? 2 * sorted - 1 : apart); \
                    if (j < i || j >= own) \
                        continue; \
                    const i64 early = order[i], late = order[j]; \
                    const type a = keys[descending ? late : early]; \
                    const type b = keys[descending ? early : late]; \
                    if (a == b || (a != a && b != b) ? late < early : b < a || a != a) \
                        order[i] = late, order[j] = early; \
                } \
            } \
        } \
    }
SORT(i32, i64)
SORT(i64, i64)
#ifdef HAS_F64
SORT(i32, f64)
SORT(i64, f64)
#endif

/* Fills a GpuFault, unless another thread was first. */
INLINE void report(GLOBAL i64 *fault, i32 launch, i64 site, i64 index, i64 extent) {
    if (claim((GLOBAL i32 *)fault, launch))
        fault[1] = site, fault[2] = index, fault[3] = extent;
}
