#include "data/picture.h"

#include "base/integer.h"
#include "data/decoders.h"
#include "data/format.h"

#include <inttypes.h>

enum { MAX_PIXELS = 1 << 28 }; /* above any camera's; a few damaged bytes can claim far more */

Picture picture_create(Arena *arena, int64_t width, int64_t height, int channels) {
    if (width < 1 || height < 1 || checked_mul(width, height) > MAX_PIXELS)
        reject("a picture of %" PRId64 "x%" PRId64 " is outside the limits of 1 to %d pixels",
               width, height, MAX_PIXELS);
    return (Picture){width, height, channels, NEW_ARRAY(arena, uint8_t, width * height * channels)};
}

Picture picture_decode(Arena *arena, Bytes bytes) {
    FileFormat format = format_of(bytes);
    if (format != FORMAT_JPEG && format != FORMAT_PNG)
        reject("it is not a JPEG or PNG picture");
    Bytes exif = {0};
    Picture stored = (format == FORMAT_JPEG ? decode_jpeg : decode_png)(arena, bytes, &exif);
    return exif_turn_upright(arena, stored, exif);
}

/* ITU-R 601 luma in 16-bit fixed point, which is how Pillow rounds it. */
static Picture to_grey(Arena *arena, Picture colour) {
    Picture grey = picture_create(arena, colour.width, colour.height, 1);
    const uint8_t *rgb = colour.pixels;
    for (int64_t i = 0; i < grey.width * grey.height; i++, rgb += 3)
        grey.pixels[i] = (uint8_t)((19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 32768) >> 16);
    return grey;
}

void picture_store(Arena *arena, Picture picture, const PictureLayout *layout, Tensor *batch,
                   int64_t index) {
    Arena *scratch = arena_create(arena);
    if (picture.channels > layout->channels)
        picture = to_grey(scratch, picture);
    picture = picture_fit(scratch, picture, layout->width, layout->height, layout->crop);
    int64_t area = layout->width * layout->height, start = index * area * layout->channels;
    ensure(index >= 0 && start + area * layout->channels <= tensor_count(batch));
    for (int c = 0; c < layout->channels; c++) {
        const uint8_t *samples = picture.pixels + (picture.channels == 1 ? 0 : c);
        float mean = (float)layout->mean[c], std = (float)layout->std[c];
        float values[UINT8_MAX + 1];
        for (int i = 0; i < COUNT_OF(values); i++)
            values[i] = is_float(batch->dtype) ? ((float)i / 255 - mean) / std : (float)i;
        for (int64_t i = 0; i < area; i++) {
            float value = values[samples[i * picture.channels]];
            int64_t at = start + (layout->channels_last ? i * layout->channels + c : c * area + i);
            if (batch->dtype == F32)
                ((float *)batch->data)[at] = value;
            else
                tensor_set(batch, at, value);
        }
    }
    arena_free(scratch);
}
