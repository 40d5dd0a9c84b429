/* Products of narrow operands. A group is neighbours along the depth that fill a lane of the first
 * operand: two bf16, or four codes, which are unsigned on x86 and signed on AArch64. Without VNNI,
 * x86 takes two codes of 16 bits. INT8_DEPTH and BF16_DEPTH are the device's. */
typedef i32 loose_word __attribute__((aligned(1), may_alias));
typedef vi32 loose_words __attribute__((aligned(1), may_alias));

/* AVX-VNNI has the instructions of AVX-512's VNNI under another encoding. */
#if defined(__AVXVNNI__) && LANES == 8
#define VNNI(name, a, b, c) __asm__("%{vex%} " name " %2, %1, %0" : "+x"(c) : "x"(a), "x"(b))
#else
#define VNNI(name, a, b, c) __asm__(name " %2, %1, %0" : "+v"(c) : "v"(a), "v"(b))
#endif

/* c + a * b, where a is from 0 to 32,767 and b fits 16 bits. x86 multiplies both halves of each
 * lane and adds the products, so there a and b may also be pairs of signed halves. */
INLINE vi32 vfma_i32(vi32 a, vi32 b, vi32 c) {
#if INT8_DEPTH == 4 && defined(__x86_64__)
    VNNI("vpdpwssd", a, b, c);
#elif defined(X86_BINARY)
    vi32 products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(c), "=&v"(products) : "v"(a), "v"(b));
#elif defined(__x86_64__)
    __asm__("pmaddwd %2, %1; paddd %1, %0" : "+x"(c), "+x"(b) : "x"(a));
#else
    c += a * b;
#endif
    return c;
}

#if INT8_DEPTH == 4
INLINE vi32 row_group(const void *p, int part) {
#if defined(__aarch64__)
    vi32 first_lane; /* sdot repeats it, where a splat would take an arithmetic slot */
    __asm__("ldr %s0, %1" : "=w"(first_lane) : "m"(((const loose_word *)p)[part]));
    return first_lane;
#else
    return splat_i32(*(const loose_word *)p);
#endif
}

INLINE vi32 panel_groups(const void *p, int part) {
    return *(const loose_words *)p;
}

INLINE vi32 dot_i8(vi32 a, vi32 b, vi32 c) {
#if defined(__aarch64__)
    __asm__("sdot %0.4s, %2.16b, %1.4b[0]" : "+w"(c) : "w"(a), "w"(b));
#else
    VNNI("vpdpbusd", a, b, c);
#endif
    return c;
}

#if defined(__aarch64__)
/* With I8MM a group is eight codes, so that a vector's lanes take two registers. smmla multiplies
 * two rows by the two columns in one of them, and a row without a partner takes sdot twice. */
typedef i64 loose_group __attribute__((aligned(1), may_alias));
typedef i64 two_groups __attribute__((vector_size(16)));

INLINE vi32 row_pair(const void *first, const void *second) {
    return (vi32)(two_groups){*(const loose_group *)first, *(const loose_group *)second};
}

INLINE vi32 column_pair(const void *p, int half) {
    return ((const loose_words *)p)[half];
}

INLINE vi32 panel_halves(const void *p, int part) {
    vi32 x = column_pair(p, 0);
    if (part)
        __asm__("uzp2 %0.4s, %1.4s, %2.4s" : "=w"(x) : "w"(x), "w"(column_pair(p, 1)));
    else
        __asm__("uzp1 %0.4s, %1.4s, %2.4s" : "=w"(x) : "w"(x), "w"(column_pair(p, 1)));
    return x;
}

/* The lower half of c is the first row's. */
INLINE vi32 dot_pairs(vi32 rows, vi32 columns, vi32 c) {
    __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(c) : "w"(rows), "w"(columns));
    return c;
}

INLINE vi32 row_of_pairs(vi32 left, vi32 right, int row) {
    return (vi32)(two_groups){((two_groups)left)[row], ((two_groups)right)[row]};
}
#endif
#elif INT8_DEPTH == 2 && defined(__aarch64__)
/* A part is two codes of each group, in a vector's lower half. */
typedef u16 loose_pair __attribute__((aligned(1), may_alias));
typedef u16 code_pairs __attribute__((vector_size(16)));

