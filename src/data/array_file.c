#include "data/array_file.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "base/text.h"
#include "data/format.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OPENING_BYTES = 16 };

static void close_file(void *file) {
    close(((ArrayFile *)file)->descriptor);
}

ArrayFile *array_file_open(Arena *arena, const char *path) {
    ArrayFile *file = NEW(arena, ArrayFile);
    file->arena = arena;
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not wait */
    if (file->descriptor < 0)
        fail_with(ERROR_IO, "cannot open it: %s", strerror(errno));
    arena_defer(arena, close_file, file);
    struct stat status;
    if (fstat(file->descriptor, &status) != 0 || !S_ISREG(status.st_mode))
        reject("it must be a regular file, since samples are read in any order");
    file->bytes = status.st_size;
    char opening[OPENING_BYTES + 1] = "";
    Bytes bytes = {opening, (size_t)min_int(status.st_size, OPENING_BYTES)};
    stored_read(file->descriptor, 0, (int64_t)bytes.size, opening);
    FileFormat format = format_of(bytes);
    if (format == FORMAT_NPZ)
        npz_list(file);
    else if (format == FORMAT_SAFETENSORS)
        safetensors_list(file);
    else if (format == FORMAT_NPY)
        reject(
            "it is a single array; save the samples and labels with numpy.savez(path, x=x, y=y)");
    else
        reject("it is %s", bytes.size ? "not a .npz or .safetensors file, nor a folder" : "empty");
    return file;
}

ArrayFile *array_file_of(Arena *arena, StoredArrays arrays) {
    ArrayFile *file = NEW(arena, ArrayFile);
    *file = (ArrayFile){.arena = arena, .descriptor = -1};
    FOR_EACH (array, arrays) {
        FOR_EACH (earlier, file->arrays)
            if (string_equal(earlier->name, array->name))
                reject("two of its arrays are named '%.300s'", array->name);
        PUSH(arena, file->arrays, *array);
    }
    return file;
}

static uint32_t checksum_in_file(const ArrayFile *file, const StoredArray *array) {
    if (file->descriptor < 0)
        return checksum_add(0, array->tensor.data, (size_t)tensor_bytes(&array->tensor));
    Arena *scratch = arena_create(file->arena);
    char *chunk = NEW_ARRAY(scratch, char, STREAM_CHUNK_BYTES);
    uint32_t checksum = 0;
    for (int64_t done = 0, bytes = tensor_bytes(&array->tensor); done < bytes;) {
        int64_t count = min_int(bytes - done, STREAM_CHUNK_BYTES);
        stored_read(file->descriptor, array->offset + done, count, chunk);
        checksum = checksum_add(checksum, chunk, (size_t)count);
        done += count;
    }
    arena_free(scratch);
    return checksum;
}

const StoredArray *array_file_take(ArrayFile *file, const char *name) {
    FOR_EACH (array, file->arrays) {
        if (!string_equal(array->name, name))
            continue;
        if (array->is_taken || file->is_passing)
            return array;
        Blame blame;
        blame_push(&blame, "array", name);
        if (file->zip)
            npz_locate(file, (int)(array - file->arrays.items));
        else
            array->checksum = array->entry_checksum = checksum_in_file(file, array);
        array->is_taken = true;
        array->file = file->descriptor;
        blame_pop(&blame);
        return array;
    }
    return NULL;
}

static void convert(const StoredArray *array, const void *source, int64_t count, DType dtype,
                    void *destination) {
    DType stored = array->tensor.dtype;
    int bits = 8 * dtype_info[stored].bytes;
    for (int64_t i = 0; i < count; i++) {
        Scalar value;
        if (stored == BOOL)
            value.integer = ((const uint8_t *)source)[i] != 0;
        else
            value = scalar_load(stored, source, i);
        if (array->is_unsigned && value.integer < 0 && bits == 64)
            reject("it holds %" PRIu64 ", which int64 cannot", (uint64_t)value.integer);
        if (array->is_unsigned && value.integer < 0)
            value.integer += (int64_t)1 << bits;
        Scalar converted = scalar_convert(value, is_float(stored) ? stored : I64, dtype);
        if (!is_float(stored) && !is_float(dtype) && converted.integer != value.integer)
            reject("it holds %" PRId64 ", which %s cannot", value.integer, dtype_info[dtype].name);
        scalar_store(dtype, destination, i, converted);
        if (is_float(stored) && is_float(dtype) && isfinite(value.real) &&
            isinf(scalar_load(dtype, destination, i).real))
            reject("it holds %g, which %s cannot", value.real, dtype_info[dtype].name);
    }
}

void array_read(Arena *arena, const StoredArray *array, int64_t first, int64_t count, DType dtype,
                void *destination) {
    int64_t width = dtype_info[array->tensor.dtype].bytes;
    bool plain = dtype == array->tensor.dtype && !array->is_unsigned && dtype != BOOL;
    Arena *scratch = plain ? NULL : arena_create(arena);
    void *bytes = plain ? destination : arena_alloc(scratch, (size_t)count, (size_t)width);
    Blame blame;
    blame_push(&blame, "array", array->name);
    if (array->tensor.data)
        memcpy(bytes, (const char *)array->tensor.data + first * width, (size_t)(count * width));
    else
        stored_read(array->file, array->offset + first * width, count * width, bytes);
    if (!plain)
        convert(array, bytes, count, dtype, destination);
    blame_pop(&blame);
    arena_free(scratch);
}

Tensor array_as(Arena *arena, const StoredArray *array, DType dtype) {
    Tensor tensor = tensor_create(arena, dtype, array->tensor.rank, array->tensor.shape);
    array_read(arena, array, 0, tensor_count(&tensor), dtype, tensor.data);
    return tensor;
}

const char *array_describe(Arena *arena, const StoredArray *array) {
    return string_format(arena, "%s%s", array->is_unsigned ? "u" : "",
                         tensor_describe(arena, &array->tensor));
}
