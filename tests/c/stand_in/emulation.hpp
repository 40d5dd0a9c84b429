/* Comes before CUDA or HIP source to make it C++ for the CPU. It defines what the vendors' compilers
 * have built in, and the prelude's wrappers of PTX. It includes no system header, to be quick. */
#include "emulated.h"

#define TAPER_EMULATED
#define EMULATED_INLINE static inline __attribute__((always_inline))
#define EMULATED_EXPORT extern "C" __attribute__((visibility("default")))
#define EMULATED_TEXT(name) #name
#define EMULATED_SECTION(name) "shared_" EMULATED_TEXT(name)

EMULATED_EXPORT Emulated emulated;
Emulated emulated;

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define amdgpu_waves_per_eu(waves) unused
#define amdgpu_flat_work_group_size(least, most) unused
#define __align__(bytes) __attribute__((aligned(bytes)))
/* Blocks run in turn. A section for each kernel lets the driver spoil the memory between them, and
 * `used` tells the optimizer that it may. */
#define __shared__ static __attribute__((used, section(EMULATED_SECTION(KERNEL))))
#define _Float16 __fp16

/* The sanitizer does not check the copy of a plain structure. This member makes it a call. */
struct EmulatedCheck {
    EmulatedCheck() = default;
    __attribute__((always_inline)) EmulatedCheck(const EmulatedCheck &) {}
    __attribute__((always_inline)) void operator=(const EmulatedCheck &) {}
};
#define RUN_CHECK [[no_unique_address]] EmulatedCheck check;

/* The compiler calls these before each load and store. A run must be a vector, to move whole. */
#ifdef EMULATED_COUNTS
#ifndef EMULATED_HIP
#define ELEMENTS(type, count) typedef type type##s##count __attribute__((ext_vector_type(count)))
#endif
#define EMULATED_HOOK(name, bytes) \
    extern "C" __attribute__((no_sanitize("coverage"))) void __sanitizer_cov_##name##bytes(void *at) { \
        emulated.count(__builtin_return_address(0), at, bytes); \
    }
#define EMULATED_HOOKS(bytes) EMULATED_HOOK(load, bytes) EMULATED_HOOK(store, bytes)
EMULATED_HOOKS(1) EMULATED_HOOKS(2) EMULATED_HOOKS(4) EMULATED_HOOKS(8) EMULATED_HOOKS(16)
#endif

template <typename Type> struct EmulatedParameter {
    static constexpr char letter = '0' + sizeof(Type);
};
template <typename Type> struct EmulatedParameter<Type *> {
    static constexpr char letter = 'p';
};

template <typename Index, Index... indices> struct EmulatedIndices {};

template <auto kernel> struct EmulatedCall;
template <typename... Types, void (*kernel)(Types...)> struct EmulatedCall<kernel> {
    static constexpr char signature[] = {EmulatedParameter<Types>::letter..., 0};
    template <int... indices>
    EMULATED_INLINE void spread(const long long *arguments, EmulatedIndices<int, indices...>) {
        kernel((Types)arguments[indices]...);
    }
    static void run(const long long *arguments) {
        spread(arguments, __make_integer_seq<EmulatedIndices, int, sizeof...(Types)>{});
    }
};

/* The stand-in compiler appends this for each kernel. */
#define EMULATED_KERNEL(name) \
    extern "C" __attribute__((weak)) char __start_shared_##name[], __stop_shared_##name[]; \
    EMULATED_EXPORT const EmulatedKernel about_##name = { \
        EmulatedCall<name>::run, EmulatedCall<name>::signature, __start_shared_##name, \
        __stop_shared_##name};

#ifdef EMULATED_HIP
#define EMULATED_FUNCTION(name, parameters) \
    extern "C" float __ocml_##name##_f32(parameters(float)) __asm__(#name "f"); \
    extern "C" double __ocml_##name##_f64(parameters(double)) __asm__(#name);
#else
#define EMULATED_FUNCTION(name, parameters) \
    extern "C" float name##f(parameters(float)); \
    extern "C" double name(parameters(double));
