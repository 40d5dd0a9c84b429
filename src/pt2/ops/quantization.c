/* The operators of models that torchao has converted or prepared for quantization-aware training.
 */
#include "graph/quantize.h"
#include "pt2/ops/compose.h"
#include "pt2/ops/families.h"

#include <math.h>

static Node *clamp_codes(Call *call, Node *x) {
    x = op_binary(OP_maximum, x, arg_as(call, "quant_min", dtype_of(x)));
    return op_binary(OP_minimum, x, arg_as(call, "quant_max", dtype_of(x)));
}

static Node *reciprocal(Node *x) {
    return op_div(op_like(x, 1), x);
}

/* One value for the whole tensor, or one for each index along the axis. */
static Node *scalar_or_vector(Node *values) {
    Expr count = shape_count(&values->type.shape);
    return op_reshape(values, expr_is(count, 1) ? (Shape){0} : SHAPE(count));
}

static Quantization quantization_with(Call *call, Node *scale, Node *zero_point, DType dtype) {
    Quantization q = {scalar_or_vector(scale),
                      scalar_or_vector(op_cast(zero_point, I32)),
                      0,
                      dtype,
                      arg_int(call, "quant_min", 0),
                      arg_int(call, "quant_max", 0)};
    arg_ignore(call, "axis|ch_axis|dtype|out_dtype");
    if (!is_per_tensor(&q))
        q.axis = arg_axis(call, "axis|ch_axis", 0, rank_of(arg_self(call)));
    return q;
}

static Node *zero_point_of(Call *call) {
    return arg_as_or(call, "zero_point|zero_points", I32, 0);
}

/* A single scale is a Python number, and so is inverted in double. For one that float32 holds,
 * that comes to the same as in float32. */
static Node *quantize(Call *call) {
    Node *x = widened(arg_self(call)), *scales = arg_optional_tensor(call, "scales");
    Node *scale = scales ? widened(scales) : arg_as(call, "scale", F64);
    Scalar known;
    if (scales)
        x = op_cast(x, promote_types(dtype_of(x), dtype_of(scale)));
    else if (dtype_of(x) == F32 && node_is_constant(scale, &known) &&
             (double)(float)known.real == known.real)
        scale = op_cast(scale, F32);
    Quantization q = quantization_with(call, scale, zero_point_of(call), recorded_dtype(call));
    return op_quantize(x, &q);
}

static Node *dequantize(Call *call) {
    Node *codes = arg_self(call), *scales = arg_optional_tensor(call, "scales");
    DType real = recorded_dtype(call);
    Node *scale = scales ? widened(scales) : arg_as(call, "scale", real == F64 ? F64 : F32);
    Quantization q = quantization_with(call, scale, zero_point_of(call), dtype_of(codes));
    return op_dequantize(codes, &q, real);
}

typedef struct {
    Node *low, *high;
} Range;

static Node *is_on(Call *call, const char *name) {
    return op_reshape(truth_of(arg_tensor(call, name)), (Shape){0});
}

/* A running bound starts out infinite, and then takes the first value that it sees. */
static Node *observe(Call *call, const char *name, Op extreme, Axes axes) {
    Node *old = arg_tensor(call, name);
    Node *seen = op_reduce(extreme, op_cast(arg_self(call), dtype_of(old)), axes);
    if (!graph_assume_eq(call->graph, shape_count(&seen->type.shape),
                         shape_count(&old->type.shape)))
        unsupported("its observer has no size yet; run the model once before exporting");
    seen = op_reshape(seen, old->type.shape);
    Node *is_unset = op_binary(OP_eq, op_unary(OP_abs, old), op_like(old, INFINITY));
    Node *start = op_where(is_unset, seen, old);
    Node *step = op_mul(arg_as(call, "averaging_const", dtype_of(old)), op_sub(seen, start));
    return op_where(is_on(call, "observer_on"), op_add(start, step), old);
}

