#include "autograd/rules.h"
#include "autograd/step.h"

#include <inttypes.h>

static bool is_without_axis(const Tensor *output, int axis, const Tensor *labels) {
    bool same = axis < output->rank && labels->rank == output->rank - 1;
    for (int i = 0; same && i < labels->rank; i++)
        same = labels->shape[i] == output->shape[i + (i >= axis)];
    return same;
}

int loss_class_axis(const Tensor *output, const Tensor *labels) {
    /* Where both fit, three axes are a sequence of tokens and more are a picture. */
    int last = output->rank - 1, likely = output->rank > 3 ? 1 : last,
        other = output->rank > 3 ? last : 1;
    if (output->rank < 1)
        return -1;
    return is_without_axis(output, likely, labels)  ? likely
           : is_without_axis(output, other, labels) ? other
                                                    : -1;
}

static int64_t count_classes(const Loss *loss, int64_t classes, const Tensor *labels) {
    const int64_t *values = labels->data;
    int64_t all = tensor_count(labels), count = 0;
    for (int64_t i = 0; values && i < all; i++) {
        if (values[i] == loss->ignore_index)
            continue;
        if (values[i] < 0 || values[i] >= classes)
            reject("the label %" PRId64 " is out of range: the model has %" PRId64
                   " classes, numbered from 0",
                   values[i], classes);
        count++;
    }
    return count;
}

int64_t loss_check_labels(Arena *arena, const Loss *loss, const Tensor *output,
                          const Tensor *labels) {
    if (!is_float(output->dtype))
        reject("the model's first output is %s, and a loss needs floats",
               tensor_describe(arena, output));
    if (loss->kind == LOSS_MSE) {
        bool same = labels->dtype == output->dtype && labels->rank == output->rank;
        for (int i = 0; same && i < output->rank; i++)
            same = labels->shape[i] == output->shape[i];
        if (!same)
            reject("the labels are %s, but the mean squared error needs them like the model's "
                   "output, %s",
                   tensor_describe(arena, labels), tensor_describe(arena, output));
        return tensor_count(labels);
    }
    int axis = loss_class_axis(output, labels);
    if (labels->dtype != I64 || axis < 0)
        reject("the labels are %s, but cross-entropy needs int64 class numbers shaped like the "
               "model's output, %s, less its axis of classes",
               tensor_describe(arena, labels), tensor_describe(arena, output));
    return count_classes(loss, output->shape[axis], labels);
}

static Node *sum_of_all(Node *x) {
    return op_reshape(op_reduce(OP_sum, x, AXIS(rank_of(x)) - 1), (Shape){0});
}

Node *loss_total(const Loss *loss, Node *output, Node *labels, int axis) {
    Graph *graph = output->graph;
    output = widened(output);
    if (loss->kind == LOSS_MSE) {
        Node *error = op_sub(output, op_cast(labels, dtype_of(output)));
        return sum_of_all(op_mul(error, error));
    }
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
