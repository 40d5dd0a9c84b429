/* Dropout, and the same written out as x * (bernoulli(p) / p), as stochastic depth is. */
#include "pt2/importer.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

#include <math.h>

enum { BY_CHANNEL = 1, SELF_NORMALIZING = 2 };

static Node *dropout(Call *call) {
    Node *x = arg_self(call);
    double rate = arg_real(call, "p", 0.5);
    bool training = arg_bool(call, "train", true);
    call->copies = training && rate > 0;
    if (call->variant & SELF_NORMALIZING && call->copies)
        unsupported("it is supported only in eval mode; call model.eval() before exporting");
    if (!is_float(dtype_of(x)) || rate == 0 || call->variant & SELF_NORMALIZING)
        return x;
    Axes shared = call->variant & BY_CHANNEL ? all_axes(rank_of(x)) & ~3 : 0;
    return op_make(OP_dropout,
                   ((Attributes){.dropout = {training, rate, shared, call->source.mode}}), x);
}

void dropout_offer_mask(Call *call, const Node *draw, double chance) {
    if (chance > 0 && chance <= 1)
        *map_slot(&call->importer->masks, &draw, sizeof(Node *)) =
            op_make(OP_dropout, ((Attributes){.dropout = {true, 1 - chance}}),
                    filled(call->graph, dtype_of(draw), draw->type.shape, 1));
}

static Node *mask_of(const Importer *importer, const Node *draw) {
    return map_find(&importer->masks, &draw, sizeof(Node *));
}

Node *dropout_mask_of_quotient(Call *call) {
    const Value *dividend = arg_at(call, 0), *divisor = arg_at(call, 1);
    if (dividend->kind != VALUE_TENSOR || divisor->kind != VALUE_REAL)
        return NULL;
    Node *mask = mask_of(call->importer, dividend->node);
    return mask && fabs(1 - mask->at->dropout.rate - divisor->real) < 1e-12 ? mask : NULL;
}

void dropout_check_masks(Importer *importer, const bool *live) {
    Graph *graph = importer->graph;
    FOR_EACH (draw, graph->nodes) {
        const Node *mask = live[(*draw)->id] ? mask_of(importer, *draw) : NULL;
        if (!mask || !live[mask->id])
            continue;
        graph->layer = mask->layer;
        importer_add_missing(importer, "aten.bernoulli",
                             "a draw that is divided by its probability counts as dropout, so "
                             "nothing else may read it; write x * draw / p");
        graph->layer = "";
    }
}

const Operator dropout_operators[] = {
    {"dropout", dropout, 0, VIEW},
    {"native_dropout", dropout, 0, 0},
    {"feature_dropout", dropout, BY_CHANNEL, VIEW},
    {"alpha_dropout feature_alpha_dropout", dropout, SELF_NORMALIZING, VIEW},
    {0},
};
