/* The archive's tables of weights and constants. */
#ifndef TAPER_PT2_STATE_DICT_H
#define TAPER_PT2_STATE_DICT_H

#include "graph/model.h"
#include "pt2/layout.h"

/* Lists every entry in model->weights. No payload is read. */
void state_dict_load(Arena *arena, Arena *scratch, const Layout *layout, Model *model);

#endif
