/* Tells a file's format from its first bytes, since names mislead. */
#ifndef TAPER_DATA_FORMAT_H
#define TAPER_DATA_FORMAT_H

#include "base/file.h"

typedef enum {
    FORMAT_UNKNOWN,
    FORMAT_NPY,
    FORMAT_NPZ, /* or any other zip archive */
    FORMAT_SAFETENSORS,
    FORMAT_JPEG, /* the first of the pictures, which come last */
    FORMAT_PNG,
    FORMAT_WEBP,
    FORMAT_TIFF,
    FORMAT_GIF,
    FORMAT_BMP,
    FORMAT_NETPBM,
} FileFormat;

#define PICTURE_FORMATS "JPEG, PNG, WebP, TIFF, GIF, BMP or Netpbm"

FileFormat format_of(Bytes bytes);
bool format_is_picture(FileFormat format);
/* Whether the name ends in a dot and one of `endings`, in any case. Spaces divide those. */
bool name_has_ending(const char *name, const char *endings);

#endif
