/* A frozen buffer's recipe is a hash of the weights that it is made of and of the kernels that make
 * it. So buffers with one recipe hold the same bytes, which is known without reading any. */
#ifndef TAPER_COMPILE_RECIPES_H
#define TAPER_COMPILE_RECIPES_H

#include "compile/methods.h"
#include "compile/plan.h"

/* By buffer id; for state, of its first values. They are comparable only within one archive. */
const Digest *build_recipes(Arena *arena, const Build *build, const Methods *methods);
/* A hash of all that the builds prepare, and of the file that they prepare it from. */
Digest builds_key(Arena *arena, Builds builds, const Methods *methods);

bool step_writes(const Step *step, const Buffer *buffer);

#endif
