/* Special functions. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <float.h>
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
static Node *digamma_of(Node *x) {
    Node *is_negative = is_less(x, op_like(x, 0));
    Node *y = digamma_of_positive(op_where(is_negative, one_minus(x), x));
    Node *fraction = op_sub(x, op_unary(OP_trunc, x));
    Node *pole = op_div(op_like(x, M_PI), op_unary(OP_tan, times(fraction, M_PI)));
    pole = op_where(truth_of(fraction), pole, op_like(x, NAN));
    return op_where(is_negative, op_sub(y, pole), y);
}

static Node *digamma(Call *call) {
    return op_cast(digamma_of(op_cast(arg_self(call), F64)), recorded_dtype(call));
}

static Node *whole_power(Node *x, int exponent) {
    Node *power = op_like(x, 1);
    for (; exponent; exponent /= 2, x = squared(x))
        power = exponent % 2 ? op_mul(power, x) : power;
    return power;
}

/* Hurwitz's zeta(s, x) for x >= 0: some terms, and Euler and Maclaurin's formula for the rest. */
static Node *zeta_of_positive(int s, Node *x) {
    enum { SHIFT = 16 };
    static const double bernoulli[] = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                       5.0 / 66, -691.0 / 2730, 7.0 / 6};
    Node *near = inverse(plus(x, SHIFT)), *small = squared(near), *tail = op_like(x, 0);
    for (int k = COUNT_OF(bernoulli); k > 0; k--) {
        double factor = tgamma(s + 2 * k - 1) / tgamma(s) / tgamma(2 * k + 1);
        tail = op_mul(plus(tail, bernoulli[k - 1] * factor), small);
    }
    Node *y = op_mul(plus(op_add(tail, times(near, 0.5)), 1.0 / (s - 1)), whole_power(near, s - 1));
    Node *shifts = op_cast(op_iota(x->graph, fixed(SHIFT)), F64);
    Node *terms = inverse(op_add(op_unsqueeze(x, 0), op_along(shifts, 0, rank_of(x) + 1)));
    return op_add(y, sum_along(whole_power(terms, s), AXIS(0)));
}

/* Below zero, the terms are those on both sides of x's fraction, less those beyond x. */
static Node *zeta_of(int s, Node *x) {
    Node *is_negative = is_less(x, op_like(x, 0)),
         *low = op_where(is_negative, x, op_like(x, -0.5));
    Node *fraction = op_sub(low, op_unary(OP_floor, low));
    Node *left =
        op_sub(zeta_of_positive(s, one_minus(fraction)), zeta_of_positive(s, one_minus(low)));
    return op_add(zeta_of_positive(s, op_where(is_negative, fraction, x)),
                  zero_unless(is_negative, times(left, s % 2 ? -1 : 1)));
}

/* Its reflection rounds pi x to x's own dtype, as PyTorch's does, which shows near the poles. */
static Node *trigamma_of(Node *x) {
    Node *wide = op_cast(x, F64), *is_low = is_less(x, op_like(x, 0.5));
    Node *y = zeta_of_positive(2, op_where(is_low, one_minus(wide), wide));
    Node *sine = op_unary(OP_sin, op_cast(times(op_where(is_low, x, op_like(x, 0.5)), M_PI), F64));
    return op_where(is_low, op_sub(op_div(op_like(y, M_PI * M_PI), squared(sine)), y), y);
}

static Node *polygamma(Call *call) {
    enum { MAX_ORDER = 32 };
    int64_t order = arg_int(call, "n", 0);
    if (order < 0 || order > MAX_ORDER)
        unsupported("orders outside 0 to %d are not supported", MAX_ORDER);
    Node *x = arg_as(call, "self", working_dtype(call)), *y;
    if (order < 2)
        y = order ? trigamma_of(x) : digamma_of(op_cast(x, F64));
    else
        y = times(zeta_of((int)order + 1, op_cast(x, F64)),
                  (order % 2 ? 1 : -1) * tgamma((double)order + 1));
    return op_cast(y, recorded_dtype(call));
}

