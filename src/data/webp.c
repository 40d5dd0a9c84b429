#include "data/decoders.h"

#include "base/error.h"

#include <webp/demux.h>

static void release_decoder(void *decoder) {
    WebPAnimDecoderDelete(decoder);
}

static _Noreturn void reject_damage(void) {
    reject("the WebP picture cannot be read (it is damaged or cut short)");
}

/* The decoder of animations takes still pictures too. */
Decoded decode_webp(Arena *arena, Bytes bytes) {
    WebPData data = {(const uint8_t *)bytes.data, bytes.size};
    int width, height;
    if (!WebPGetInfo(data.bytes, data.size, &width, &height))
        reject_damage();
    Decoded decoded = {.picture = picture_create(arena, width, height, 3)};
    Arena *scratch = arena_create(arena);
    WebPAnimDecoder *decoder = WebPAnimDecoderNew(&data, NULL);
    arena_defer(scratch, release_decoder, decoder);
    WebPAnimInfo canvas;
    uint8_t *rgba;
    int ends_ms;
    if (!decoder || !WebPAnimDecoderGetInfo(decoder, &canvas) ||
        canvas.canvas_width != (uint32_t)width || canvas.canvas_height != (uint32_t)height ||
        !WebPAnimDecoderGetNext(decoder, &rgba, &ends_ms))
        reject_damage();
    picture_fill(decoded.picture, rgba, 4);
    WebPChunkIterator exif;
    if (WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder), "EXIF", 1, &exif)) {
        decoded.orientation = exif_orientation((Bytes){(char *)exif.chunk.bytes, exif.chunk.size});
        WebPDemuxReleaseChunkIterator(&exif);
    }
    arena_free(scratch);
    return decoded;
}
