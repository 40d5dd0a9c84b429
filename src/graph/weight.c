#include "graph/weight.h"

#include "base/integer.h"
#include "base/text.h"

#include <inttypes.h>
#include <string.h>

void weight_check(const Weight *weight) {
    Blame blame;
    blame_push(&blame, "weight", weight->name);
    int64_t last = weight->offset, count = 1;
    bool negative = weight->offset < 0;
    for (int i = 0; i < weight->rank; i++)
        negative |= weight->shape[i] < 0 || weight->strides[i] < 0;
    if (negative)
        reject("it has a negative extent, stride or offset");
    for (int i = 0; i < weight->rank; i++) {
        count = checked_mul(count, weight->shape[i]);
        last = checked_add(last, checked_mul(weight->shape[i] - 1, weight->strides[i]));
    }
    int64_t needed = checked_mul(checked_add(last, 1), dtype_info[weight->dtype].bytes);
    if (count && needed > weight->storage->bytes)
        reject("it needs %" PRId64 " bytes, and its storage has %" PRId64, needed,
               weight->storage->bytes);
    blame_pop(&blame);
}

int64_t weight_end(const Weight *weight) {
    int64_t last = weight->offset;
    for (int i = 0; i < weight->rank; i++) {
        if (!weight->shape[i])
            return 0;
        last += (weight->shape[i] - 1) * weight->strides[i];
    }
    return (last + 1) * dtype_info[weight->dtype].bytes;
}

bool weights_overlap(const Weight *a, const Weight *b) {
    return a->storage == b->storage && a->offset * dtype_info[a->dtype].bytes < weight_end(b) &&
           b->offset * dtype_info[b->dtype].bytes < weight_end(a);
}

static void read_memory(const Storage *storage, void *destination) {
    memcpy(destination, storage->source, (size_t)storage->bytes);
}

Weight *weight_of_tensor(Arena *arena, const char *name, const Tensor *tensor) {
    Storage *storage = NEW(arena, Storage);
    *storage = (Storage){tensor_bytes(tensor), read_memory, .source = tensor->data};
    Weight *weight = NEW(arena, Weight);
    *weight = (Weight){.name = string_copy(arena, name),
                       .dtype = tensor->dtype,
                       .rank = tensor->rank,
                       .storage = storage};
    int64_t stride = 1;
    for (int i = tensor->rank - 1; i >= 0; i--) {
        weight->shape[i] = tensor->shape[i];
        weight->strides[i] = stride;
        stride = checked_mul(stride, tensor->shape[i]);
    }
    return weight;
}

/* The axes from the one returned on lie in row-major order with no gaps. */
static int first_dense_axis(const Weight *weight, int64_t *run) {
    int axis = weight->rank;
    for (*run = 1; axis > 0; *run *= weight->shape[--axis])
        if (weight->shape[axis - 1] != 1 && weight->strides[axis - 1] != *run)
            break;
    return axis;
}

/* The bytes from the weight's first to its last. */
static const char *read_span(Arena *arena, const Weight *weight) {
    const Storage *storage = weight->storage;
    int64_t first = weight->offset * dtype_info[weight->dtype].bytes;
    int64_t bytes = storage->read_part ? weight_end(weight) - first : storage->bytes;
    char *span = arena_alloc(arena, (size_t)bytes, 1);
    if (storage->read_part) {
        storage->read_part(storage, first, bytes, span);
        return span;
    }
    storage->read(storage, span);
    return span + first;
}

void weight_read_into(Arena *arena, const Weight *weight, void *destination) {
    int64_t width = dtype_info[weight->dtype].bytes, count = 1, run;
    for (int axis = 0; axis < weight->rank; axis++)
        count = checked_mul(count, weight->shape[axis]);
    if (!count)
        return;
    int outer_axes = first_dense_axis(weight, &run);
    if (!outer_axes && weight->storage->bytes == count * width) {
        weight->storage->read(weight->storage, destination);
        return;
    }
    Arena *scratch = arena_create(arena);
    const char *stored = read_span(scratch, weight);
    int64_t index[MAX_RANK] = {0}, at = 0;
    for (int64_t i = 0; i < count; i += run) {
        memcpy((char *)destination + i * width, stored + at * width, (size_t)(run * width));
        for (int axis = outer_axes - 1; axis >= 0; axis--) {
            if (++index[axis] < weight->shape[axis]) {
                at += weight->strides[axis];
                break;
            }
            at -= (weight->shape[axis] - 1) * weight->strides[axis];
            index[axis] = 0;
        }
    }
    arena_free(scratch);
}

Tensor weight_read(Arena *arena, const Weight *weight) {
    Tensor tensor = tensor_create(arena, weight->dtype, weight->rank, weight->shape);
    weight_read_into(arena, weight, tensor.data);
    return tensor;
}

typedef struct {
    Arena *arena;
    Weight values;
} Dense;

static void read_dense(const Storage *storage, void *destination) {
    const Dense *dense = storage->source;
    weight_read_into(dense->arena, &dense->values, destination);
}

Weight *weight_made_dense(Arena *arena, const Weight *weight) {
    Weight *result = arena_copy(arena, weight, 1, sizeof *weight);
    int64_t count = 1;
    for (int axis = weight->rank - 1; axis >= 0; axis--) {
        result->strides[axis] = count;
        count = checked_mul(count, weight->shape[axis]);
    }
    Dense *dense = arena_copy(arena, &(Dense){arena, *weight}, 1, sizeof *dense);
    Storage storage = {count * dtype_info[weight->dtype].bytes, read_dense, .source = dense};
    result->storage = arena_copy(arena, &storage, 1, sizeof storage);
    result->offset = 0;
    return result;
}
