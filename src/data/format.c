#include "data/format.h"

#include <stdbool.h>
#include <string.h>

static bool has_at(Bytes bytes, size_t offset, const char *magic) {
    size_t length = strlen(magic);
    return bytes.size >= offset + length && memcmp(bytes.data + offset, magic, length) == 0;
}

FileFormat format_of(Bytes bytes) {
    /* Safetensors has no magic: it opens with the length of a JSON object, which is below 2^32. */
    if (has_at(bytes, 8, "{") && memcmp(bytes.data + 4, "\0\0\0\0", 4) == 0)
        return FORMAT_SAFETENSORS;
    if (has_at(bytes, 0, "\x93NUMPY"))
        return FORMAT_NPY;
    if (has_at(bytes, 0, "PK\3\4") || has_at(bytes, 0, "PK\5\6"))
        return FORMAT_NPZ;
    if (has_at(bytes, 0, "\xff\xd8\xff"))
        return FORMAT_JPEG;
    return has_at(bytes, 0, "\x89PNG") ? FORMAT_PNG : FORMAT_UNKNOWN;
}
