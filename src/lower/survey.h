/* Passes over finished kernels, and the walk that they share. */
#ifndef TAPER_LOWER_SURVEY_H
#define TAPER_LOWER_SURVEY_H

#include "lower/kernel.h"

typedef LIST(Expr *) ExprList;

/* Lists the kernel's formulas and buffers anew, in `arena`, and finds what each formula depends on.
 * Returns, in `scratch`, every expression that may mention its variables. */
ExprList survey_kernel(Arena *arena, Arena *scratch, Kernel *kernel);

/* For kernels that have been surveyed. `store_to` gives the first such store, or NULL. */
bool kernel_touches(const Kernel *kernel, const Buffer *buffer);
const Store *store_to(const Kernel *kernel, const Buffer *buffer);
bool touches_output_of(const Kernel *kernel, const Kernel *other);
/* Whether their order matters. */
bool kernels_conflict(const Kernel *a, const Kernel *b);
/* By one that does not store to it. */
bool is_read_among(const Kernels *kernels, const Buffer *buffer);

/* Makes one kernel of neighbours that go over the same elements, so that those are read once. */
void merge_kernels(Arena *arena, ExprPool *pool, Kernels *kernels, int most_buffers);

/* Has a live weight's new values stored in it at once, where no later kernel reads the old ones. */
void update_in_place(Arena *arena, Lowered *lowered);

/* Puts neighbours that share large tensors into parallel loops over their outermost axis. */
void run_in_bands(Arena *arena, Lowered *lowered, Target target);

#endif
