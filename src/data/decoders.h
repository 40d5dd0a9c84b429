/* The parts of picture_decode. */
#ifndef TAPER_DATA_DECODERS_H
#define TAPER_DATA_DECODERS_H

#include "data/picture.h"

/* A file's first picture, as it is stored. */
typedef struct {
    Picture picture;
    uint64_t orientation; /* as in EXIF; any other number leaves the picture as it is */
    bool is_deep;         /* its samples had 16 bits, and are scaled to 8 */
} Decoded;

Decoded decode_jpeg(Arena *arena, Bytes bytes);
Decoded decode_png(Arena *arena, Bytes bytes);
Decoded decode_webp(Arena *arena, Bytes bytes);
Decoded decode_tiff(Arena *arena, Bytes bytes);
Decoded decode_gif(Arena *arena, Bytes bytes);
Decoded decode_bmp(Arena *arena, Bytes bytes);
Decoded decode_netpbm(Arena *arena, Bytes bytes);

/* Rejects a size that no real picture has. */
void picture_check_size(int64_t width, int64_t height);
/* Copies the first `picture.channels` bytes of each pixel, of which there are `stride`. */
void picture_fill(Picture picture, const uint8_t *pixels, int stride);

#define EXIF_NAME "Exif\0"
/* `exif` may begin with its name or its TIFF header. Damaged data is ignored, as viewers do. */
uint64_t exif_orientation(Bytes exif);
Picture exif_turn_upright(Arena *arena, Picture picture, uint64_t orientation);

#endif
