/* quantize, dequantize and fake_quantize as arithmetic. */
#include "lower/decomposer.h"

#include "graph/quantize.h"

Node *decompose_quantization(const Node *old, Node **inputs) {
    Quantization q = quantization_of(old, inputs);
    Node *x = inputs[0];
    int rank = rank_of(x);
    DType wide = q.dtype == I32 ? I64 : I32;
    Node *zero = quantization_spread(&q, op_cast(q.zero_point, wide), rank);
    if (old->op == OP_dequantize) {
        Node *steps = op_cast(op_sub(op_cast(x, wide), zero), dtype_of(q.scale));
        return op_cast(op_mul(steps, quantization_spread(&q, q.scale, rank)), dtype_of(old));
    }
    RoundTrip trip = round_trip_of(x, &q);
    if (old->op == OP_fake_quantize)
        return trip.value;
    Node *codes = op_add(op_cast(trip.clamped, wide), zero);
    Node *least = op_integer(x->graph, wide, q.least);
    return op_cast(op_where(op_binary(OP_eq, trip.steps, trip.steps), codes, least), q.dtype);
}
