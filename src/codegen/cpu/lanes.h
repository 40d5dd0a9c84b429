/* Chooses the variable that vector lanes run along, by what its loads and stores would cost. */
#ifndef TAPER_CODEGEN_CPU_LANES_H
#define TAPER_CODEGEN_CPU_LANES_H

#include "codegen/cpu/schedule.h"

/* One of the kernel's axes; or NO_AXIS, if the lanes are better spent inside its reductions. */
int lanes_of_kernel(ExprPool *pool, const Device *device, const Kernel *kernel);
/* One of the reduction's own variables, or NO_AXIS. */
int lanes_of_reduction(ExprPool *pool, const Device *device, const Kernel *kernel,
                       const Formula *reduction);

/* Whether the lanes of `offset` pick from one vector's worth of elements, in a pattern that is the
 * same wherever the vector lies. If so, lane i is at *start + picks[i]. */
bool lanes_are_shuffled(Expr offset, int lanes, Expr *start, int64_t *picks);

#endif
