#include "base/tensor.h"

#include "base/integer.h"
#include "base/text.h"

#include <inttypes.h>

Tensor tensor_create(Arena *arena, DType dtype, int rank, const int64_t *shape) {
    if (rank < 0 || rank > MAX_RANK)
        unsupported("a tensor has %d dimensions, and the limit is %d", rank, MAX_RANK);
    Tensor tensor = {.dtype = dtype, .rank = rank};
    for (int i = 0; i < rank; i++) {
        if (shape[i] < 0)
            reject("a tensor has the negative extent %" PRId64, shape[i]);
        tensor.shape[i] = shape[i];
    }
    tensor.data = arena_alloc(arena, (size_t)tensor_bytes(&tensor), 1);
    return tensor;
}

int64_t tensor_count(const Tensor *tensor) {
    int64_t count = 1;
    for (int i = 0; i < tensor->rank; i++)
        count = checked_mul(count, tensor->shape[i]);
    return count;
}

int64_t tensor_bytes(const Tensor *tensor) {
    return checked_mul(tensor_count(tensor), dtype_info[tensor->dtype].bytes);
}

double tensor_get_any(const Tensor *tensor, int64_t index) {
    Scalar value = scalar_load(tensor->dtype, tensor->data, index);
    return is_float(tensor->dtype) ? value.real : (double)value.integer;
}

void tensor_set(Tensor *tensor, int64_t index, double value) {
    scalar_store(tensor->dtype, tensor->data, index,
                 scalar_convert((Scalar){.real = value}, F64, tensor->dtype));
}

int tensor_find_overlap(const Tensor *tensor, const Tensor *others, int count) {
    uintptr_t start = (uintptr_t)tensor->data, end = start + (uintptr_t)tensor_bytes(tensor);
    for (int i = 0; i < count && start < end; i++) {
        uintptr_t other = (uintptr_t)others[i].data, bytes = (uintptr_t)tensor_bytes(&others[i]);
        if (bytes && other < end && start < other + bytes)
            return i;
    }
    return -1;
}

char *tensor_describe(Arena *arena, const Tensor *tensor) {
    Text text = text_start(arena);
    text_add(&text, "%s[", dtype_info[tensor->dtype].name);
    for (int i = 0; i < tensor->rank; i++)
        text_add(&text, "%s%" PRId64, i ? ", " : "", tensor->shape[i]);
    text_add(&text, "]");
    return text.chars;
}

bool tensor_is_like(const Tensor *a, const Tensor *b) {
    bool same = b->dtype == a->dtype && b->rank == a->rank;
    for (int i = 0; same && i < a->rank; i++)
        same = b->shape[i] == a->shape[i];
    return same;
}
