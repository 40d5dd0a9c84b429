/* Gradients of elementwise operators. At a kink each takes the value that PyTorch does. */
#include "autograd/rules.h"

#include <math.h>

static Node *plus(Node *x, double number) {
    return op_add(x, op_like(x, number));
}

static Node *inverse(Node *x) {
    return op_div(op_like(x, 1), x);
}

static Node *square(Node *x) {
    return op_mul(x, x);
}

/* Where no gradient arrives none leaves, though the slope be infinite. One operator of PyTorch's is
 * often several here, with a pole or an overflow on the side of a `where` that is not taken. */
static Node *unless_idle(Node *g, Node *share) {
    return only_where(compare_with(OP_ne, g, 0), share);
}

/* Whether x sums squares or other powers. Its root is a norm or a standard deviation, which PyTorch
 * takes to be flat at 0, where any other root is infinitely steep. */
static bool sums_powers(const Node *x) {
    while (is_view(x->op) || x->op == OP_cast || x->op == OP_div)
        x = x->inputs[0];
    if (x->op != OP_sum && x->op != OP_mean)
        return false;
    const Node *term = x->inputs[0];
    return term->op == OP_pow || term->op == OP_sqrt || term->op == OP_mul;
}

static Node *flat_at_zero(Node *x, Node *share) {
    return sums_powers(x) ? only_where(compare_with(OP_ne, x, 0), share) : share;
}

/* The asymptotic series, after stepping up to where it holds and reflecting negative arguments. */
static Node *digamma(Node *narrow) {
    enum { STEPS = 10 };
    static const double series[] = {691. / 32760, -1. / 132, 1. / 240,
                                    -1. / 252,    1. / 120,  -1. / 12};
    Node *x = op_cast(narrow, F64), *negative = compare_with(OP_lt, x, 0);
    Node *z = op_where(negative, taken_from(1, x), x);
    Node *sum =
        only_where(negative, op_div(op_like(x, -M_PI), op_unary(OP_tan, scaled_by(x, M_PI))));
    for (int i = 0; i < STEPS; i++)
        sum = op_sub(sum, inverse(plus(z, i)));
    Node *far = plus(z, STEPS), *small = inverse(square(far)), *tail = op_like(x, 0);
    for (int i = 0; i < COUNT_OF(series); i++)
        tail = op_mul(plus(tail, series[i]), small);
    sum = op_add(sum, op_sub(op_unary(OP_log, far), op_div(op_like(x, 0.5), far)));
    return op_cast(op_add(sum, tail), dtype_of(narrow));
}

static Node *gaussian(Node *x, double rate, double factor) {
    return scaled_by(op_unary(OP_exp, scaled_by(square(x), -rate)), factor);
}

/* The slope of x * sigmoid(u), where u has the slope `rise`. */
static Node *gated_slope(Node *x, Node *u, Node *rise) {
    Node *gate = op_unary(OP_sigmoid, u);
    return op_mul(gate, plus(op_mul(op_mul(x, rise), taken_from(1, gate)), 1));
}

static Node *gelu_tanh_slope(Node *x) {
    const double scale = M_2_SQRTPI * M_SQRT2, cubic = 0.044715 * scale;
    Node *u = op_mul(x, plus(scaled_by(square(x), cubic), scale));
    return gated_slope(x, u, plus(scaled_by(square(x), 3 * cubic), scale));
}

/* Of a smooth function, where y is its value. */
static Node *slope_of(Op op, Node *x, Node *y) {
    switch (op) {
    case OP_exp: return y;
    case OP_exp2: return scaled_by(y, M_LN2);
    case OP_expm1: return plus(y, 1);
    case OP_log: return inverse(x);
    case OP_log2: return inverse(scaled_by(x, M_LN2));
    case OP_log10: return inverse(scaled_by(x, M_LN10));
    case OP_log1p: return inverse(plus(x, 1));
    case OP_sin: return op_unary(OP_cos, x);
    case OP_cos: return op_unary(OP_neg, op_unary(OP_sin, x));
    case OP_tan: return plus(square(y), 1);
    case OP_asin: return inverse(op_unary(OP_sqrt, taken_from(1, square(x))));
    case OP_acos: return op_unary(OP_neg, slope_of(OP_asin, x, y));
    case OP_atan: return inverse(plus(square(x), 1));
    case OP_sinh: return op_unary(OP_cosh, x);
    case OP_cosh: return op_unary(OP_sinh, x);
    case OP_tanh: return taken_from(1, square(y));
    case OP_asinh: return inverse(op_unary(OP_sqrt, plus(square(x), 1)));
    case OP_acosh: return inverse(op_unary(OP_sqrt, plus(square(x), -1)));
    case OP_atanh: return inverse(taken_from(1, square(x)));
    case OP_erf: return gaussian(x, 1, M_2_SQRTPI);
    case OP_erfc: return gaussian(x, 1, -M_2_SQRTPI);
    case OP_lgamma: return digamma(x);
    case OP_sigmoid: return op_mul(y, taken_from(1, y));
    case OP_silu: return gated_slope(x, x, op_like(x, 1));
    case OP_gelu_tanh: return gelu_tanh_slope(x);
    case OP_gelu: {
        Node *below = scaled_by(plus(op_unary(OP_erf, scaled_by(x, M_SQRT1_2)), 1), 0.5);
        return op_add(below, op_mul(x, gaussian(x, 0.5, M_2_SQRTPI * M_SQRT1_2 / 2)));
    }
    default: unreachable(); /* a test differentiates every elementwise row of the table */
    }
}

