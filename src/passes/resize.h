/* Changes one fixed size of a graph's inputs, and every extent that follows from it.
 *
 * For a batch, each row of the result is what the exported graph gives for that row: any operator
 * that works across the rows, or pairs them with values of a fixed count, refuses. What no graph
 * shows is a number that Python computed from the size, as in x * x.shape[0]. So users must ask. */
#ifndef TAPER_PASSES_RESIZE_H
#define TAPER_PASSES_RESIZE_H

#include "graph/graph.h"

/* What the new graph is to compute. */
typedef enum {
    AS_THE_MODULE, /* what the module would, so a number that may have been that size pins it */
    ANY_ROWS,      /* for fewer rows, what the file does for them wherever they lie in a batch */
    FIRST_ROWS,    /* what it does for them at the front of one */
} Meaning;

typedef struct {
    Meaning meaning;
    int64_t from, to;
    const int *axes; /* for each input, the axis that has the size, or -1 */
} SizeChange;

typedef struct {
    const char *layer;
    const char *why; /* continues "it ..." */
} Pin;

typedef struct {
    Graph *graph; /* NULL if the size is pinned */
    Pin pin;
    bool is_length; /* of an RNN */
    bool is_batch;  /* an input's first axis, or the batch of an RNN or of attention */
} Resized;

/* The new graph shares the old one's arena and expressions, and has its axis notes. */
Resized pass_resize(const Graph *graph, SizeChange change);

#endif
