#include "graph/ops.h"

#include <limits.h>

enum { MANY = INT_MAX };

const OpInfo op_info[OP_COUNT] = {
#define OP(name, least, most, attributes, class, policy) \
    {#name, least, most, ATTRIBUTES_##attributes, CLASS_##class, POLICY_##policy},
#include "graph/ops.def"
#undef OP
};

size_t attribute_bytes(AttributeKind kind) {
    static const size_t bytes[] = {
#define X(kind, member) \
    [ATTRIBUTES_##kind] = \
        offsetof(Attributes, member) + sizeof(__typeof__(((Attributes *)0)->member)),
        ATTRIBUTE_KINDS(X)
#undef X
    };
    return bytes[kind];
}

static void map_each(Expr *exprs, int64_t count, Expr (*map)(void *, Expr), void *context) {
    for (int64_t i = 0; i < count; i++)
        exprs[i] = map(context, exprs[i]);
}

void attributes_map(AttributeKind kind, Attributes *at, Expr (*map)(void *, Expr), void *context) {
    switch (kind) {
    case ATTRIBUTES_INPUT:
        map_each(at->input.type.shape.dim, at->input.type.shape.rank, map, context);
        break;
    case ATTRIBUTES_EXTENT: map_each(&at->extent, 1, map, context); break;
    case ATTRIBUTES_SHAPE: map_each(at->shape.dim, at->shape.rank, map, context); break;
    case ATTRIBUTES_SLICE:
        map_each(&at->slice.start, 1, map, context);
        map_each(&at->slice.count, 1, map, context);
        break;
    case ATTRIBUTES_UNFOLD: map_each(&at->unfold.size, 1, map, context); break;
    case ATTRIBUTES_PAD:
        map_each(at->pad.before, MAX_RANK, map, context);
        map_each(at->pad.after, MAX_RANK, map, context);
        break;
    case ATTRIBUTES_RANDOM:
        map_each(&at->random.low, 1, map, context);
        map_each(&at->random.high, 1, map, context);
        break;
    case ATTRIBUTES_CONTRACT: map_each(&at->contract.columns, 1, map, context); break;
    case ATTRIBUTES_REPEAT: map_each(&at->repeat.count, 1, map, context); break;
    default: break;
    }
}
