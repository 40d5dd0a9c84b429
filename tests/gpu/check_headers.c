/* Compiles only if taper's tables of the vendors' calls agree with the header that CHECK_CUDA,
 * CHECK_HIP, CHECK_NCCL or CHECK_OPENCL picks. Each type of a table stands for the vendor's, of the
 * same size. */
#include <stddef.h>
#include <stdint.h>

#define SAME_SIZE(name, ours, theirs) \
    typedef theirs name; \
    _Static_assert(sizeof(ours) == sizeof(name), #name);
#define SAME_VALUE(ours, theirs) _Static_assert((ours) == (theirs), #theirs);
#define SAME_CALL(theirs, result, parameters) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(theirs), result parameters), #theirs);

#ifdef CHECK_OPENCL

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <CL/cl_ext.h>

#define ROWS "device/vendor/opencl.def"
#define TYPE(name, ours, khronos) SAME_SIZE(name, ours, khronos)
#define CONSTANT(name, value, khronos) SAME_VALUE(value, khronos)
#define CALL(result, name, parameters) SAME_CALL(name, result, parameters)
#include "device/vendor/rows.h"

#elif defined(CHECK_NCCL)

#include <nccl.h>

#define ROWS "device/vendor/nccl.def"
#define TYPE(name, ours, nccl) SAME_SIZE(name, ours, nccl)
#define CONSTANT(name, value, nccl) SAME_VALUE(value, nccl)
#define CALL(result, name, parameters) SAME_CALL(name, result, parameters)
#include "device/vendor/rows.h"

#else

#ifdef CHECK_CUDA
#include <cuda.h>
#include <nvrtc.h>

#include "device/vendor/cuda_launch.h"
#define SAME_PLACE(ours, field, theirs, member) \
    SAME_VALUE(sizeof(ours), sizeof(theirs)) \
    SAME_VALUE(offsetof(ours, field), offsetof(theirs, member))
SAME_PLACE(CudaLaunchAttribute, values, CUlaunchAttribute, value)
SAME_PLACE(CudaLaunch, block, CUlaunchConfig, blockDimX)
SAME_PLACE(CudaLaunch, shared_bytes, CUlaunchConfig, sharedMemBytes)
SAME_PLACE(CudaLaunch, stream, CUlaunchConfig, hStream)
SAME_PLACE(CudaLaunch, attributes, CUlaunchConfig, attrs)
SAME_PLACE(CudaLaunch, attribute_count, CUlaunchConfig, numAttrs)

#define PICK(cuda, hip) cuda
#define CUDA_CALL(name, parameters) SAME_CALL(name, StreamStatus, parameters)
#define CUDA_CONSTANT(name, value, cuda) SAME_VALUE(value, cuda)
#else
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
#define PICK(cuda, hip) hip
#define HIP_CALL(result, name, parameters) SAME_CALL(name, result, parameters)
#define HIP_PROPERTY(name, offset, field) SAME_VALUE(offset, offsetof(hipDeviceProp_t, field))
#endif

#define ROWS "device/vendor/streams.def"
#define TYPE(name, ours, cuda, hip) SAME_SIZE(name, ours, PICK(cuda, hip))
#define CONSTANT(name, value, cuda, hip) SAME_VALUE(value, PICK(cuda, hip))
#define CALL(name, cuda, hip, parameters) SAME_CALL(PICK(cuda, hip), StreamStatus, parameters)
#include "device/vendor/rows.h"

#undef ROWS
#define ROWS "device/vendor/compilers.def"
#define TYPE(name, ours, nvrtc, hiprtc) SAME_SIZE(name, ours, PICK(nvrtc, hiprtc))
#define CALL(result, name, nvrtc, hiprtc, parameters) \
    SAME_CALL(PICK(nvrtc, hiprtc), result, parameters)
#include "device/vendor/rows.h"

#endif
