#ifndef TAPER_BASE_BYTES_H
#define TAPER_BASE_BYTES_H

#include <stddef.h>

typedef struct {
    char *data;
    size_t size;
} Bytes;

#endif
