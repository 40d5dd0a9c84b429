/* SHA-256 from libmd, for names and checksums that outlive the process. */
#ifndef TAPER_BASE_SHA256_H
#define TAPER_BASE_SHA256_H

#include <sha2.h>
#include <string.h>

enum { SHA256_HEX_DIGITS = 2 * SHA256_DIGEST_LENGTH };

/* A copy carries on from the same point, so a shared prefix is hashed once. */
typedef SHA2_CTX Sha256;

typedef struct {
    char hex[SHA256_HEX_DIGITS + 1];
} Digest;

static inline Sha256 sha256_start(void) {
    Sha256 hash;
    SHA256Init(&hash);
    return hash;
}

static inline void sha256_add(Sha256 *hash, const void *bytes, size_t count) {
    SHA256Update(hash, bytes, count);
}

/* With its terminator, so that consecutive strings cannot run together. */
static inline void sha256_add_string(Sha256 *hash, const char *string) {
    sha256_add(hash, string, strlen(string) + 1);
}

static inline Digest sha256_finish(Sha256 hash) {
    Digest digest;
    SHA256End(&hash, digest.hex);
    return digest;
}

#endif
