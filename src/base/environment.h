#ifndef TAPER_BASE_ENVIRONMENT_H
#define TAPER_BASE_ENVIRONMENT_H

#include <stdlib.h>

/* The variable's value; NULL if it is unset or empty, or if the process is set-user-ID. */
static inline const char *environment_value(const char *name) {
    const char *value = secure_getenv(name);
    return value && value[0] ? value : NULL;
}

#endif
