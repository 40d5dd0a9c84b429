/* Random numbers. Each distribution is made of uniform, normal or whole ones. */
#include "pt2/assertions.h"
#include "pt2/importer.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <math.h>

static Node *draw(Node *like, Distribution distribution, DType dtype) {
    return op_make(OP_random,
                   ((Attributes){.random = {distribution, dtype, like->graph->nodes.count}}), like);
}

static Node *shaped(Call *call, Shape shape) {
    return filled(call->graph, F32, shape, 0);
}

/* A tensor of the result's shape: the call's own if it has one, whose batch the draws follow. */
static Node *pattern(Call *call) {
    arg_ignore(call, "dtype");
    return arg_is_given(call, "size") ? shaped(call, arg_shape(call, "size")) : arg_self(call);
}

static DType real_dtype(const Call *call) {
    if (!is_float(recorded_dtype(call)))
        unsupported("it is supported only for floats");
    return working_dtype(call);
}

static Node *standard(Call *call) {
    real_dtype(call);
    return draw(pattern(call), (Distribution)call->variant, recorded_dtype(call));
}

/* What rounds up to the end of the range goes to its start, as in PyTorch. */
static Node *uniform(Call *call) {
    DType dtype = real_dtype(call), narrow = recorded_dtype(call);
    double low = arg_real(call, "from", 0), high = arg_real(call, "to", 1);
    if (!(low <= high))
        reject("its range ends before it starts");
    Node *x = plus(times(draw(pattern(call), DISTRIBUTION_UNIFORM, dtype), high - low), low);
    x = op_cast(x, narrow);
    return op_where(is_less(x, op_like(x, high)), x, op_like(x, low));
}

/* PyTorch gives the mean and the deviation no gradient. */
static Node *normal(Call *call) {
    DType dtype = real_dtype(call);
    Node *mean = op_detach(arg_as_or(call, "mean", dtype, call->variant));
    Node *deviation = op_detach(arg_as_or(call, "std", dtype, call->variant ? 2 : 1));
    call_forbid(call, is_outside(deviation, 0, INFINITY), "a standard deviation is negative");
    bool has_shape = arg_is_given(call, "size") || arg_is_given(call, "self");
    Node *like = has_shape ? pattern(call) : op_add(mean, deviation);
    Node *x = op_add(op_mul(draw(like, DISTRIBUTION_NORMAL, dtype), deviation), mean);
    return op_cast(call->variant ? op_unary(OP_exp, x) : x, recorded_dtype(call));
}

/* Of rate 1. It is never 0, since samplers divide by it. */
static Node *waiting_time(Node *like, DType dtype) {
    Node *rest = one_minus(draw(like, DISTRIBUTION_UNIFORM, dtype));
    return at_least(op_unary(OP_neg, op_unary(OP_log, rest)), dtype == F64 ? 0x1p-54 : 0x1p-25);
}

static Node *exponential(Call *call) {
    double rate = arg_real(call, "lambd", 1);
    if (!(rate > 0))
        reject("its rate must be positive");
    Node *x = times(waiting_time(pattern(call), real_dtype(call)), 1 / rate);
    bool may_vanish = recorded_dtype(call) == F16 && isfinite(rate);
    return op_cast(may_vanish ? at_least(x, 0x1p-24) : x, recorded_dtype(call));
}

static Node *geometric(Call *call) {
    double chance = arg_real(call, "p", 0.5);
    if (!(chance > 0 && chance < 1))
        reject("its probability must be between 0 and 1");
    Node *x = times(waiting_time(pattern(call), F64), -1 / log1p(-chance));
    return op_cast(op_unary(OP_ceil, x), recorded_dtype(call));
}

static Node *cauchy(Call *call) {
    real_dtype(call);
    Node *angle = times(plus(draw(pattern(call), DISTRIBUTION_UNIFORM, F64), -0.5), M_PI);
    Node *x = times(op_unary(OP_tan, angle), arg_real(call, "sigma", 1));
    return op_cast(plus(x, arg_real(call, "median", 0)), recorded_dtype(call));
}

static Node *bernoulli(Call *call) {
    bool is_own = string_ends_with(call->name, ".default") || string_ends_with(call->name, ".out");
    const Value *given = is_own ? arg_at(call, 0) : arg(call, "p");
    DType dtype = given->kind == VALUE_TENSOR && dtype_of(given->node) == F64 ? F64 : F32;
    Node *chance = is_own ? value_as(call, given, dtype) : arg_as_or(call, "p", dtype, 0.5);
    call_forbid(call, is_outside(chance, 0, 1), "a probability is not between 0 and 1");
    Node *x = is_less(draw(pattern(call), DISTRIBUTION_UNIFORM, dtype), chance);
    x = op_cast(x, recorded_dtype(call));
    if (!given->node && is_float(dtype_of(x)))
        dropout_offer_mask(call, x, arg_real(call, "p", 0.5));
    return x;
}

