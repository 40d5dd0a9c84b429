/* Losses. */
#include "pt2/assertions.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <math.h>
#include <string.h>

enum { REDUCE_NONE, REDUCE_MEAN, REDUCE_SUM };

static Node *total_of(Node *x) {
    return sum_along(x, all_axes(rank_of(x)));
}

static int64_t reduction_of(Call *call) {
    static const char *const names[] = {"none", "mean", "sum"};
    if (arg(call, "reduction")->kind == VALUE_STRING)
        return arg_choice(call, "reduction", COUNT_OF(names), names);
    return strstr(call->name, "_no_reduction") ? REDUCE_NONE
                                               : arg_int(call, "reduction", REDUCE_MEAN);
}

/* A mean divides by `total_weight`, or if that is NULL by the count. */
static Node *reduced_by_weight(Call *call, Node *losses, Node *total_weight) {
    int64_t reduction = reduction_of(call);
    if (reduction != REDUCE_MEAN)
        return reduction == REDUCE_NONE ? losses : total_of(losses);
    Node *count = size_as(call->graph, shape_count(&losses->type.shape), dtype_of(losses));
    return op_div(total_of(losses), total_weight ? total_weight : count);
}

static Node *reduced(Call *call, Node *losses) {
    return reduced_by_weight(call, losses, NULL);
}

static Node *weighted(Call *call, Node *losses) {
    return op_mul(losses, arg_as_or(call, "weight", dtype_of(losses), 1));
}

static Node *absolute_error(Call *call) {
    return op_unary(OP_abs, operands_combined(call, OP_sub, 0, 1));
}

static Node *l1_loss(Call *call) {
    return reduced(call, absolute_error(call));
}

static Node *mse_loss(Call *call) {
    return reduced(call, squared(operands_combined(call, OP_sub, 0, 1)));
}

/* Huber's loss, the variant, is smooth L1 times the knee. */
static Node *smooth_l1_loss(Call *call) {
    Node *error = absolute_error(call), *knee = arg_as_or(call, "beta|delta", dtype_of(error), 1);
    Node *losses = op_where(is_less(error, knee), op_div(times(squared(error), 0.5), knee),
                            op_sub(error, times(knee, 0.5)));
    return reduced(call, call->variant ? op_mul(losses, knee) : losses);
}

static Node *binary_cross_entropy(Call *call) {
    Node *x = operand_at(call, 0), *target = op_reshape(operand_at(call, 1), x->type.shape);
    call_forbid(call, either(is_outside(x, 0, 1), is_outside(target, 0, 1)),
                "a binary cross-entropy's inputs and targets must be between 0 and 1");
    Node *yes = op_unary(OP_log, x), *no = op_unary(OP_log1p, op_unary(OP_neg, x));
    Node *losses =
        op_sub(op_mul(plus(target, -1), at_least(no, -100)), op_mul(target, at_least(yes, -100)));
    /* PyTorch bounds the slope in another way than the loss. */
    Node *slope = op_div(op_sub(x, target), at_least(op_mul(one_minus(x), x), 1e-12));
    Node *stand_in = op_add(sloped(x, slope), sloped(target, op_sub(no, yes)));
    return reduced(call, weighted(call, op_surrogate(losses, stand_in)));
}

static Node *binary_cross_entropy_with_logits(Call *call) {
    Node *x = operand_at(call, 0), *target = operand_at(call, 1), *yes = log_sigmoid_of(x);
    if (arg_is_given(call, "pos_weight"))
        yes =
            op_mul(yes, plus(op_mul(plus(arg_as(call, "pos_weight", dtype_of(x)), -1), target), 1));
    return reduced(call, weighted(call, op_sub(op_mul(one_minus(target), x), yes)));
}

static Node *kl_div(Call *call) {
    Node *x = operand_at(call, 0), *target = operand_at(call, 1);
    if (arg_bool(call, "log_target", false))
        return reduced(call, op_mul(op_unary(OP_exp, target), op_sub(target, x)));
    return reduced(call, op_sub(times_logarithm(target, OP_log, target), op_mul(target, x)));
}

