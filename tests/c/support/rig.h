/* Runs a build's steps on one thread, with each buffer alone against a guard page. */
#ifndef TAPER_TESTS_RIG_H
#define TAPER_TESTS_RIG_H

#include "program/internal.h"

/* Bytes of 0xff that end where an unreadable page starts, or else start where one ends. */
void *guarded_bytes(Arena *arena, int64_t bytes, bool guard_end);

typedef struct Rig Rig;

/* With no program the kernels are simulated, which needs no compiler. */
Rig *rig_create(Arena *arena, const Build *build, const Program *program);
/* The outputs have room for their bounds, and get the shapes that they came to. */
void rig_run(Rig *rig, const int64_t *sizes, const Tensor *inputs, Tensor *outputs);
void rig_reset(Rig *rig);

#endif
