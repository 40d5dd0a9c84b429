/* What all that time a model share. */
#ifndef TAPER_PROGRAM_TIMING_H
#define TAPER_PROGRAM_TIMING_H

#include "program/program.h"

/* Binds the instance, and makes room in `arena` for its outputs. */
Tensor *bind_outputs(Arena *arena, Instance *instance, const Graph *graph, const Tensor *inputs);
/* In milliseconds. `launch_seconds` is as for instance_run. */
double time_one_run(Instance *instance, const Tensor *inputs, const Tensor *outputs,
                    double *launch_seconds);

void sort_reals(double *values, int count);
/* `share` is 0 for the least of the values, 0.5 for the median and 1 for the greatest. */
double quantile(const double *sorted, int count, double share);

#endif
