/* Seeded random graphs, for which `oracle.h` can tell right outputs from wrong ones. */
#ifndef TAPER_TESTS_RANDOM_GRAPHS_H
#define TAPER_TESTS_RANDOM_GRAPHS_H

#include "support/draft.h"

/* Makes a node, and may reject what it drew. */
typedef Node *Maker(GraphDraft *draft);

/* random_layers.c */
Maker make_matmul, make_conv, make_conv_transpose, make_pool, make_norm, make_attention, make_rnn,
    make_rnn_adjoint, make_correlate, make_long_sum;

/* random_codes.c */
Maker make_quantization, make_narrow_layer;
/* At times, gives a contraction operands that were 8-bit or 16-bit. */
void narrow_operands(GraphDraft *draft, Node **x, Node **w, int output_axis);

/* random_counts.c */
Maker make_counted;
/* False if, at the example's sizes, some guard asks more of a count than its bound. */
bool can_meet_guards(const Graph *graph);
/* Makes outputs of the counts that guards mention, so that every way to run checks the same. */
void settle_guarded_counts(Graph *graph);

/* Up to a dozen operators of any kind on small tensors, or many more on tiny ones. */
Graph *random_graph(Arena *arena, uint64_t seed, bool tiny);
/* The same with sizes from data, which only a CPU runs. Some runs break its guards. */
Graph *random_graph_with_counts(Arena *arena, uint64_t seed, bool tiny);
/* One layer, large enough for several tiles, and at times an epilogue. */
Graph *random_layer(Arena *arena, uint64_t seed, Maker *maker);

#endif
