/* The operators that choose scales and zero points in each run. Their formulas differ in small
 * ways, and work in the input's dtype, so each follows its Python source step by step. */
#include "graph/ranges.h"
#include "pt2/assertions.h"
#include "pt2/ops/codes.h"
#include "pt2/ops/families.h"

#include <float.h>
#include <math.h>

/* Of each block, widened to hold zero. */
static ValueRange range_of(Call *call, Blocks blocks) {
    Node *x = blocks.split;
    if (!is_float(dtype_of(x)))
        reject("its input must be a float");
    for (int i = 0; i < rank_of(x); i++)
        if (blocks.within & AXIS(i))
            call_assume_le(call, fixed(1), extent_of(x, i), "it takes an extreme of no elements");
    return (ValueRange){op_binary(OP_minimum, op_reduce(OP_min, x, blocks.within), op_like(x, 0)),
                        op_binary(OP_maximum, op_reduce(OP_max, x, blocks.within), op_like(x, 0))};
}

/* A Python number is not rounded to 16 bits. */
static Node *over(Node *x, double number) {
    return op_cast(op_div(widened(x), op_like(widened(x), number)), dtype_of(x));
}

static Node *taken_from(double number, Node *x) {
    return op_cast(op_sub(op_like(widened(x), number), widened(x)), dtype_of(x));
}

static Node *at_least(Node *x, double least) {
    return op_binary(OP_maximum, x, op_like(x, least));
}

static Node *largest_size(ValueRange range) {
    return op_binary(OP_maximum, op_unary(OP_neg, range.low), range.high);
}

static Node *step_of(ValueRange range, const Quantization *q, bool symmetric) {
    double steps = (double)(q->most - q->least);
    return symmetric ? over(largest_size(range), steps / 2)
                     : over(op_sub(range.high, range.low), steps);
}

/* That which gives the low end the least code. */
static Node *zero_point_from(Node *low, Node *scale, const Quantization *q) {
    Node *steps = op_unary(OP_rint, op_div(op_cast(low, dtype_of(scale)), scale));
    return op_clamp(taken_from((double)q->least, steps), (double)q->least, (double)q->most);
}

static Node *give_both(Call *call, Node *scale, Node *zero_point, Shape shape, DType scales,
                       DType zero_points) {
    give(call, op_cast(op_reshape(without_gradient(call, scale), shape), scales));
    zero_point = op_broadcast(zero_point, scale->type.shape);
    return op_cast(op_reshape(zero_point, shape), zero_points);
}

static double smallest_normal(DType dtype) {
    return dtype == F64 ? DBL_MIN : dtype == F16 ? 0x1p-14 : FLT_MIN;
}

static Node *choose_affine(Call *call) {
    Node *x = arg_self(call);
    Shape size = arg_shape(call, "block_size");
    Blocks blocks = blocks_of(x, size);
    if (!blocks.within)
        unsupported("blocks of one element are not supported");
    Quantization q = arg_code_range(call, arg_dtype(call, "target_dtype", I8));
    ValueRange range = range_of(call, blocks);
    const char *mapping = arg_string(call, "mapping_type", "");
    bool symmetric = !string_equal(mapping, "ASYMMETRIC");
    Node *scale;
    if (string_equal(mapping, "SYMMETRIC_NO_CLIPPING_ERR")) {
        Node *down = over(range.low, (double)q.least), *up = over(range.high, (double)q.most);
        scale = op_where(op_binary(OP_lt, up, down), down, up);
    } else if (!symmetric || string_equal(mapping, "SYMMETRIC")) {
        scale = step_of(range, &q, symmetric);
    } else {
        unsupported("the mapping type '%.100s' is not supported", mapping);
    }
    scale = at_least(scale, arg_real(call, "eps", smallest_normal(dtype_of(x))));
    Node *zero_point = symmetric ? op_like(x, trunc((double)(q.most + q.least + 1) / 2))
                                 : zero_point_from(range.low, scale, &q);

    Shape shape = op_drop_axes(scale, blocks.within)->type.shape;
    if (arg_bool(call, "keepdim", false)) {
        shape = size;
        for (int i = 0; i < size.rank; i++)
            shape.dim[i] = expr_same(extent_of(x, i), size.dim[i])
                               ? fixed(1)
                               : expr_div(extent_of(x, i), size.dim[i]);
    }
    return give_both(call, scale, zero_point, shape, arg_dtype(call, "scale_dtype", dtype_of(x)),
                     arg_dtype(call, "zero_point_dtype", symmetric ? dtype_of(x) : I32));
}

/* PT2E's dynamic form. The variant says whether it is symmetric. */
static Node *choose_for_tensor(Call *call) {
    Node *x = arg_self(call);
    Quantization q = arg_code_range(call, arg_dtype(call, "dtype", I8));
    ValueRange range = range_of(call, (Blocks){x, all_axes(rank_of(x))});
    Node *scale = at_least(widened(step_of(range, &q, call->variant)), arg_real(call, "eps", 0));
    Node *zero_point = call->variant ? op_like(scale, q.dtype == U8 ? 128 : 0)
                                     : zero_point_from(range.low, scale, &q);
    return give_both(call, scale, zero_point, SHAPE(fixed(1)), F64, I64);
}

static ValueRange range_of_tokens(Call *call) {
    Node *x = arg_self(call);
    arg_ignore(call, "dtype"); /* the codes are int8 whatever it says */
    return range_of(call, (Blocks){x, last_axes(1, rank_of(x))});
}

/* The file records float64 for the scales, but in PyTorch a run gives float32 or bfloat16. */
static Node *choose_for_tokens(Call *call) {
    static const double SMALLEST_RANGE = 1e-5;
    Node *size = largest_size(range_of_tokens(call));
    if (dtype_of(size) == BF16)
        unsupported("it is not supported in bfloat16");
    Node *scale = over(at_least(widened(size), SMALLEST_RANGE), INT8_MAX);
    return give_both(call, scale, op_like(scale, 0), scale->type.shape, F64, I64);
}

static Node *choose_for_tokens_asymmetric(Call *call) {
    ValueRange range = range_of_tokens(call);
    Node *scale = at_least(over(op_sub(range.high, range.low), UINT8_MAX), FLT_EPSILON);
    Node *low = op_div(range.low, scale), *high = op_div(range.high, scale);
    Node *least = op_like(scale, INT8_MIN), *most = op_like(scale, INT8_MAX);
    Node *errors = op_add(op_add(least, low), op_add(most, high));
    Node *code = op_where(op_binary(OP_lt, op_like(scale, 0), errors), op_sub(least, low),
                          op_sub(most, high));
    code = op_unary(OP_rint, op_clamp(code, INT8_MIN, INT8_MAX));
    return give_both(call, scale, code, scale->type.shape, F64, I64);
}

const Operator qparams_operators[] = {
    {"torchao.choose_qparams_affine.default", choose_affine, 0, 0},
    {"quantized_decomposed.choose_qparams.tensor", choose_for_tensor, false, 0},
    {"quantized_decomposed.choose_qparams_symmetric.tensor", choose_for_tensor, true, 0},
    {"quantized_decomposed.choose_qparams_per_token.default", choose_for_tokens, 0, 0},
    {"quantized_decomposed.choose_qparams_per_token_asymmetric.default "
     "quantized_decomposed._choose_qparams_per_token_asymmetric_impl.default",
     choose_for_tokens_asymmetric, 0, 0},
    {0},
};
