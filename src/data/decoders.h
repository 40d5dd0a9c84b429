/* The parts of picture_decode. */
#ifndef TAPER_DATA_DECODERS_H
#define TAPER_DATA_DECODERS_H

#include "data/picture.h"

/* Each gives the pixels as stored. If there is EXIF data, *exif gets it from its TIFF header on. */
Picture decode_jpeg(Arena *arena, Bytes bytes, Bytes *exif);
Picture decode_png(Arena *arena, Bytes bytes, Bytes *exif);

/* Applies the orientation tag. Damaged EXIF data is ignored, as viewers do. */
Picture exif_turn_upright(Arena *arena, Picture picture, Bytes exif);

#endif
