/* Time for measuring with. */
#ifndef TAPER_BASE_CLOCK_H
#define TAPER_BASE_CLOCK_H

#include <time.h>

/* Since some moment in the past; it never steps. */
static inline double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif
