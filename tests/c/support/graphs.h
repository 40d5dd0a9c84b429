/* Graphs in tests: as text, and through the interpreter. */
#ifndef TAPER_TESTS_GRAPHS_H
#define TAPER_TESTS_GRAPHS_H

#include "graph/graph.h"
#include "support/support.h"

char *graph_text(Arena *arena, const Graph *graph);
/* Parses and verifies. If the text names no output, its last node is the one. */
Graph *graph_of_text(Arena *arena, const char *text);
/* Asserts that parsing fails with `words` in the message. */
void assert_text_fails(Arena *arena, const char *text, const char *words);
/* Among the nodes in use. */
int count_op(Arena *arena, const Graph *graph, Op op);

/* Floats in [-1, 1), integers from 0 to 3 and fair bools. `sizes` may be NULL for the example's. */
Tensor *random_inputs(Arena *arena, const Graph *graph, const int64_t *sizes, uint64_t seed);
/* The outputs, and then the updates. */
Tensor *interpreted(Arena *arena, const Graph *graph, const Tensor *inputs);
/* Whether both are NaN, or they differ by at most tolerance * max(1, |expected|). */
bool is_close(double actual, double expected, double tolerance);
/* Verifies `after`, and interprets both on random inputs. */
void assert_same_results(Arena *arena, const Graph *before, const Graph *after,
                         const int64_t *sizes, double tolerance);

#endif
