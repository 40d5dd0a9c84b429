/* Matches actual inputs with what a graph declares. */
#ifndef TAPER_GRAPH_SIGNATURE_H
#define TAPER_GRAPH_SIGNATURE_H

#include "graph/graph.h"

/* Fills sizes[i] for each symbol from the inputs' shapes (their data is not read). Rejects a wrong
 * count, dtype or shape, a size out of range and a broken guard, naming the input or layer.
 * Counts are left UNSETTLED. Nothing stays in `arena`, which only lends memory to word a failure.
 */
void signature_match(Arena *arena, const Graph *graph, int count, const Tensor *inputs,
                     int64_t *sizes);

enum { UNSETTLED = -1 };

/* Gives a count its value, or rejects that. */
void signature_settle(const Graph *graph, int symbol, int64_t value, int64_t *sizes);
/* Rejects the sizes if they break the guard. It waits while one of its counts is unsettled. */
void signature_check(Arena *arena, const Graph *graph, const Guard *guard, const int64_t *sizes);

/* The first place where a symbol appears as scale * symbol + shift, which gives it its value. */
typedef struct {
    int input, axis;
    int64_t scale, shift;
} SymbolSource;

/* False if there is none. */
bool signature_source(const Graph *graph, int symbol, SymbolSource *source);

/* A dynamic Python int n may decide sizes, which are bound by shapes alone. So its input is an
 * int64[n, 0]. */
bool input_is_number(const Node *input);

/* A tensor without data: the type for those sizes, or for the example's if `sizes` is NULL. An
 * extent that depends on counts is at its bound. */
Tensor type_resolve(const Type *type, const int64_t *sizes);
/* Gives the tensor the type's shape for counts that are settled. */
void type_settle(const Type *type, const int64_t *sizes, Tensor *tensor);

/* For a loop that would take one more than MAX_TURNS. */
_Noreturn void reject_endless_loop(const char *layer);

#endif
