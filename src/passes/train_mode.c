#include "passes/passes.h"

#include "graph/build.h"
#include "graph/rewrite.h"

static bool knows_source(const Node *node) {
    return (node->op == OP_dropout && node->at->dropout.source_mode) ||
           (node->op == OP_batch_norm && node->at->batch_norm.source_mode) ||
           (node->op == OP_attention && node->at->attention.source_rate > 0);
}

typedef struct {
    bool switches, freezes_norms;
} Modes;

static bool starts_training(const Node *norm, Node **inputs) {
    if (inputs[3]->op != OP_weight || inputs[4]->op != OP_weight)
        unsupported("it was exported in eval mode, with statistics that are no plain buffers, so "
                    "it may or may not be meant to train: export after model.train(), or use "
                    "--freeze-norms");
    if (norm->at->batch_norm.momentum == 0 && !norm->at->batch_norm.source_mode)
        unsupported("it was exported in eval mode with a momentum of 0, which may stand for None: "
                    "give it a momentum and export after model.train(), or use --freeze-norms");
    return true;
}

static Node *set_mode(Rewrite *rewrite, const Node *old, Node **inputs) {
    const Modes *modes = rewrite->context;
    Attributes at;
    if (old->op == OP_dropout && modes->switches) {
        at.dropout = old->at->dropout;
        at.dropout.training = at.dropout.source_mode != SOURCE_EVAL;
    } else if (old->op == OP_attention && modes->switches) {
        at.attention = old->at->attention;
        at.attention.dropout_rate = at.attention.source_rate;
    } else if (old->op == OP_batch_norm && (modes->switches || modes->freezes_norms)) {
        at.batch_norm = old->at->batch_norm;
        at.batch_norm.training = !modes->freezes_norms &&
                                 at.batch_norm.source_mode != SOURCE_EVAL &&
                                 starts_training(old, inputs);
    } else {
        return NULL;
    }
    return op_make_from(old->op, &at, old->input_count, inputs);
}

Graph *pass_train_mode(const Graph *graph, bool freezes_norms, bool is_modeless) {
    Modes modes = {true, freezes_norms};
    bool restores = false; /* the modes of the training export that the file was written from */
    FOR_EACH (node, graph->nodes) {
        modes.switches &= !is_in_training_mode(*node);
        restores |= knows_source(*node);
    }
    Graph rest = without_norm_updates(graph->arena, graph);
    Graph *result = graph_rewrite(&rest, set_mode, &modes);
    if (modes.switches && !restores && !is_modeless)
        graph_note(
            result,
            "the model seems to have been exported in eval mode. Any %sdropout layers are switched "
            "to training, but such a file keeps no stochastic depth or attention dropout, and no "
            "dropout at all if it was decomposed: call model.train() before exporting to have "
            "those",
            freezes_norms ? "" : "batch norms and ");
    return result;
}
