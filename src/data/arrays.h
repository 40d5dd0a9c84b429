/* Files of tensors. A reader takes a whole file, and leaves naming it to the caller's blame. */
#ifndef TAPER_DATA_ARRAYS_H
#define TAPER_DATA_ARRAYS_H

#include "base/file.h"
#include "base/tensor.h"
#include "graph/model.h"

typedef struct {
    const char *name;
    Tensor tensor;
} NamedTensor;

/* In the file's order, with distinct names. */
typedef LIST(NamedTensor) TensorList;

/* A safetensors file's metadata. */
typedef struct {
    const char *key, *value;
} Property;
typedef LIST(Property) PropertyList;

/* These three change `bytes` in place, and their results may point into it. uint16 to uint64
 * become int64. */
Tensor npy_parse(Arena *arena, Bytes bytes);
TensorList safetensors_parse(Arena *arena, Bytes bytes);
TensorList safetensors_parse_all(Arena *arena, Bytes bytes, PropertyList *metadata);
/* The result is independent of `bytes`. */
TensorList npz_parse(Arena *arena, Bytes bytes);

/* NumPy has no bfloat16, so that becomes float32, which is exact. */
Tensor npy_storable(Arena *arena, const Tensor *tensor);
/* What comes before the data of such a tensor in a .npy file. */
Bytes npy_header(Arena *arena, const Tensor *tensor);
/* Each leaves `path` as it was or complete. */
void npy_write(Arena *arena, const char *path, Tensor tensor);
void npz_write(Arena *arena, const char *path, TensorList tensors);
void safetensors_write(Arena *arena, const char *path, TensorList tensors, PropertyList metadata);
/* The same for what the exported module's state_dict() holds, with the values of `weights`: one for
 * each of model->weights. */
void safetensors_write_state(Arena *arena, const char *path, const Model *model,
                             const Weight *const *weights);

#endif
