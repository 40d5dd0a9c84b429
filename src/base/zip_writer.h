/* Writes zip archives with libzip. Equal members give equal bytes, and as in torch's own archives,
 * each member that is not deflated begins at a multiple of 64 bytes, so that it can be mapped. */
#ifndef TAPER_BASE_ZIP_WRITER_H
#define TAPER_BASE_ZIP_WRITER_H

#include "base/file.h"

/* Its contents are `head` and then a body. Either may be empty. */
typedef struct {
    const char *name;
    Bytes head;
    size_t body_bytes;
    /* Is called when the member's turn comes, and `scratch` is freed before the next one's. */
    const void *(*read_body)(Arena *scratch, const void *source);
    const void *source;
    bool is_deflated;
} ZipMember;

typedef LIST(ZipMember) ZipMembers;

/* Fills an empty draft, with the deflated members last. Returns the archive's size. */
int64_t draft_add_zip(Arena *arena, Draft *draft, ZipMembers members);

#endif
