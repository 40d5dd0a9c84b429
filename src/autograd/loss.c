#include "autograd/rules.h"
#include "autograd/step.h"

#include <inttypes.h>
#include <math.h>

int64_t find_improbable(const Tensor *labels, int axis) {
    static const double slack = 0.01; /* enough for probabilities that were kept in 16 bits */
    int64_t classes = labels->shape[axis], stride = 1;
    while (++axis < labels->rank)
        stride *= labels->shape[axis];
    for (int64_t i = 0, count = classes ? tensor_count(labels) / classes : 0; i < count; i++) {
        int64_t first = i / stride * classes * stride + i % stride;
        double sum = 0;
        for (int64_t c = 0; c < classes; c++) {
            double share = tensor_get(labels, first + c * stride);
            sum += share >= 0 ? share : NAN;
        }
        if (!(fabs(sum - 1) <= slack))
            return first;
    }
    return -1;
}

int64_t loss_count_labels(const Loss *loss, const Tensor *labels) {
    int64_t all = tensor_count(labels), count = 0;
    if (loss->kind == LOSS_MSE || !all)
        return all;
    if (is_float(labels->dtype))
        return all / labels->shape[loss_likely_axis(loss, labels->rank)];
    const int64_t *values = labels->data;
    for (int64_t i = 0; values && i < all; i++)
        count += values[i] != loss->ignore_index &&
                 !(loss->shifts && i % labels->shape[labels->rank - 1] == 0);
    return count;
}

static void check_classes(const Loss *loss, int64_t classes, const Tensor *labels) {
    const int64_t *values = labels->data;
    for (int64_t i = 0, all = tensor_count(labels); values && i < all; i++)
        if (values[i] != loss->ignore_index && (values[i] < 0 || values[i] >= classes))
            reject("the label %" PRId64 " is out of range: the model has %" PRId64
                   " classes, numbered from 0",
                   values[i], classes);
}

int64_t loss_check_labels(Arena *arena, const Loss *loss, const Tensor *output,
                          const Tensor *labels) {
    if (!is_float(output->dtype))
        reject("the model's first output is %s, and a loss needs floats",
               tensor_describe(arena, output));
    if (loss->kind == LOSS_MSE) {
        if (!loss_labels_are_like(output, labels))
            reject("the labels are %s, but the mean squared error needs them like the model's "
                   "output, %s",
                   tensor_describe(arena, labels), tensor_describe(arena, output));
        return tensor_count(labels);
    }
    int axis = loss_class_axis(loss, output, labels);
    bool is_soft = is_float(labels->dtype);
    if ((labels->dtype != I64 && !is_soft) || axis < 0)
        reject("the labels are %s, but cross-entropy needs int64 class numbers shaped like the "
               "model's output, %s, less its axis of classes, or probabilities just like it",
               tensor_describe(arena, labels), tensor_describe(arena, output));
    if (loss->shifts && (is_soft || labels->rank != 2))
        reject("the labels are %s, but next-token needs int64 tokens in [N, length]",
               tensor_describe(arena, labels));
    if (!is_soft)
        check_classes(loss, output->shape[axis], labels);
    else if (labels->data && find_improbable(labels, axis) >= 0)
        reject("the labels are floats, but no probabilities that add up to 1 along dimension %d; "
               "the loss for real targets is mse",
               axis);
    return loss_count_labels(loss, labels);
}

static Node *sum_of_all(Node *x) {
    return op_reshape(op_reduce(OP_sum, x, AXIS(rank_of(x)) - 1), (Shape){0});
}

static Node *soft_cross_entropy(const Loss *loss, Node *output, Node *labels, int axis) {
    Node *shares = scaled_by(op_cast(labels, dtype_of(output)), loss->smoothing - 1);
    if (loss->smoothing > 0) {
        Node *classes = op_extent(output->graph, extent_of(output, axis));
        shares = op_sub(
            shares, op_div(op_like(output, loss->smoothing), op_cast(classes, dtype_of(output))));
    }
    return sum_of_all(op_mul(shares, op_on_axis(OP_log_softmax, output, axis)));
}

/* The last position has no next token, and is ignored. */
static Node *next_tokens(const Loss *loss, Node *labels) {
    Expr before[] = {fixed(0), fixed(-1)}, after[] = {fixed(0), fixed(1)};
    return op_pad(labels, before, after, (Scalar){.integer = loss->ignore_index});
}

Node *loss_total(const Loss *loss, Node *output, Node *labels, int axis) {
    Graph *graph = output->graph;
    output = widened(output);
    if (loss->kind == LOSS_MSE) {
        Node *error = op_sub(output, op_cast(labels, dtype_of(output)));
        return sum_of_all(op_mul(error, error));
    }
    if (loss->is_soft)
        return soft_cross_entropy(loss, output, labels, axis);
    labels = loss->shifts ? next_tokens(loss, labels) : labels;
    Node *counts =
        op_unsqueeze(op_binary(OP_ne, labels, op_integer(graph, I64, loss->ignore_index)), axis);
    Node *label =
        op_where(counts, op_unsqueeze(op_cast(labels, I32), axis), op_integer(graph, I32, -1));
    Node *classes =
        op_along(op_cast(op_iota(graph, extent_of(output, axis)), I32), axis, rank_of(output));
    Node *logs = op_on_axis(OP_log_softmax, output, axis);
    Node *terms =
        scaled_by(only_where(op_binary(OP_eq, classes, label), logs), loss->smoothing - 1);
    if (loss->smoothing > 0) {
        Node *share = op_div(op_like(logs, loss->smoothing),
                             op_cast(op_extent(graph, extent_of(output, axis)), dtype_of(logs)));
        terms = op_sub(terms, op_mul(only_where(counts, logs), share));
    }
    return sum_of_all(terms);
}
