/* A file that was exported for training can be run in two ways, and only its user can choose. */
#ifndef TAPER_COMPILE_MODE_H
#define TAPER_COMPILE_MODE_H

#include "graph/graph.h"

typedef enum {
    MODE_UNCHOSEN, /* eval mode, with a note if that is a switch */
    MODE_EVAL,
    MODE_EXPORTED, /* dropout draws, and batch norms use each batch's statistics */
} Mode;

/* As users write them, from MODE_EVAL on. */
extern const char *const mode_names[2];

/* Rejects a graph that has a layer in training mode, unless the mode is chosen. */
void require_mode(Arena *arena, const Graph *graph, Mode mode);

bool graph_draws(Arena *arena, const Graph *graph);
/* The graph with its random nodes written out, if it has any. They draw in every mode. */
Graph *graph_with_draws(Graph *graph, Mode mode, uint64_t seed, int rank);

/* A graph without training layers that computes what that mode does. The keys of its random draws
 * are buffers, which each run moves on. */
Graph *graph_in_mode(const Graph *graph, Mode mode, uint64_t seed);

/* As graph_keeps_rows_apart, in that mode, and at those sizes if the batch is dynamic. */
bool mode_keeps_rows_apart(Arena *arena, const Graph *graph, const int64_t *sizes, Mode mode);

#endif
