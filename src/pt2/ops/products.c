/* Other products of vectors and matrices. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

/* A beta of zero hides NaNs in the first argument. */
static Node *add_to_first(Call *call, Node *product) {
    Node *addend = operand_at(call, 0);
    product = product_of(product, arg_as_or(call, "alpha", dtype_of(product), 1));
    if (arg_real(call, "beta", 1) == 0)
        return product;
    return sum_of(product_of(addend, arg_as_or(call, "beta", dtype_of(product), 1)), product);
}

static Node *add_outer_product(Call *call) {
    return add_to_first(call,
                        product_of(op_unsqueeze(operand_at(call, 1), 1), operand_at(call, 2)));
}

/* The batch is summed, so it is part of one product's depth. */
static Node *add_summed_products(Call *call) {
    Node *a = join_axes(op_transpose(operand_at(call, 1), 0, 1), 1, 3);
    return add_to_first(call, op_matmul(a, join_axes(operand_at(call, 2), 0, 2)));
}

static Node *kronecker(Call *call) {
    Node *a = operand_at(call, 0), *b = operand_at(call, 1);
    int rank = rank_of(a) > rank_of(b) ? rank_of(a) : rank_of(b);
    Shape coarse = {0}, fine = {0}, whole = {0};
    for (int i = rank; i > 0; i--) {
        Expr outer = i <= rank_of(a) ? extent_of(a, -i) : fixed(1);
        Expr inner = i <= rank_of(b) ? extent_of(b, -i) : fixed(1);
        coarse = shape_join(coarse, SHAPE(outer, fixed(1)));
        fine = shape_join(fine, SHAPE(fixed(1), inner));
        shape_push(&whole, expr_mul(outer, inner));
    }
    return op_reshape(product_of(op_reshape(a, coarse), op_reshape(b, fine)), whole);
}

static Node *dot_along(Call *call) {
    Node *products = op_mul(operand_at(call, 0), operand_at(call, 1));
    int rank = rank_of(products);
    return sum_along(products, AXIS(arg_axis(call, "dim", -1, rank)) & all_axes(rank));
}

/* torch.cross takes the first axis of extent 3, and torch.linalg.cross the last axis. */
static Node *cross(Call *call) {
    Node *a = with_an_axis(arg_self(call)), *b = arg_tensor(call, "other");
    int axis = rank_of(a) - 1;
    for (int i = 0; call->variant && !arg_is_given(call, "dim") && i < axis; i++)
        if (pin_size(call, extent_of(a, i)) == 3)
            axis = i;
    axis = arg_axis(call, "dim", axis, rank_of(a));
    Node *parts[3];
    for (int i = 0; i < 3; i++) {
        Expr next = fixed((i + 1) % 3), last = fixed((i + 2) % 3);
        Node *forward = op_mul(op_select(a, axis, next), op_select(b, axis, last));
        Node *backward = op_mul(op_select(a, axis, last), op_select(b, axis, next));
        parts[i] = op_unsqueeze(op_sub(forward, backward), axis);
    }
    return op_concat(3, parts, axis);
}

static Node *chain(Call *call) {
    int count;
    Node **factors = arg_tensors_as(call, "tensors|matrices", recorded_dtype(call), &count);
    Node *product = factors[0];
    for (int i = 1; i < count; i++)
        product = matrix_product(product, factors[i]);
    return product;
}

static Node *matrix_power(Call *call) {
    Node *x = arg_self(call), *power = NULL;
    int rank = rank_of(x);
    last_axes(2, rank);
    int64_t exponent = arg_int(call, "n", 1);
    if (exponent < 0)
        unsupported("negative powers are not supported");
    for (; exponent; exponent /= 2, x = op_matmul(x, x))
        if (exponent % 2)
            power = power ? op_matmul(power, x) : x;
    Node *identity = is_equal(positions_along(x, rank - 2), positions_along(x, rank - 1));
    return power ? power : op_broadcast(op_cast(identity, dtype_of(x)), x->type.shape);
}

const Operator products_operators[] = {
    {"addr", add_outer_product, 0, IN_FLOAT},
    {"addbmm", add_summed_products, 0, IN_FLOAT | AUTOCASTS},
    {"kron", kronecker, 0, IN_FLOAT},
    {"linalg_vecdot", dot_along, 0, IN_FLOAT},
    {"cross", cross, true, IN_FLOAT},
    {"linalg_cross", cross, false, IN_FLOAT},
    {"linalg_multi_dot chain_matmul", chain, 0, AUTOCASTS},
    {"matrix_power linalg_matrix_power", matrix_power, 0, 0},
    {0},
};
