/* Signals that end a process, for commands that have something to keep before they do. */
#ifndef TAPER_CLI_STOP_H
#define TAPER_CLI_STOP_H

#include <stdbool.h>

/* From here on, the signals only make stop_is_requested true. */
void stop_defer(void);
bool stop_is_requested(void);

#endif
