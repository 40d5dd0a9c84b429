/* Functions of one tensor, element by element. */
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

static Node *real_function(Call *call) {
    return op_unary((Op)call->variant, as_float(call, arg_self(call)));
}

static Node *rounding(Call *call) {
    Node *x = arg_self(call);
    return is_float(dtype_of(x)) ? op_unary((Op)call->variant, x) : x;
}

static Node *plain(Call *call) {
    return op_unary((Op)call->variant, arg_self(call));
}

static Node *reciprocal(Call *call) {
    Node *x = as_float(call, arg_self(call));
    return op_div(op_like(x, 1), call->variant ? op_unary(OP_sqrt, x) : x);
}

static Node *square(Call *call) {
    Node *x = op_cast(arg_self(call), recorded_dtype(call));
    return op_mul(x, x);
}

const Operator function_operators[] = {
    {"neg negative", plain, OP_neg, 0},
    {"abs absolute", plain, OP_abs, 0},
    {"floor", rounding, OP_floor, 0},
    {"ceil", rounding, OP_ceil, 0},
    {"trunc fix", rounding, OP_trunc, 0},
    {"round.default", rounding, OP_rint, 0},
    {"reciprocal", reciprocal, false, 0},
    {"rsqrt", reciprocal, true, IN_FLOAT},
    {"square", square, 0, 0},
    {"sqrt", real_function, OP_sqrt, 0},
    {"exp", real_function, OP_exp, 0},
    {"exp2 special_exp2", real_function, OP_exp2, 0},
    {"expm1 special_expm1", real_function, OP_expm1, 0},
    {"log", real_function, OP_log, 0},
    {"log2", real_function, OP_log2, 0},
    {"log10", real_function, OP_log10, 0},
    {"log1p special_log1p", real_function, OP_log1p, 0},
    {"sin", real_function, OP_sin, 0},
    {"cos", real_function, OP_cos, 0},
    {"tan", real_function, OP_tan, 0},
    {"asin arcsin", real_function, OP_asin, 0},
    {"acos arccos", real_function, OP_acos, 0},
    {"atan arctan", real_function, OP_atan, 0},
    {"sinh", real_function, OP_sinh, 0},
    {"cosh", real_function, OP_cosh, 0},
    {"tanh", real_function, OP_tanh, 0},
    {"asinh arcsinh", real_function, OP_asinh, 0},
    {"acosh arccosh", real_function, OP_acosh, 0},
    {"atanh arctanh", real_function, OP_atanh, 0},
    {"erf special_erf", real_function, OP_erf, 0},
    {"erfc special_erfc", real_function, OP_erfc, 0},
    {"lgamma special_gammaln", real_function, OP_lgamma, 0},
    {0},
};
