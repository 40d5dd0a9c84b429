/* Spectral norm refines its two vectors only in train mode, by a branch that a trace does not keep.
 * Each refinement is recognized, so that it follows the mode as dropout does. */
#ifndef TAPER_PT2_POWER_ITERATION_H
#define TAPER_PT2_POWER_ITERATION_H

#include "pt2/call.h"

/* If the call refines such a vector, makes its result depend on the mode. `out` is its out=. */
void power_iteration_import(Call *call, const Value *out);

/* Whether the call takes the norm with a vector that nothing has refined. */
bool power_iteration_is_missing(const Call *call);

#endif