/* The second part loads again, where the compiler would keep the first's loads and spill. */
INLINE const void *afresh(const void *p, int part) {
    if (part)
        __asm__("" : "+r"(p));
    return p;
}

INLINE vi32 row_group(const void *p, int part) {
    u16 x = ((const loose_pair *)p)[part];
    return (vi32)(code_pairs){x, x, x, x, x, x, x, x};
}

INLINE vi32 panel_groups(const void *p, int part) {
    vi32 x = *(const loose_words *)afresh(p, part);
    if (part)
        __asm__("uzp2 %0.8h, %0.8h, %0.8h" : "+w"(x));
    else
        __asm__("uzp1 %0.8h, %0.8h, %0.8h" : "+w"(x));
    return x;
}

/* Two products of -128 would overflow 16 bits, so they are widened as they are added. */
INLINE vi32 dot_i8(vi32 a, vi32 b, vi32 c) {
    vi32 products;
    __asm__("smull %1.8h, %2.8b, %3.8b\nsadalp %0.4s, %1.8h"
            : "+w"(c), "=&w"(products)
            : "w"(a), "w"(b));
    return c;
}
#elif INT8_DEPTH == 2
/* pmaddubsw would saturate, so a group is two codes, and the first operand's are 16 bits wide. */
typedef i8 loose_codes __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef i16 wide_codes __attribute__((vector_size(4 * LANES)));

INLINE vi32 row_group(const void *p, int part) {
    return splat_i32(*(const loose_word *)p);
}

INLINE vi32 panel_groups(const void *p, int part) {
#if defined(__AVX2__)
    vi32 x;
    __asm__("vpmovsxbw %1, %0" : "=v"(x) : "m"(*(const loose_codes *)p));
    return x;
#else
    return (vi32)CONVERT(*(const loose_codes *)p, wide_codes);
#endif
}

INLINE vi32 panel_pairs(const void *p, int part) {
    return *(const loose_words *)p;
}

#define dot_i8 vfma_i32

/* For weights with which no sum leaves 16 bits, a group is four codes after all. Each half of a
 * lane sums a pair. The statements stay in order, or the compiler would spill the products. */
#if defined(X86_BINARY)
INLINE vi32 short_sums(vi32 a, const void *p) {
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(a) : "v"(a), "m"(*(const loose_words *)p));
    return a;
}

INLINE vi32 add_short_sums(vi32 a, const void *p, vi32 halves) {
    __asm__ volatile("vpaddw %1, %0, %0" : "+v"(halves) : "v"(short_sums(a, p)));
    return halves;
}

INLINE vi32 widen_short_sums(vi32 halves, vi32 c) {
    static const vi32 ones = {EACH_LANE(SAME, 0x10001)};
    __asm__ volatile("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+v"(c), "+&v"(halves) : "m"(ones));
    return c;
}
#elif defined(__SSSE3__)
INLINE vi32 short_sums(vi32 a, const void *p) {
    __asm__ volatile("pmaddubsw %1, %0" : "+x"(a) : "x"(*(const loose_words *)p));
    return a;
}

INLINE vi32 add_short_sums(vi32 a, const void *p, vi32 halves) {
    __asm__ volatile("paddw %1, %0" : "+x"(halves) : "x"(short_sums(a, p)));
    return halves;
}

#define widen_short_sums(halves, c) vfma_i32(splat_i32(0x10001), halves, c)
#endif
#endif

#if BF16_DEPTH == 2
/* The instructions take subnormal operands and sums for zeros, and AArch64's rounds to odd. */
INLINE vf32 dot_bf16(vi32 a, vi32 b, vf32 c) {
#if defined(__aarch64__)
    __asm__("bfdot %0.4s, %2.8h, %1.2h[0]" : "+w"(c) : "w"(a), "w"(b));
#else
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#endif
    return c;
}
#endif

INLINE vf32 one_of_pairs(const u16 *p, int part) {
    vu32 pairs = (vu32) * (const loose_words *)p;
    return (vf32)(part ? pairs & 0xffff0000 : pairs << 16);
}
