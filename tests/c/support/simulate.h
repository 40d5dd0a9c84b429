/* Evaluates a kernel's formulas an element at a time. This tests lowering apart from the code
 * generator, and hundreds of times faster than a compiler could. */
#ifndef TAPER_TESTS_SIMULATE_H
#define TAPER_TESTS_SIMULATE_H

#include "lower/kernel.h"

/* The launches, counted from 1, that last touched an element. */
typedef struct {
    int written, read;
    int64_t point; /* of the launch that read it, at which that first did so */
} Touches;

typedef struct {
    char *data;
    int64_t count;
    Touches *touches;
} Memory;

typedef struct {
    Memory *memories; /* by buffer id */
    const int64_t *sizes;
    int64_t iteration;
    int launch;
    int shared_since,
        own_since; /* the first launches of a parallel loop and of its iteration; or 0 */
} Simulation;

/* Fails on an access outside a buffer, on a read of what was never written, and on a race. */
void simulate(Arena *arena, const Simulation *simulation, const Kernel *kernel);

#endif
