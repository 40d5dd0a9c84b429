/* Cameras store the sensor's rows, and a tag that says which way is up. */
#include "data/decoders.h"

#include "data/stored.h"

#include <string.h>

enum { HEADER_BYTES = 8, ENTRY_BYTES = 12, ORIENTATION_TAG = 0x112, TYPE_LONG = 4, UPRIGHT = 1 };

/* By orientation: how to find an upright pixel among the stored ones. */
static const struct {
    bool transposed, from_right, from_bottom;
} turns[] = {
    [2] = {false, true, false}, [3] = {false, true, true}, [4] = {false, false, true},
    [5] = {true, false, false}, [6] = {true, false, true}, [7] = {true, true, true},
    [8] = {true, true, false},
};

uint64_t exif_orientation(Bytes exif) {
    if (exif.size >= sizeof EXIF_NAME && memcmp(exif.data, EXIF_NAME, sizeof EXIF_NAME) == 0)
        exif = (Bytes){exif.data + sizeof EXIF_NAME, exif.size - sizeof EXIF_NAME};
    if (exif.size < HEADER_BYTES)
        return UPRIGHT;
    bool big_endian = exif.data[0] == 'M';
    uint64_t at = stored_number(exif.data + 4, 4, big_endian);
    if (at + 2 > exif.size)
        return UPRIGHT;
    uint64_t count = stored_number(exif.data + at, 2, big_endian);
    for (at += 2; count > 0 && at + ENTRY_BYTES <= exif.size; count--, at += ENTRY_BYTES) {
        const char *entry = exif.data + at; /* tag, type, count, value */
        bool is_long = stored_number(entry + 2, 2, big_endian) == TYPE_LONG;
        if (stored_number(entry, 2, big_endian) == ORIENTATION_TAG)
            return stored_number(entry + 8, is_long ? 4 : 2, big_endian);
    }
    return UPRIGHT;
}

Picture exif_turn_upright(Arena *arena, Picture picture, uint64_t orientation) {
    if (orientation <= UPRIGHT || orientation >= COUNT_OF(turns))
        return picture;
    bool transposed = turns[orientation].transposed;
    Picture upright = picture_create(arena, transposed ? picture.height : picture.width,
                                     transposed ? picture.width : picture.height, picture.channels);
    uint8_t *to = upright.pixels;
    for (int64_t y = 0; y < upright.height; y++) {
        for (int64_t x = 0; x < upright.width; x++, to += picture.channels) {
            int64_t column = transposed ? y : x, row = transposed ? x : y;
            if (turns[orientation].from_right)
                column = picture.width - 1 - column;
            if (turns[orientation].from_bottom)
                row = picture.height - 1 - row;
            memcpy(to, picture.pixels + (row * picture.width + column) * picture.channels,
                   (size_t)picture.channels);
        }
    }
    return upright;
}
