/* The operators of models that torchao has converted or prepared for quantization-aware training,
 * as plain arithmetic that rounds as PyTorch's does. */
#include "pt2/ops/compose.h"
#include "pt2/ops/families.h"

#include <math.h>

static Node *clamp_codes(Call *call, Node *x) {
    x = op_binary(OP_maximum, x, arg_as(call, "quant_min", dtype_of(x)));
    return op_binary(OP_minimum, x, arg_as(call, "quant_max", dtype_of(x)));
}

/* One value for the whole of x, or one for each index along the axis. */
static Node *spread(Call *call, Node *values, const Node *x) {
    if (expr_is(shape_count(&values->type.shape), 1))
        return op_reshape(values, (Shape){0});
    return op_along(values, arg_axis(call, "axis|ch_axis", 0, rank_of(x)), rank_of(x));
}

static Node *parameter(Call *call, const char *name, const Node *x, DType dtype) {
    arg_ignore(call, "axis");
    return spread(call, arg_as(call, name, dtype), x);
}

static Node *reciprocal(Node *x) {
    return op_div(op_like(x, 1), x);
}

static Node *steps_of(Node *x, Node *inverse_scale, Node *zero_point) {
    return op_add(op_unary(OP_rint, op_mul(x, inverse_scale)), zero_point);
}

/* A single scale is a Python number, and so is inverted in double. */
static Node *quantize(Call *call) {
    Node *x = widened(arg_self(call)), *scales = arg_optional_tensor(call, "scales");
    DType inverted_in = scales ? dtype_of(scales) : F64;
    DType dtype = scales ? promote_types(dtype_of(x), inverted_in) : dtype_of(x);
    Node *inverse = op_cast(reciprocal(parameter(call, "scale|scales", x, inverted_in)), dtype);
    Node *zero_point = parameter(call, "zero_point|zero_points", x, dtype);
    arg_ignore(call, "dtype");
    Node *codes = clamp_codes(call, steps_of(op_cast(x, dtype), inverse, zero_point));
    return op_cast(codes, recorded_dtype(call));
}

static Node *dequantize(Call *call) {
    Node *x = arg_self(call), *scales = arg_optional_tensor(call, "scales");
    DType dtype = scales ? dtype_of(scales) : recorded_dtype(call);
    arg_ignore(call, "quant_min|quant_max|dtype|out_dtype");
    Node *steps = op_cast(x, dtype);
    if (arg_is_given(call, "zero_point|zero_points"))
        steps = op_sub(steps, parameter(call, "zero_point|zero_points", x, dtype));
    steps = scales ? steps : widened(steps);
    Node *scale = parameter(call, "scale|scales", x, dtype_of(steps));
    return op_cast(op_mul(steps, scale), recorded_dtype(call));
}

/* The gradient goes straight through to each element that is not clamped. */
static Node *round_trip(Call *call, Node *x, Node *scale, Node *zero_point) {
    Node *unclamped = steps_of(widened(x), reciprocal(scale), zero_point);
    Node *codes = clamp_codes(call, unclamped);
    Node *y = op_detach(op_cast(op_mul(op_sub(codes, zero_point), scale), dtype_of(x)));
    return op_where(op_binary(OP_eq, codes, unclamped), op_sub(y, op_sub(op_detach(x), x)), y);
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
    Node *y =
        round_trip(call, x, spread(call, scale, x), spread(call, op_cast(zero_point, F32), x));
    give(call, op_where(quantizes, y, x));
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
