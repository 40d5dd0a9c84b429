/* Arithmetic on two operands, either of which may be a Python number. */
#include "pt2/importer.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

#include <math.h>

typedef struct {
    Node *a, *b;
    DType dtype; /* of the result; the operands may be wider */
} Operands;

/* A Python number is not rounded to f16 or bf16: the operation is done in f32. */
static Operands operands_as(Call *call, DType dtype, bool widen) {
    const Value *a = arg_at(call, 0), *b = arg_at(call, 1);
    widen |= a->kind != VALUE_TENSOR || b->kind != VALUE_TENSOR;
    DType wide = is_half(dtype) && widen ? F32 : dtype;
    Node *first = value_as(call, a, a->kind == VALUE_TENSOR ? dtype : wide);
    Node *second = value_as(call, b, b->kind == VALUE_TENSOR && rank_of(b->node) ? dtype : wide);
    return (Operands){op_cast(first, wide), op_cast(second, wide), dtype};
}

static DType common_dtype(Call *call) {
    return RESULT_TYPE(call, arg_at(call, 0), arg_at(call, 1));
}

enum { ADD, SUBTRACT, SUBTRACT_FROM };

static Node *add(Call *call) {
    Node *convolution = call->variant == ADD ? convolution_with_bias(call) : NULL;
    if (convolution)
        return convolution;
    Operands in = operands_as(call, common_dtype(call), arg_is_given(call, "alpha"));
    Node *alpha = arg_as_or(call, "alpha", dtype_of(in.a), 1);
    if (in.dtype == BOOL && call->variant == ADD)
        return either(in.a, arg_is_given(call, "alpha") ? both(in.b, alpha) : in.b);
    Node *sum = call->variant == SUBTRACT_FROM
                    ? op_sub(in.b, op_mul(in.a, alpha))
                    : op_binary(call->variant == ADD ? OP_add : OP_sub, in.a, op_mul(in.b, alpha));
    return op_cast(sum, in.dtype);
}

static Node *multiply(Call *call) {
    Operands in = operands_as(call, common_dtype(call), false);
    return op_cast(op_binary(in.dtype == BOOL ? OP_bit_and : OP_mul, in.a, in.b), in.dtype);
}

static Node *floor_divide(Call *call) {
    Operands in = operands_as(call, common_dtype(call), true);
    return op_cast(floor_quotient(in.a, in.b), in.dtype);
}

static Node *divide(Call *call) {
    const char *rounding = arg_string(call, "rounding_mode", NULL);
    if (rounding && string_equal(rounding, "floor"))
        return floor_divide(call);
    Node *mask = dropout_mask_of_quotient(call);
    if (mask && !rounding)
        return mask;
    DType dtype = common_dtype(call);
    Operands in =
        operands_as(call, rounding || is_float(dtype) ? dtype : default_float(call), false);
    Node *quotient = op_cast(op_div(in.a, in.b), in.dtype);
    return rounding && is_float(dtype) ? op_unary(OP_trunc, quotient) : quotient;
}

/* Here a number is rounded to the tensor's dtype first. */
static Node *modulo(Call *call) {
    DType dtype = common_dtype(call);
    Node *a = value_as(call, arg_at(call, 0), dtype), *b = value_as(call, arg_at(call, 1), dtype);
    return call->variant ? floor_remainder(a, b) : op_binary(OP_fmod, a, b);
}

/* The powers that PyTorch, too, computes without pow(); NULL for the others. */
static Node *simple_power(Node *x, double exponent) {
    double size = fabs(exponent);
    bool floats = is_float(dtype_of(x));
    if (!floats && exponent < 0)
        return NULL;
    Node *power = size == 1               ? x
                  : size == 2             ? op_mul(x, x)
                  : exponent == 3         ? op_mul(op_mul(x, x), x)
                  : size == 0.5 && floats ? op_unary(OP_sqrt, x)
                                          : NULL;
    return power && exponent < 0 ? op_div(op_like(x, 1), power) : power;
}

static Node *power(Call *call) {
    Operands in = operands_as(call, common_dtype(call), false);
    if (in.dtype == BOOL)
        return either(in.a, negated(in.b));
    const Value *exponent = arg_at(call, 1);
    bool is_known = exponent->kind == VALUE_REAL ||
                    (exponent->kind == VALUE_INTEGER && expr_is_fixed(exponent->integer));
    Node *simple = is_known ? simple_power(in.a, value_real(call, exponent)) : NULL;
    return op_cast(simple ? simple : op_binary(OP_pow, in.a, in.b), in.dtype);
}

/* The operands share a tie even if one is a constant, which the graph's op takes for a bound. */
static Node *extreme(Call *call) {
    DType dtype = common_dtype(call);
    Node *a = value_as(call, arg_at(call, 0), dtype), *b = value_as(call, arg_at(call, 1), dtype);
    Node *y = op_binary((Op)call->variant, a, b);
    Scalar known;
    if (!is_float(dtype) || node_is_constant(a, &known) == node_is_constant(b, &known))
        return y;
    Node *middle = op_mul(op_add(a, b), op_like(a, 0.5));
    return op_surrogate(y, op_where(op_binary(OP_eq, a, b), middle, y));
}

static Node *clamp(Call *call) {
    DType dtype = RESULT_TYPE(call, arg_at(call, 0), arg(call, "min"), arg(call, "max"));
    Node *x = op_cast(arg_self(call), dtype);
    Node *low = arg_is_given(call, "min") ? arg_as(call, "min", dtype) : NULL;
    Node *high = arg_is_given(call, "max") ? arg_as(call, "max", dtype) : NULL;
    Scalar known;
    if (low && high && is_float(dtype) &&
        !node_is_constant(low, &known)) /* it has no slope where the bounds meet */
        low = op_where(op_binary(OP_eq, low, high), op_detach(low), low);
    x = low ? clamped(OP_maximum, x, low) : x;
    return high ? clamped(OP_minimum, x, high) : x;
}

static Node *float_function(Call *call) {
    DType dtype = is_float(common_dtype(call)) ? common_dtype(call) : default_float(call);
    return op_binary((Op)call->variant, value_as(call, arg_at(call, 0), dtype),
                     value_as(call, arg_at(call, 1), dtype));
}

const Operator arithmetic_operators[] = {
    {"add", add, ADD, 0},
    {"sub subtract", add, SUBTRACT, 0},
    {"rsub", add, SUBTRACT_FROM, 0},
    {"mul multiply", multiply, 0, 0},
    {"div divide true_divide", divide, 0, 0},
    {"floor_divide", floor_divide, 0, 0},
    {"fmod", modulo, false, 0},
    {"remainder", modulo, true, 0},
    {"pow", power, 0, 0},
    {"maximum max.other", extreme, OP_maximum, 0},
    {"minimum min.other", extreme, OP_minimum, 0},
    {"clamp clip clamp_min clamp_max", clamp, 0, 0},
    {"atan2 arctan2", float_function, OP_atan2, 0},
    {"hypot", float_function, OP_hypot, 0},
    {"copysign", float_function, OP_copysign, 0},
    {0},
};
