/* A dense, row-major array in host memory. */
#ifndef TAPER_BASE_TENSOR_H
#define TAPER_BASE_TENSOR_H

#include "base/arena.h"
#include "base/dtype.h"

/* Lowering adds axes to a model's own: a grouped 3-D convolution has nine. */
enum { MAX_RANK = 12 };

typedef struct {
    DType dtype;
    int rank;
    int64_t shape[MAX_RANK];
    void *data;
} Tensor;

/* Zeroed. Rejects a negative extent, too many axes and a size that overflows. */
Tensor tensor_create(Arena *arena, DType dtype, int rank, const int64_t *shape);
int64_t tensor_count(const Tensor *tensor);
int64_t tensor_bytes(const Tensor *tensor);
double tensor_get_any(const Tensor *tensor, int64_t index);
/* Element `index` in row-major order, converted from or to double. Loops over outputs call this, so
 * float32 takes no call. */
static inline double tensor_get(const Tensor *tensor, int64_t index) {
    if (tensor->dtype != F32)
        return tensor_get_any(tensor, index);
    float value;
    __builtin_memcpy(&value, (const char *)tensor->data + index * (int64_t)sizeof value,
                     sizeof value);
    return value;
}
void tensor_set(Tensor *tensor, int64_t index, double value);
/* In dtype and shape. */
bool tensor_is_like(const Tensor *a, const Tensor *b);
/* The first of `others` that shares memory with it, or -1. */
int tensor_find_overlap(const Tensor *tensor, const Tensor *others, int count);
/* "float32[1, 3, 224, 224]" */
char *tensor_describe(Arena *arena, const Tensor *tensor);

#endif
