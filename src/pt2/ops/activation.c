/* Activations. */
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

static Node *named(Call *call) {
    return op_unary((Op)call->variant, as_float(call, arg_self(call)));
}

static Node *relu(Call *call) {
    Node *x = arg_self(call);
    return is_float(dtype_of(x)) ? op_unary(OP_relu, x) : op_binary(OP_maximum, x, op_like(x, 0));
}

static Node *relu6(Call *call) {
    return op_clamp(arg_self(call), 0, 6);
}

static Node *hardtanh(Call *call) {
    Node *x = arg_self(call);
    Node *raised = op_binary(OP_maximum, x, arg_as_or(call, "min_val", dtype_of(x), -1));
    return op_binary(OP_minimum, raised, arg_as_or(call, "max_val", dtype_of(x), 1));
}

static Node *gelu(Call *call) {
    bool exact = string_equal(arg_string(call, "approximate", "none"), "none");
    return op_unary(exact ? OP_gelu : OP_gelu_tanh, arg_self(call));
}

static Node *if_positive(Node *x, Node *then, Node *otherwise) {
    return op_where(op_binary(OP_lt, op_like(x, 0), x), then, otherwise);
}

static Node *leaky_relu(Call *call) {
    Node *x = arg_self(call);
    return if_positive(x, x, op_mul(x, arg_as_or(call, "negative_slope", dtype_of(x), 0.01)));
}

static Node *prelu(Call *call) {
    Node *x = arg_self(call);
    return if_positive(x, x, op_mul(x, op_along(arg_tensor(call, "weight"), 1, rank_of(x))));
}

static Node *exponential_unit(Node *x, double alpha, double scale, double input_scale) {
    Node *tail = op_unary(OP_expm1, op_mul(x, op_like(x, input_scale)));
    return if_positive(x, op_mul(x, op_like(x, scale)), op_mul(tail, op_like(x, alpha * scale)));
}

static Node *elu(Call *call) {
    return exponential_unit(arg_self(call), arg_real(call, "alpha", 1), arg_real(call, "scale", 1),
                            arg_real(call, "input_scale", 1));
}

static Node *selu(Call *call) {
    return exponential_unit(arg_self(call), 1.6732632423543772, 1.0507009873554805, 1);
}

static Node *celu(Call *call) {
    double alpha = arg_real(call, "alpha", 1);
    return exponential_unit(arg_self(call), alpha, 1, 1 / alpha);
}

static Node *log_one_plus_exp(Node *x) {
    return op_unary(OP_log1p, op_unary(OP_exp, x));
}

static Node *softplus(Call *call) {
    Node *x = arg_self(call), *beta = arg_as_or(call, "beta", dtype_of(x), 1);
    Node *scaled = op_mul(x, beta), *threshold = arg_as_or(call, "threshold", dtype_of(x), 20);
    return op_where(op_binary(OP_lt, threshold, scaled), x, op_div(log_one_plus_exp(scaled), beta));
}

static Node *mish(Call *call) {
    Node *x = arg_self(call);
    return op_mul(x, op_unary(OP_tanh, log_one_plus_exp(x)));
}

static Node *softmax(Call *call) {
    Node *x = arg_self(call);
    x = op_cast(
        x, arg_dtype(call, "dtype", arg_bool(call, "half_to_float", false) ? F32 : dtype_of(x)));
    int axis = arg_axis(call, "dim", -1, rank_of(x));
    return op_reshape(op_on_axis((Op)call->variant, with_an_axis(x), axis), x->type.shape);
}

/* Gives zeros for a row that is all -inf. */
static Node *safe_softmax(Call *call) {
    Node *y = softmax(call), *x = op_cast(arg_self(call), dtype_of(y));
    Node *greatest = op_reduce(OP_max, x, arg_axes(call, "dim", rank_of(x)));
    Node *lowest = op_constant(call->graph, dtype_of(x), scalar_lowest(dtype_of(x)));
    return op_where(op_binary(OP_eq, greatest, lowest), op_like(y, 0), y);
}

const Operator activation_operators[] = {
    {"relu", relu, 0, 0},
    {"relu6", relu6, 0, 0},
    {"hardtanh", hardtanh, 0, 0},
    {"sigmoid special_expit", named, OP_sigmoid, 0},
    {"silu", named, OP_silu, 0},
    {"hardsigmoid", named, OP_hardsigmoid, 0},
    {"hardswish", named, OP_hardswish, 0},
    {"gelu", gelu, 0, 0},
    {"leaky_relu", leaky_relu, 0, IN_FLOAT},
    {"prelu", prelu, 0, AUTOCASTS},
    {"elu", elu, 0, IN_FLOAT},
    {"selu", selu, 0, IN_FLOAT},
    {"celu", celu, 0, IN_FLOAT},
    {"softplus", softplus, 0, IN_FLOAT},
    {"mish", mish, 0, IN_FLOAT},
    {"softmax _softmax special_softmax", softmax, OP_softmax, 0},
    {"log_softmax _log_softmax special_log_softmax", softmax, OP_log_softmax, 0},
    {"_safe_softmax", safe_softmax, OP_softmax, 0},
    {0},
};
