/* An exchange is one all-reduce of several values among the ranks. Nodes run in the order in which
 * they are made, so what is made between the start and the first result runs meanwhile. */
#ifndef TAPER_GRAPH_EXCHANGE_H
#define TAPER_GRAPH_EXCHANGE_H

#include "graph/graph.h"

typedef struct {
    Type type;
    Node *flat;
    int64_t start;
} Parcel;

/* Zero is an empty one. Values travel as f32 if that holds them all, and otherwise as f64. */
typedef struct {
    LIST(Parcel) parcels;
    int64_t count; /* of their elements */
    Node *started;
} Exchange;

/* The value has a fixed shape. Returns its index. */
int exchange_add(Exchange *exchange, Node *value);
/* By COMBINE_ADD, or by COMBINE_MAX, for which a NaN counts as infinity. */
void exchange_start(Exchange *exchange, Combine combine);
Node *exchange_result(const Exchange *exchange, int index);

/* Replaces the values by their results at once. */
void exchange_now(Combine combine, int count, Node **values);

#endif