static Node *unary_gradient(Op op, Node *x, Node *y, Node *g) {
    switch (op) {
    case OP_cast: return g;
    case OP_neg: return op_unary(OP_neg, g);
    case OP_floor:
    case OP_ceil:
    case OP_trunc:
    case OP_rint: return zeros_like(g);
    case OP_abs:
        return op_where(exceeds(x, 0), g,
                        only_where(compare_with(OP_lt, x, 0), op_unary(OP_neg, g)));
    case OP_sqrt: return flat_at_zero(x, unless_idle(g, op_div(scaled_by(g, 0.5), y)));
    case OP_relu: return op_where(compare_with(OP_le, y, 0), op_like(g, 0), g);
    case OP_hardsigmoid:
        return only_where(compare_with(OP_lt, op_unary(OP_abs, x), 3), op_div(g, op_like(g, 6)));
    case OP_hardswish: {
        Node *inside = op_mul(g, plus(op_div(x, op_like(x, 3)), 0.5));
        return only_where(exceeds(x, -3), op_where(compare_with(OP_lt, x, 3), inside, g));
    }
    default: break;
    }
    Node *share = op_mul(g, slope_of(op, x, y));
    return op_info[op].class == CLASS_ACTIVATION ? share : unless_idle(g, share);
}

/* Two tensors share a tie. A constant bound takes all of it, as in hardtanh and ReLU6. */
static Node *extreme_gradient(Op op, Node *own, Node *other, Node *g) {
    Node *low = op == OP_maximum ? own : other, *high = op == OP_maximum ? other : own;
    Scalar bound;
    if (node_is_constant(other, &bound))
        return op_where(op_binary(OP_le, low, high), op_like(g, 0), g);
    Node *shared = op_where(op_binary(OP_eq, own, other), scaled_by(g, 0.5), g);
    return op_where(op_binary(OP_lt, low, high), op_like(g, 0), shared);
}

static Node *power_gradient(int side, Node *x, Node *exponent, Node *y, Node *g) {
    if (side) {
        Node *flat = op_binary(OP_bit_and, compare_with(OP_eq, x, 0),
                               op_binary(OP_le, op_like(x, 0), exponent));
        return op_mul(g, op_where(flat, op_like(g, 0), op_mul(y, op_unary(OP_log, x))));
    }
    Node *slope = op_mul(exponent, op_binary(OP_pow, x, plus(exponent, -1)));
    slope = op_where(compare_with(OP_lt, exponent, 1), flat_at_zero(x, slope), slope);
    return only_where(compare_with(OP_ne, exponent, 0), op_mul(g, slope));
}

static Node *quotient_gradient(int side, Node *divisor, Node *y, Node *g) {
    Scalar known;
    Node *share = side ? op_mul(op_unary(OP_neg, g), op_div(y, divisor)) : op_div(g, divisor);
    return node_is_constant(divisor, &known) && known.real != 0 ? share : unless_idle(g, share);
}

static Node *binary_gradient(const Backward *step, int side) {
    Node *a = step->in[0], *b = step->in[1], *own = step->in[side], *other = step->in[!side];
    Node *y = step->node, *g = step->gradient;
    switch (y->op) {
    case OP_add: return g;
    case OP_sub: return side ? op_unary(OP_neg, g) : g;
    case OP_mul: return op_mul(g, other);
    case OP_div: return quotient_gradient(side, b, y, g);
    case OP_fmod:
        return side ? unless_idle(g, op_mul(op_unary(OP_neg, g), op_unary(OP_trunc, op_div(a, b))))
                    : g;
    case OP_pow: return unless_idle(g, power_gradient(side, a, b, y, g));
    case OP_maximum:
    case OP_minimum: return extreme_gradient(y->op, own, other, g);
    case OP_hypot: return op_mul(g, op_div(own, y));
    case OP_copysign:
        return side ? zeros_like(g)
                    : op_mul(g, only_where(compare_with(OP_ne, a, 0), op_div(y, a)));
    case OP_atan2: {
        Node *radius = op_add(square(a), square(b));
        Node *slope = op_div(side ? op_unary(OP_neg, a) : b, radius);
        return op_mul(g, only_where(compare_with(OP_ne, radius, 0), slope));
    }
    default: unreachable();
    }
}

void elementwise_rule(const Backward *step) {
    Node **in = step->in, *g = step->gradient;
    if (step->node->op == OP_where) {
        GIVE(step, in[1], only_where(in[0], g));
        GIVE(step, in[2], op_where(in[0], op_like(g, 0), g));
    } else if (step->node->input_count == 1) {
        GIVE(step, in[0], unary_gradient(step->node->op, in[0], step->node, g));
    } else {
        for (int side = 0; side < 2; side++)
            GIVE(step, in[side], binary_gradient(step, side));
    }
}
