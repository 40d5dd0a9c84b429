/* CUDA's own instructions and wrappers. */
#define INLINE static __device__ __forceinline__
#define ALIGNED(bytes) __align__(bytes)

INLINE u32 shuffle_xor(u32 x, i32 mask) {
    return __shfl_xor_sync(0xffffffff, x, mask);
}

/* Stores the value if the word is 0, and says whether it was. */
INLINE i32 claim(i32 *word, i32 value) {
    return atomicCAS(word, 0, value) == 0;
}

/* The tests' emulator has its own wrappers for assembly. */
#ifndef TAPER_EMULATED
#define DYNAMIC_SHARED(name) extern __shared__ ALIGNED(128) u8 name[]

INLINE f32 from_f16(u16 bits) {
    f32 x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

INLINE u16 to_f16(f32 x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

#define HAS_QUICK_FORMS
#define PAIR(type) \
    INLINE u32 pair_##type(f32 low, f32 high) { \
        u32 both; \
        asm("cvt.rn." #type "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low)); \
        return both; \
    }
PAIR(f16)
PAIR(bf16)

INLINE f32 quick_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* NVRTC writes out a short loop whose count it knows, whatever its pragma says. */
INLINE i32 unknown(i32 count) {
    asm("" : "+r"(count));
    return count;
}

/* The compiler would otherwise mix the constants that are added to it into its other terms. */
INLINE u8 *pinned(u8 *shared) {
    u32 address = (u32)__cvta_generic_to_shared(shared);
    asm("" : "+r"(address));
    return (u8 *)__cvta_shared_to_generic(address);
}

/* sum plus the four products of a's unsigned bytes with b's signed ones */
INLINE i32 dot_bytes(u32 a, u32 b, i32 sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

INLINE i32 dot_signed_bytes(u32 a, u32 b, i32 sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

/* Starts to copy 16 bytes, or to store zeros without reading if the source does not exist. */
INLINE void copy_start(void *shared, const void *global, i32 exists) {
    u32 to = (u32)__cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"(global), "r"(exists ? 16 : 0)
                 : "memory");
}

/* The same for 4 or 8 bytes, which go through the first-level cache. */
#define COPY_PIECE(shared, global, exists, size) \
    asm volatile("cp.async.ca.shared.global [%0], [%1], " #size ", %2;" \
                 : \
                 : "r"((u32)__cvta_generic_to_shared(shared)), "l"(global), \
                   "r"((exists) ? size : 0) \
                 : "memory")

/* Makes a group of this thread's copies since the last group. */
INLINE void copy_commit(void) {
    asm volatile("cp.async.commit_group;" : : : "memory");
}

/* Waits until all but this thread's latest `groups` have arrived. */
#define COPY_WAIT(groups) asm volatile("cp.async.wait_group " #groups ";" : : : "memory")

/* Lane l gives the address of row l % 8 of matrix l / 8. Each lane gets a word of each matrix. */
#define LOAD_MATRICES(name, flag) \
    INLINE void load_matrices_2##name(u32 *to, const void *row) { \
        asm volatile("ldmatrix.sync.aligned.m8n8.x2" flag ".shared.b16 {%0, %1}, [%2];" \
                     : "=r"(to[0]), "=r"(to[1]) \
                     : "r"((u32)__cvta_generic_to_shared(row)) \
                     : "memory"); \
    } \
    INLINE void load_matrices_4##name(u32 *to, const void *row) { \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" flag ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) \
                     : "r"((u32)__cvta_generic_to_shared(row)) \
                     : "memory"); \
    }
LOAD_MATRICES(, "")
LOAD_MATRICES(_transposed, ".trans")

INLINE u32 round_to_tf32(u32 bits) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
    return bits;
}

/* d += a b, each in the instruction's own registers. */
#define MATRIX(name, sum, constraint, instruction) \
    INLINE void matrix_##name(sum *d, const u32 *a, const u32 *b) { \
        asm volatile("mma.sync.aligned." instruction \
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                     : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3]) \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \
    }
MATRIX(16x8x16_f16, f32, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
MATRIX(16x8x16_bf16, f32, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MATRIX(16x8x8_f32, f32, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
MATRIX(16x8x32_i8, i32, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
MATRIX(16x8x32_u8, i32, "+r", "m16n8k32.row.col.s32.u8.s8.s32") /* only a is unsigned */
#endif