/* The scale and zero point that map a range, widened to hold zero, onto the codes. */
static void choose_parameters(Call *call, Range range, Node **scale, Node **zero_point) {
    static const float SMALLEST_SCALE = 6.1e-5F, SCALE_OF_NO_RANGE = 0.1F;
    double least = arg_real(call, "quant_min", 0), most = arg_real(call, "quant_max", 0);
    Node *zero = op_real(call->graph, F32, 0);
    Node *low = op_binary(OP_minimum, op_cast(range.low, F32), zero);
    Node *high = op_binary(OP_maximum, op_cast(range.high, F32), zero);
    Node *is_centered = op_integer(call->graph, BOOL, arg_bool(call, "symmetric_quant", false));
    is_centered = both(is_centered, both(truth_of(low), truth_of(high)));
    Node *above = op_like(zero, floor((most - least) / 2));
    Node *below = op_like(zero, -floor((most - least) / 2) - 1);
    Node *even_step = op_binary(OP_maximum, op_div(low, below), op_div(high, above));
    low = op_cast(op_where(is_centered, op_mul(even_step, below), low), F64);
    high = op_cast(op_where(is_centered, op_mul(even_step, above), high), F64);

    Node *step = op_cast(op_div(op_sub(high, low), op_like(low, most - least)), F32);
    Node *has_range = op_binary(OP_lt, reciprocal(step), op_like(zero, INFINITY));
    step = op_where(has_range, step, op_like(zero, SCALE_OF_NO_RANGE));
    *scale = op_binary(OP_maximum, step, op_like(zero, SMALLEST_SCALE));
    /* The zero point is counted from whichever end has the smaller numbers. */
    Node *down = op_div(low, op_cast(step, F64)), *up = op_div(high, op_cast(step, F64));
    Node *from_low = op_binary(OP_lt, op_sub(op_like(low, fabs(least)), down),
                               op_add(op_like(low, fabs(most)), up));
    Node *code =
        op_where(from_low, op_sub(op_like(low, least), down), op_sub(op_like(low, most), up));
    code = op_where(is_centered, op_like(low, (least + most) / 2), code);
    *zero_point = op_unary(OP_rint, clamp_codes(call, code));
}

/* Its functional form returns the new state, which the others write in place. */
static Node *observe_and_fake_quantize(Call *call) {
    static const char *const names[] = {"running_min", "running_max", "scale", "zero_point"};
    Node *x = arg_self(call), *scale, *zero_point;
    Axes axes = all_axes(rank_of(x));
    if (arg_bool(call, "per_row_fake_quant", false))
        axes &= ~AXIS(arg_axis(call, "ch_axis", 0, rank_of(x)));
    arg_ignore(call, "ch_axis");
    Range range = {observe(call, names[0], OP_min, axes), observe(call, names[1], OP_max, axes)};
    choose_parameters(call, range, &scale, &zero_point);
    Node *quantizes = is_on(call, "fake_quant_on");
    Quantization q = quantization_with(call, scale, zero_point, I32);
    give(call, op_where(quantizes, op_fake_quantize(x, &q), x));
    give(call, NULL);

    Node *state[] = {range.low, range.high, scale, zero_point};
    for (int i = 0; i < COUNT_OF(names); i++) {
        Node *old = arg_tensor(call, names[i]);
        Node *value = op_reshape(op_cast(state[i], dtype_of(old)), old->type.shape);
        value = i < 2 ? value : op_where(quantizes, value, old);
        if (call->variant)
            give(call, value);
        else
            call_write(call, arg(call, names[i]), value);
    }
    return NULL;
}

const Operator quantization_operators[] = {
    {"quantized_decomposed.quantize_per_tensor.default "
     "quantized_decomposed.quantize_per_tensor.tensor "
     "quantized_decomposed.quantize_per_channel.default",
     quantize, 0, 0},
    {"quantized_decomposed.dequantize_per_tensor.default "
     "quantized_decomposed.dequantize_per_tensor.tensor "
     "quantized_decomposed.dequantize_per_channel.default",
     dequantize, 0, 0},
    {"fused_moving_avg_obs_fake_quant _fused_moving_avg_obs_fq_helper", observe_and_fake_quantize,
     false, 0},
    {"_fused_moving_avg_obs_fq_helper_functional", observe_and_fake_quantize, true, 0},
    {0},
};
