/* The generic calls that mean the same as a vendor's, as nodes of a program's JSON. Each stands for
 * `node`, whose metadata and first results it takes, and has its dropout off. */
#ifndef TAPER_PT2_GENERIC_H
#define TAPER_PT2_GENERIC_H

#include "pt2/records.h"

/* In `graph`, which records the types of the node's tensors and gets those of any new ones. */
Records generic_batch_norm(Arena *arena, Json *graph, Json *node);
Records generic_convolution(Arena *arena, Json *graph, Json *node);
Records generic_attention(Arena *arena, Json *graph, Json *node);
Records generic_rnn(Arena *arena, Json *graph, Json *node);

/* A call of `target`, with no arguments yet, that gives the node's first `results` results. */
Json *call_in_place_of(Arena *arena, Json *node, const char *target, int results);

#endif