/* Where random_ stops if it is not told: after the whole numbers that the dtype holds. */
static int64_t natural_end(DType dtype) {
    if (is_float(dtype))
        return ((int64_t)1 << (dtype == F64 ? 53 : dtype == F32 ? 24 : dtype == F16 ? 11 : 8)) + 1;
    return dtype == I64 ? INT64_MAX : scalar_highest(dtype).integer + 1;
}

static Node *integers(Call *call) {
    DType dtype = recorded_dtype(call);
    Node *like = pattern(call);
    const Value *end = arg(call, "high|to");
    Attributes at = {
        .random = {DISTRIBUTION_INTEGERS, I64, call->graph->nodes.count, .high = fixed(INT64_MAX)}};
    if (end->node || arg(call, "low")->node) { /* known only in the run */
        Node *low = arg_as_or(call, "low|from", I64, 0);
        Node *span = op_sub(op_reshape(value_as(call, end, I64), (Shape){0}), low);
        call_forbid(call, is_less(span, op_like(span, 1)), "its range is empty");
        Node *x = op_binary(OP_fmod, op_make(OP_random, at, like), at_least(span, 1));
        return op_cast(op_add(x, low), dtype);
    }
    at.random.low = arg_size(call, "low|from", fixed(0));
    at.random.high = arg_size(call, "high|to", fixed(natural_end(dtype)));
    int64_t span;
    if (__builtin_sub_overflow(expr_hint(at.random.high), expr_hint(at.random.low), &span))
        unsupported("a range of 2^63 numbers or more is not supported");
    return op_cast(op_make(OP_random, at, like), dtype);
}

/* Keys of 53 bits all but never tie. */
static Node *permutation(Call *call) {
    arg_ignore(call, "dtype");
    Node *like = shaped(call, SHAPE(arg_size(call, "n", fixed(0))));
    Node *order = op_make(OP_argsort, (Attributes){0}, draw(like, DISTRIBUTION_UNIFORM, F64));
    return op_cast(order, recorded_dtype(call));
}

/* With replacement, each draw is looked up among the running sums. Without, the classes wait for
 * times that are exponential at their weights, and the first to arrive are taken. */
static Node *multinomial(Call *call) {
    Node *weights = op_detach(widened(arg_self(call)));
    last_axes(1, rank_of(weights));
    int axis = rank_of(weights) - 1;
    Expr count = arg_size(call, "num_samples", fixed(1)), classes = extent_of(weights, axis);
    Node *greatest = op_reduce(OP_max, weights, AXIS(axis));
    call_forbid(call, either(is_outside(weights, 0, INFINITY), is_infinite(weights)),
                "a probability is negative, infinite or NaN");
    call_forbid(call, negated(truth_of(greatest)), "the probabilities add up to 0");
    if (arg_bool(call, "replacement", false) || expr_is(count, 1)) {
        Node *sums = op_scan(op_cast(weights, F64), axis, COMBINE_ADD),
             *total = op_last(sums, axis);
        Shape shape = weights->type.shape;
        shape.dim[axis] = count;
        Node *share = one_minus(draw(op_broadcast(total, shape), DISTRIBUTION_UNIFORM, F64));
        Node *goal = op_mul(share, total);
        return expr_is(count, 1) ? op_reduce(OP_sum, op_cast(is_less(sums, goal), I64), AXIS(axis))
                                 : bisect(sums, goal, false);
    }
    if (!call_assume_le(call, count, classes, "it draws more samples than there are classes"))
        reject("it draws more samples than there are classes");
    Node *speeds = op_div(op_cast(weights, F64), waiting_time(weights, F64));
    Node *order = op_make(OP_argsort, ((Attributes){.sort = {axis, true}}), speeds);
    return op_slice(order, axis, fixed(0), count, 1);
}

const Operator random_operators[] = {
    {"rand rand_like", standard, DISTRIBUTION_UNIFORM, 0},
    {"randn randn_like", standard, DISTRIBUTION_NORMAL, 0},
    {"randint randint_like random", integers, 0, 0},
    {"randperm", permutation, 0, 0},
    {"uniform", uniform, 0, 0},
    {"normal normal_functional", normal, false, 0},
    {"log_normal", normal, true, 0},
    {"exponential", exponential, 0, 0},
    {"geometric", geometric, 0, 0},
    {"cauchy", cauchy, 0, 0},
    {"bernoulli", bernoulli, 0, 0},
    {"multinomial", multinomial, 0, 0},
    {0},
};
