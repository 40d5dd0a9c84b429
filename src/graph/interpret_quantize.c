/* quantize, dequantize and fake_quantize, which round exactly as PyTorch's do. */
#include "graph/interpret_ops.h"

#include <math.h>

static double rounded(double value, DType dtype) {
    return dtype == F64 ? value : (double)(float)value;
}

void interpret_quantization(const Step *step) {
    const Value *x = &step->inputs[0], *scales = &step->inputs[1], *zeros = &step->inputs[2];
    int axis = (int)step->at->codes.axis;
    int64_t inner = x->rank ? value_stride(x, axis) : 1, channels = x->rank ? x->shape[axis] : 1;
    for (int64_t i = 0; i < x->count; i++) {
        int64_t channel = i / inner % channels;
        double scale = scales->data[scales->rank ? channel : 0].real;
        double zero = (double)zeros->data[zeros->rank ? channel : 0].integer;
        Scalar *result = &step->result->data[i];
        if (step->node->op == OP_dequantize) {
            double steps = rounded((double)x->data[i].integer - zero, scales->dtype);
            result->real = rounded(steps * scale, scales->dtype);
            continue;
        }
        double inverse = rounded(rounded(1 / scale, scales->dtype), x->dtype);
        double steps = rint(rounded(x->data[i].real * inverse, x->dtype));
        double clamped = fmin(fmax(steps, (double)step->at->codes.least - zero),
                              (double)step->at->codes.most - zero);
        if (step->node->op == OP_quantize)
            result->integer = (int64_t)(clamped + zero);
        else
            result->real =
                isnan(steps) ? steps : rounded(clamped * rounded(scale, x->dtype), x->dtype);
    }
}
