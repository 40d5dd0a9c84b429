#include "graph/ranges.h"

#include "graph/build.h"

#include <math.h>

Node *moving_average(Node *old, Node *seen, Node *rate) {
    Node *is_unset = op_binary(OP_eq, op_unary(OP_abs, old), op_like(old, INFINITY));
    Node *start = op_where(is_unset, seen, old);
    return op_add(start, op_mul(rate, op_sub(seen, start)));
}

static ValueRange holding_zero(ValueRange range) {
    Node *zero = op_real(range.low->graph, F32, 0);
    return (ValueRange){op_binary(OP_minimum, op_cast(range.low, F32), zero),
                        op_binary(OP_maximum, op_cast(range.high, F32), zero)};
}

void fit_codes(Quantization *quantization, ValueRange range, bool symmetric, double least_scale) {
    double least = (double)quantization->least, most = (double)quantization->most;
    range = holding_zero(range);
    Node *low = range.low, *high = range.high;
    Node *step = symmetric ? op_div(op_binary(OP_maximum, op_unary(OP_neg, low), high),
                                    op_like(low, (most - least) / 2))
                           : op_div(op_sub(high, low), op_like(low, most - least));
    step = quantization->scale = op_binary(OP_maximum, step, op_like(low, least_scale));
    if (symmetric) {
        quantization->zero_point = op_integer(low->graph, I32, 0);
        return;
    }
    Node *code = op_sub(op_like(low, least), op_unary(OP_rint, op_div(low, step)));
    quantization->zero_point = op_cast(op_clamp(code, least, most), I32);
}

void fit_codes_as_torchao_trains(Quantization *quantization, ValueRange range, bool symmetric) {
    static const float SMALLEST_SCALE = 6.1e-5F, SCALE_OF_NO_RANGE = 0.1F;
    double least = (double)quantization->least, most = (double)quantization->most;
    range = holding_zero(range);
    Node *low = range.low, *high = range.high, *zero = op_like(low, 0);
    Node *has_both_signs =
        op_binary(OP_bit_and, op_binary(OP_ne, low, zero), op_binary(OP_ne, high, zero));
    Node *is_centered = symmetric ? has_both_signs : op_integer(low->graph, BOOL, false);
    Node *above = op_like(zero, floor((most - least) / 2));
    Node *below = op_like(zero, -floor((most - least) / 2) - 1);
    Node *even_step = op_binary(OP_maximum, op_div(low, below), op_div(high, above));
    low = op_cast(op_where(is_centered, op_mul(even_step, below), low), F64);
    high = op_cast(op_where(is_centered, op_mul(even_step, above), high), F64);

    Node *step = op_cast(op_div(op_sub(high, low), op_like(low, most - least)), F32);
    Node *has_range = op_binary(OP_lt, op_div(op_like(step, 1), step), op_like(zero, INFINITY));
    step = op_where(has_range, step, op_like(zero, SCALE_OF_NO_RANGE));
    quantization->scale = op_binary(OP_maximum, step, op_like(zero, SMALLEST_SCALE));
    /* The zero point is counted from whichever end has the smaller numbers. */
    Node *down = op_div(low, op_cast(step, F64)), *up = op_div(high, op_cast(step, F64));
    Node *from_low = op_binary(OP_lt, op_sub(op_like(low, fabs(least)), down),
                               op_add(op_like(low, fabs(most)), up));
    Node *code =
        op_where(from_low, op_sub(op_like(low, least), down), op_sub(op_like(low, most), up));
    code = op_where(is_centered, op_like(low, (least + most) / 2), code);
    quantization->zero_point = op_cast(op_unary(OP_rint, op_clamp(code, least, most)), I32);
}
