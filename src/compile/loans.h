/* Builds a model's methods, so that each borrows the state and the prepared weights that an earlier
 * one has, and prepares only the rest. */
#ifndef TAPER_COMPILE_LOANS_H
#define TAPER_COMPILE_LOANS_H

#include "compile/methods.h"

/* As build_create, with each method's sizes. A build's weight_bytes are of what it does not borrow.
 */
Builds methods_build(Arena *arena, const Methods *methods, const CompileOptions *options);

#endif
