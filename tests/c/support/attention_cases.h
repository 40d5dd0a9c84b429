/* Attention and its gradients, on operands whose heads lie side by side, as a model's do. */
#ifndef TAPER_TESTS_ATTENTION_CASES_H
#define TAPER_TESTS_ATTENTION_CASES_H

#include "graph/graph.h"

typedef enum { UNMASKED, KEY_MASK, FULL_MASK, ADDED_MASK, FINITE_MASK, MASK_KINDS } MaskKind;

typedef struct {
    DType dtype;
    bool widens; /* its operands, as autocast does */
    int64_t batch, groups, sharing, queries, keys, depth, width;
    MaskKind mask;
    bool causal, is_dynamic, has_codes;
    double scale;
    int gradients; /* a bit for each of q, k and v */
    bool is_whole; /* its operands are small whole numbers, and its weights may be rounded */
} AttentionCase;

Graph *graph_of_attention(Arena *arena, const AttentionCase *c);
Graph *random_attention(Arena *arena, uint64_t seed);
Graph *random_attention_gradients(Arena *arena, uint64_t seed);
/* With gradients. TF32 holds its operands exactly. */
Graph *random_tf32_attention(Arena *arena, uint64_t seed);
/* Two seeds for each of a few aligned shapes, which take the fast paths. */
Graph *large_attention(Arena *arena, uint64_t seed);
Graph *large_attention_gradients(Arena *arena, uint64_t seed);

#endif
