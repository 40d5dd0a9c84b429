/* What a graph should give over a series of runs, and how far rounding may take code from that. */
#ifndef TAPER_TESTS_ORACLE_H
#define TAPER_TESTS_ORACLE_H

#include "graph/graph.h"

typedef struct {
    bool resets; /* the state, before it runs */
    int64_t *sizes;
    Tensor *inputs;
} Run;

typedef LIST(Run) Runs;

/* Runs at several sizes, if the graph has symbols, and with a reset, if it has state. Floats are
 * from -2 to 2 and integers from -9 to 9. An input whose name starts with "special" also holds
 * NaNs, infinities and its dtype's limits, and one named "below N" holds 0 to N - 1. */
Runs runs_for(Arena *arena, const Graph *graph, uint64_t seed);

/* For each node by id, whether code may round it otherwise than the interpreter does. Any weight
 * of floats whose role is a buffer is taken to have been written so. */
bool *rough_nodes(Arena *arena, const Graph *graph);

typedef struct Oracle Oracle;
Oracle *oracle_create(Arena *arena, const Graph *graph, const Runs *runs);
/* Whether the run's counts break a guard, so that it must fail, with such an error. */
bool oracle_refuses(const Oracle *oracle, int run);
bool breaks_a_guard(const Error *error);
/* Rejects wrong outputs. One that is not rough must be equal. One that is may differ by a few
 * units in the last place, or by what such an error in each rough node is seen to do to it. */
void oracle_check(Oracle *oracle, int run, const Tensor *outputs);

#endif
