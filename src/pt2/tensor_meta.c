#include "pt2/tensor_meta.h"

#include "base/integer.h"

#include <inttypes.h>

enum { COMPLEX32 = 9, COMPLEX64, COMPLEX128 };

static const struct {
    int code;
    DType dtype;
} known[] = {{1, U8},  {2, I8},  {3, I16}, {4, I32},   {5, I64},
             {6, F16}, {7, F32}, {8, F64}, {12, BOOL}, {13, BF16}};

static int find_code(int64_t code) {
    for (int i = 0; i < COUNT_OF(known); i++)
        if (known[i].code == code)
            return i;
    return -1;
}

bool dtype_code_is_known(int64_t code) {
    return find_code(code) >= 0;
}

DType dtype_of_code(int64_t code) {
    int found = find_code(code);
    if (found >= 0)
        return known[found].dtype;
    if (code == COMPLEX32)
        unsupported("complex32 is not supported");
    if (code == COMPLEX64 || code == COMPLEX128)
        unsupported("a complex dtype is not supported here");
    if (code >= 29 && code <= 33)
        unsupported("8-bit floats are not supported");
    if (code == 28 || code == 34 || code == 35)
        unsupported("unsigned integers wider than 8 bits are not supported");
    unsupported("dtype number %" PRId64 " is not supported", code);
}

int64_t dtype_code(DType dtype) {
    for (int i = 0; i < COUNT_OF(known); i++)
        if (known[i].dtype == dtype)
            return known[i].code;
    unreachable();
}

bool meta_is_complex(Json *meta) {
    Json *dtype = json_find(meta, "dtype");
    return dtype && (json_integer(dtype) == COMPLEX64 || json_integer(dtype) == COMPLEX128);
}

int64_t complex_dtype_code(DType parts) {
    return parts == F64 ? COMPLEX128 : COMPLEX64;
}

DType meta_dtype(Json *meta) {
    Json *layout = json_find(meta, "layout");
    if (layout && json_integer(layout) != LAYOUT_STRIDED)
        unsupported("sparse tensors are not supported");
    int64_t code = json_integer(json_field(meta, "dtype"));
    return code == COMPLEX64 ? F32 : code == COMPLEX128 ? F64 : dtype_of_code(code);
}

int64_t meta_hint(Json *size) {
    Json *expression = json_find(size, "as_expr");
    if (expression && !json_find(expression, "hint"))
        return UNKNOWN_SIZE;
    return json_integer(json_field(expression ? json_field(expression, "hint") : size, "as_int"));
}

Geometry meta_geometry(Json *meta) {
    Json *sizes = json_field(meta, "sizes"), *strides = json_field(meta, "strides");
    Json *offset = json_find(meta, "storage_offset");
    Geometry geometry = {.rank = json_count(sizes), .offset = offset ? meta_hint(offset) : 0};
    if (geometry.rank > MAX_RANK)
        unsupported("a tensor has more than %d dimensions", MAX_RANK);
    for (int i = 0; i < geometry.rank; i++) {
        geometry.sizes[i] = meta_hint(json_item(sizes, i));
        geometry.strides[i] = meta_hint(json_item(strides, i));
    }
    return geometry;
}

Geometry geometry_in_pairs(Geometry geometry) {
    if (geometry.rank == MAX_RANK)
        unsupported("a complex tensor has more than %d dimensions", MAX_RANK - 1);
    for (int i = 0; i < geometry.rank; i++)
        geometry.strides[i] = checked_mul(geometry.strides[i], 2);
    geometry.offset = checked_mul(geometry.offset, 2);
    geometry.sizes[geometry.rank] = 2;
    geometry.strides[geometry.rank++] = 1;
    return geometry;
}

/* Of two axes with one stride, the inner has only one element. */
static bool lies_outside(const Geometry *geometry, int a, int b) {
    if (geometry->strides[a] != geometry->strides[b])
        return geometry->strides[a] > geometry->strides[b];
    return geometry->sizes[a] != 1 && geometry->sizes[b] == 1;
}

void geometry_order(const Geometry *geometry, int *order) {
    for (int axis = 0; axis < geometry->rank; axis++) {
        int at = axis;
        for (; at > 0 && lies_outside(geometry, axis, order[at - 1]); at--)
            order[at] = order[at - 1];
        order[at] = axis;
    }
}
