#include "data/format.h"

#include <string.h>
#include <strings.h>

static bool has_at(Bytes bytes, size_t offset, const char *magic) {
    size_t length = strlen(magic);
    return bytes.size >= offset + length && memcmp(bytes.data + offset, magic, length) == 0;
}

static bool has_one_of(Bytes bytes, size_t offset, const char *choices) {
    return bytes.size > offset && bytes.data[offset] && strchr(choices, bytes.data[offset]);
}

static FileFormat picture_format_of(Bytes bytes) {
    if (has_at(bytes, 0, "\xff\xd8\xff"))
        return FORMAT_JPEG;
    if (has_at(bytes, 0, "\x89PNG"))
        return FORMAT_PNG;
    if (has_at(bytes, 0, "RIFF") && has_at(bytes, 8, "WEBP"))
        return FORMAT_WEBP;
    if (has_at(bytes, 0, "GIF87a") || has_at(bytes, 0, "GIF89a"))
        return FORMAT_GIF;
    /* The others' marks are short enough to open a text, so the bytes after them count too. */
    if (bytes.size >= 4 &&
        ((has_at(bytes, 0, "II") && has_one_of(bytes, 2, "*+") && !bytes.data[3]) ||
         (has_at(bytes, 0, "MM") && !bytes.data[2] && has_one_of(bytes, 3, "*+"))))
        return FORMAT_TIFF;
    if (has_at(bytes, 0, "BM") && bytes.size >= 18 && memcmp(bytes.data + 15, "\0\0\0", 3) == 0)
        return FORMAT_BMP;
    if (has_at(bytes, 0, "P") && has_one_of(bytes, 1, "123456") &&
        has_one_of(bytes, 2, " \t\r\n") && has_one_of(bytes, 3, " \t\r\n#0123456789"))
        return FORMAT_NETPBM;
    return FORMAT_UNKNOWN;
}

FileFormat format_of(Bytes bytes) {
    /* Safetensors has no magic: it opens with the length of a JSON object, which is below 2^32. */
    if (has_at(bytes, 8, "{") && memcmp(bytes.data + 4, "\0\0\0\0", 4) == 0)
        return FORMAT_SAFETENSORS;
    if (has_at(bytes, 0, "\x93NUMPY"))
        return FORMAT_NPY;
    if (has_at(bytes, 0, "PK\3\4") || has_at(bytes, 0, "PK\5\6"))
        return FORMAT_NPZ;
    return picture_format_of(bytes);
}

bool format_is_picture(FileFormat format) {
    return format >= FORMAT_JPEG;
}

bool name_has_ending(const char *name, const char *endings) {
    const char *dot = strrchr(name, '.');
    for (const char *at = endings; dot && *at; at += strspn(at, " ")) {
        size_t length = strcspn(at, " ");
        if (strlen(dot + 1) == length && strncasecmp(dot + 1, at, length) == 0)
            return true;
        at += length;
    }
    return false;
}
