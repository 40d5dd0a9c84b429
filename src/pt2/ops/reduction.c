/* Reductions and running sums. */
#include "pt2/assertions.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

/* The input in the result's dtype, which for integers is i64 unless another is asked for. */
static Node *accumulated(Call *call) {
    arg_ignore(call, "dtype");
    return op_cast(arg_self(call), recorded_dtype(call));
}

static Node *accumulate(Call *call) {
    Node *x = accumulated(call);
    Op op = (Op)call->variant;
    if (dtype_of(x) == BOOL)
        op = op == OP_sum ? OP_max : OP_min;
    Axes axes = arg_axes(call, "dim", rank_of(x));
    return finish_reduction(call, op_reduce(op, x, axes), axes);
}

/* PyTorch has no extreme of nothing. */
static Axes axes_of_extreme(Call *call, const Node *x) {
    Axes axes = arg_axes(call, "dim", rank_of(x));
    for (int i = 0; i < rank_of(x); i++)
        if (axes & AXIS(i))
            call_assume_le(call, fixed(1), extent_of(x, i), "it takes an extreme of no elements");
    return axes;
}

static Node *extreme(Call *call) {
    Node *x = arg_self(call);
    Axes axes = axes_of_extreme(call, x);
    return finish_reduction(call, op_reduce((Op)call->variant, x, axes), axes);
}

static Node *position_of_extreme(Call *call) {
    Node *x = arg_self(call);
    Op op = call->variant == OP_max ? OP_argmax : OP_argmin;
    Axes axes = axes_of_extreme(call, x);
    if (arg_is_given(call, "dim") && rank_of(x))
        return finish_reduction(call, op_on_axis(op, x, arg_axis(call, "dim", 0, rank_of(x))),
                                axes);
    Node *position = op_on_axis(op, join_axes(x, 0, rank_of(x)), 0);
    return finish_reduction(call, op_along(position, 0, rank_of(x)), axes);
}

static Node *extreme_and_position(Call *call) {
    Node *x = arg_self(call);
    Axes axes = arg_axes(call, "dim", rank_of(x));
    give(call, finish_reduction(call, op_reduce_to_first((Op)call->variant, x, axes), axes));
    return position_of_extreme(call);
}

static Node *any_or_all(Call *call) {
    Node *x = truth_of(arg_self(call));
    const Value *dim = arg(call, "dim");
    Axes axes = dim->kind == VALUE_LIST && !dim->count ? 0 : arg_axes(call, "dim", rank_of(x));
    return op_cast(finish_reduction(call, op_reduce((Op)call->variant, x, axes), axes),
                   recorded_dtype(call));
}

enum { ROOT = 1, WITH_MEAN = 2 };

static Node *variance(Call *call) {
    Node *x = arg_self(call);
    Axes axes = arg_axes(call, "dim", rank_of(x));
    Node *spread = variance_of(x, axes, arg_real(call, "correction|unbiased", 1));
    give(call,
         finish_reduction(call, call->variant & ROOT ? op_unary(OP_sqrt, spread) : spread, axes));
    return call->variant & WITH_MEAN ? finish_reduction(call, op_reduce(OP_mean, x, axes), axes)
                                     : NULL;
}

static Node *running(Call *call) {
    Node *x = accumulated(call);
    Attributes at = {.scan = {arg_axis(call, "dim", 0, rank_of(x)), call->variant}};
    if (dtype_of(x) == BOOL)
        at.scan.combine = call->variant == COMBINE_ADD ? COMBINE_MAX : COMBINE_MIN;
    return rank_of(x) ? op_make(OP_scan, at, x) : x;
}

const Operator reduction_operators[] = {
    {"sum", accumulate, OP_sum, 0},
    {"prod", accumulate, OP_product, 0},
    {"mean", accumulate, OP_mean, 0},
    {"amax max.default", extreme, OP_max, 0},
    {"amin min.default", extreme, OP_min, 0},
    {"argmax", position_of_extreme, OP_max, 0},
    {"argmin", position_of_extreme, OP_min, 0},
    {"max.dim", extreme_and_position, OP_max, 0},
    {"min.dim", extreme_and_position, OP_min, 0},
    {"any", any_or_all, OP_max, 0},
    {"all", any_or_all, OP_min, 0},
    {"var", variance, 0, IN_FLOAT},
    {"std", variance, ROOT, IN_FLOAT},
    {"var_mean", variance, WITH_MEAN, IN_FLOAT},
    {"std_mean", variance, ROOT | WITH_MEAN, IN_FLOAT},
    {"cumsum", running, COMBINE_ADD, 0},
    {"cumprod", running, COMBINE_MUL, 0},
    {0},
};
