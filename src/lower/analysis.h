/* What lowering knows of each node before any memory is planned. */
#ifndef TAPER_LOWER_ANALYSIS_H
#define TAPER_LOWER_ANALYSIS_H

#include "graph/graph.h"

typedef struct {
    bool frozen;         /* the same in every run */
    bool needs_division; /* its index does: a view joins axes that are apart in memory */
    /* The layout that it would be cheapest to store it in, for the example's sizes. Only speed
     * depends on these. Zero marks an axis along which it repeats. */
    int64_t strides[MAX_RANK];
} Traits;

typedef struct Analysis Analysis;

/* The analysis of `graph`, which may still grow. `updated` says which weights are state. */
Analysis *analysis_create(Arena *arena, const Graph *graph, const Graph *updated);
const Traits *traits_of(Analysis *analysis, const Node *node);
bool is_state(const Analysis *analysis, const Node *node);

/* The axes by falling stride; equal ones keep their order. */
void order_by_strides(int rank, const int64_t *strides, int *order);
/* The axis of least stride among those longer than 1 along which it varies, or -1. */
int innermost_axis(const Shape *shape, const int64_t *strides);
/* The order in which a contraction's result is stored. */
void contraction_order(const Node *contraction, int *order);

#endif
