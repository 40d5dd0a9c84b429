/* Loads and stores. In registers, f16 and bf16 are f32, and bool and the narrow integers are i32.
 */

/* GCC spends eight instructions or more on a conversion for which x86 has one, and AArch64 one
 * or two. It has no register for a vector of four bytes, so those pass as a word. */
#if defined(X86_UNARY) && defined(__AVX2__)
#define WIDEN(type, x86, passed, arm) \
    INLINE vi32 widen_##type(v##type x) { \
        vi32 wide; \
        __asm__(x86 " %1, %0" : "=v"(wide) : "m"(x)); \
        return wide; \
    }
#elif defined(__aarch64__)
#define WIDEN(type, x86, passed, arm) \
    INLINE vi32 widen_##type(v##type x) { \
        vi32 wide; \
        __asm__(arm : "=w"(wide) : "w"((passed)x)); \
        return wide; \
    }
#else
#define WIDEN(type, x86, passed, arm) \
    INLINE vi32 widen_##type(v##type x) { \
        return CONVERT(x, vi32); \
    }
#endif
WIDEN(u8, "vpmovzxbd", u32, "uxtl %0.8h, %1.8b\nuxtl %0.4s, %0.4h")
WIDEN(i8, "vpmovsxbd", u32, "sxtl %0.8h, %1.8b\nsxtl %0.4s, %0.4h")
WIDEN(u16, "vpmovzxwd", vu16, "uxtl %0.4s, %1.4h")
WIDEN(i16, "vpmovsxwd", vi16, "sxtl %0.4s, %1.4h")
#define widen_i32
#define widen_i64
#define widen_f32
#define widen_f64

/* GCC narrows lane by lane unless the width only halves, so bytes go by way of i16. */
#if LANES == 16 && defined(__AVX512F__)
#define NARROW(type, x86, passed, arm) \
    INLINE v##type narrow_##type(vi32 x) { \
        v##type narrow; \
        __asm__(x86 " %1, %0" : "=vm"(narrow) : "v"(x)); \
        return narrow; \
    }
#elif defined(__aarch64__)
#define NARROW(type, x86, passed, arm) \
    INLINE v##type narrow_##type(vi32 x) { \
        passed narrow; \
        __asm__(arm : "=w"(narrow) : "w"(x)); \
        return (v##type)narrow; \
    }
#else
#define NARROW(type, x86, passed, arm) \
    INLINE v##type narrow_##type(vi32 x) { \
        return CONVERT(CONVERT(x, vi16), v##type); \
    }
#endif
#if LANES == 8 && defined(__AVX2__)
typedef u64 two_words __attribute__((vector_size(16)));
INLINE vu8 narrow_u8(vi32 x) {
    two_words bytes;
    __asm__("vpshufb %3, %2, %t0; vextracti128 $1, %t0, %x1; vpunpckldq %x1, %0, %0"
            : "=x"(bytes), "=x"(x)
            : "x"(x), "xm"(splat_i32(0x0c080400)));
    return (vu8)bytes[0];
}
#define narrow_i8(x) ((vi8)narrow_u8(x))
#else
NARROW(u8, "vpmovdb", u32, "xtn %0.4h, %1.4s\nxtn %0.8b, %0.8h")
NARROW(i8, "vpmovdb", u32, "xtn %0.4h, %1.4s\nxtn %0.8b, %0.8h")
#endif
NARROW(u16, "vpmovdw", vu16, "xtn %0.4h, %1.4s")
NARROW(i16, "vpmovdw", vi16, "xtn %0.4h, %1.4s")
#define narrow_i32
#define narrow_i64
#define narrow_f32
#define narrow_f64

#if defined(X86_UNARY) && defined(__F16C__)
INLINE vf32 from_f16(vu16 half) {
    vf32 x;
    __asm__("vcvtph2ps %1, %0" : "=v"(x) : "vm"(half));
    return x;
}

