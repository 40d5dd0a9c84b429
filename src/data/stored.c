#include "data/stored.h"

#include "base/error.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the host must be little-endian");

uint64_t stored_number(const void *at, int width_bytes, bool big_endian) {
    const uint8_t *bytes = at;
    uint64_t number = 0;
    for (int i = 0; i < width_bytes; i++)
        number = number << 8 | bytes[big_endian ? i : width_bytes - 1 - i];
    return number;
}

void stored_read(int file, int64_t offset, int64_t bytes, void *destination) {
    for (int64_t done = 0; done < bytes;) {
        ssize_t count =
            pread(file, (char *)destination + done, (size_t)(bytes - done), offset + done);
        if (!count)
            fail_with(ERROR_IO, "the file has been cut short");
        if (count < 0 && errno != EINTR)
            fail_with(ERROR_IO, "cannot read it: %s", strerror(errno));
        done += count > 0 ? count : 0;
    }
}

void stored_check_size(Arena *arena, const Tensor *tensor, uint64_t bytes) {
    int64_t needed = tensor_bytes(tensor);
    if ((uint64_t)needed != bytes)
        reject("it is %s: %s takes %" PRId64 " bytes, and there are %" PRIu64,
               bytes < (uint64_t)needed ? "cut short" : "damaged", tensor_describe(arena, tensor),
               needed, bytes);
}

void stored_attach(Arena *arena, Tensor *tensor, Bytes bytes, bool big_endian) {
    stored_check_size(arena, tensor, bytes.size);
    size_t width = (size_t)dtype_info[tensor->dtype].bytes;
    bool aligned = (uintptr_t)bytes.data % width == 0;
    uint8_t *data = aligned ? (void *)bytes.data : arena_copy(arena, bytes.data, bytes.size, 1);
    for (size_t at = 0; big_endian && at < bytes.size; at += width) {
        for (size_t low = at, high = at + width - 1; low < high; low++, high--) {
            uint8_t byte = data[low];
            data[low] = data[high];
            data[high] = byte;
        }
    }
    for (size_t at = 0; tensor->dtype == BOOL && at < bytes.size; at++)
        data[at] = data[at] != 0; /* kernels count on 0 and 1 */
    tensor->data = data;
}
