/* Linear layers whose weights have groups of codes, and their parts. */
#ifndef TAPER_TESTS_PACKED_LAYERS_H
#define TAPER_TESTS_PACKED_LAYERS_H

#include "graph/graph.h"

/* The input is float, or codes with a scale for each group or row, or with one for all. */
typedef enum { FLOATS, BY_GROUP, BY_ROW, UNSIGNED_BY_ROW, BY_TENSOR, INPUT_KINDS } InputKind;

Node *weight_between(Graph *graph, DType dtype, Shape shape, double low, double high);
/* The values of codes that have a scale for each row. */
Node *grouped(Node *codes, Node *scales, int bits, Shape shape);
Node *random_weight(Graph *graph, int64_t rows, int64_t depth, int64_t group, int bits,
                    DType scales);
Node *add_input(Graph *graph, const char *name, DType dtype, Shape shape);
Node *input_of_kind(Graph *graph, InputKind kind, Expr rows, int64_t depth, int64_t group);
Node *linear(Node *x, Node *w);

/* Small ones of any kind that read one input, perhaps with a tied table. */
Graph *random_packed_layers(Arena *arena, uint64_t seed);
/* One that a GPU's tiles can take, with a bias and a residual. Its outputs and its depth are up to
 * about `side`, and it has up to `tokens` rows. */
Graph *random_tiled_layer(Arena *arena, uint64_t seed, int64_t tokens, int64_t side);

#endif
