/* What the commands that measure share. */
#ifndef TAPER_CLI_TIMING_H
#define TAPER_CLI_TIMING_H

#include "cli/job.h"

/* In milliseconds. `launch_seconds` is as for instance_run. */
double time_one_run(Instance *instance, const Tensor *inputs, const Tensor *outputs,
                    double *launch_seconds);
void sort_reals(double *values, int count);
/* `share` is 0 for the least of the values, 0.5 for the median and 1 for the greatest. */
double quantile(const double *sorted, int count, double share);
int64_t peak_resident_bytes(void);

/* A table and a blank line, or the member "launches". Rates need the sizes that the launches'
 * operations and bytes were counted for. */
void report_launches(Job *job, const Build *build, const double *launch_ms, bool with_rates);

#endif