static Node *poisson_nll_loss(Call *call) {
    Node *x = operand_at(call, 0), *target = operand_at(call, 1);
    Node *log_rate = op_unary(OP_log, plus(x, arg_real(call, "eps", 1e-8)));
    Node *losses = arg_bool(call, "log_input", true)
                       ? op_sub(op_unary(OP_exp, x), op_mul(target, x))
                       : op_sub(x, op_mul(target, log_rate));
    Node *stirling = op_add(op_sub(op_mul(target, op_unary(OP_log, target)), target),
                            times(op_unary(OP_log, times(target, 2 * M_PI)), 0.5));
    if (arg_bool(call, "full", false))
        losses = op_add(losses, zero_unless(is_less(op_like(x, 1), target), stirling));
    return reduced(call, losses);
}

static Node *soft_margin_loss(Call *call) {
    Node *agreement = op_mul(operand_at(call, 0), operand_at(call, 1));
    return reduced(call, op_unary(OP_neg, log_sigmoid_of(agreement)));
}

static Node *is_number(Node *x, double number) {
    return is_equal(x, op_like(x, number));
}

static Node *hinge(Node *x) {
    return clamped(OP_maximum, x, op_like(x, 0));
}

static Node *hinge_embedding_loss(Call *call) {
    Node *x = operand_at(call, 0), *target = operand_at(call, 1);
    Node *apart = hinge(op_sub(arg_as_or(call, "margin", dtype_of(x), 1), x));
    return reduced(call, op_add(zero_unless(negated(is_number(target, 1)), apart),
                                zero_unless(negated(is_number(target, -1)), x)));
}

static Node *margin_ranking_loss(Call *call) {
    DType dtype = RESULT_TYPE(call, arg_at(call, 0), arg_at(call, 1), arg_at(call, 2));
    Node *gap = op_cast(operands_combined(call, OP_sub, 0, 1), dtype);
    Node *lag = op_mul(op_unary(OP_neg, arg_as(call, "target", dtype)), gap);
    lag = plus(op_cast(lag, working_dtype(call)), arg_real(call, "margin", 0));
    return reduced(call, hinge(lag));
}

static Node *dot_product(Call *call, int first, int second) {
    Node *products = operands_combined(call, OP_mul, first, second);
    return sum_along(products, last_axes(1, rank_of(products)));
}

static Node *cosine_embedding_loss(Call *call) {
    Node *sizes =
        op_mul(plus(dot_product(call, 0, 0), 1e-12), plus(dot_product(call, 1, 1), 1e-12));
    Node *cosine = op_div(dot_product(call, 0, 1), op_unary(OP_sqrt, sizes));
    Node *target = operand_at(call, 2);
    Node *apart = hinge(plus(cosine, -arg_real(call, "margin", 0)));
    return reduced(call, op_where(is_number(target, 1), one_minus(cosine),
                                  zero_unless(is_number(target, -1), apart)));
}

static Node *distance_between(Call *call, int first, int second) {
    Node *gap = operands_combined(call, OP_sub, first, second);
    Axes last = last_axes(rank_of(gap) > 0, rank_of(gap));
    gap = plus(gap, arg_real(call, "eps", 1e-6));
    return op_drop_axes(vector_norm(gap, last, arg_real(call, "p", 2)), last);
}

static Node *triplet_margin_loss(Call *call) {
    Node *near = distance_between(call, 0, 1), *far = distance_between(call, 0, 2);
    if (arg_bool(call, "swap", false))
        far = lesser_of(far, distance_between(call, 1, 2));
    return reduced(call, hinge(op_sub(plus(near, arg_real(call, "margin", 1)), far)));
}

/* [..., classes] as [samples, classes]. */
static Node *as_samples(Node *x) {
    x = with_an_axis(x);
    return join_axes(x, 0, rank_of(x) - 1);
}

