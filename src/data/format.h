/* Tells a file's format from its first bytes, since names mislead. */
#ifndef TAPER_DATA_FORMAT_H
#define TAPER_DATA_FORMAT_H

#include "base/file.h"

typedef enum {
    FORMAT_UNKNOWN,
    FORMAT_NPY,
    FORMAT_NPZ, /* or any other zip archive */
    FORMAT_SAFETENSORS,
    FORMAT_JPEG,
    FORMAT_PNG,
} FileFormat;

FileFormat format_of(Bytes bytes);

#endif
