/* OpenCL's own instructions and wrappers. Version 1.2 has no waves. */
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED(bytes) __attribute__((aligned(bytes)))

INLINE i32 claim(__global i32 *word, i32 value) {
    return atomic_cmpxchg(word, 0, value) == 0;
}

INLINE f32 from_f16(u16 bits) {
    return vload_half(0, (const half *)&bits);
}

INLINE u16 to_f16(f32 x) {
    u16 bits;
    vstore_half_rte(x, 0, (half *)&bits);
    return bits;
}

INLINE i32 dot_bytes(u32 a, u32 b, i32 sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (u8)(a >> shift) * (i8)(b >> shift);
    return sum;
}

INLINE i32 dot_signed_bytes(u32 a, u32 b, i32 sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (i8)(a >> shift) * (i8)(b >> shift);
    return sum;
}
