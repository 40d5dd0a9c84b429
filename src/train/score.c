#include "train/score.h"

#include <math.h>

int64_t highest_of(const Tensor *tensor, Line line) {
    int64_t best = 0;
    double highest = -INFINITY;
    for (int64_t c = 0; c < line.classes; c++) {
        double score = tensor_get(tensor, line.first + c * line.stride);
        if (score > highest) {
            highest = score;
            best = c;
        }
    }
    return best;
}

/* With `soft` labels, `label` is their likeliest class. */
static Guess score_label(ScoreSums *sums, const Loss *loss, const Tensor *output, Line line,
                         int64_t label, const Tensor *soft) {
    int64_t best = highest_of(output, line);
    double highest = tensor_get(output, line.first + best * line.stride);
    double total = 0, exponentials = 0, shares = soft ? 0 : 1;
    double expected = soft ? 0 : tensor_get(output, line.first + label * line.stride);
    for (int64_t c = 0, at = line.first; c < line.classes; c++, at += line.stride) {
        double score = tensor_get(output, at);
        total += score;
        exponentials += exp(score - highest);
        shares += soft ? tensor_get(soft, at) : 0;
        expected += soft ? tensor_get(soft, at) * score : 0;
    }
    double normalizer = highest + log(exponentials), smoothing = loss->smoothing;
    sums->loss += (1 - smoothing) * (shares * normalizer - expected);
    if (smoothing > 0) /* or a masked class's minus infinity would make a NaN */
        sums->loss += smoothing * (normalizer - total / (double)line.classes);
    sums->correct += best == label && !isnan(normalizer);
    sums->labels++;
    return (Guess){label, best};
}

void score_add(ScoreSums *sums, const Loss *loss, const Tensor *output, const Tensor *labels,
               int64_t count, Guess *guesses) {
    if (loss->kind == LOSS_MSE) {
        ensure(tensor_count(output) == tensor_count(labels));
        for (int64_t i = 0; i < count; i++)
            sums->loss += pow(tensor_get(output, i) - tensor_get(labels, i), 2);
        sums->labels += count;
        return;
    }
    int axis = loss_class_axis(loss, output, labels);
    ensure(axis >= 0);
    int64_t classes = output->shape[axis], stride = 1;
    while (++axis < output->rank)
        stride *= output->shape[axis];
    const Tensor *soft = is_float(labels->dtype) ? labels : NULL;
    int shift = loss->shifts;
    for (int64_t i = 0; i < (soft ? count / classes : count); i++) {
        if (shift && (i + 1) % labels->shape[1] == 0)
            continue;
        Line line = {i / stride * classes * stride + i % stride, stride, classes};
        int64_t label = soft ? highest_of(soft, line) : ((const int64_t *)labels->data)[i + shift];
        if (!soft && label == loss->ignore_index)
            continue;
        if (label < 0 || label >= classes)
            reject("it has changed while in use");
        Guess guess = score_label(sums, loss, output, line, label, soft);
        if (guesses)
            *guesses++ = guess;
    }
}

Score score_of(const ScoreSums *sums, const Loss *loss, int64_t samples, Ranks *ranks) {
    double all[] = {sums->loss, (double)sums->correct, (double)sums->labels};
    ranks_reduce(ranks, REDUCE_SUM, all, COUNT_OF(all));
    return (Score){samples, all[0] / all[2], loss->kind == LOSS_MSE ? NAN : all[1] / all[2]};
}
