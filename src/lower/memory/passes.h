/* Passes over finished kernels, which save memory or traffic to it. */
#ifndef TAPER_LOWER_MEMORY_PASSES_H
#define TAPER_LOWER_MEMORY_PASSES_H

#include "lower/uses.h"

/* Makes one kernel of neighbours that go over the same elements, so that those are read once. No
 * kernel gets more than `most_buffers`, unless that is 0. */
void merge_kernels(Arena *arena, ExprPool *pool, Kernels *kernels, const Device *device);

/* Makes one kernel of the scatters into a layer's keys and values, and of the final copies of
 * state, though nothing is saved but launches. */
void share_launches(Arena *arena, Kernels *kernels, const Device *device);

/* Has a live weight's new values stored in it at once, where no later kernel reads the old ones. */
void update_in_place(Arena *arena, Lowered *lowered);

/* Puts neighbours that share large tensors into parallel loops over their outermost axis. */
void run_in_bands(Arena *arena, Lowered *lowered, Target target);

#endif
