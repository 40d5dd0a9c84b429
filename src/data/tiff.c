#include "data/decoders.h"

#include "base/error.h"
#include "base/integer.h"

#include <stdio.h>
#include <string.h>
#include <tiffio.h>

enum { MESSAGE_BYTES = 1024 }; /* what libtiff's own messages take */

/* libtiff's callbacks must return, so an error waits here. */
typedef struct {
    Bytes bytes;
    uint64_t at;
    TIFF *tiff;
    TIFFRGBAImage image;
    bool has_begun;
    char message[MESSAGE_BYTES];
} Decoder;

static tmsize_t on_read(thandle_t handle, void *destination, tmsize_t count) {
    Decoder *decoder = handle;
    if (decoder->at >= decoder->bytes.size)
        return 0;
    count = min_int(count, (int64_t)(decoder->bytes.size - decoder->at));
    memcpy(destination, decoder->bytes.data + decoder->at, (size_t)count);
    decoder->at += (uint64_t)count;
    return count;
}

static toff_t on_size(thandle_t handle) {
    return ((Decoder *)handle)->bytes.size;
}

static toff_t on_seek(thandle_t handle, toff_t offset, int whence) {
    Decoder *decoder = handle;
    toff_t origin = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? decoder->at : on_size(handle);
    return decoder->at = origin + offset;
}

static int on_close(thandle_t handle) {
    (void)handle;
    return 0;
}

/* Keeps the latest message in `kept`, unless that is NULL. */
PRINTF_LIKE(4, 0)
static int on_message(TIFF *tiff, void *kept, const char *module, const char *format,
                      va_list arguments) {
    (void)tiff;
    (void)module;
    if (kept)
        vsnprintf(kept, MESSAGE_BYTES, format, arguments);
    return 1; /* so that nothing is printed */
}

static void release_decoder(void *resource) {
    Decoder *decoder = resource;
    if (decoder->has_begun)
        TIFFRGBAImageEnd(&decoder->image);
    if (decoder->tiff)
        TIFFClose(decoder->tiff);
}

static _Noreturn void reject_picture(const char *cause) {
    reject("the TIFF picture cannot be read (%s)", cause[0] ? cause : "it is damaged");
}

static TIFF *open_tiff(Decoder *decoder) {
    TIFFOpenOptions *options = TIFFOpenOptionsAlloc();
    if (!options)
        fail_with(ERROR_MEMORY, "out of memory");
    TIFFOpenOptionsSetErrorHandlerExtR(options, on_message, decoder->message);
    TIFFOpenOptionsSetWarningHandlerExtR(options, on_message, NULL);
    /* The function for writing is required, and never called. */
    decoder->tiff = TIFFClientOpenExt("TIFF", "rm", decoder, on_read, on_read, on_seek, on_close,
                                      on_size, NULL, NULL, options);
    TIFFOpenOptionsFree(options);
    if (!decoder->tiff)
        reject_picture(decoder->message);
    return decoder->tiff;
}

/* libtiff multiplies colours by their alpha unless it is told that they already are. Returns
 * whether the file's really are. */
static bool keep_colours_as_stored(TIFF *tiff) {
    uint16_t count = 0, *kinds = NULL, associated = EXTRASAMPLE_ASSOCALPHA;
    TIFFGetField(tiff, TIFFTAG_EXTRASAMPLES, &count, &kinds);
    if (count > 1)
        reject_picture("it has more channels than colours and alpha");
    bool are_multiplied = count && kinds[0] == associated;
    if (count)
        TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, 1, &associated);
    return are_multiplied;
}

static void divide_by_alpha(uint8_t *rgba, int64_t count) {
    for (; count > 0; count--, rgba += 4)
        for (int c = 0; c < 3; c++)
            rgba[c] = rgba[3] ? (uint8_t)min_int(rgba[c] * UINT8_MAX / rgba[3], UINT8_MAX) : 0;
}

Decoded decode_tiff(Arena *arena, Bytes bytes) {
    Arena *scratch = arena_create(arena);
    Decoder *decoder = NEW(scratch, Decoder);
    decoder->bytes = bytes;
    arena_defer(scratch, release_decoder, decoder);
    TIFF *tiff = open_tiff(decoder);
    uint16_t format = 0;
    TIFFGetFieldDefaulted(tiff, TIFFTAG_SAMPLEFORMAT, &format);
    if (format != SAMPLEFORMAT_UINT)
        reject_picture("its samples are signed or floats; scale them, and give them as arrays");
    bool are_multiplied = keep_colours_as_stored(tiff);
    TIFFRGBAImage *image = &decoder->image;
    decoder->has_begun = TIFFRGBAImageBegin(image, tiff, true, decoder->message);
    if (!decoder->has_begun)
        reject_picture(decoder->message);
    if (TIFFIsTiled(tiff)) /* libtiff takes a whole tile's memory, even for a small picture */
        picture_check_size(1, (int64_t)(TIFFTileSize64(tiff) / 8) + 1);

    bool grey = image->photometric == PHOTOMETRIC_MINISBLACK ||
                image->photometric == PHOTOMETRIC_MINISWHITE;
    Picture picture = picture_create(arena, image->width, image->height, grey ? 1 : 3);
    uint32_t *rgba = NEW_ARRAY(scratch, uint32_t, picture.width * picture.height);
    image->req_orientation = image->orientation; /* libtiff would mirror, but never transpose */
    if (!TIFFRGBAImageGet(image, rgba, image->width, image->height))
        reject_picture(decoder->message);
    if (are_multiplied)
        divide_by_alpha((uint8_t *)rgba, picture.width * picture.height);
    picture_fill(picture, (uint8_t *)rgba, 4);
    Decoded decoded = {picture, image->orientation, image->bitspersample > 8};
    arena_free(scratch);
    return decoded;
}
