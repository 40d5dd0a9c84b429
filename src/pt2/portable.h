/* Rewrites a program's JSON as if the model had been exported in eval mode, on a CPU. */
#ifndef TAPER_PT2_PORTABLE_H
#define TAPER_PT2_PORTABLE_H

#include "base/json.h"
#include "pt2/damaged.h"

/* The program must have been imported with nothing missing. Returns whether all its tensors were
 * on the CPU already. If it was exported for training, its calls record their modes (modes.h). */
bool program_make_portable(Arena *arena, Json *program, bool is_training);

#endif
