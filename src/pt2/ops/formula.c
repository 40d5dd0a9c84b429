/* Short formulas, element by element. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <float.h>
#include <math.h>

static Node *is_below_zero(Node *x) {
    return is_less(x, op_like(x, 0));
}

static Node *sign(Call *call) {
    Node *x = arg_self(call), *above = op_cast(is_less(op_like(x, 0), x), dtype_of(x));
    return dtype_of(x) == BOOL ? x : op_sub(above, op_cast(is_below_zero(x), dtype_of(x)));
}

static Node *sign_bit(Call *call) {
    Node *x = arg_self(call);
    return is_below_zero(is_float(dtype_of(x)) ? op_binary(OP_copysign, op_like(x, 1), x) : x);
}

static Node *angle(Call *call) {
    Node *x = operand_at(call, 0);
    return op_where(is_nan(x), x, zero_unless(is_below_zero(x), op_like(x, M_PI)));
}

static Node *fraction(Call *call) {
    return op_sub(arg_self(call), op_unary(OP_trunc, arg_self(call)));
}

static Node *round_to_decimals(Call *call) {
    Node *x = arg_self(call);
    double decimals = arg_real(call, "decimals", 0);
    Node *scale = op_like(x, pow(10, fabs(decimals)));
    if (!is_float(dtype_of(x)) && decimals == 0)
        return x;
    return decimals < 0 ? op_mul(op_unary(OP_rint, op_div(x, scale)), scale)
                        : op_div(op_unary(OP_rint, op_mul(x, scale)), scale);
}

static Node *convert_angle(Call *call) {
    return times(operand_at(call, 0), call->variant ? 180 / M_PI : M_PI / 180);
}

static Node *sinc(Call *call) {
    Node *x = times(operand_at(call, 0), M_PI);
    return op_where(truth_of(x), op_div(op_unary(OP_sin, x), x), op_like(x, 1));
}

static Node *logit(Call *call) {
    Node *x = operand_at(call, 0);
    if (arg_real(call, "eps", -1) >= 0) {
        Node *low = arg_as(call, "eps", dtype_of(x));
        x = op_where(is_less(x, low), low, clamped(OP_minimum, x, one_minus(low)));
    }
    return op_unary(OP_log, op_div(x, one_minus(x)));
}

static Node *nan_to_num(Call *call) {
    static const double largest[DTYPE_COUNT] = {
        [F16] = 0x1.ffcp15, [BF16] = 0x1.fep127, [F32] = FLT_MAX, [F64] = DBL_MAX};
    Node *x = arg_self(call);
    DType dtype = dtype_of(x);
    Node *nan = arg_as_or(call, "nan", dtype, 0);
    Node *high = arg_as_or(call, "posinf", dtype, largest[dtype]);
    Node *low = arg_as_or(call, "neginf", dtype, -largest[dtype]);
    if (!is_float(dtype))
        return x;
    return op_where(is_nan(x), nan,
                    op_where(is_infinite(x), op_where(is_below_zero(x), low, high), x));
}

/* The variant is the infinity's sign. */
static Node *is_one_infinity(Call *call) {
    Node *x = as_float(call, arg_self(call));
    return is_equal(x, op_like(x, call->variant * (double)INFINITY));
}

static Node *is_real(Call *call) {
    return filled(call->graph, BOOL, arg_self(call)->type.shape, 1);
}

static Node *itself(Call *call) {
    return arg_self(call);
}

static Node *is_close(Call *call) {
    Node *a = arg_self(call), *b = arg_tensor(call, "other"), *same = is_equal(a, b);
    if (arg_bool(call, "equal_nan", false))
        same = either(same, both(is_nan(a), is_nan(b)));
    a = as_float(call, a);
    b = as_float(call, b);
    Node *error = op_unary(OP_abs, op_sub(a, b));
    Node *share = op_cast(times(widened(b), arg_real(call, "rtol", 1e-5)), dtype_of(b));
    Node *allowed = plus(widened(op_unary(OP_abs, share)), arg_real(call, "atol", 1e-8));
    return either(same, both(op_binary(OP_le, error, op_cast(allowed, dtype_of(b))),
                             negated(is_infinite(error))));
}

/* Measured from the nearer end, so that both ends are exact. */
static Node *lerp(Call *call) {
    Node *start = operand_at(call, 0), *end = operand_at(call, 1), *weight = operand_at(call, 2);
    Node *is_near = is_less(op_unary(OP_abs, weight), op_like(weight, 0.5));
    Node *share = op_where(is_near, weight, plus(weight, -1));
    return op_add(op_where(is_near, start, end), op_mul(share, op_sub(end, start)));
}

static Node *add_scaled(Call *call) {
    Node *scaled = op_mul(operand_at(call, 1), arg_as_or(call, "value", working_dtype(call), 1));
    return op_add(operand_at(call, 0), op_binary((Op)call->variant, scaled, operand_at(call, 2)));
}

