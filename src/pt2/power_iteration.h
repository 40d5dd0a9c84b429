/* Spectral norm refines its two vectors only in train mode, by a branch that a trace does not keep.
 * Each refinement is recognized, so that it follows the mode as dropout does. */
#ifndef TAPER_PT2_POWER_ITERATION_H
#define TAPER_PT2_POWER_ITERATION_H

#include "pt2/call.h"

/* If the call refines such a vector, makes its result depend on the mode. `out` is its out=. */
void power_iteration_import(Call *call, const Value *out);

/* Whether it is the node by which such a result asks for the mode. */
bool is_power_iteration_switch(const Node *node);

/* If the node refines such a vector, a call that has the same operands and changes nothing; else
 * NULL. */
Json *power_iteration_switched_off(Arena *arena, Json *node);

/* Whether the call takes the norm with a vector that nothing has refined. */
bool power_iteration_is_missing(const Call *call);

#endif
