/* OpenCL's spelling of what kernels need. Version 1.2 has no waves, and no pointer arguments. */
#pragma OPENCL FP_CONTRACT OFF

#define KERNEL_HEAD(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1)))
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define BUFFER(type, name) __global u8 *name##_object, i64 name##_offset
#define READ_ONLY BUFFER
#define OPEN(type, name) __global type *name = (__global type *)(name##_object + name##_offset);
#define MATH_f32(name) name
#define MATH_f64(name) name

#define thread_id() ((i32)get_local_id(0))
#define block_id() ((i32)get_group_id(0))
#define sync_block() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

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
