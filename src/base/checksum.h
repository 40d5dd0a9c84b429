/* CRC-32, as zip archives have it: for telling that much data has changed by accident. */
#ifndef TAPER_BASE_CHECKSUM_H
#define TAPER_BASE_CHECKSUM_H

#include <stdint.h>
#include <zlib.h>

/* A checksum starts as 0. */
static inline uint32_t checksum_add(uint32_t checksum, const void *bytes, size_t count) {
    return count ? (uint32_t)crc32_z(checksum, bytes, count) : checksum;
}

#endif
