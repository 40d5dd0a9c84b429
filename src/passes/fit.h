/* Fits a graph to inputs: resizes it if their batch or RNN length is not the one that the export
 * fixed, and binds its symbols. Nothing else calls pass_resize. A graph that is given here must be
 * as the importer built it, with its axis notes, and is only read. */
#ifndef TAPER_PASSES_FIT_H
#define TAPER_PASSES_FIT_H

#include "graph/model.h"

/* Of the graph's symbols, for inputs that it takes as it is, and for its example. */
int64_t *sizes_of_inputs(Arena *arena, const Graph *graph, int count, const Tensor *inputs);
int64_t *example_sizes(Arena *arena, const Graph *graph);

typedef struct {
    const Graph *graph; /* the given one, or a resized one in the arena */
    int64_t *sizes;     /* of its symbols */
} Fit;

/* A resized graph has a note. Rejects inputs that do not fit: a size that a layer pins or works
 * across, naming the layer, and any other fixed size unless the user `resizes`. */
Fit fit_model(Arena *arena, const Model *model, int count, const Tensor *inputs, bool resizes);
/* Rejects only those two kinds of size, and returns that graph. */
const Graph *require_sizes(Arena *arena, const Graph *graph, int count, const Tensor *inputs,
                           bool resizes);
/* The same check of inputs that may also have fewer rows than the export's. */
void require_exported_sizes(Arena *arena, const Graph *graph, const Tensor *inputs, bool resizes);

/* For sizes that one of those has let through. Fewer rows than were exported stand for part of a
 * full batch, which takes no guess and gets no note. If they `are_first` in it, the model may also
 * know each row's place. */
Fit fit_rows(Arena *arena, const Graph *graph, int count, const Tensor *inputs, bool are_first);

/* The first axis of the inputs, or 0 unless the export fixed it. */
int64_t graph_exported_batch(const Graph *graph);
/* Whether, in eval mode, no row of a fixed batch bears on another's outputs. Then anything may fill
 * up a short batch. */
bool graph_keeps_rows_apart(Arena *arena, const Graph *graph);

#endif
