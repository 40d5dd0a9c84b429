#include "train/compare.h"

#include "quant/record.h"

struct Comparison {
    Evaluation *reference, *other;
    bool has_classes;
    int64_t choices, agreements;
    Fidelity fidelity;
};

Comparison *comparison_start(Arena *arena, Evaluation *reference, Evaluation *other,
                             bool has_classes) {
    Comparison *comparison = NEW(arena, Comparison);
    *comparison = (Comparison){.reference = reference, .other = other, .has_classes = has_classes};
    return comparison;
}

static int64_t likeliest(const Tensor *scores, int64_t first, int64_t stride, int64_t classes) {
    int64_t best = 0;
    for (int64_t c = 1; c < classes; c++)
        if (tensor_get(scores, first + c * stride) > tensor_get(scores, first + best * stride))
            best = c;
    return best;
}

static void count_agreements(Comparison *comparison, const Tensor *a, const Tensor *b, int axis) {
    int64_t classes = a->shape[axis], stride = 1;
    while (++axis < a->rank)
        stride *= a->shape[axis];
    for (int64_t i = 0, count = tensor_count(a) / classes; i < count; i++) {
        int64_t first = i / stride * classes * stride + i % stride;
        comparison->agreements +=
            likeliest(a, first, stride, classes) == likeliest(b, first, stride, classes);
        comparison->choices++;
    }
}

bool comparison_advance(Comparison *comparison) {
    evaluation_advance(comparison->reference);
    bool more = evaluation_advance(comparison->other);
    int axis;
    Tensor a = evaluation_output(comparison->reference, &axis);
    Tensor b = evaluation_output(comparison->other, &axis);
    ensure(tensor_count(&a) == tensor_count(&b));
    for (int64_t i = 0, count = is_float(a.dtype) ? tensor_count(&a) : 0; i < count; i++) {
        double expected = tensor_get(&a, i), actual = tensor_get(&b, i);
        if (isinf(expected) && actual == expected) /* a masked score */
            continue;
        comparison->fidelity.signal += expected * expected;
        comparison->fidelity.noise += (actual - expected) * (actual - expected);
    }
    if (comparison->has_classes)
        count_agreements(comparison, &a, &b, axis < 0 ? 1 : axis);
    return more;
}

Difference comparison_result(const Comparison *comparison, Ranks *ranks) {
    double sums[] = {(double)comparison->agreements, (double)comparison->choices,
                     comparison->fidelity.signal, comparison->fidelity.noise};
    ranks_reduce(ranks, REDUCE_SUM, sums, COUNT_OF(sums));
    return (Difference){evaluation_score(comparison->reference),
                        evaluation_score(comparison->other), sums[0] / sums[1],
                        decibels((Fidelity){sums[2], sums[3]})};
}
