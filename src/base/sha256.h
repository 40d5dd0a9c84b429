/* SHA-256 (FIPS 180-4), for names and checksums that outlive the process. */
#ifndef TAPER_BASE_SHA256_H
#define TAPER_BASE_SHA256_H

#include <stddef.h>
#include <stdint.h>

enum { SHA256_BLOCK_BYTES = 64, SHA256_HEX_DIGITS = 64 };

/* A copy carries on from the same point, so a shared prefix is hashed once. */
typedef struct {
    uint32_t state[8];
    uint64_t length;
    uint8_t block[SHA256_BLOCK_BYTES];
} Sha256;

typedef struct {
    char hex[SHA256_HEX_DIGITS + 1];
} Digest;

Sha256 sha256_start(void);
void sha256_add(Sha256 *hash, const void *bytes, size_t count);
/* With its terminator, so that consecutive strings cannot run together. */
void sha256_add_string(Sha256 *hash, const char *string);
Digest sha256_finish(Sha256 hash);

#endif
