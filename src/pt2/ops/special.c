/* Special functions. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <math.h>

static Node *inverse(Node *x) {
    return op_div(op_like(x, 1), x);
}

/* For positive x: psi(x) = psi(x + 1) - 1 / x, until the asymptotic series is exact in f64. */
static Node *digamma_of_positive(Node *x) {
    enum { SHIFT = 10 };
    static const double series[] = {1.0 / 12,  -691.0 / 32760, 1.0 / 132, -1.0 / 240,
                                    1.0 / 252, -1.0 / 120,     1.0 / 12};
    Node *far = plus(x, SHIFT), *small = inverse(squared(far)), *tail = op_like(x, 0);
    for (int i = 0; i < COUNT_OF(series); i++)
        tail = op_mul(plus(tail, series[i]), small);
    Node *y = op_sub(op_sub(op_unary(OP_log, far), times(inverse(far), 0.5)), tail);
    for (int i = SHIFT - 1; i > 0; i--)
        y = op_sub(y, inverse(plus(x, i)));
    return op_sub(y, inverse(x));
}

/* Below zero, psi(x) = psi(1 - x) - pi / tan(pi x). */
static Node *digamma(Call *call) {
    Node *x = op_cast(arg_self(call), F64), *is_negative = is_less(x, op_like(x, 0));
    Node *y = digamma_of_positive(op_where(is_negative, one_minus(x), x));
    Node *fraction = op_sub(x, op_unary(OP_trunc, x));
    Node *pole = op_div(op_like(x, M_PI), op_unary(OP_tan, times(fraction, M_PI)));
    pole = op_where(truth_of(fraction), pole, op_like(x, NAN));
    return op_cast(op_where(is_negative, op_sub(y, pole), y), recorded_dtype(call));
}

/* Winitzki's estimate is within 0.2%, and each of Halley's steps triples the digits. */
static Node *inverse_erf(Call *call) {
    const double shape = 0.147;
    Node *x = op_cast(arg_self(call), F64), *size = op_unary(OP_abs, x);
    Node *depth = op_unary(OP_neg, op_unary(OP_log1p, op_unary(OP_neg, squared(x))));
    Node *bend = plus(times(depth, -0.5), 2 / (M_PI * shape));
    Node *root = op_unary(OP_sqrt, op_add(squared(bend), times(depth, 1 / shape)));
    Node *y = op_unary(OP_sqrt, at_least(op_sub(root, bend), 0));
    for (int step = 0; step < 3; step++) {
        Node *error = op_where(is_less(size, op_like(x, 0.5)), op_sub(op_unary(OP_erf, y), size),
                               op_sub(one_minus(size), op_unary(OP_erfc, y)));
        Node *slope = times(op_unary(OP_exp, op_unary(OP_neg, squared(y))), M_2_SQRTPI);
        y = op_sub(y, op_div(error, op_add(slope, op_mul(y, error))));
    }
    y = op_where(is_equal(size, op_like(x, 1)), op_like(x, INFINITY), y);
    Node *slope = times(op_unary(OP_exp, squared(y)), 1 / M_2_SQRTPI);
    y = op_surrogate(op_binary(OP_copysign, y, x), sloped(x, slope));
    return op_cast(y, recorded_dtype(call));
}

static Node *normal_distribution(Call *call) {
    return times(op_unary(OP_erfc, times(operand_at(call, 0), -M_SQRT1_2)), 0.5);
}

static Node *entropy(Call *call) {
    Node *x = operand_at(call, 0), *y = op_unary(OP_neg, times_logarithm(x, OP_log, x));
    y = op_where(is_less(x, op_like(x, 0)), op_like(x, -INFINITY), y);
    return op_surrogate(y, sloped(x, op_unary(OP_neg, plus(op_unary(OP_log, x), 1))));
}

static Node *multivariate_log_gamma(Call *call) {
    Node *x = operand_at(call, 0);
    int64_t order = arg_int(call, "p", 1);
    Node *shifts = times(op_cast(op_iota(call->graph, fixed(order)), dtype_of(x)), 0.5);
    Node *terms = op_unary(OP_lgamma, op_sub(op_unsqueeze(x, rank_of(x)), shifts));
    return plus(sum_along(terms, AXIS(rank_of(x))),
                (double)order * ((double)order - 1) * log(M_PI) / 4);
}

const Operator special_operators[] = {
    {"digamma special_digamma special_psi", digamma, 0, 0},
    {"erfinv special_erfinv", inverse_erf, 0, 0},
    {"special_ndtr", normal_distribution, 0, IN_FLOAT},
    {"special_entr", entropy, 0, IN_FLOAT},
    {"mvlgamma special_multigammaln", multivariate_log_gamma, 0, IN_FLOAT},
    {0},
};
