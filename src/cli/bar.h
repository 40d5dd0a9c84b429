/* A progress bar on standard error. Anywhere but on a terminal, it is a line now and then. */
#ifndef TAPER_CLI_BAR_H
#define TAPER_CLI_BAR_H

#include "taper.h"

#include <stdbool.h>

/* Zero is one that has yet to start. */
typedef struct {
    char phase[64];
    bool on_terminal, visible;
    double started, drawn; /* times */
    int64_t first_done, first_samples;
} Bar;

/* Draws it if it is time to. Another phase starts it again. */
void bar_show(Bar *bar, const taper_event *progress);
/* Makes way for other text, until the next bar_show. */
void bar_erase(Bar *bar);

#endif