static Node *mean_of_each(Node *terms, Expr classes, Shape shape) {
    Node *sums = sum_along(terms, all_axes(rank_of(terms)) & ~AXIS(0));
    return op_reshape(op_div(sums, size_as(terms->graph, classes, dtype_of(terms))), shape);
}

static Node *multi_margin_loss(Call *call) {
    Node *x = as_samples(operand_at(call, 0)), *given = arg_as(call, "target", I64);
    Node *target = op_along(given, 0, 2);
    Node *shortfall = op_sub(arg_as_or(call, "margin", dtype_of(x), 1), gather_along(x, 1, target));
    Node *terms = at_least(op_add(shortfall, x), 0);
    terms = arg_real(call, "p", 1) == 1 ? terms : squared(terms);
    if (arg_is_given(call, "weight"))
        terms = op_mul(terms, op_take(flattened(arg_tensor(call, "weight")), 0, target, false));
    terms = zero_unless(op_binary(OP_ne, positions_along(x, 1), target), terms);
    return reduced(call, mean_of_each(terms, extent_of(x, 1), given->type.shape));
}

/* A row of targets ends at its first negative one. The terms are [sample, target, class]. */
static Node *multilabel_margin_loss(Call *call) {
    Node *scores = operand_at(call, 0), *x = as_samples(scores);
    Node *target = as_samples(arg_as(call, "target", I64));
    Node *is_known = is_less(target, op_extent(call->graph, extent_of(x, 1)));
    call_forbid(call, either(is_less(target, op_like(target, -1)), negated(is_known)),
                "each target must be a class or -1");
    Node *is_listed = op_scan(op_binary(OP_le, op_like(target, 0), target), 1, COMBINE_MIN);
    target = zero_unless(is_listed, target);
    Node *counts = op_unsqueeze(is_listed, 2);
    Node *names = both(counts, is_equal(op_unsqueeze(target, 2), positions_along(x, 1)));
    Node *is_target = op_reduce(OP_max, names, AXIS(1));
    Node *shortfall = op_unsqueeze(one_minus(gather_along(x, 1, target)), 2);
    Node *terms = at_least(op_add(shortfall, op_unsqueeze(x, 1)), 0);
    terms = zero_unless(both(counts, negated(is_target)), terms);
    Shape samples = shape_part(&scores->type.shape, 0, rank_of(scores) == 2);
    give(call, reduced(call, mean_of_each(terms, extent_of(x, 1), samples)));
    return op_reshape(op_cast(is_target, dtype_of(x)), scores->type.shape);
}

static int class_axis(const Node *x) {
    last_axes(1, rank_of(x));
    return rank_of(x) > 1;
}

static Node *weighted_by_class(Call *call, Node *x) {
    Node *weights = arg_as_or(call, "weight", dtype_of(x), 1);
    return op_mul(x, op_along(weights, class_axis(x), rank_of(x)));
}

/* With smoothing, that share of each target is spread over all the classes. */
static Node *give_likelihood_loss(Call *call, Node *log_shares, double smoothing) {
    int axis = class_axis(log_shares);
    Shape samples = shape_without(&log_shares->type.shape, axis);
    Node *target = op_reshape(arg_as(call, "target", I64), samples);
    Node *counts = op_binary(OP_ne, target, arg_as_or(call, "ignore_index", I64, -100));
    target = zero_unless(counts, target);
    Node *weights = arg_as_or(call, "weight", dtype_of(log_shares), 1);
    weights = rank_of(weights) ? op_take(weights, 0, target, false) : weights;
    Node *picked = op_squeeze(gather_along(log_shares, axis, op_unsqueeze(target, axis)), axis);
    Node *gains = times(op_mul(picked, weights), 1 - smoothing);
    if (smoothing > 0) {
        Node *spread = op_reduce(OP_mean, weighted_by_class(call, log_shares), AXIS(axis));
        gains = op_add(gains, times(op_squeeze(spread, axis), smoothing));
    }
    Node *total_weight = total_of(zero_unless(counts, weights));
    give(call, reduced_by_weight(call, zero_unless(counts, op_unary(OP_neg, gains)), total_weight));
    bool is_unweighed = rank_of(target) && reduction_of(call) == REDUCE_NONE;
    return is_unweighed ? op_like(total_weight, 0) : total_weight;
}

