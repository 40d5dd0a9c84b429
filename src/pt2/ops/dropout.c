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

Node *dropout_mask_of_quotient(Call *call) {
    const Value *dividend = arg_at(call, 0), *divisor = arg_at(call, 1);
    if (dividend->kind != VALUE_TENSOR || divisor->kind != VALUE_REAL)
        return NULL;
    const Node *draw = dividend->node;
    const double *chance = map_find(&call->importer->chances, &draw, sizeof(Node *));
    if (!chance || !(fabs(*chance - divisor->real) < 1e-12))
        return NULL;
    return op_make(OP_dropout, ((Attributes){.dropout = {true, 1 - *chance}}),
                   filled(call->graph, dtype_of(draw), draw->type.shape, 1));
}

const Operator dropout_operators[] = {
    {"dropout", dropout, 0, VIEW},
    {"native_dropout", dropout, 0, 0},
    {"feature_dropout", dropout, BY_CHANNEL, VIEW},
    {"alpha_dropout feature_alpha_dropout", dropout, SELF_NORMALIZING, VIEW},
    {0},
};
