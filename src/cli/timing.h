/* What the commands that measure share. */
#ifndef TAPER_CLI_TIMING_H
#define TAPER_CLI_TIMING_H

#include "cli/job.h"

int64_t peak_resident_bytes(void);

/* A table and a blank line, or the member "launches". Rates need the sizes that the launches'
 * operations and bytes were counted for. */
void report_launches(Job *job, const Build *build, const double *launch_ms, bool with_rates);

#endif
