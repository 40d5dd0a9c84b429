#include "data/decoders.h"

#include "base/error.h"
#include "base/integer.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <tiffio.h>

/* libtiff is opened for the first TIFF picture. Linked, it would bring the system's C++ library
 * into every process, ahead of the newer one that a GPU's driver or conda's PyTorch may need. */
#define LIBRARY "libtiff.so.6"

/* These came with that version. Older headers lack them, and must still build taper. */
// NOLINTBEGIN(readability-redundant-declaration)
typedef struct TIFFOpenOptions TIFFOpenOptions;
typedef int MessageHandler(TIFF *, void *, const char *, const char *, va_list);
TIFFOpenOptions *TIFFOpenOptionsAlloc(void);
void TIFFOpenOptionsFree(TIFFOpenOptions *);
void TIFFOpenOptionsSetErrorHandlerExtR(TIFFOpenOptions *, MessageHandler *, void *);
void TIFFOpenOptionsSetWarningHandlerExtR(TIFFOpenOptions *, MessageHandler *, void *);
TIFF *TIFFClientOpenExt(const char *, const char *, thandle_t, TIFFReadWriteProc, TIFFReadWriteProc,
                        TIFFSeekProc, TIFFCloseProc, TIFFSizeProc, TIFFMapFileProc,
                        TIFFUnmapFileProc, TIFFOpenOptions *);
// NOLINTEND(readability-redundant-declaration)

#define FUNCTIONS(X) \
    X(OpenOptionsAlloc) \
    X(OpenOptionsFree) \
    X(OpenOptionsSetErrorHandlerExtR) \
    X(OpenOptionsSetWarningHandlerExtR) \
    X(ClientOpenExt) \
    X(Close) \
    X(GetField) \
    X(GetFieldDefaulted) \
    X(SetField) \
    X(IsTiled) \
    X(TileSize64) \
    X(RGBAImageBegin) \
    X(RGBAImageGet) \
    X(RGBAImageEnd)

static struct {
#define X(name) __typeof__(TIFF##name) *name;
    FUNCTIONS(X)
#undef X
    bool is_open;
} libtiff;

static void open_library(void) {
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    libtiff.is_open = library;
#define X(name) libtiff.is_open = libtiff.is_open && (libtiff.name = dlsym(library, "TIFF" #name));
    FUNCTIONS(X)
#undef X
}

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
        libtiff.RGBAImageEnd(&decoder->image);
    if (decoder->tiff)
        libtiff.Close(decoder->tiff);
}

static _Noreturn void reject_picture(const char *cause) {
    reject("the TIFF picture cannot be read (%s)", cause[0] ? cause : "it is damaged");
}

static TIFF *open_tiff(Decoder *decoder) {
    TIFFOpenOptions *options = libtiff.OpenOptionsAlloc();
    if (!options)
        fail_with(ERROR_MEMORY, "out of memory");
    libtiff.OpenOptionsSetErrorHandlerExtR(options, on_message, decoder->message);
    libtiff.OpenOptionsSetWarningHandlerExtR(options, on_message, NULL);
    /* The function for writing is required, and never called. */
    decoder->tiff = libtiff.ClientOpenExt("TIFF", "rm", decoder, on_read, on_read, on_seek,
                                          on_close, on_size, NULL, NULL, options);
    libtiff.OpenOptionsFree(options);
    if (!decoder->tiff)
        reject_picture(decoder->message);
    return decoder->tiff;
}

/* libtiff multiplies colours by their alpha unless it is told that they already are. Returns
 * whether the file's really are. */
static bool keep_colours_as_stored(TIFF *tiff) {
    uint16_t count = 0, *kinds = NULL, associated = EXTRASAMPLE_ASSOCALPHA;
    libtiff.GetField(tiff, TIFFTAG_EXTRASAMPLES, &count, &kinds);
    if (count > 1)
        reject_picture("it has more channels than colours and alpha");
    bool are_multiplied = count && kinds[0] == associated;
    if (count)
        libtiff.SetField(tiff, TIFFTAG_EXTRASAMPLES, 1, &associated);
    return are_multiplied;
}

static void divide_by_alpha(uint8_t *rgba, int64_t count) {
    for (; count > 0; count--, rgba += 4)
        for (int c = 0; c < 3; c++)
            rgba[c] = rgba[3] ? (uint8_t)min_int(rgba[c] * UINT8_MAX / rgba[3], UINT8_MAX) : 0;
}

Decoded decode_tiff(Arena *arena, Bytes bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    if (!libtiff.is_open)
        unsupported("a TIFF picture needs " LIBRARY " (Debian's libtiff6), which cannot be loaded");
    Arena *scratch = arena_create(arena);
    Decoder *decoder = NEW(scratch, Decoder);
    decoder->bytes = bytes;
    arena_defer(scratch, release_decoder, decoder);
    TIFF *tiff = open_tiff(decoder);
    uint16_t format = 0;
    libtiff.GetFieldDefaulted(tiff, TIFFTAG_SAMPLEFORMAT, &format);
    if (format != SAMPLEFORMAT_UINT)
        reject_picture("its samples are signed or floats; scale them, and give them as arrays");
    bool are_multiplied = keep_colours_as_stored(tiff);
    TIFFRGBAImage *image = &decoder->image;
    decoder->has_begun = libtiff.RGBAImageBegin(image, tiff, true, decoder->message);
    if (!decoder->has_begun)
        reject_picture(decoder->message);
    if (libtiff.IsTiled(tiff)) /* libtiff takes a whole tile's memory, even for a small picture */
        picture_check_size(1, (int64_t)(libtiff.TileSize64(tiff) / 8) + 1);

    bool grey = image->photometric == PHOTOMETRIC_MINISBLACK ||
                image->photometric == PHOTOMETRIC_MINISWHITE;
    Picture picture = picture_create(arena, image->width, image->height, grey ? 1 : 3);
    uint32_t *rgba = NEW_ARRAY(scratch, uint32_t, picture.width * picture.height);
    image->req_orientation = image->orientation; /* libtiff would mirror, but never transpose */
    if (!libtiff.RGBAImageGet(image, rgba, image->width, image->height))
        reject_picture(decoder->message);
    if (are_multiplied)
        divide_by_alpha((uint8_t *)rgba, picture.width * picture.height);
    picture_fill(picture, (uint8_t *)rgba, 4);
    Decoded decoded = {picture, image->orientation, image->bitspersample > 8};
    arena_free(scratch);
    return decoded;
}
