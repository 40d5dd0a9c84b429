#include "data/decoders.h"

#include "base/error.h"
#include "base/integer.h"

#include <stb_image.h>
#include <stdlib.h>
#include <string.h>

/* stb makes up zeros beyond a file's end, so it reads through this, which notices. */
typedef struct {
    Bytes unread;
    bool ran_out;
} Source;

static void on_skip(void *argument, int count) {
    Bytes *unread = &((Source *)argument)->unread;
    size_t size = (size_t)min_int(max_int(count, 0), (int64_t)unread->size);
    *unread = (Bytes){unread->data + size, unread->size - size};
}

static int on_read(void *argument, char *destination, int count) {
    Source *source = argument;
    count = (int)min_int(count, (int64_t)source->unread.size);
    source->ran_out |= !count;
    memcpy(destination, source->unread.data, (size_t)count);
    on_skip(source, count);
    return count;
}

static int has_ended(void *source) {
    return !((Source *)source)->unread.size;
}

static _Noreturn void reject_picture(const char *cause) {
    reject("the BMP picture cannot be read (%s)", cause);
}

Decoded decode_bmp(Arena *arena, Bytes bytes) {
    static const stbi_io_callbacks callbacks = {on_read, on_skip, has_ended};
    int width, height, channels;
    if (!stbi_info_from_callbacks(&callbacks, &(Source){bytes, false}, &width, &height, &channels))
        reject_picture("it is damaged or compressed; save it as PNG");
    int64_t rows = llabs(height); /* a negative height stores the top row first */
    picture_check_size(width, rows);
    if (width * rows / 8 > (int64_t)bytes.size)
        reject_picture("it is cut short");
    Picture picture = picture_create(arena, width, rows, 3);

    Arena *scratch = arena_create(arena);
    Source source = {bytes, false};
    uint8_t *pixels = stbi_load_from_callbacks(&callbacks, &source, &width, &height, &channels, 3);
    arena_defer(scratch, stbi_image_free, pixels);
    if (source.ran_out || !pixels)
        reject_picture(source.ran_out ? "it is cut short" : stbi_failure_reason());
    ensure(width == picture.width && height == picture.height);
    picture_fill(picture, pixels, 3);
    arena_free(scratch);
    return (Decoded){.picture = picture};
}
