/* Writes a graph operator by operator, as an archive that torch.export.load opens. */
#ifndef TAPER_PT2_EXPORT_H
#define TAPER_PT2_EXPORT_H

#include "graph/model.h"

/* `graph` is in eval mode, and has the inputs and outputs of `model`, which lends it their nesting,
 * the classes of its modules and its extra files. Only the weights that the graph reads are
 * written. `facts` may be NULL. Leaves `path`, which may be the model's, as it was or complete. */
void pt2_export(Arena *arena, const char *path, const Model *model, const Graph *graph,
                const DataFacts *facts);
/* Fails as pt2_export would for any reason but the disk. */
void pt2_require_exportable(Arena *arena, const Model *model, const Graph *graph);

#endif
