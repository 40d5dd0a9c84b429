/* Comparisons, bits and selection. */
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

#include <math.h>

static Node *promoted_pair(Call *call, int first, int second) {
    DType dtype = RESULT_TYPE(call, arg_at(call, 0), arg_at(call, 1));
    Node *a = value_as(call, arg_at(call, first), dtype);
    return op_binary((Op)call->variant, a, value_as(call, arg_at(call, second), dtype));
}

static Node *in_order(Call *call) {
    return promoted_pair(call, 0, 1);
}

static Node *reversed(Call *call) {
    return promoted_pair(call, 1, 0);
}

static Node *logical(Call *call) {
    Node *a = truth_of(arg_self(call));
    return op_binary((Op)call->variant, a, truth_of(arg_tensor(call, "other")));
}

static Node *logical_not(Call *call) {
    return negated(truth_of(arg_self(call)));
}

static Node *bitwise_not(Call *call) {
    return op_unary(OP_bit_not, arg_self(call));
}

static Node *test_nan(Call *call) {
    return is_nan(arg_self(call));
}

/* Compares the magnitude with infinity. */
static Node *test_range(Call *call) {
    Node *x = as_float(call, arg_self(call));
    return op_binary((Op)call->variant, op_unary(OP_abs, x), op_like(x, INFINITY));
}

static Node *where(Call *call) {
    DType dtype = RESULT_TYPE(call, arg(call, "self"), arg(call, "other"));
    Node *condition = truth_of(arg_tensor(call, "condition")), *a = arg_as(call, "self", dtype);
    return op_where(condition, a, arg_as(call, "other", dtype));
}

static Node *masked_fill(Call *call) {
    Node *x = arg_self(call), *mask = truth_of(arg_tensor(call, "mask"));
    return op_where(mask, arg_as(call, "value", dtype_of(x)), x);
}

static Node *triangle(Call *call) {
    Node *x = arg_self(call);
    int rank = rank_of(x);
    last_axes(2, rank);
    Shape matrix = shape_part(&x->type.shape, rank - 2, rank);
    Node *row = op_position(call->graph, matrix, 0), *column = op_position(call->graph, matrix, 1);
    Node *edge = op_add(row, arg_as_or(call, "diagonal", I64, 0));
    Node *keep = call->variant ? op_binary(OP_le, edge, column) : op_binary(OP_le, column, edge);
    return op_where(keep, x, op_like(x, 0));
}

const Operator logic_operators[] = {
    {"eq", in_order, OP_eq, 0},
    {"ne not_equal", in_order, OP_ne, 0},
    {"lt less", in_order, OP_lt, 0},
    {"le less_equal", in_order, OP_le, 0},
    {"gt greater", reversed, OP_lt, 0},
    {"ge greater_equal", reversed, OP_le, 0},
    {"bitwise_and __and__", in_order, OP_bit_and, 0},
    {"bitwise_or __or__", in_order, OP_bit_or, 0},
    {"bitwise_xor __xor__", in_order, OP_bit_xor, 0},
    {"bitwise_left_shift __lshift__", in_order, OP_shift_left, 0},
    {"bitwise_right_shift __rshift__", in_order, OP_shift_right, 0},
    {"bitwise_not", bitwise_not, 0, 0},
    {"logical_and", logical, OP_bit_and, 0},
    {"logical_or", logical, OP_bit_or, 0},
    {"logical_xor", logical, OP_bit_xor, 0},
    {"logical_not", logical_not, 0, 0},
    {"isnan", test_nan, 0, 0},
    {"isinf", test_range, OP_eq, 0},
    {"isfinite", test_range, OP_lt, 0},
    {"where.self where.Scalar where.ScalarSelf where.ScalarOther", where, 0, 0},
    {"masked_fill", masked_fill, 0, 0},
    {"tril", triangle, false, 0},
    {"triu", triangle, true, 0},
    {0},
};
