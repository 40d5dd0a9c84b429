/* The first text of a GPU's source. A dialect's wrappers follow, and then gpu_portable.h. */
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef float f32;
#ifdef __OPENCL_VERSION__
typedef long i64;
typedef unsigned long u64;
#else
typedef long long i64;
typedef unsigned long long u64;
#endif

#if !defined(__OPENCL_VERSION__) || defined(cl_khr_fp64)
#define HAS_F64
#ifdef __OPENCL_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef double f64;
#endif

#define PASTE(a, b, c) a##b##c
#define JOIN(a, b, c) PASTE(a, b, c)
#define MATH_f32(name) JOIN(MATH_PREFIX, name, F32_SUFFIX)
#define MATH_f64(name) JOIN(MATH_PREFIX, name, F64_SUFFIX)
