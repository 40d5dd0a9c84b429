/* Products with a panel of packed codes. A lane's word holds four codes of 8 bits, or
 * eight of 4: the first four in its low halves. Codes are biased to be unsigned, but for those of 8
 * bits on AArch64. */

/* sum + each lane's four codes times the row's from `at`. The row has `count`. */
#if defined(__x86_64__) && INT8_DEPTH == 4
INLINE vi32 add_quads(vi32 sum, vi32 codes, const i8 *row, int at, int count) {
    VNNI("vpdpbusd", codes, splat_i32(*(const loose_word *)(row + at)), sum);
    return sum;
}
#elif defined(__x86_64__) && defined(__SSSE3__) && INT8_DEPTH == 2
/* The sums are pairs of 16 bits, which hold 32 products of codes below 16. */
#define NARROW_SUMS
typedef u16 halves __attribute__((vector_size(4 * LANES)));
INLINE vi32 add_quads(vi32 sum, vi32 codes, const i8 *row, int at, int count) {
#if defined(__AVX2__)
    vi32 quad;
    __asm__("vbroadcastss %1, %0" : "=v"(quad) : "m"(*(const loose_word *)(row + at)));
    X86_BINARY("vpmaddubsw", codes, codes, quad);
#else
    __asm__("pmaddubsw %1, %0" : "+x"(codes) : "x"(splat_i32(*(const loose_word *)(row + at))));
#endif
    halves total = (halves)sum + (halves)codes;
    __asm__ volatile(
        ""
        : "+v"(total)); /* or the compiler would do all the products first, and spill them */
    return (vi32)total;
}

INLINE vi32 join_sums(vi32 pairs, int factor) {
#if defined(__AVX2__)
    X86_BINARY("vpmaddwd", pairs, pairs, splat_i32(factor * 0x10001));
#else
    __asm__("pmaddwd %1, %0" : "+x"(pairs) : "x"(splat_i32(factor * 0x10001)));
#endif
    return pairs;
}
#elif defined(__aarch64__) && INT8_DEPTH == 4
#define SDOT(lane) \
    if (at / 4 % 4 == lane) \
    __asm__("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sum) : "w"(codes), "w"(quads))
INLINE vi32 add_quads(vi32 sum, vi32 codes, const i8 *row, int at, int count) {
    vi32 quads = count % 16 ? splat_i32(*(const loose_word *)(row + at))
                            : (vi32)(*(const loose_words *)(row + at / 16 * 16));
    SDOT(0);
    SDOT(1);
    SDOT(2);
    SDOT(3);
    return sum;
}
#elif defined(__aarch64__) && INT8_DEPTH == 2
INLINE vi32 add_quads(vi32 sum, vi32 codes, const i8 *row, int at, int count) {
    vi32 quad = splat_i32(*(const loose_word *)(row + at)), low, high;
    __asm__("smull %0.8h, %2.8b, %3.8b\nsmull2 %1.8h, %2.16b, %3.16b\n"
            "saddlp %0.4s, %0.8h\nsaddlp %1.4s, %1.8h\naddp %0.4s, %0.4s, %1.4s"
            : "=&w"(low), "=&w"(high)
            : "w"(codes), "w"(quad));
    return sum + low;
}
#else
INLINE vi32 add_quads(vi32 sum, vi32 codes, const i8 *row, int at, int count) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++)
        sum = vfma_i32(codes >> 8 * i & 0xff, splat_i32(row[at + i]), sum);
    return sum;
}
#endif

#ifndef NARROW_SUMS
#define join_sums(sums, factor) ((sums) * (factor))
#endif

INLINE vi32 panel_word(const void *p) {
    return *(const loose_words *)p;
}

INLINE vi32 half_codes(vi32 word, int half) {
    return (vi32)((vu32)word >> 4 * half) & 0x0f0f0f0f;
}

/* The code whose bits start at `lowest`, less any bias. */
INLINE vf32 code_at(vi32 word, int lowest, int bits, int is_biased) {
    vu32 signs = (vu32)word ^ (!is_biased ? 0 : bits == 4 ? 0x88888888 : 0x80808080);
    return CONVERT((vi32)(signs << (32 - bits - lowest)) >> (32 - bits), vf32);
}
