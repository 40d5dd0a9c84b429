/* Passes from graph to graph. Each returns a new graph in its argument's arena. */
#ifndef TAPER_PASSES_PASSES_H
#define TAPER_PASSES_PASSES_H

#include "graph/graph.h"

/* Batch norms use their running statistics and dropout goes, with a note if any was training. */
Graph *pass_eval_mode(const Graph *graph);

/* Folds each eval-mode batch norm into the convolution or linear layer before it. This changes
 * rounding. One that cannot be folded stays, with a note. */
Graph *pass_fold_norms(const Graph *graph);

#endif