static Node *nll_loss(Call *call) {
    return give_likelihood_loss(call, operand_at(call, 0), 0);
}

static Node *cross_entropy(Call *call) {
    Node *x = operand_at(call, 0);
    int axis = class_axis(x);
    Node *log_shares = op_on_axis(OP_log_softmax, x, axis);
    double smoothing = arg_real(call, "label_smoothing", 0);
    if (!is_float(dtype_of(arg_tensor(call, "target"))))
        return give_likelihood_loss(call, log_shares, smoothing);
    arg_ignore(call, "ignore_index");
    Node *even =
        op_div(op_like(x, smoothing), size_as(call->graph, extent_of(x, axis), dtype_of(x)));
    Node *target = op_add(times(operand_at(call, 1), 1 - smoothing), even);
    Node *gains = sum_along(weighted_by_class(call, op_mul(log_shares, target)), AXIS(axis));
    return reduced(call, op_unary(OP_neg, gains));
}

/* Its chunks only save memory, and its later results are gradients that it keeps for itself. */
static Node *linear_cross_entropy(Call *call) {
    arg_ignore(call, "batch_chunk_size|acc_policy|acc_dtype|allow_retain_graph|compute_input_grad|"
                     "compute_linear_weight_grad|compute_linear_bias_grad");
    Node *scores = linear_layer(require_rank(arg_self(call), 2), arg_tensor(call, "linear_weight"),
                                arg_optional_tensor(call, "linear_bias"));
    give_likelihood_loss(call, op_on_axis(OP_log_softmax, scores, 1),
                         arg_real(call, "label_smoothing", 0));
    return NULL;
}

const Operator loss_operators[] = {
    {"l1_loss", l1_loss, 0, IN_FLOAT},
    {"mse_loss", mse_loss, 0, IN_FLOAT},
    {"smooth_l1_loss", smooth_l1_loss, false, IN_FLOAT},
    {"huber_loss", smooth_l1_loss, true, IN_FLOAT},
    {"binary_cross_entropy", binary_cross_entropy, 0, IN_FLOAT},
    {"binary_cross_entropy_with_logits", binary_cross_entropy_with_logits, 0, IN_FLOAT},
    {"kl_div", kl_div, 0, IN_FLOAT},
    {"poisson_nll_loss", poisson_nll_loss, 0, IN_FLOAT},
    {"soft_margin_loss", soft_margin_loss, 0, IN_FLOAT},
    {"hinge_embedding_loss", hinge_embedding_loss, 0, IN_FLOAT},
    {"margin_ranking_loss", margin_ranking_loss, 0, IN_FLOAT},
    {"cosine_embedding_loss", cosine_embedding_loss, 0, IN_FLOAT},
    {"triplet_margin_loss", triplet_margin_loss, 0, IN_FLOAT},
    {"multi_margin_loss", multi_margin_loss, 0, IN_FLOAT},
    {"multilabel_margin_loss multilabel_margin_loss_forward", multilabel_margin_loss, 0, IN_FLOAT},
    {"nll_loss nll_loss2d nll_loss_nd nll_loss_forward nll_loss2d_forward", nll_loss, 0, IN_FLOAT},
    {"cross_entropy_loss", cross_entropy, 0, IN_FLOAT},
    {"torch_nn._linear_cross_entropy_batch_chunked.default "
     "torch_nn._linear_cross_entropy_batch_chunked_no_reduction.default",
     linear_cross_entropy, 0, IN_FLOAT},
    {0},
};