static Node *extreme_of_numbers(Call *call) {
    Node *a = operand_at(call, 0), *b = operand_at(call, 1);
    Node *leads = call->variant == OP_maximum ? op_binary(OP_le, b, a) : op_binary(OP_le, a, b);
    return op_where(either(leads, is_nan(b)), a, b);
}

static Node *heaviside(Call *call) {
    Node *x = arg_self(call), *step = op_cast(is_less(op_like(x, 0), x), dtype_of(x));
    return op_where(truth_of(x), step, arg_tensor(call, "values"));
}

static Node *float_power(Call *call) {
    return op_binary(OP_pow, operand_at(call, 0), operand_at(call, 1));
}

/* In steps, since a power of two may overflow where the result does not. */
static Node *times_two_to(Node *x, Node *exponent) {
    Node *third = op_unary(OP_trunc, op_div(exponent, op_like(x, 3)));
    Node *factor = op_unary(OP_exp2, third);
    Node *rest = op_unary(OP_exp2, op_sub(exponent, times(third, 2)));
    return op_mul(op_mul(op_mul(x, factor), factor), rest);
}

static Node *load_exponent(Call *call) {
    Node *x = operand_at(call, 0), *exponent = arg_tensor(call, "other");
    if (is_float(dtype_of(exponent)) || !is_float(dtype_of(arg_self(call))))
        return op_mul(x, op_unary(OP_exp2, operand_at(call, 1)));
    exponent = op_clamp(op_cast(exponent, F64), -2200, 2200); /* beyond any double's reach */
    return op_cast(times_two_to(op_cast(x, F64), exponent), dtype_of(x));
}

static Node *split_exponent(Call *call) {
    Node *x = op_cast(arg_self(call), F64);
    Node *guess = op_unary(OP_rint, op_unary(OP_log2, op_unary(OP_abs, x)));
    Node *is_ordinary = is_less(op_unary(OP_abs, guess), op_like(x, INFINITY));
    guess = zero_unless(is_ordinary, guess);
    Node *scaled = times_two_to(x, op_unary(OP_neg, guess));
    Node *is_large = both(is_ordinary, op_binary(OP_le, op_like(x, 1), op_unary(OP_abs, scaled)));
    give(call, op_cast(op_where(is_large, times(scaled, 0.5), scaled), recorded_dtype(call)));
    return op_add(op_cast(guess, I32), op_cast(is_large, I32));
}

static Node *add_exponentials(Call *call) {
    double scale = call->variant ? M_LN2 : 1;
    Node *a = times(operand_at(call, 0), scale), *b = times(operand_at(call, 1), scale);
    return times(log_add_exp(a, b), 1 / scale);
}

static Node *x_log_y(Call *call) {
    return times_logarithm(operand_at(call, 0), (Op)call->variant, operand_at(call, 1));
}

const Operator formula_operators[] = {
    {"sign sgn", sign, 0, 0},
    {"signbit", sign_bit, 0, 0},
    {"angle", angle, 0, IN_FLOAT},
    {"frac", fraction, 0, 0},
    {"round.decimals special_round", round_to_decimals, 0, IN_FLOAT},
    {"deg2rad", convert_angle, false, IN_FLOAT},
    {"rad2deg", convert_angle, true, IN_FLOAT},
    {"sinc special_sinc", sinc, 0, IN_FLOAT},
    {"logit special_logit", logit, 0, IN_FLOAT},
    {"nan_to_num", nan_to_num, 0, 0},
    {"isposinf", is_one_infinity, 1, 0},
    {"isneginf", is_one_infinity, -1, 0},
    {"isreal", is_real, 0, 0},
    {"real conj _conj conj_physical _conj_physical", itself, 0, VIEW},
    {"isclose", is_close, 0, 0},
    {"lerp", lerp, 0, IN_FLOAT},
    {"addcmul", add_scaled, OP_mul, IN_FLOAT},
    {"addcdiv", add_scaled, OP_div, IN_FLOAT},
    {"fmax", extreme_of_numbers, OP_maximum, IN_FLOAT},
    {"fmin", extreme_of_numbers, OP_minimum, IN_FLOAT},
    {"heaviside", heaviside, 0, 0},
    {"float_power", float_power, 0, 0},
    {"ldexp", load_exponent, 0, IN_FLOAT},
    {"frexp", split_exponent, 0, 0},
    {"logaddexp", add_exponentials, false, IN_FLOAT},
    {"logaddexp2", add_exponentials, true, IN_FLOAT},
    {"xlogy special_xlogy", x_log_y, OP_log, IN_FLOAT},
    {"special_xlog1py", x_log_y, OP_log1p, IN_FLOAT},
    {0},
};
