/* Data-parallel training (DDP): makes one rank's step on its shard into the whole batch's. */
#ifndef TAPER_STEP_SHARING_H
#define TAPER_STEP_SHARING_H

#include "graph/exchange.h"

typedef struct {
    int64_t rows, all_rows;
    bool is_first, syncs_norms;
    /* The model for all the rows, which shows where the samples lie in each dropout; or NULL. */
    const Graph *whole;
} Sharing;

/* Gives the batch norms that train the statistics of the whole batch, as SyncBatchNorm does, or
 * notes that they do not. */
const Graph *share_norms(const Graph *graph, const Sharing *sharing);

typedef LIST(Update) Writes;

/* The sum of the ranks' losses. Each write that could differ between them gets the first rank's
 * value, as under PyTorch's DistributedDataParallel: the others add zeros. */
typedef struct {
    Exchange exchange;
    Writes *writes;
    int *indices; /* in that, for each write; or -1 */
} ForwardSums;

ForwardSums forward_sums_start(const Sharing *sharing, Node *loss, Writes *writes);
/* Changes the writes' values, and returns the loss. */
Node *forward_sums_finish(const ForwardSums *sums);

/* Gradients, whose all-reduces start a bucket at a time while the backward pass goes on. */
typedef LIST(Exchange) Buckets;

void buckets_add(Buckets *buckets, Node *gradient);
/* Starts the last one. */
void buckets_close(Buckets *buckets);
/* Calls take() with each sum, and its place in the order of adding. */
void buckets_finish(const Buckets *buckets, void (*take)(void *context, int index, Node *sum),
                    void *context);

#endif