#endif
#define EMULATED_ONE(type) type
#define EMULATED_TWO(type) type, type
#define EMULATED_THREE(type) type, type, type
// clang-format off
#define EMULATED_UNARY(X) \
    X(sqrt) X(floor) X(ceil) X(trunc) X(rint) X(exp) X(exp2) X(expm1) X(log) X(log2) X(log10) \
    X(log1p) X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) X(sinh) X(cosh) X(tanh) X(asinh) \
    X(acosh) X(atanh) X(erf) X(erfc) X(lgamma) X(fabs)
#define EMULATED_BINARY(X) X(atan2) X(hypot) X(copysign) X(fmod) X(pow) X(fmin) X(fmax)
#define EMULATED_OF_ONE(name) EMULATED_FUNCTION(name, EMULATED_ONE)
#define EMULATED_OF_TWO(name) EMULATED_FUNCTION(name, EMULATED_TWO)
EMULATED_UNARY(EMULATED_OF_ONE)
EMULATED_BINARY(EMULATED_OF_TWO)
EMULATED_FUNCTION(fma, EMULATED_THREE)
// clang-format on

EMULATED_INLINE int emulated_dot(bool a_is_signed, unsigned a, bool b_is_signed, unsigned b,
                                 int sum) {
    for (int shift = 0; shift < 32; shift += 8)
        sum += (a_is_signed ? (signed char)(a >> shift) : (unsigned char)(a >> shift)) *
               (b_is_signed ? (signed char)(b >> shift) : (unsigned char)(b >> shift));
    return sum;
}

#ifdef EMULATED_HIP

#define __builtin_amdgcn_workitem_id_x() (emulated.thread.x)
#define __builtin_amdgcn_workgroup_id_x() (emulated.block.x)
#define __builtin_amdgcn_fence(order, scope) ((void)0)
#define __builtin_amdgcn_s_barrier() emulated.barrier()
#define __builtin_amdgcn_ds_bpermute(byte, value) emulated.shuffle(value, (byte) / 4)
#define __builtin_amdgcn_sudot4(a_is_signed, a, b_is_signed, b, sum, clamps) \
    emulated_dot(a_is_signed, a, b_is_signed, b, sum)
#define __builtin_amdgcn_sdot4(a, b, sum, clamps) emulated_dot(true, a, true, b, sum)

#ifdef __gfx90a__
#define EMULATED_FLUSHES 1
#else
#define EMULATED_FLUSHES 0
#endif
#define EMULATED_MFMA(name, operands, side, depth) \
    template <typename Operand, typename Sums> \
    static Sums __builtin_amdgcn_mfma_##name(const Operand &a, const Operand &b, Sums sums, int, \
                                             int, int) { \
        static_assert(sizeof sums == side * side / 64 * 4); \
        emulated.multiply({KIND_MFMA, operands, side, side, depth, EMULATED_FLUSHES}, &sums, &a, &b); \
        return sums; \
    }
EMULATED_MFMA(f32_16x16x4f32, OPERANDS_F32, 16, 4)
EMULATED_MFMA(f32_32x32x2f32, OPERANDS_F32, 32, 2)
EMULATED_MFMA(f32_16x16x16f16, OPERANDS_F16, 16, 16)
EMULATED_MFMA(f32_32x32x8f16, OPERANDS_F16, 32, 8)
EMULATED_MFMA(f32_16x16x16bf16_1k, OPERANDS_BF16, 16, 16)
EMULATED_MFMA(f32_32x32x8bf16_1k, OPERANDS_BF16, 32, 8)
EMULATED_MFMA(i32_16x16x16i8, OPERANDS_I8, 16, 16)
EMULATED_MFMA(i32_32x32x8i8, OPERANDS_I8, 32, 8)
EMULATED_MFMA(i32_16x16x32_i8, OPERANDS_I8, 16, 32)
EMULATED_MFMA(i32_32x32x16_i8, OPERANDS_I8, 32, 16)

