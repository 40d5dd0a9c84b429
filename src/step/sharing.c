#include "step/sharing.h"

#include "autograd/rules.h"
#include "graph/counts.h"
#include "graph/rewrite.h"

/* 4 MiB of float32 take 3 ms at 10 Gbit/s, beside which an all-reduce's latency is little. Larger
 * buckets would leave more to be sent after the backward pass has ended. */
enum { BUCKET_ELEMENTS = 1 << 20 };

static double share_of(const Sharing *sharing) {
    return (double)sharing->rows / (double)sharing->all_rows;
}

static Node *share_norm(Rewrite *rewrite, const Node *old, Node **inputs) {
    const Sharing *sharing = rewrite->context;
    if (!is_training_norm(old) || old->at->batch_norm.per_sample)
        return NULL;
    if (!sharing->syncs_norms) {
        graph_note(rewrite->to, "each rank normalizes with the statistics of its own samples; "
                                "--sync-bn uses the whole batch's, as one process does");
        return NULL;
    }
    if (is_sized_by_data(old))
        unsupported("its number of rows depends on data, so --sync-bn cannot weigh the ranks' "
                    "statistics");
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
        private[node->id] |= op != OP_await && reads_any(node, private);
    }
    return private;
}

/* A float64 holds every other dtype exactly, and an int64 travels as two halves. */
static int add_first_ranks(const Sharing *sharing, Exchange *sums, Node *value) {
    if (!sharing->is_first)
        value = op_broadcast(op_like(value, 0), value->type.shape);
    if (dtype_of(value) != I64)
        return exchange_add(sums, value);
    int high = exchange_add(sums, op_binary(OP_shift_right, value, op_like(value, 32)));
    exchange_add(sums, op_binary(OP_bit_and, value, op_like(value, UINT32_MAX)));
    return high;
}

static Node *first_ranks_value(const Exchange *sums, int index) {
    Node *value = exchange_result(sums, index);
    if (dtype_of(value) != I64)
        return value;
    return op_binary(OP_bit_or, op_binary(OP_shift_left, value, op_like(value, 32)),
                     exchange_result(sums, index + 1));
}

ForwardSums forward_sums_start(const Sharing *sharing, Node *loss, Writes *writes) {
    Graph *graph = loss->graph;
    const bool *private = find_private(graph);
    ForwardSums sums = {.writes = writes, .indices = NEW_ARRAY(graph->arena, int, writes->count)};
    exchange_add(&sums.exchange, loss);
    for (int i = 0; i < writes->count; i++) {
        Node *value = writes->items[i].value;
        sums.indices[i] = private[value->id] ? add_first_ranks(sharing, &sums.exchange, value) : -1;
    }
    exchange_start(&sums.exchange, COMBINE_ADD);
    return sums;
}

Node *forward_sums_finish(const ForwardSums *sums) {
    for (int i = 0; i < sums->writes->count; i++)
        if (sums->indices[i] >= 0)
            sums->writes->items[i].value = first_ranks_value(&sums->exchange, sums->indices[i]);
    return exchange_result(&sums->exchange, 0);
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
