#include "pt2/export/trainable.h"

static void **slot_of(Listing *listing, const Node *node) {
    return map_slot(&listing->of_nodes, &node->id, sizeof node->id);
}

void spell_as(Listing *listing, const Node *node, Item *item) {
    *slot_of(listing, node) = item;
}

Node *left_to_broadcast(Node *node) {
    node = node->op == OP_broadcast ? node->inputs[0] : node;
    if (node->op != OP_reshape || rank_of(node->inputs[0]) > rank_of(node))
        return node;
    /* The axis that a computed matrix gains may be a batch of 1, which broadcasting would hide. */
    if (rank_of(node->inputs[0]) > 1 && node->inputs[0]->input_count)
        return node;
    Shape padded = node->inputs[0]->type.shape;
    while (padded.rank < rank_of(node))
        padded = shape_with(&padded, 0, fixed(1));
    return shape_same(&padded, &node->type.shape) ? node->inputs[0] : node;
}

Item *spelled_copy(Listing *listing, Node *node) {
    return CALL(node->type, "aten.clone.default", NODE("self", node));
}

static Item *refuse(Listing *listing, const Node *node, const char *why) {
    const char *reason = string_format(listing->arena, "its %s %s", op_info[node->op].name, why);
    return listing_refusal(listing, node->type, reason);
}

static Item *spell_choice(Listing *listing, Node *node) {
    Item *condition = spelled(listing, node->inputs[0]);
    Item *if_true = spelled_copy(listing, node->inputs[1]); /* a side must not return its input */
    return listing_branch(listing, condition, if_true, spelled_copy(listing, node->inputs[2]));
}

static Item *spell(Listing *listing, Node *node) {
    static const char in_training[] = "is in training mode";
    const Shape *shape = &node->type.shape;
    Node *x = input_of(node, 0);
    Scalar value;
    if (node_is_constant(node, &value))
        return spell_filled(listing, node, value);
    Item *trainable = listing->trainable ? spell_trainable(listing, node) : NULL;
    if (trainable)
        return trainable;
    if (node->op == OP_surrogate)
        return spelled(listing, x);
    Item *whole = spell_whole_layer(listing, node);
    if (whole)
        return whole;
    if (is_elementwise(node->op))
        return spell_elementwise(listing, node);
    switch (node->op) {
    case OP_weight: return spell_weight(listing, node);
    case OP_quantize:
    case OP_dequantize:
    case OP_fake_quantize: return spell_quantization(listing, node);
    case OP_extent:
        return CALL(node->type, "aten.scalar_tensor.default", SIZE("s", node->at->extent),
                    DTYPE("*dtype", I64), ON_CPU);
    case OP_iota:
        return CALL(node->type, "aten.arange.default", SIZE("end", node->at->extent), ON_CPU);
    case OP_reshape: return spell_reshape(listing, node);
    case OP_broadcast:
        return CALL(node->type, "aten.expand.default", NODE("self", left_to_broadcast(node)),
                    SIZES("size", shape->rank, shape->dim));
    case OP_permute:
        return CALL(node->type, "aten.permute.default", NODE("self", x),
                    INTS("dims", shape->rank, node->at->order));
    case OP_slice: return spell_slice(listing, node);
    case OP_unfold: return spell_unfold(listing, node);
    case OP_pad: return spell_pad(listing, node);
    case OP_concat: return spell_concat(listing, node);
    case OP_gather: return spell_gather(listing, node);
    case OP_scatter: return spell_scatter(listing, node);
    case OP_choose: return spell_choice(listing, node);
    case OP_carry:
    case OP_while:
    case OP_final: return spell_loop_node(listing, node);
    case OP_count: return spell_count(listing, node);
    case OP_sum:
    case OP_product:
    case OP_mean:
    case OP_max:
    case OP_min: return spell_reduction(listing, node);
    case OP_argmax:
    case OP_argmin:
    case OP_scan:
    case OP_argsort:
    case OP_softmax:
    case OP_log_softmax: return spell_along_axis(listing, node);
    case OP_nms: return spell_nms(listing, node);
    case OP_matmul:
        return CALL(node->type, "aten.matmul.default", NODE("self", x),
                    NODE("other", node->inputs[1]));
    case OP_conv:
    case OP_conv_transpose: return spell_conv(listing, node);
    case OP_max_pool:
    case OP_avg_pool: return spell_pool(listing, node);
    case OP_batch_norm:
        return node->at->batch_norm.training ? refuse(listing, node, in_training)
                                             : spell_batch_norm(listing, node, false);
    case OP_normalize: return spell_normalize(listing, node);
    case OP_dropout:
        return node->at->dropout.training ? refuse(listing, node, in_training)
                                          : spelled(listing, x);
    case OP_attention:
        return node->at->attention.dropout_rate > 0 ? refuse(listing, node, in_training)
                                                    : spell_attention(listing, node);
    case OP_rnn: return spell_rnn(listing, node);
    case OP_random: return spell_random(listing, node);
    case OP_ctc_loss:
        return CALL(node->type, "aten.ctc_loss.Tensor", NODE("log_probs", x),
                    NODE("targets", node->inputs[1]), NODE("input_lengths", node->inputs[2]),
                    NODE("target_lengths", node->inputs[3]), INT("blank", node->at->ctc.blank),
                    INT("reduction", 0), FLAG("zero_infinity", node->at->ctc.zero_infinity));
    default: return refuse(listing, node, "has no spelling in PyTorch");
    }
}

Item *spelled(Listing *listing, Node *node) {
    if (!node)
        return NULL;
    void **slot = slot_of(listing, node);
    if (*slot)
        return *slot;
    const char *outer_layer = listing->graph->layer;
    bool outer_keeps_dtypes = listing->graph->keeps_dtypes;
    graph_stand_at(listing->graph, node);
    Item *item = spell(listing, node);
    listing->graph->layer = outer_layer;
    listing->graph->keeps_dtypes = outer_keeps_dtypes;
    if (node->op != OP_dequantize) /* each reader has its own, which a back end fuses with it */
        *slot = item;
    return item;
}
