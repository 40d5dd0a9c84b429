#include "data/decoders.h"

#include "base/error.h"

#include <png.h>
#include <string.h>

typedef struct {
    png_structp png;
    png_infop info;
    Bytes unread;
} Decoder;

static _Noreturn void on_error(png_structp png, const char *message) {
    (void)png;
    reject("the PNG picture cannot be read (%s)", message);
}

/* libpng's warnings concern colour profiles and the like, never pixels. */
static void on_warning(png_structp png, const char *message) {
    (void)png;
    (void)message;
}

static void on_read(png_structp png, png_bytep destination, size_t count) {
    Bytes *unread = png_get_io_ptr(png);
    if (count > unread->size)
        on_error(png, "it is cut short");
    memcpy(destination, unread->data, count);
    *unread = (Bytes){unread->data + count, unread->size - count};
}

static void release_decoder(void *resource) {
    Decoder *decoder = resource;
    png_destroy_read_struct(&decoder->png, &decoder->info, NULL);
}

Decoded decode_png(Arena *arena, Bytes bytes) {
    Arena *scratch = arena_create(arena);
    Decoder *decoder = NEW(scratch, Decoder);
    arena_defer(scratch, release_decoder, decoder);
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, NULL, on_error, on_warning);
    decoder->png = png;
    png_infop info = png_create_info_struct(png);
    decoder->info = info;
    if (!info)
        fail_with(ERROR_MEMORY, "out of memory");
    decoder->unread = bytes;
    png_set_read_fn(png, &decoder->unread, on_read);
    png_read_info(png, info);

    bool coloured = png_get_color_type(png, info) & PNG_COLOR_MASK_COLOR;
    Picture picture = picture_create(arena, png_get_image_width(png, info),
                                     png_get_image_height(png, info), coloured ? 3 : 1);
    Decoded decoded = {picture, .is_deep = png_get_bit_depth(png, info) > 8};
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_strip_alpha(png);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    int64_t row_bytes = picture.width * picture.channels;
    ensure(png_get_rowbytes(png, info) == (size_t)row_bytes);
    for (int pass = 0; pass < passes; pass++)
        for (int64_t y = 0; y < picture.height; y++)
            png_read_row(png, picture.pixels + y * row_bytes, NULL);
    png_read_end(png, info);

    png_uint_32 exif_bytes;
    png_bytep exif_data;
    if (png_get_eXIf_1(png, info, &exif_bytes, &exif_data))
        decoded.orientation = exif_orientation((Bytes){(char *)exif_data, exif_bytes});
    arena_free(scratch);
    return decoded;
}
