/* Checks a batch's labels on the host, and counts those that count. */
#include "step/loss.h"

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

int64_t find_outside_unit(const Tensor *labels) {
    for (int64_t i = 0, count = tensor_count(labels); i < count; i++)
        if (!(tensor_get(labels, i) >= 0 && tensor_get(labels, i) <= 1))
            return i;
    return -1;
}

double loss_weigh(const Loss *loss, const Tensor *scores, const Tensor *labels) {
    int64_t all = tensor_count(scores);
    if (!all || (loss->kind != LOSS_CROSS_ENTROPY && loss->kind != LOSS_COSINE))
        return (double)all;
    int axis = loss->kind == LOSS_COSINE ? scores->rank - 1 : loss_likely_axis(loss, scores->rank);
    if (!labels || is_float(labels->dtype))
        return (double)all / (double)scores->shape[axis];
    const int64_t *values = labels->data;
    const float *weights = loss->class_weights.data;
    double weight = 0;
    for (int64_t i = 0, count = values ? tensor_count(labels) : 0; i < count; i++)
        if (values[i] != loss->ignore_index &&
            !(loss->shifts && i % labels->shape[labels->rank - 1] == 0))
            weight += weights ? weights[values[i]] : 1;
    return weight;
}

static void check_classes(const Loss *loss, int64_t classes, const Tensor *labels) {
    const int64_t *values = labels->data;
    for (int64_t i = 0, all = tensor_count(labels); values && i < all; i++)
        if (values[i] != loss->ignore_index && (values[i] < 0 || values[i] >= classes))
            reject("the label %" PRId64 " is out of range: the model has %" PRId64
                   " classes, numbered from 0",
                   values[i], classes);
}

static void check_values(Arena *arena, const Loss *loss, const Tensor *scores,
                         const Tensor *labels) {
    if (!tensor_is_like(scores, labels))
        reject("the labels are %s, but %s needs them like the model's output, %s",
               tensor_describe(arena, labels), loss_name(loss), tensor_describe(arena, scores));
    if (loss->kind == LOSS_COSINE && (!scores->rank || scores->shape[scores->rank - 1] < 2))
        reject("cosine needs vectors along the last axis, and the model gives %s",
               tensor_describe(arena, scores));
    int64_t wrong = loss->kind == LOSS_BCE && labels->data ? find_outside_unit(labels) : -1;
    if (wrong >= 0)
        reject("bce takes labels from 0 to 1, and one is %g", tensor_get(labels, wrong));
}

void loss_check_labels(Arena *arena, const Loss *loss, const Tensor *scores, const Tensor *labels) {
    if (!is_float(scores->dtype))
        reject("the model's first output is %s, and a loss needs floats",
               tensor_describe(arena, scores));
    if (loss->kind != LOSS_CROSS_ENTROPY) {
        check_values(arena, loss, scores, labels);
        return;
    }
    int axis = loss_class_axis(loss, scores, labels);
    bool is_soft = is_float(labels->dtype);
    if ((labels->dtype != I64 && !is_soft) || axis < 0)
        reject("the labels are %s, but cross-entropy needs int64 class numbers shaped like the "
               "model's output, %s, less its axis of classes, or probabilities just like it",
               tensor_describe(arena, labels), tensor_describe(arena, scores));
    if (loss->shifts && (is_soft || labels->rank != 2))
        reject("the labels are %s, but next-token needs int64 tokens in [N, length]",
               tensor_describe(arena, labels));
    if (loss->class_weights.data && loss->class_weights.shape[0] != scores->shape[axis])
        reject("--class-weights has %" PRId64 " values, and the model has %" PRId64 " classes",
               loss->class_weights.shape[0], scores->shape[axis]);
    if (!is_soft)
        check_classes(loss, scores->shape[axis], labels);
    else if (labels->data && find_improbable(labels, axis) >= 0)
        reject("the labels are floats, but no probabilities that add up to 1 along dimension %d; "
               "the loss for real targets is mse, and for several labels a sample bce",
               axis);
}
