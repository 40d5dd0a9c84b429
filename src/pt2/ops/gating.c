/* Gates, thresholds and shrinkage. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

static Node *glu(Call *call) {
    Node *x = with_an_axis(arg_self(call));
    int axis = arg_axis(call, "dim", -1, rank_of(x));
    Expr half = expr_div(extent_of(x, axis), fixed(2));
    if (!graph_assume_eq(call->graph, expr_times(half, 2), extent_of(x, axis)))
        reject("the dimension that it halves is odd");
    Node *gate = op_unary(OP_sigmoid, op_slice(x, axis, half, half, 1));
    return op_mul(op_slice(x, axis, fixed(0), half, 1), gate);
}

static Node *log_sigmoid(Call *call) {
    return log_sigmoid_of(arg_self(call));
}

static Node *threshold(Call *call) {
    Node *x = arg_self(call), *is_low = op_binary(OP_le, x, arg_as(call, "threshold", dtype_of(x)));
    return op_where(is_low, arg_as(call, "value", dtype_of(x)), x);
}

static Node *hard_shrink(Call *call) {
    Node *x = arg_self(call), *bound = arg_as_or(call, "lambd", dtype_of(x), 0.5);
    return op_where(op_binary(OP_le, op_unary(OP_abs, x), bound), op_like(x, 0), x);
}

static Node *soft_shrink(Call *call) {
    double bound = arg_real(call, "lambd", 0.5);
    Node *x = arg_self(call), *raised = clamped(OP_maximum, x, op_like(x, -bound));
    return op_sub(x, clamped(OP_minimum, raised, op_like(x, bound)));
}

static Node *random_relu(Call *call) {
    Node *x = arg_self(call);
    if (arg_bool(call, "training", false))
        unsupported("it is supported only in eval mode; call model.eval() before exporting");
    double slope = (arg_real(call, "lower", 1.0 / 8) + arg_real(call, "upper", 1.0 / 3)) / 2;
    give(call, op_where(is_less(op_like(x, 0), x), x, times(x, slope)));
    return arg_optional_tensor(call, "noise");
}

const Operator gating_operators[] = {
    {"glu", glu, 0, IN_FLOAT},
    {"log_sigmoid log_sigmoid_forward", log_sigmoid, 0, IN_FLOAT},
    {"threshold", threshold, 0, IN_FLOAT},
    {"hardshrink", hard_shrink, 0, 0},
    {"softshrink", soft_shrink, 0, IN_FLOAT},
    {"rrelu rrelu_with_noise rrelu_with_noise_functional", random_relu, 0, IN_FLOAT},
    {0},
};
