/* CRC-32, as zip archives have it: for telling that much data has changed by accident. */
#ifndef TAPER_BASE_CHECKSUM_H
#define TAPER_BASE_CHECKSUM_H

#include <stdint.h>
#include <zlib.h>

/* A checksum starts as 0. */
static inline uint32_t checksum_add(uint32_t checksum, const void *bytes, size_t count) {
    return count ? (uint32_t)crc32_z(checksum, bytes, count) : checksum;
}

/* That of the last `count` bytes, from those of the whole and of what comes before. */
static inline uint32_t checksum_of_rest(uint32_t whole, uint32_t before, size_t count) {
    return whole ^ (uint32_t)crc32_combine(before, 0, (z_off_t)count);
}

#endif
