/* The operators of models that torchao has converted or prepared for quantization-aware training.
 */
#include "graph/ranges.h"
#include "pt2/ops/codes.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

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
    else if (dtype_of(x) == F32)
        scale = narrowest_scale(scale);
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

static Node *is_on(Call *call, const char *name) {
    return op_reshape(truth_of(arg_tensor(call, name)), (Shape){0});
}

static Node *observe(Call *call, const char *name, Op extreme, Axes axes) {
    Node *old = arg_tensor(call, name);
    Node *seen = op_reduce(extreme, op_cast(arg_self(call), dtype_of(old)), axes);
    if (!graph_assume_eq(call->graph, shape_count(&seen->type.shape),
                         shape_count(&old->type.shape)))
        unsupported("its observer has no size yet; run the model once before exporting");
    seen = op_reshape(seen, old->type.shape);
    Node *moved = moving_average(old, seen, arg_as(call, "averaging_const", dtype_of(old)));
    return op_where(is_on(call, "observer_on"), moved, old);
}

/* Its functional form returns the new state, which the others write in place. */
static Node *observe_and_fake_quantize(Call *call) {
    static const char *const names[] = {"running_min", "running_max", "scale", "zero_point"};
    Node *x = arg_self(call);
    Axes axes = all_axes(rank_of(x));
    if (arg_bool(call, "per_row_fake_quant", false))
        axes &= ~AXIS(arg_axis(call, "ch_axis", 0, rank_of(x)));
    arg_ignore(call, "ch_axis");
    ValueRange range = {observe(call, names[0], OP_min, axes),
                        observe(call, names[1], OP_max, axes)};
    Quantization fitted = {.least = arg_int(call, "quant_min", 0),
                           .most = arg_int(call, "quant_max", 0)};
    fit_codes_as_torchao_trains(&fitted, range, arg_bool(call, "symmetric_quant", false));
    Node *quantizes = is_on(call, "fake_quant_on");
    Quantization q = quantization_with(call, fitted.scale, fitted.zero_point, I32);
    give(call, op_where(quantizes, op_fake_quantize(x, &q), x));
    give(call, NULL);

    Node *state[] = {range.low, range.high, fitted.scale, fitted.zero_point};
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