INLINE vu16 to_f16(vf32 x) {
    vu16 half;
    X86_UNARY("vcvtps2ph $0,", half, x);
    return half;
}
#elif defined(__aarch64__)
INLINE vf32 from_f16(vu16 half) {
    vf32 x;
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(half));
    return x;
}

INLINE vu16 to_f16(vf32 x) {
    vu16 half;
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(half) : "w"(x));
    return half;
}
#else
INLINE vf32 from_f16(vu16 half) {
    vu32 bits = (vu32)widen_u16(half), magnitude = (bits & 0x7fff) << 13;
    /* Subnormals come right by a subtraction between normal numbers. */
    vf32 small = (vf32)(magnitude + (113 << 23)) - 0x1p-14f;
    vu32 large = magnitude + (112 << 23) + ((vu32)(magnitude >= 31 << 23) & 112 << 23);
    return (vf32)((vu32)select_f32(magnitude < 1 << 23, small, (vf32)large) | (bits & 0x8000)
                                                                                  << 16);
}

INLINE vu16 to_f16(vf32 x) {
    vu32 magnitude = (vu32)x & 0x7fffffff;
    vi32 small = (vi32)((vf32)magnitude + 0.5f) - 0x3f000000;
    vi32 large = (vi32)((magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
    vi32 bits = select_i32(magnitude < 113 << 23, small, large);
    bits = select_i32(magnitude >= 143 << 23, splat_i32(0x7c00), bits) | ((x != x) & 0x200);
    return CONVERT((vu32)bits | ((vu32)x >> 16 & 0x8000), vu16);
}
#endif

INLINE vf32 from_bf16(vu16 half) {
    return (vf32)(widen_u16(half) << 16);
}

/* x has been rounded already. */
INLINE vu16 to_bf16(vf32 x) {
    return narrow_u16((vi32)((vu32)x >> 16));
}

/* Casts, from register to register. The processor's own rounding to bf16 would lose subnormals. */
INLINE vf32 vround_to_bf16(vf32 x) {
    vu32 bits = (vu32)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (vf32)(select_i32(x != x, splat_i32(0x7fc00000), (vi32)rounded) & ~0xffff);
}

INLINE vf32 vround_to_f16(vf32 x) {
    return from_f16(to_f16(x));
}

INLINE vi32 vround_to_u8(vi32 x) {
    return x & 0xff;
}

INLINE vi32 vround_to_i8(vi32 x) {
    return (vi32)((vu32)x << 24) >> 24;
}

INLINE vi32 vround_to_i16(vi32 x) {
    return (vi32)((vu32)x << 16) >> 16;
}

#define PLAIN_CONVERSIONS(type, held) \
    INLINE v##held from_##type(v##type x) { \
        return widen_##type(x); \
    } \
    INLINE v##type to_##type(v##held x) { \
        return narrow_##type(x); \
    } \
    INLINE held read_##type(const type *p) { \
        return *p; \
    } \
    INLINE void write_##type(type *p, held x) { \
        *p = (type)x; \
    }
PLAIN_CONVERSIONS(u8, i32)
PLAIN_CONVERSIONS(i8, i32)
PLAIN_CONVERSIONS(i16, i32)
PLAIN_CONVERSIONS(i32, i32)
PLAIN_CONVERSIONS(i64, i64)
PLAIN_CONVERSIONS(f32, f32)
PLAIN_CONVERSIONS(f64, f64)

INLINE vi32 from_bool(vu8 x) {
    return from_u8(x) != 0;
}

INLINE vu8 to_bool(vi32 x) {
    return to_u8(x & 1);
}

#define SCALARS_BY_VECTORS(type, stored, held) \
    INLINE held read_##type(const stored *p) { \
        return from_##type((v##stored){*p})[0]; \
    } \
    INLINE void write_##type(stored *p, held x) { \
        *p = to_##type(splat_##held(x))[0]; \
    }