#define EMULATED_WMMA(suffix, kind) \
    template <typename Operand, typename Sums> \
    static Sums __builtin_amdgcn_wmma_i32_16x16x16_iu8_##suffix( \
        bool a_is_signed, const Operand &a, bool, const Operand &b, Sums sums, bool) { \
        emulated.multiply({kind, a_is_signed ? OPERANDS_I8 : OPERANDS_U8_I8, 16, 16, 16}, &sums, \
                          &a, &b); \
        return sums; \
    } \
    EMULATED_FLOAT_WMMA(f16_##suffix, kind, OPERANDS_F16) \
    EMULATED_FLOAT_WMMA(bf16_##suffix, kind, OPERANDS_BF16)
#define EMULATED_FLOAT_WMMA(name, kind, operands) \
    template <typename Operand, typename Sums> \
    static Sums __builtin_amdgcn_wmma_f32_16x16x16_##name(const Operand &a, const Operand &b, \
                                                          Sums sums) { \
        emulated.multiply({kind, operands, 16, 16, 16}, &sums, &a, &b); \
        return sums; \
    }
EMULATED_WMMA(w32, KIND_WMMA)
EMULATED_WMMA(w32_gfx12, KIND_WMMA_4)

#else

#define threadIdx (emulated.thread)
#define blockIdx (emulated.block)
#define __syncthreads() emulated.barrier()
#define __shfl_xor_sync(lanes, value, mask) \
    emulated.shuffle(value, (emulated.thread.x ^ (mask)) % 32)
#define atomicCAS(word, expected, value) __sync_val_compare_and_swap(word, expected, value)

#define from_f16(bits) ((float)__builtin_bit_cast(__fp16, (unsigned short)(bits)))
#define to_f16(x) __builtin_bit_cast(unsigned short, (__fp16)(float)(x))
#define dot_bytes(a, b, sum) emulated_dot(false, a, true, b, sum)
#define dot_signed_bytes(a, b, sum) emulated_dot(true, a, true, b, sum)
#define copy_start(shared, global, exists) emulated.copy_start(shared, global, exists, 16)
#define COPY_PIECE(shared, global, exists, size) (emulated.copy_start)(shared, global, exists, size)
#define copy_commit() emulated.copy_commit()
#define COPY_WAIT(groups) emulated.copy_wait(groups)

#define EMULATED_MMA(name, Sum, operands, depth) \
    EMULATED_INLINE void matrix_##name(Sum *d, const unsigned *a, const unsigned *b) { \
        emulated.multiply({KIND_MMA, operands, 16, 8, depth}, d, a, b); \
    }
EMULATED_MMA(16x8x16_f16, float, OPERANDS_F16, 16)
EMULATED_MMA(16x8x16_bf16, float, OPERANDS_BF16, 16)
EMULATED_MMA(16x8x8_f32, float, OPERANDS_F32, 8)
EMULATED_MMA(16x8x32_i8, int, OPERANDS_I8, 32)
EMULATED_MMA(16x8x32_u8, int, OPERANDS_U8_I8, 32)

#define DYNAMIC_SHARED(name) unsigned char *const name = emulated.shared
#define load_matrices_2(to, row) emulated.load_matrices(to, row, 2, 0)
#define load_matrices_4(to, row) emulated.load_matrices(to, row, 4, 0)
#define load_matrices_2_transposed(to, row) emulated.load_matrices(to, row, 2, 1)
#define load_matrices_4_transposed(to, row) emulated.load_matrices(to, row, 4, 1)
EMULATED_INLINE unsigned round_to_tf32(unsigned bits) {
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffU;
}

#define admit_next_launch() ((void)0)
#define await_earlier_launch() emulated.await_launch()
#define prefetch_share(buffer, pieces) ((void)((const volatile char *)(buffer))[16 * (pieces) - 1])
#define sync_cluster() emulated.cluster_barrier()
#define await_cluster() emulated.cluster_barrier()
#define in_block(place, block) emulated.in_block(place, block)

#endif
