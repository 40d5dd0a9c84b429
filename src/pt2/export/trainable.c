#include "pt2/export/trainable.h"

#include "graph/quantize.h"
#include "graph/rewrite.h"
#include "passes/passes.h"
#include "pt2/modes.h"

typedef struct Trainable {
    bool was_training; /* so the layers that are in eval mode were put there on purpose */
    const Cut **cuts;  /* by id in the graph that is being rewritten */
    Map causes;        /* of a lost gradient, by the id of the node that stands for it */
} Trainable;

bool was_exported_for_training(const Model *model) {
    FOR_EACH (node, model->graph->nodes)
        if (is_in_training_mode(*node))
            return true;
    return false;
}

/* A cut gets a node of its own, so that no speller looks through it. */
static Node *mark_cut(Rewrite *rewrite, const Node *old, Node **inputs) {
    Trainable *trainable = rewrite->context;
    const Cut *cut = trainable->cuts[old->id];
    if (!cut || !old->input_count)
        return NULL;
    Node *x = op_make_from(old->op, old->at, old->input_count, inputs), *twice[] = {x, x};
    if (!cut->cause)
        return op_make_from(OP_detach, NULL, 1, &x);
    Node *mark = op_make_from(OP_surrogate, NULL, 2, twice);
    *map_slot(&trainable->causes, &mark->id, sizeof mark->id) = (void *)cut->cause;
    return mark;
}

Listing listing_start_trainable(Arena *arena, const Model *model) {
    /* The cuts' nodes go through the copy as further outputs. */
    Graph source = without_norm_updates(arena, model->graph);
    int outputs = source.outputs.capacity = source.outputs.count;
    FOR_EACH (cut, model->cuts)
        PUSH(arena, source.outputs, (Port){"", (Node *)cut->node});
    Graph *copy = graph_copy(arena, &source, NULL, NULL);
    Trainable *trainable = NEW(arena, Trainable);
    *trainable = (Trainable){was_exported_for_training(model),
                             NEW_ARRAY(arena, const Cut *, copy->nodes.count), map_start(arena)};
    for (int i = model->cuts.count - 1; i >= 0; i--) /* a node's first is the one reported */
        trainable->cuts[copy->outputs.items[outputs + i].node->id] = &model->cuts.items[i];
    copy->outputs.count = outputs;
    Listing listing = listing_start(arena, graph_rewrite(copy, mark_cut, trainable));
    listing.trainable = trainable;
    return listing;
}

static Item *with_modes(Listing *listing, Item *item, CallModes modes) {
    modes_record(listing->arena, item->call, modes);
    return item;
}

static CallModes source_mode(const Listing *listing, bool is_training, int64_t recorded) {
    if (is_training || recorded)
        return (CallModes){.mode = is_training ? SOURCE_TRAINING : (SourceMode)recorded};
    return (CallModes){.mode = listing->trainable->was_training ? SOURCE_EVAL : SOURCE_UNKNOWN};
}

static Item *spell_dropout(Listing *listing, Node *node) {
    const Attributes *at = node->at;
    const char *target =
        at->dropout.shared ? "aten.feature_dropout.default" : "aten.dropout.default";
    return with_modes(listing,
                      CALL(node->type, target, NODE("input", node->inputs[0]),
                           REAL("p", at->dropout.rate), FLAG("train", false)),
                      source_mode(listing, at->dropout.training, at->dropout.source_mode));
}

static Item *spell_norm(Listing *listing, Node *node) {
    const Attributes *at = node->at;
    return with_modes(listing, spell_batch_norm(listing, node, at->batch_norm.per_sample),
                      source_mode(listing, at->batch_norm.training, at->batch_norm.source_mode));
}

Item *spell_untracked_write(Listing *listing, Item *target, Item *value) {
    Item *detached = CALL(target->type, "aten.detach.default", TENSOR("self", target));
    return CALL(target->type, "aten.copy_.default", TENSOR("self", detached), TENSOR("src", value));
}

/* A copy of the stand-in, which keeps its place in autograd's history and gets the values. */
static Item *spell_surrogate(Listing *listing, Node *node) {
    const char *cause = map_find(&listing->trainable->causes, &node->id, sizeof node->id);
    Item *value = spelled(listing, node->inputs[0]);
    if (cause)
        return with_modes(listing, CALL(node->type, "aten.alias.default", TENSOR("self", value)),
                          (CallModes){.lost_gradient = cause});
    if (node->inputs[0] == node->inputs[1])
        return value;
    Item *copy = spelled_copy(listing, node->inputs[1]);
    Item *write = spell_untracked_write(listing, copy, value);
    Item *result = CALL(node->type, "aten.alias.default", TENSOR("self", copy));
    PUSH(listing->arena, result->reads, write);
    return result;
}

/* The gradient goes straight through to each element that is not clamped. */
static Node *fake_quantized(Node *node) {
    Quantization quantization = quantization_of(node, node->inputs);
    Node *x = node->inputs[0];
    RoundTrip trip = round_trip_of(x, &quantization);
    Node *is_within = op_binary(OP_eq, trip.steps, trip.clamped);
    return op_surrogate(trip.value, op_where(is_within, x, op_like(x, 0)));
}

/* amax shares a gradient among equal elements, and max gives it to the first. */
static Item *spell_first_extreme(Listing *listing, Node *node) {
    Item *item = spelled(listing, node->inputs[0]);
    for (int axis = rank_of(node) - 1; axis >= 0; axis--) {
        if (!(node->at->axes & AXIS(axis)))
            continue;
        Type type = item->type;
        type.shape.dim[axis] = fixed(1);
        item = CALL(type, node->op == OP_max ? "aten.max.dim" : "aten.min.dim",
                    TENSOR("self", item), INT("dim", axis), FLAG("keepdim", true));
        listing_next_result(listing, item, (Type){.dtype = I64, .shape = type.shape});
    }
    return item;
}

Item *spell_trainable(Listing *listing, Node *node) {
    const Attributes *at = node->at;
    switch (node->op) {
    case OP_dropout: return spell_dropout(listing, node);
    case OP_batch_norm: return spell_norm(listing, node);
    case OP_attention: {
        double rate = at->attention.dropout_rate;
        return with_modes(listing, spell_attention(listing, node),
                          (CallModes){.dropout_rate = rate > 0 ? rate : at->attention.source_rate});
    }
    case OP_surrogate: return spell_surrogate(listing, node);
    case OP_fake_quantize: return spelled(listing, fake_quantized(node));
    case OP_max:
    case OP_min: return at->to_first ? spell_first_extreme(listing, node) : NULL;
    default: return NULL;
    }
}
