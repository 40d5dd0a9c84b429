/* Passes over finished kernels, and the walk that they share. */
#ifndef TAPER_LOWER_SURVEY_H
#define TAPER_LOWER_SURVEY_H

#include "lower/kernel.h"

typedef LIST(Expr *) ExprList;

/* Lists the kernel's formulas and buffers anew, in `arena`, and finds what each formula depends on.
 * Returns, in `scratch`, every expression that may mention its variables. */
ExprList survey_kernel(Arena *arena, Arena *scratch, Kernel *kernel);

/* Makes one kernel of neighbours that go over the same elements, so that those are read once. */
void merge_kernels(Arena *arena, ExprPool *pool, Kernels *kernels);

/* Has a live weight's new values stored in it at once, where no later kernel reads the old ones. */
void update_in_place(Arena *arena, Lowered *lowered);

#endif
