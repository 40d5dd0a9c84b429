#include "step/loss.h"

#include "autograd/rules.h"

static const char *const names[] = {[LOSS_CROSS_ENTROPY] = "cross-entropy",
                                    [LOSS_MSE] = "mse",
                                    [LOSS_BCE] = "bce",
                                    [LOSS_L1] = "l1",
                                    [LOSS_COSINE] = "cosine",
                                    [LOSS_OUTPUT] = "output",
                                    [LOSS_MODULE] = "a module"};
static const char NEXT_TOKEN[] = "next-token";

Loss loss_named(const char *name) {
    Loss loss = {LOSS_CROSS_ENTROPY, DEFAULT_IGNORE_INDEX,
                 .shifts = string_equal(name, NEXT_TOKEN)};
    while (!loss.shifts && loss.kind < LOSS_MODULE && !string_equal(name, names[loss.kind]))
        loss.kind++;
    return loss;
}

const char *loss_name(const Loss *loss) {
    return loss->shifts ? NEXT_TOKEN : names[loss->kind];
}

Node *sum_of_all(Node *x) {
    return op_reshape(op_reduce(OP_sum, x, AXIS(rank_of(x)) - 1), (Shape){0});
}

static Node *as_real(Node *like, Expr count) {
    return op_cast(op_extent(like->graph, count), dtype_of(like));
}

static Mean mean_of(Node *losses) {
    return (Mean){sum_of_all(losses), as_real(losses, shape_count(&losses->type.shape))};
}

static Node *positions_of(Node *scores, int axis) {
    Shape rest = shape_without(&scores->type.shape, axis);
    return as_real(scores, shape_count(&rest));
}

static Node *times_class_weights(const Loss *loss, Node *x, int axis) {
    if (!loss->class_weights.data)
        return x;
    Node *weights = op_weight(
        x->graph, weight_of_tensor(x->graph->arena, "class weights", &loss->class_weights));
    return op_mul(x, op_along(op_cast(weights, dtype_of(x)), axis, rank_of(x)));
}

static Node *smoothing_share(const Loss *loss, Node *scores, int axis) {
    return op_div(op_like(scores, loss->smoothing), as_real(scores, extent_of(scores, axis)));
}

static Mean soft_cross_entropy(const Loss *loss, Node *scores, Node *labels, int axis) {
    Node *shares = scaled_by(op_cast(labels, dtype_of(scores)), loss->smoothing - 1);
    if (loss->smoothing > 0)
        shares = op_sub(shares, smoothing_share(loss, scores, axis));
    shares = times_class_weights(loss, shares, axis);
    return (Mean){sum_of_all(op_mul(shares, op_on_axis(OP_log_softmax, scores, axis))),
                  positions_of(scores, axis)};
}

/* The last position has no next token, and is ignored. */
static Node *shifted(const Loss *loss, Node *labels) {
    Expr before[] = {fixed(0), fixed(-1)}, after[] = {fixed(0), fixed(1)};
    return loss->shifts ? op_pad(labels, before, after, (Scalar){.integer = loss->ignore_index})
                        : labels;
}

static Node *counts(const Loss *loss, Node *labels, int axis) {
    Node *ignored = op_integer(labels->graph, I64, loss->ignore_index);
    return op_unsqueeze(op_binary(OP_ne, shifted(loss, labels), ignored), axis);
}

Node *loss_class_labels(const Loss *loss, Node *labels, int axis) {
    Node *counted = counts(loss, labels, axis);
    return op_where(counted, op_unsqueeze(op_cast(shifted(loss, labels), I32), axis),
                    op_integer(labels->graph, I32, -1));
}

