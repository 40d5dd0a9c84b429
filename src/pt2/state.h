/* The archive's tables of weights and constants. */
#ifndef TAPER_PT2_STATE_H
#define TAPER_PT2_STATE_H

#include "graph/model.h"
#include "pt2/layout.h"

/* Lists every entry in model->weights, and returns them (Weight *) by name in a map that lives in
 * `scratch`. No payload is read. */
Map state_load(Arena *arena, Arena *scratch, const Layout *layout, Model *model);

#endif
