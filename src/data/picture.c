#include "data/picture.h"

#include "base/integer.h"
#include "data/decoders.h"
#include "data/format.h"

#include <inttypes.h>

enum { MAX_PIXELS = 1 << 28 }; /* above any camera's; a few damaged bytes can claim far more */

/* Of 16-bit samples that use at most 12 bits, 8 would keep no more levels than this. */
enum { FEW_LEVELS = 16 };

void picture_check_size(int64_t width, int64_t height) {
    if (width < 1 || height < 1 || checked_mul(width, height) > MAX_PIXELS)
        reject("a picture of %" PRId64 "x%" PRId64 " is outside the limits of 1 to %d pixels",
               width, height, MAX_PIXELS);
}

Picture picture_create(Arena *arena, int64_t width, int64_t height, int channels) {
    picture_check_size(width, height);
    return (Picture){width, height, channels, NEW_ARRAY(arena, uint8_t, width * height * channels)};
}

void picture_fill(Picture picture, const uint8_t *pixels, int stride) {
    uint8_t *to = picture.pixels;
    for (int64_t i = 0; i < picture.width * picture.height; i++, pixels += stride)
        for (int c = 0; c < picture.channels; c++)
            *to++ = pixels[c];
}

/* Sensors store their counts so. Scaled, they are all but black, and Pillow would clip them. */
static void require_full_range(Picture grey) {
    for (int64_t i = 0; i < grey.width * grey.height; i++)
        if (grey.pixels[i] >= FEW_LEVELS)
            return;
    reject("it is a 16-bit grey picture that uses at most 12 bits, and nothing says which value is "
           "white; scale it to 8 bits, or give it as an array");
}

Picture picture_decode(Arena *arena, Bytes bytes) {
    static Decoded (*const decoders[])(Arena *, Bytes) = {
        [FORMAT_JPEG] = decode_jpeg,    [FORMAT_PNG] = decode_png, [FORMAT_WEBP] = decode_webp,
        [FORMAT_TIFF] = decode_tiff,    [FORMAT_GIF] = decode_gif, [FORMAT_BMP] = decode_bmp,
        [FORMAT_NETPBM] = decode_netpbm};
    FileFormat format = format_of(bytes);
    if (!format_is_picture(format))
        reject("it is not a " PICTURE_FORMATS " picture");
    Decoded decoded = decoders[format](arena, bytes);
    if (decoded.is_deep && decoded.picture.channels == 1)
        require_full_range(decoded.picture);
    return exif_turn_upright(arena, decoded.picture, decoded.orientation);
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
