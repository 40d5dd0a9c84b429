/* The formulas, buffers and variables that a kernel uses. */
#ifndef TAPER_LOWER_USES_H
#define TAPER_LOWER_USES_H

#include "lower/kernel.h"

typedef LIST(Expr *) ExprList;

/* Lists the kernel's formulas and buffers anew, in `arena`, and finds what each formula depends on.
 * Returns, in `scratch`, every expression that may mention its variables. */
ExprList kernel_find_uses(Arena *arena, Arena *scratch, Kernel *kernel);

/* For kernels that it has been through. `store_to` gives the first such store, or NULL. */
bool kernel_touches(const Kernel *kernel, const Buffer *buffer);
const Store *store_to(const Kernel *kernel, const Buffer *buffer);
bool touches_output_of(const Kernel *kernel, const Kernel *other);
/* Whether their order matters. */
bool kernels_conflict(const Kernel *a, const Kernel *b);
/* By one that does not store to it. */
bool is_read_among(const Kernels *kernels, const Buffer *buffer);

#endif
