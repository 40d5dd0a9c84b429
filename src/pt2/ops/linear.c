/* Matrix products. */
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

static Node *linear(Call *call) {
    return linear_layer(arg_self(call), arg_tensor(call, "weight"),
                        arg_optional_tensor(call, "bias"));
}

static Node *product(Call *call) {
    return matrix_product(arg_self(call), value_tensor(arg_at(call, 1)));
}

static Node *integer_product(Call *call) {
    return op_matmul(op_cast(arg_self(call), I32), op_cast(arg_tensor(call, "mat2"), I32));
}

/* beta * self + alpha * product. A beta of zero hides NaNs in self. */
static Node *add_product(Call *call) {
    Node *addend = arg_self(call);
    Node *y = matrix_product(value_tensor(arg_at(call, 1)), value_tensor(arg_at(call, 2)));
    y = op_mul(y, arg_as_or(call, "alpha", dtype_of(y), 1));
    if (arg_real(call, "beta", 1) == 0)
        return y;
    return op_add(y, op_mul(addend, arg_as_or(call, "beta", dtype_of(y), 1)));
}

const Operator linear_operators[] = {
    {"linear", linear, 0, AUTOCASTS},
    {"matmul linalg_matmul mm bmm mv dot vdot", product, 0, AUTOCASTS},
    {"_int_mm", integer_product, 0, 0},
    {"addmm addmv baddbmm", add_product, 0, AUTOCASTS},
    {0},
};
