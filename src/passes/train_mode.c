#include "passes/passes.h"

#include "graph/build.h"
#include "graph/rewrite.h"

static bool is_training(const Node *node) {
    return (node->op == OP_dropout && node->at->dropout.training) ||
           (node->op == OP_batch_norm && node->at->batch_norm.training) ||
           (node->op == OP_attention && node->at->attention.dropout_rate > 0);
}

static Node *switch_to_training(Rewrite *rewrite, const Node *old, Node **inputs) {
    Attributes at;
    if (old->op == OP_dropout) {
        at.dropout = old->at->dropout;
        at.dropout.training = true;
    } else if (old->op == OP_batch_norm) {
        if (inputs[3]->op != OP_weight || inputs[4]->op != OP_weight) {
            graph_note(rewrite->to, "it stays in eval mode, since its running statistics cannot "
                                    "be updated");
            return NULL;
        }
        if (old->at->batch_norm.momentum == 0)
            graph_note(rewrite->to, "its momentum is 0, as None is in an eval export, so its "
                                    "running statistics will not change");
        at.batch_norm = old->at->batch_norm;
        at.batch_norm.training = true;
    } else {
        return NULL;
    }
    return op_make_from(old->op, &at, old->input_count, inputs);
}

Graph *pass_train_mode(const Graph *graph) {
    FOR_EACH (node, graph->nodes)
        if (is_training(*node))
            return graph_rewrite(graph, NULL, NULL);
    Graph *result = graph_rewrite(graph, switch_to_training, NULL);
    graph_note(result, "the model was exported in eval mode. Its batch norms and dropout layers "
                       "are switched to training, but such a file keeps no stochastic depth or "
                       "attention dropout, and no dropout at all if it was decomposed: call "
                       "model.train() before exporting to have those");
    return result;
}
