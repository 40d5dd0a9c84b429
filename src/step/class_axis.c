/* Which axis of a model's scores holds the classes. The labels' shape usually tells. It does not
 * when a sequence is as long as there are classes, and then the model's last layer does. */
#include "step/loss.h"

#include <inttypes.h>

/* The input that gives the node its shape, or NULL. */
static const Node *main_input(const Node *node) {
    for (int i = 0; i < node->input_count && is_elementwise(node->op); i++)
        if (node->inputs[i]->op != OP_broadcast && node->inputs[i]->op != OP_weight)
            return node->inputs[i];
    return node->input_count ? node->inputs[0] : NULL;
}

/* Where an axis of the node lies in its input, or -1. */
static int axis_before(const Node *node, const Node *input, int axis) {
    if (node->op == OP_permute)
        return (int)node->at->order[axis];
    if (node->op != OP_reshape)
        return rank_of(input) == rank_of(node) ? axis : -1;
    int last = rank_of(input) - 1;
    bool keeps_last = last >= 0 && axis == rank_of(node) - 1 &&
                      expr_same(extent_of(node, axis), extent_of(input, last));
    return keeps_last ? last : -1;
}

static bool is_of_a_weight(const Node *node) {
    while (is_view(node->op) || node->op == OP_dequantize || node->op == OP_cast)
        node = node->inputs[0];
    return node->op == OP_weight;
}

static bool holds_features(const Node *node, int axis) {
    while (node && axis >= 0) {
        if (node->op == OP_conv || node->op == OP_conv_transpose)
            return axis == 1;
        if (node->op == OP_softmax || node->op == OP_log_softmax)
            return axis == node->at->axis;
        if (node->op == OP_matmul && is_of_a_weight(node->inputs[1]))
            return axis == rank_of(node) - 1;
        if (node->op == OP_matmul)
            return axis == rank_of(node) - 2 && is_of_a_weight(node->inputs[0]);
        if (node->op == OP_rnn || node->op == OP_gather)
            return axis == rank_of(node) - 1;
        const Node *input = main_input(node);
        axis = input ? axis_before(node, input, axis) : -1;
        node = input;
    }
    return false;
}

ClassPlace loss_class_place(const Node *scores) {
    if (rank_of(scores) < 3)
        return CLASSES_UNKNOWN;
    int last = rank_of(scores) - 1;
    bool second_is_fixed = expr_is_fixed(extent_of(scores, 1));
    if (second_is_fixed != expr_is_fixed(extent_of(scores, last)))
        return second_is_fixed ? CLASSES_SECOND : CLASSES_LAST;
    if (holds_features(scores, 1))
        return CLASSES_SECOND;
    return holds_features(scores, last) ? CLASSES_LAST : CLASSES_UNKNOWN;
}

static bool is_without_axis(const Tensor *output, int axis, const Tensor *labels) {
    bool same = axis < output->rank && labels->rank == output->rank - 1;
    for (int i = 0; same && i < labels->rank; i++)
        same = labels->shape[i] == output->shape[i + (i >= axis)];
    return same;
}

int loss_likely_axis(const Loss *loss, int rank) {
    if (rank < 3 || loss->shifts || loss->classes == CLASSES_LAST)
        return rank - 1;
    return loss->classes == CLASSES_SECOND || rank > 3 ? 1 : rank - 1;
}

int loss_class_axis(const Loss *loss, const Tensor *output, const Tensor *labels) {
    if (output->rank < 1)
        return -1;
    int likely = loss_likely_axis(loss, output->rank), other = likely == 1 ? output->rank - 1 : 1;
    if (is_float(labels->dtype))
        return tensor_is_like(output, labels) ? likely : -1;
    if (!is_without_axis(output, likely, labels))
        return is_without_axis(output, other, labels) ? other : -1;
    if (output->rank == 3 && loss->classes == CLASSES_UNKNOWN && !loss->shifts &&
        output->shape[1] > 1 && is_without_axis(output, other, labels))
        reject("the model's first output has two axes of %" PRId64
               ", and either could be the classes'; export it with the length dynamic, or with a "
               "log_softmax over the classes at its end",
               output->shape[1]);
    return likely;
}
