/* What the workflows that measure share. */
#ifndef TAPER_WORKFLOW_TIMING_H
#define TAPER_WORKFLOW_TIMING_H

#include "workflow/job.h"

int64_t peak_resident_bytes(void);

/* A table and a blank line, and the member "launches". Rates need the sizes that the launches'
 * operations and bytes were counted for. */
void report_launches(Job *job, const Build *build, const double *launch_ms, bool with_rates);

#endif
