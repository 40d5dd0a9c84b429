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
    return node->op == OP_batch_norm && node->at->batch_norm.training &&
           !node->at->batch_norm.per_sample;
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

/* How a value depends on a rank's samples. The ranks' means have the whole batch's as their mean.
 */
typedef enum { ON_NONE, ON_MEANS, ON_MORE } Dependence;

static Dependence dependence_of(const Node *node, const Dependence *known) {
    Op op = node->op;
    Dependence most = op == OP_input ? ON_MORE : ON_NONE;
    int count = op == OP_await ? 0 : op == OP_surrogate ? 1 : node->input_count, dependent = 0;
    for (int i = 0; i < count; i++) {
        Dependence input = node->inputs[i] ? known[node->inputs[i]->id] : ON_NONE;
        most = input > most ? input : most;
        dependent += input != ON_NONE;
    }
    if (most == ON_NONE || op == OP_mean)
        return most == ON_NONE ? ON_NONE : ON_MEANS;
    bool is_linear = is_view(op) || op == OP_detach || op == OP_surrogate || op == OP_add ||
                     op == OP_sub || op == OP_neg || op == OP_sum || op == OP_pad ||
                     op == OP_concat || op == OP_cast || (op == OP_mul && dependent == 1) ||
                     (op == OP_div && known[node->inputs[1]->id] == ON_NONE) ||
                     (op == OP_where && known[node->inputs[0]->id] == ON_NONE);
    return is_linear && is_float(dtype_of(node)) ? most : ON_MORE;
}

static void require_shareable(const Graph *graph, const Writes *writes, int first_own) {
    Dependence *known = NEW_ARRAY(graph->arena, Dependence, graph->nodes.count);
    FOR_EACH (node, graph->nodes)
        known[(*node)->id] = dependence_of(*node, known);
    for (int i = first_own; i < writes->count; i++)
        if (known[writes->items[i].value->id] == ON_MORE)
            unsupported("the model writes '%.300s' from its samples, and not as their mean, so the "
                        "ranks cannot agree on it: train it in one process",
                        writes->items[i].target->at->weight->name);
}

ForwardSums forward_sums_start(const Sharing *sharing, Node *loss, Writes *writes, int first_own) {
    Graph *graph = loss->graph;
    require_shareable(graph, writes, first_own);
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
