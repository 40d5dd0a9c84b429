/* Writes a model back as an archive that torch.export.load opens. */
#ifndef TAPER_PT2_WRITE_H
#define TAPER_PT2_WRITE_H

#include "graph/model.h"

/* Writes the model in eval mode, for the CPU, with the values of `weights`: one for each of
 * model->weights. The program is the source's where that needs no change, and otherwise the
 * graph's. Leaves `path`, which may be the model's, as it was or complete. */
void pt2_write(Arena *arena, const char *path, const Model *model, const Weight *const *weights,
               const ModelMetadata *metadata);
/* Fails as pt2_write would for any reason but the disk, so that no training is spent in vain. */
void pt2_require_writable(Arena *arena, const Model *model);

/* A copy of the model, which must outlive it, in which the linear or convolution layer that makes
 * the first output is fresh and has `classes` outputs. It has no class names, and its graph's
 * notes say which layers are new. */
Model *pt2_with_classes(Arena *arena, const Model *model, int64_t classes, uint64_t seed);

#endif
