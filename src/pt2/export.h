/* Writes a graph operator by operator, as an archive that torch.export.load opens. */
#ifndef TAPER_PT2_EXPORT_H
#define TAPER_PT2_EXPORT_H

#include "graph/model.h"

/* `graph` is in eval mode, and has the inputs and outputs of `model`, which lends it their nesting,
 * the classes of its modules and its extra files. Only the weights that the graph reads are
 * written. `metadata` may be NULL. Leaves `path`, which may be the model's, as it was or complete.
 */
void pt2_export(Arena *arena, const char *path, const Model *model, const Graph *graph,
                const ModelMetadata *metadata);

/* What must succeed too, once the file's size is known, before `path` changes. */
typedef struct {
    void (*take)(void *context, int64_t file_bytes);
    void *context;
} LastStep;

/* The same for models of one archive, with a graph for each. Several keep their names. */
void pt2_export_all(Arena *arena, const char *path, Models models, const Graph *const *graphs,
                    const ModelMetadata *metadata, LastStep last_step);

/* The model as a reader of that file would find it, but with no origin. It fails as pt2_export
 * would for any reason but the disk. */
Model *pt2_as_exported(Arena *arena, const Model *model, const Graph *graph);

#endif