static Mean cross_entropy(const Loss *loss, Node *scores, Node *labels, int axis) {
    Node *label = loss_class_labels(loss, labels, axis);
    Node *classes = op_along(op_cast(op_iota(scores->graph, extent_of(scores, axis)), I32), axis,
                             rank_of(scores));
    Node *logs = times_class_weights(loss, op_on_axis(OP_log_softmax, scores, axis), axis);
    Node *is_label = op_binary(OP_eq, classes, label);
    Node *terms = scaled_by(only_where(is_label, logs), loss->smoothing - 1);
    if (loss->smoothing > 0) {
        Node *share = smoothing_share(loss, scores, axis);
        terms = op_sub(terms, op_mul(only_where(counts(loss, labels, axis), logs), share));
    }
    Node *total = sum_of_all(terms);
    Node *weights =
        op_cast(loss->class_weights.data ? is_label : counts(loss, labels, axis), dtype_of(scores));
    return (Mean){total, sum_of_all(times_class_weights(loss, weights, axis))};
}

static Mean binary_cross_entropy(Node *logits, Node *labels) {
    Node *tail = op_unary(OP_exp, op_unary(OP_neg, op_unary(OP_abs, logits)));
    Node *softplus =
        op_add(op_binary(OP_maximum, logits, op_like(logits, 0)), op_unary(OP_log1p, tail));
    /* The slope is known in closed form, and then has no kink at zero. */
    Node *slope = op_detach(op_sub(op_unary(OP_sigmoid, logits), labels));
    return mean_of(op_surrogate(op_sub(softplus, op_mul(logits, labels)), op_mul(logits, slope)));
}

static Node *dot(Node *a, Node *b) {
    return op_reduce(OP_sum, op_mul(a, b), AXIS(rank_of(a) - 1));
}

/* With the epsilon of nn.CosineEmbeddingLoss. */
Node *cosine_similarity(Node *a, Node *b) {
    Node *epsilon = op_like(a, 1e-12);
    Node *squares = op_mul(op_add(dot(a, a), epsilon), op_add(dot(b, b), epsilon));
    return op_div(dot(a, b), op_unary(OP_sqrt, squares));
}

Mean loss_term(const Loss *loss, Node *scores, Node *labels, int axis) {
    scores = widened(scores);
    if (loss->kind == LOSS_CROSS_ENTROPY)
        return (is_float(dtype_of(labels)) ? soft_cross_entropy : cross_entropy)(loss, scores,
                                                                                 labels, axis);
    labels = op_cast(labels, dtype_of(scores));
    if (loss->kind == LOSS_BCE)
        return binary_cross_entropy(scores, labels);
    if (loss->kind == LOSS_COSINE)
        return mean_of(taken_from(1, cosine_similarity(scores, labels)));
    Node *error = op_sub(scores, labels);
    return mean_of(loss->kind == LOSS_L1 ? op_unary(OP_abs, error) : op_mul(error, error));
}

static Mean divergence(const Loss *loss, Node *scores, Node *teacher, Node *labels, int axis) {
    Node *wanted = op_on_axis(OP_log_softmax, teacher, axis), *shares = op_unary(OP_exp, wanted);
    /* A class that the teacher masks adds nothing, though its logarithm is not finite. */
    Node *adds = compare_with(OP_ne, shares, 0), *weight = positions_of(scores, axis);
    if (labels && !is_float(dtype_of(labels))) {
        adds = op_binary(OP_bit_and, adds, counts(loss, labels, axis));
        weight = sum_of_all(op_cast(counts(loss, labels, axis), dtype_of(scores)));
    }
    Node *gaps = op_sub(wanted, op_on_axis(OP_log_softmax, scores, axis));
    return (Mean){sum_of_all(only_where(adds, op_mul(shares, gaps))), weight};
}

Mean loss_teacher_term(const Loss *loss, Node *scores, Node *teacher, double temperature,
                       Node *labels, int axis) {
    scores = widened(scores);
    teacher = op_cast(teacher, dtype_of(scores));
    if (loss->kind != LOSS_CROSS_ENTROPY && loss->kind != LOSS_BCE)
        return loss_term(loss, scores, teacher, axis);
    scores = op_div(scores, op_like(scores, temperature));
    teacher = op_div(teacher, op_like(scores, temperature));
    Mean mean = loss->kind == LOSS_BCE ? binary_cross_entropy(scores, op_unary(OP_sigmoid, teacher))
                                       : divergence(loss, scores, teacher, labels, axis);
    mean.total = scaled_by(mean.total, temperature * temperature);
    return mean;
}
