/* What model.eval() does, for a graph that was exported while training. */
#include "passes/passes.h"

#include "graph/build.h"
#include "graph/rewrite.h"

#include <string.h>

bool node_is_training(const Node *node) {
    return is_in_training_mode(node) && (node->op != OP_dropout || node->at->dropout.rate > 0);
}

static Node *switch_to_eval(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)rewrite;
    Attributes at;
    if (old->op == OP_dropout)
        return inputs[0];
    if (old->op == OP_detach || old->op == OP_surrogate)
        return inputs[0];
    if (old->op == OP_where && inputs[1] == inputs[2]) /* as when one side was detached */
        return inputs[1];
    /* A dropout of a constant, at the rate 1, is how a graph asks for its mode. */
    Scalar known;
    if (old->op == OP_cast && node_is_constant(inputs[0], &known))
        return op_cast(inputs[0], dtype_of(old));
    if (old->op == OP_where && node_is_constant(inputs[0], &known))
        return inputs[known.integer ? 1 : 2];
    if (is_training_norm(old)) {
        at.batch_norm = old->at->batch_norm;
        at.batch_norm.training = false;
    } else if (old->op == OP_attention && old->at->attention.dropout_rate > 0) {
        at.attention = old->at->attention;
        at.attention.dropout_rate = 0;
    } else {
        return NULL;
    }
    return op_make_from(old->op, &at, old->input_count, inputs);
}

char *batch_counter_name(Arena *arena, const char *statistic) {
    const char *dot = strrchr(statistic, '.');
    return string_format(arena, "%.*snum_batches_tracked", dot ? (int)(dot + 1 - statistic) : 0,
                         statistic);
}

/* The names of the buffers that training batch norms write. The batch counter is no operand, so
 * only its name, beside the running mean's, ties it to its layer. */
static Map find_statistics(Arena *arena, const Graph *graph) {
    Map names = map_start(arena);
    FOR_EACH (node, graph->nodes) {
        if (!is_training_norm(*node))
            continue;
        for (int i = 3; i < 5; i++) {
            if ((*node)->inputs[i]->op != OP_weight)
                continue;
            const char *name = (*node)->inputs[i]->at->weight->name;
            map_put(&names, name, *node);
            map_put(&names, batch_counter_name(arena, name), *node);
        }
    }
    return names;
}

Graph without_norm_updates(Arena *arena, const Graph *graph) {
    Map statistics = find_statistics(arena, graph);
    Graph rest = *graph;
    memset(&rest.updates, 0, sizeof rest.updates);
    FOR_EACH (update, graph->updates)
        if (!map_get(&statistics, update->target->at->weight->name))
            PUSH(arena, rest.updates, *update);
    return rest;
}

Graph *pass_eval_mode(const Graph *graph) {
    Arena *scratch = arena_create(graph->arena);
    Graph without_statistics = without_norm_updates(scratch, graph);
    Graph *result = graph_rewrite(&without_statistics, switch_to_eval, NULL);
    arena_free(scratch);
    return result;
}