enum { FIRST_ORDER = 1, SCALED = 2 };

/* The modified Bessel function I of order 0 or 1: its power series up to where the asymptotic one
 * is exact in f64. The scaled one is divided by exp |x|. */
static Node *bessel_i(Call *call) {
    enum { LIMIT = 20, NEAR_TERMS = 36, FAR_TERMS = 18 };
    int order = call->variant & FIRST_ORDER;
    Node *x = op_cast(arg_self(call), F64), *size = op_unary(OP_abs, x);
    Node *is_near = is_less(size, op_like(x, LIMIT)), *near = zero_unless(is_near, x);
    Node *far = op_where(is_near, op_like(x, LIMIT), size), *small = inverse(far);
    Node *series = op_like(x, 1), *tail = series;
    for (int k = NEAR_TERMS; k > 0; k--)
        series = plus(op_mul(series, times(squared(near), 0.25 / (k * (k + order)))), 1);
    for (int k = FAR_TERMS; k > 0; k--)
        tail = plus(op_mul(tail, times(small, ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8.0 * k))),
                    1);
    tail = op_div(tail, op_unary(OP_sqrt, times(far, 2 * M_PI)));
    if (call->variant & SCALED)
        series = op_mul(series, op_unary(OP_exp, op_unary(OP_neg, size)));
    else
        tail = op_mul(tail, op_unary(OP_exp, far));
    if (order) {
        series = op_mul(series, times(near, 0.5));
        tail = op_binary(OP_copysign, tail, x);
    }
    return op_cast(op_where(is_near, series, tail), recorded_dtype(call));
}

/* A step of 0.625 to 1.25 times the gap rounds to the neighbour. Tiny numbers are scaled up for it,
 * or the step itself would be rounded. */
static Node *next_after(Call *call) {
    static const struct {
        double half_gap, least, greatest;
    } limits[] = {[F16] = {0x1p-11, 0x1p-24, 0x1.ffcp15},
                  [BF16] = {0x1p-8, 0x1p-133, 0x1.fep127},
                  [F32] = {0x1p-24, 0x1p-149, FLT_MAX},
                  [F64] = {0x1p-53, 0x1p-1074, DBL_MAX}};
    DType dtype = recorded_dtype(call);
    if (!is_float(dtype))
        reject("it takes only floats");
    Node *given = arg_as(call, "self", dtype), *goal = arg_as(call, "other", dtype);
    Node *x = op_cast(given, F64), *size = op_unary(OP_abs, x);
    Node *scale = op_where(is_less(size, op_like(x, 0x1p-900)), op_like(x, 0x1p200), op_like(x, 1));
    Node *step = greater_of(times(op_mul(size, scale), 1.25 * limits[dtype].half_gap),
                            times(scale, limits[dtype].least));
    step = op_where(is_less(given, goal), step, op_unary(OP_neg, step));
    Node *y = op_div(op_add(op_mul(x, scale), step), scale);
    y = op_where(is_infinite(x), op_like(x, limits[dtype].greatest), y);
    y = op_cast(op_where(truth_of(x), op_binary(OP_copysign, y, x), y), dtype);
    y = op_where(either(is_equal(given, goal), is_nan(goal)), goal, y);
    return op_surrogate(y, zero_unless(negated(is_equal(given, goal)), given));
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
    {"polygamma special_polygamma", polygamma, 0, 0},
    {"i0 special_i0 special_modified_bessel_i0", bessel_i, 0, 0},
    {"special_i1 special_modified_bessel_i1", bessel_i, FIRST_ORDER, 0},
    {"special_i0e", bessel_i, SCALED, 0},
    {"special_i1e", bessel_i, FIRST_ORDER | SCALED, 0},
    {"nextafter", next_after, 0, 0},
    {"erfinv special_erfinv", inverse_erf, 0, 0},
    {"special_ndtr", normal_distribution, 0, IN_FLOAT},
    {"special_entr", entropy, 0, IN_FLOAT},
    {"mvlgamma special_multigammaln", multivariate_log_gamma, 0, IN_FLOAT},
    {0},
};
