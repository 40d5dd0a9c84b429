#include "autograd/sharing.h"

#include "autograd/rules.h"
#include "graph/rewrite.h"

/* 4 MiB of float32 take 3 ms at 10 Gbit/s, beside which an all-reduce's latency is little. Larger
 * buckets would leave more to be sent after the backward pass has ended. */
enum { BUCKET_ELEMENTS = 1 << 20 };

static double share_of(const Sharing *sharing) {
    return (double)sharing->rows / (double)sharing->all_rows;
}

static bool is_training_norm(const Node *node) {
    return node->op == OP_batch_norm && node->at->batch_norm.training;
}

static Node *share_norm(Rewrite *rewrite, const Node *old, Node **inputs) {
    const Sharing *sharing = rewrite->context;
    if (!is_training_norm(old))
        return NULL;
    if (!sharing->syncs_norms) {
        graph_note(rewrite->to, "each rank normalizes with the statistics of its own samples; "
                                "--sync-bn uses the whole batch's, as one process does");
        return NULL;
    }
    Attributes at = {.batch_norm = old->at->batch_norm};
    at.batch_norm.share = share_of(sharing);
    return op_make_from(old->op, &at, old->input_count, inputs);
}

const Graph *share_norms(const Graph *graph, const Sharing *sharing) {
    return graph_rewrite(graph, share_norm, (void *)sharing);
}

/* Besides what depends on the samples, long sums: their rounding depends on the machine. */
static bool *find_private(const Graph *graph) {
    bool *private = NEW_ARRAY(graph->arena, bool, graph->nodes.count);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        Op op = node->op;
        private[node->id] =
            op == OP_input || op == OP_sum || op == OP_mean || op_info[op].policy == POLICY_NARROW;
        for (int i = 0; i < node->input_count && op != OP_await; i++)
        private[node->id] |= node->inputs[i] && private[node->inputs[i]->id];
    }
    return private;
}

ForwardSums forward_sums_start(const Sharing *sharing, Node *loss, Writes *writes, int first_own) {
    Graph *graph = loss->graph;
    const bool *private = find_private(graph);
    ForwardSums sums = {.writes = writes, .indices = NEW_ARRAY(graph->arena, int, writes->count)};
    exchange_add(&sums.means, loss);
    for (int i = 0; i < writes->count; i++) {
        Node *value = writes->items[i].value;
        bool has_mean = is_float(dtype_of(value));
        /* In float64, the mean of equal float32 values is that value. */
        sums.indices[i] =
            !private[value->id] ? -1
            : has_mean
                ? exchange_add(&sums.means, scaled_by(op_cast(value, F64), share_of(sharing)))
                : exchange_add(&sums.maxima, value);
        if (private[value->id] && i >= first_own)
            graph_note(graph, "the model writes '%.300s', which gets the %s of the ranks' values",
                       writes->items[i].target->at->weight->name, has_mean ? "mean" : "greatest");
    }
    exchange_start(&sums.means, COMBINE_ADD);
    exchange_start(&sums.maxima, COMBINE_MAX);
    return sums;
}

Node *forward_sums_finish(const ForwardSums *sums) {
    for (int i = 0; i < sums->writes->count; i++) {
        Node **value = &sums->writes->items[i].value;
        const Exchange *exchange = is_float(dtype_of(*value)) ? &sums->means : &sums->maxima;
        if (sums->indices[i] >= 0)
            *value = op_cast(exchange_result(exchange, sums->indices[i]), dtype_of(*value));
    }
    return exchange_result(&sums->means, 0);
}

void buckets_add(Buckets *buckets, Node *gradient) {
    if (!buckets->count || buckets->items[buckets->count - 1].started)
        PUSH(gradient->graph->arena, *buckets, (Exchange){0});
    Exchange *last = &buckets->items[buckets->count - 1];
    exchange_add(last, gradient);
    if (last->count >= BUCKET_ELEMENTS)
        exchange_start(last, COMBINE_ADD);
}

void buckets_close(Buckets *buckets) {
    if (buckets->count && !buckets->items[buckets->count - 1].started)
        exchange_start(&buckets->items[buckets->count - 1], COMBINE_ADD);
}

void buckets_finish(const Buckets *buckets, void (*take)(void *context, int index, Node *sum),
                    void *context) {
    int index = 0;
    FOR_EACH (bucket, *buckets)
        for (int i = 0; i < bucket->parcels.count; i++)
            take(context, index++, exchange_result(bucket, i));
}
