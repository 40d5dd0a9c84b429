/* What makes one rank's step on its shard into the step of the whole batch. */
#ifndef TAPER_AUTOGRAD_SHARING_H
#define TAPER_AUTOGRAD_SHARING_H

#include "graph/exchange.h"

typedef struct {
    int64_t rows, all_rows;
    bool syncs_norms;
    /* The model for all the rows, which shows where the samples lie in each dropout; or NULL. */
    const Graph *whole;
} Sharing;

/* Gives the batch norms that train the statistics of the whole batch, or notes that they do not. */
const Graph *share_norms(const Graph *graph, const Sharing *sharing);

typedef LIST(Update) Writes;

/* The sums of the forward pass: of the loss, and of each write that could differ between ranks. */
typedef struct {
    Exchange means, maxima;
    Writes *writes;
    int *indices; /* in one of the two, for each write; or -1 */
} ForwardSums;

/* The writes from `first_own` on are the model's own, and not its batch norms'. */
ForwardSums forward_sums_start(const Sharing *sharing, Node *loss, Writes *writes, int first_own);
/* Changes the writes' values, and returns the loss. */
Node *forward_sums_finish(const ForwardSums *sums);

/* Gradients, whose sums start a bucket at a time while the backward pass goes on. */
typedef LIST(Exchange) Buckets;

void buckets_add(Buckets *buckets, Node *gradient);
/* Starts the last one. */
void buckets_close(Buckets *buckets);
/* Calls take() with each sum, and its place in the order of adding. */
void buckets_finish(const Buckets *buckets, void (*take)(void *context, int index, Node *sum),
                    void *context);

#endif
