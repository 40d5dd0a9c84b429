/* Checks the caller's DLPack tensors as they enter. */
#include "api/api.h"
#include "base/integer.h"

#include <inttypes.h>

static const uint8_t type_codes[DTYPE_COUNT] = {
    [BOOL] = TAPER_DL_BOOL, [U8] = kDLUInt,  [I8] = kDLInt,    [I16] = kDLInt,
    [I32] = kDLInt,         [I64] = kDLInt,  [F16] = kDLFloat, [BF16] = kDLBfloat,
    [F32] = kDLFloat,       [F64] = kDLFloat};

DLDataType dlpack_dtype(DType dtype) {
    return (DLDataType){type_codes[dtype], (uint8_t)(8 * dtype_info[dtype].bytes), 1};
}

static DType dtype_from(DLDataType given) {
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        DLDataType known = dlpack_dtype(dtype);
        if (known.code == given.code && known.bits == given.bits && known.lanes == given.lanes)
            return dtype;
    }
    reject("no model takes the DLPack dtype with code %d, %d bits and %d lanes", given.code,
           given.bits, given.lanes);
}

Tensor dlpack_describe(const DLTensor *given) {
    Tensor tensor = {.dtype = dtype_from(given->dtype), .rank = given->ndim};
    if (given->ndim < 0 || given->ndim > MAX_RANK)
        reject("ndim is %d, outside 0 to %d", given->ndim, MAX_RANK);
    if (given->ndim && !given->shape)
        reject("its shape is NULL");
    int64_t bytes = dtype_info[tensor.dtype].bytes;
    for (int axis = 0; axis < tensor.rank; axis++) {
        tensor.shape[axis] = given->shape[axis];
        if (tensor.shape[axis] < 0)
            reject("axis %d has the negative extent %" PRId64, axis, tensor.shape[axis]);
        bytes = checked_mul(bytes, max_int(tensor.shape[axis], 1));
    }
    return tensor;
}

static void check_dense(const Tensor *tensor, const int64_t *strides) {
    int64_t dense = 1;
    for (int axis = tensor->rank - 1; axis >= 0; dense *= tensor->shape[axis--])
        if (tensor->shape[axis] > 1 && strides[axis] != dense)
            reject("it is not dense and row-major: axis %d has the stride %" PRId64 ", not %" PRId64
                   " (strides count elements); make a contiguous copy",
                   axis, strides[axis], dense);
}

static const char *gpu_kind(DLDevice device) {
    return device.device_type == kDLCUDA ? "cuda" : device.device_type == kDLROCM ? "hip" : NULL;
}

static void check_device(DLDevice given, DLDevice gpu) {
    if (given.device_type == kDLCPU ||
        (given.device_type == gpu.device_type && given.device_id == gpu.device_id))
        return;
    if (!gpu_kind(given))
        reject("it is on DLPack device type %d, not kDLCPU", (int)given.device_type);
    if (!gpu_kind(gpu))
        reject("it is on %s:%d, not kDLCPU; only a model that is compiled for inference on that "
               "device takes it",
               gpu_kind(given), given.device_id);
    reject("it is on %s:%d, and the model was compiled for the device %s:%d", gpu_kind(given),
           given.device_id, gpu_kind(gpu), gpu.device_id);
}

Tensor dlpack_view(const DLTensor *given) {
    return dlpack_view_on(given, (DLDevice){kDLCPU, 0});
}

Tensor dlpack_view_on(const DLTensor *given, DLDevice gpu) {
    Tensor tensor = dlpack_describe(given);
    check_device(given->device, gpu);
    if (!tensor_count(&tensor))
        return tensor;
    if (!given->data)
        reject("its data is NULL");
    if (given->strides)
        check_dense(&tensor, given->strides);
    uintptr_t start, end;
    if (__builtin_add_overflow((uintptr_t)given->data, given->byte_offset, &start) ||
        __builtin_add_overflow(start, tensor_bytes(&tensor), &end))
        reject("its data runs past the end of memory");
    if (start % (uintptr_t)dtype_info[tensor.dtype].bytes)
        reject("its data is not aligned to %d bytes", dtype_info[tensor.dtype].bytes);
    tensor.data = (char *)given->data + given->byte_offset;
    return tensor;
}
