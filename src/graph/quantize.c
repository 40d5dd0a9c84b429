#include "graph/quantize.h"

#include "graph/build.h"

static Node *make(Op op, Node *x, const Quantization *q, DType dtype) {
    Attributes attributes = {.codes = {dtype, q->least, q->most, is_per_tensor(q) ? 0 : q->axis}};
    return op_make(op, attributes, x, q->scale, q->zero_point);
}

Node *op_quantize(Node *x, const Quantization *quantization) {
    return make(OP_quantize, x, quantization, quantization->dtype);
}

Node *op_dequantize(Node *codes, const Quantization *quantization, DType real) {
    return make(OP_dequantize, codes, quantization, real);
}

Node *op_fake_quantize(Node *x, const Quantization *quantization) {
    return make(OP_fake_quantize, x, quantization, quantization->dtype);
}

Quantization quantization_of(const Node *node, Node *const *inputs) {
    ensure(is_quantization(node->op));
    DType dtype = node->op == OP_dequantize ? dtype_of(inputs[0]) : (DType)node->at->codes.dtype;
    return (Quantization){
        inputs[1],           inputs[2], (int)node->at->codes.axis, dtype, node->at->codes.least,
        node->at->codes.most};
}

bool is_per_tensor(const Quantization *quantization) {
    return !rank_of(quantization->scale) && !rank_of(quantization->zero_point);
}

Node *quantization_spread(const Quantization *quantization, Node *parameter, int rank) {
    return rank_of(parameter) ? op_along(parameter, quantization->axis, rank) : parameter;
}

Node *dequantized(Node *codes, const Quantization *q, DType real) {
    DType wide = q->dtype == I32 ? I64 : I32;
    Node *zero = quantization_spread(q, op_cast(q->zero_point, wide), rank_of(codes));
    Scalar known;
    if (!node_is_constant(zero, &known) || known.integer)
        codes = op_sub(op_cast(codes, wide), zero);
    Node *scale = quantization_spread(q, q->scale, rank_of(codes));
    return op_cast(op_mul(op_cast(codes, dtype_of(scale)), scale), real);
}

RoundTrip round_trip_of(Node *x, const Quantization *q) {
    DType dtype = dtype_of(x) == F64 ? F64 : F32;
    int rank = rank_of(x);
    Node *inverse = op_cast(op_div(op_like(q->scale, 1), q->scale), dtype);
    Node *zero = op_cast(q->zero_point, dtype);
    RoundTrip trip;
    trip.low = quantization_spread(q, op_sub(op_like(zero, (double)q->least), zero), rank);
    trip.high = quantization_spread(q, op_sub(op_like(zero, (double)q->most), zero), rank);
    trip.scaled = op_mul(op_cast(x, dtype), quantization_spread(q, inverse, rank));
    trip.steps = op_unary(OP_rint, trip.scaled);
    trip.clamped = op_binary(OP_minimum, op_binary(OP_maximum, trip.steps, trip.low), trip.high);
    trip.value = op_mul(trip.clamped, quantization_spread(q, op_cast(q->scale, dtype), rank));
    trip.value = op_cast(trip.value, dtype_of(x));
    return trip;
}
