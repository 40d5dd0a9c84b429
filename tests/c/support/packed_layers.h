/* Linear layers whose weights have groups of codes, and their parts. */
#ifndef TAPER_TESTS_PACKED_LAYERS_H
#define TAPER_TESTS_PACKED_LAYERS_H

#include "support/random_graphs.h"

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
/* Layers that a GPU's tiles can take: small ones, large ones, and deep ones for a few tokens. */
Maker make_packed_layer, make_packed_prompt, make_packed_token;

#endif
