/* A progress bar on standard error. Anywhere but on a terminal, it is a line now and then. */
#ifndef TAPER_CLI_BAR_H
#define TAPER_CLI_BAR_H

#include "cli/job.h"

typedef struct Bar {
    const Job *job;
    bool on_terminal, visible;
    double started, drawn; /* times */
    double first_share;
} Bar;

/* `share` of the work, from 0 to 1, was done before. The result is also job->bar. */
Bar *bar_start(Job *job, double share);
/* Draws it if it is time to. `samples` are those since the start. A NaN `loss` is left out. */
void bar_show(Bar *bar, double share, int64_t samples, double loss, const char *format, ...)
    PRINTF_LIKE(5, 6);
/* Makes way for other text, until the next bar_show. Takes NULL. */
void bar_erase(Bar *bar);

/* "1:05" or "2:01:05" */
const char *describe_duration(Arena *arena, double seconds);

#endif