SCALARS_BY_VECTORS(f16, u16, f32)
SCALARS_BY_VECTORS(bf16, u16, f32)

INLINE i32 read_bool(const u8 *p) {
    return -(*p != 0);
}

INLINE void write_bool(u8 *p, i32 x) {
    *p = x & 1;
}

/* The first `count` lanes of a vector of 4-byte elements. No other memory is touched. */
INLINE vi32 load_words(const void *p, i64 count) {
    vi32 x = {0};
#if LANES == 16 && defined(__AVX512F__)
    __asm__("vmovups %1, %0%{%2%}%{z%}"
            : "=v"(x)
            : "m"(*(const vi32 *)p), "Yk"((u16)((1 << count) - 1)));
#elif LANES == 8 && defined(__AVX__)
    __asm__("vmaskmovps %1, %2, %0" : "=x"(x) : "m"(*(const vi32 *)p), "x"(first_lanes(count)));
#else
    for (int lane = 0; lane < count; lane++)
        x[lane] = ((const i32 *)p)[lane];
#endif
    return x;
}

INLINE void store_words(void *p, vi32 x, i64 count) {
#if LANES == 16 && defined(__AVX512F__)
    __asm__("vmovups %1, %0%{%2%}" : "+m"(*(vi32 *)p) : "v"(x), "Yk"((u16)((1 << count) - 1)));
#elif LANES == 8 && defined(__AVX__)
    if (__builtin_constant_p(count)) /* AMD's masked store is some forty instructions */
        __builtin_memcpy(p, &x, 4 * count);
    else
        __asm__("vmaskmovps %1, %2, %0" : "+m"(*(vi32 *)p) : "x"(x), "x"(first_lanes(count)));
#else
    for (int lane = 0; lane < count; lane++)
        ((i32 *)p)[lane] = x[lane];
#endif
}

#define STRIDED(p, lane) p[(lane)*stride]
#define ACCESSES(type, stored, held) \
    typedef v##stored loose_##type __attribute__((aligned(1))); \
    INLINE v##held load_##type(const stored *p) { \
        return from_##type(*(const loose_##type *)p); \
    } \
    INLINE void store_##type(stored *p, v##held x) { \
        *(loose_##type *)p = to_##type(x); \
    } \
    INLINE v##held load_strided_##type(const stored *p, i64 stride) { \
        return from_##type((v##stored){EACH_LANE(STRIDED, p)}); \
    }
#define PARTS_BY_LANES(type, stored, held) \
    ACCESSES(type, stored, held) \
    INLINE v##held load_part_##type(const stored *p, i64 count) { \
        stored lanes[LANES] = {0}; \
        for (int lane = 0; lane < count; lane++) \
            lanes[lane] = p[lane]; \
        return load_##type(lanes); \
    } \
    INLINE void store_part_##type(stored *p, v##held x, i64 count) { \
        stored lanes[LANES]; \
        store_##type(lanes, x); \
        for (int lane = 0; lane < count; lane++) \
            p[lane] = lanes[lane]; \
    }
#define PARTS_BY_MASK(type) \
    ACCESSES(type, type, type) \
    INLINE v##type load_part_##type(const type *p, i64 count) { \
        return (v##type)load_words(p, count); \
    } \
    INLINE void store_part_##type(type *p, v##type x, i64 count) { \
        store_words(p, (vi32)x, count); \
    }
#if LANES == 16 && defined(__AVX512BW__)
#define NARROW_PARTS(type, stored, held, move) \
    ACCESSES(type, stored, held) \
    INLINE v##held load_part_##type(const stored *p, i64 count) { \
        v##stored x; \
        __asm__(move " %1, %0%{%2%}%{z%}" \
                : "=v"(x) \
                : "m"(*(const loose_##type *)p), "Yk"((u16)((1 << count) - 1))); \
        return from_##type(x); \
    } \
    INLINE void store_part_##type(stored *p, v##held x, i64 count) { \
        __asm__(move " %1, %0%{%2%}" \
                : "+m"(*(loose_##type *)p) \
                : "v"(to_##type(x)), "Yk"((u16)((1 << count) - 1))); \
    }
#else
#define NARROW_PARTS(type, stored, held, move) PARTS_BY_LANES(type, stored, held)
#endif
NARROW_PARTS(bool, u8, i32, "vmovdqu8")
NARROW_PARTS(u8, u8, i32, "vmovdqu8")
NARROW_PARTS(i8, i8, i32, "vmovdqu8")
NARROW_PARTS(i16, i16, i32, "vmovdqu16")
NARROW_PARTS(f16, u16, f32, "vmovdqu16")
NARROW_PARTS(bf16, u16, f32, "vmovdqu16")
PARTS_BY_LANES(i64, i64, i64)
PARTS_BY_LANES(f64, f64, f64)
PARTS_BY_MASK(i32)
PARTS_BY_MASK(f32)

/* Swaps the rows and lanes of a square, by interleaving its upper and lower halves again and again.
 */
#define LOW_HALVES(x, lane) ((lane) / 2 + (lane) % 2 * LANES)
#define HIGH_HALVES(x, lane) (LOW_HALVES(x, lane) + LANES / 2)
#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (vi32){__VA_ARGS__})
#endif
#define INTERLEAVE(a, b, half) SHUFFLE(a, b, EACH_LANE(half, 0))

/* Element `row` of the vector at p + lane * stride becomes that lane of rows[row]. */
static __attribute__((noinline, unused)) void load_transposed(vf32 *rows, const f32 *p,
                                                              i64 stride) {
    vf32 from[LANES], to[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        from[i] = load_f32(p + i * stride);
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            to[2 * i] = INTERLEAVE(from[i], from[i + LANES / 2], LOW_HALVES);
            to[2 * i + 1] = INTERLEAVE(from[i], from[i + LANES / 2], HIGH_HALVES);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            from[i] = to[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++)
        rows[i] = from[i];
}

/* Lane i of the result is the sum of x[i]'s lanes. Each step joins two vectors into one, whose
 * lanes with that bit set are the second's. It overwrites x. */
#define OWN_LANE(bit, lane) ((lane) + ((lane) & (bit) ? LANES : 0))
#define OTHER_LANE(bit, lane) (OWN_LANE(bit, lane) ^ (bit))
#define JOIN_LANES(x, bit) \
    _Pragma("GCC unroll 8") for (int i = 0; i < (bit) % LANES; i++) x[i] = \
        SHUFFLE(x[i], x[i + (bit)], EACH_LANE(OWN_LANE, (bit) % LANES)) + \
        SHUFFLE(x[i], x[i + (bit)], EACH_LANE(OTHER_LANE, (bit) % LANES))
INLINE vf32 fold_each_f32(vf32 *x) {
    JOIN_LANES(x, 8);
    JOIN_LANES(x, 4);
    JOIN_LANES(x, 2);
    JOIN_LANES(x, 1);
    return x[0];
}

INLINE void prefetch(const void *p) {
    __builtin_prefetch(p, 0, 2);
}

/* A processor as new as SSE4.2 skips this instruction if it lacks it, so no target names it. */
INLINE void claim(void *p) {
#ifdef __SSE4_2__
    __asm__("prefetchw %0" : : "m"(*(char *)p));
#else
    __builtin_prefetch(p, 1);
#endif
}

#define PARK(x) __asm__ volatile("" : "+m"(x))

/* p is aligned. Other threads see such stores only after finish_streams. */
#if defined(X86_UNARY)
INLINE void stream_f32(f32 *p, vf32 x) {
    __asm__("vmovntps %1, %0" : "=m"(*(vf32 *)p) : "v"(x));
}
#define finish_streams() __asm__ volatile("sfence" ::: "memory")
#else
#define stream_f32 store_f32
#define finish_streams()
#endif
