#include "data/decoders.h"

#include "base/error.h"

#include <stdio.h> /* jpeglib.h needs it first */
#include <string.h>

#include <jerror.h>
#include <jpeglib.h>

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
} Decoder;

static _Noreturn void on_error(j_common_ptr jpeg) {
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    reject("the JPEG picture cannot be read (%s)", message);
}

/* libjpeg only warns of missing and corrupt data, and makes up pixels in its place. */
static void on_message(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    bool harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR ||
                    code == JWRN_ADOBE_XFORM || code == JWRN_NOT_SEQUENTIAL;
    if (level < 0 && !harmless)
        on_error(jpeg);
}

static void release_decoder(void *decoder) {
    jpeg_destroy_decompress(&((Decoder *)decoder)->jpeg);
}

static uint64_t find_orientation(jpeg_saved_marker_ptr marker) {
    for (; marker; marker = marker->next)
        if (marker->data_length >= sizeof EXIF_NAME &&
            memcmp(marker->data, EXIF_NAME, sizeof EXIF_NAME) == 0)
            return exif_orientation((Bytes){(char *)marker->data, marker->data_length});
    return 0;
}

/* Adobe, whom everyone follows, stores each ink inverted. */
static void inks_to_rgb(const uint8_t *inks, uint8_t *rgb, int64_t width) {
    for (int64_t x = 0; x < width; x++)
        for (int c = 0; c < 3; c++)
            rgb[3 * x + c] = (uint8_t)((inks[4 * x + c] * inks[4 * x + 3] + 127) / 255);
}

Decoded decode_jpeg(Arena *arena, Bytes bytes) {
    Arena *scratch = arena_create(arena);
    Decoder *decoder = NEW(scratch, Decoder);
    j_decompress_ptr jpeg = &decoder->jpeg;
    jpeg->err = jpeg_std_error(&decoder->errors);
    decoder->errors.error_exit = on_error;
    decoder->errors.emit_message = on_message;
    arena_defer(scratch, release_decoder, decoder);
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, (const unsigned char *)bytes.data, bytes.size);
    jpeg_save_markers(jpeg, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(jpeg, TRUE);
    uint64_t orientation = find_orientation(jpeg->marker_list);

    bool grey = jpeg->num_components == 1, inked = jpeg->num_components == 4;
    jpeg->out_color_space = grey ? JCS_GRAYSCALE : inked ? JCS_CMYK : JCS_RGB;
    Picture picture = picture_create(arena, jpeg->image_width, jpeg->image_height, grey ? 1 : 3);
    uint8_t *inks = NEW_ARRAY(scratch, uint8_t, inked ? 4 * picture.width : 0);
    jpeg_start_decompress(jpeg);
    for (int64_t y = 0; y < picture.height; y++) {
        uint8_t *row = picture.pixels + y * picture.width * picture.channels;
        ensure(jpeg_read_scanlines(jpeg, inked ? &inks : &row, 1) == 1);
        if (inked)
            inks_to_rgb(inks, row, picture.width);
    }
    jpeg_finish_decompress(jpeg);
    arena_free(scratch);
    return (Decoded){picture, orientation, false};
}
