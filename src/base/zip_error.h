/* libzip often reports a want of memory as damage, and the two must not be confused. Clear errno
 * before the call whose failure is asked about. */
#ifndef TAPER_BASE_ZIP_ERROR_H
#define TAPER_BASE_ZIP_ERROR_H

#include "base/error.h"

#include <errno.h>
#include <stdio.h>
#include <zip.h>

/* A copy, which outlives libzip's objects and locks. */
typedef struct {
    bool lacks_memory;
    char text[200];
} ZipCause;

static inline ZipCause zip_cause(zip_error_t *error) {
    ZipCause cause = {.lacks_memory =
                          errno == ENOMEM || zip_error_code_zip(error) == ZIP_ER_MEMORY};
    snprintf(cause.text, sizeof cause.text, "%s", zip_error_strerror(error));
    return cause;
}

/* Fails if that was for want of memory. */
static inline const char *zip_cause_text(const ZipCause *cause) {
    if (cause->lacks_memory)
        fail_with(ERROR_MEMORY, "out of memory");
    return cause->text;
}

#endif
