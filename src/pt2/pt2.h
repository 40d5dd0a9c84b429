/* Reads the archives that torch.export.save writes. */
#ifndef TAPER_PT2_PT2_H
#define TAPER_PT2_PT2_H

#include "graph/model.h"

/* The file stays open until `arena` is freed, since weights are read on demand. Failures name the
 * file. Operators that cannot be imported do not fail: they are listed in model->missing. `name`
 * picks one of several models, or is NULL. */
Model *pt2_load(Arena *arena, const char *path, const char *name);
/* All its models, in the archive's order. */
Models pt2_load_all(Arena *arena, const char *path);
/* Whether pt2_load needs a name. */
bool pt2_needs_name(Arena *arena, const char *path);

#endif
