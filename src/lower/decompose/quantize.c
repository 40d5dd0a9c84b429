/* quantize, dequantize and fake_quantize as arithmetic. */
#include "lower/decompose/decomposer.h"

#include "graph/quantize.h"

static Node *decompose_quantize(Node *x, const Quantization *q) {
    RoundTrip trip = round_trip_of(x, q);
    Node *steps;
    if (dtype_of(trip.scaled) == F32 && q->dtype != I32) {
        Shape shape = x->type.shape;
        Node *operands[] = {trip.scaled, op_broadcast(trip.low, shape),
                            op_broadcast(trip.high, shape)};
        steps = graph_make(x->graph, OP_round_within, 3, operands, NULL);
    } else {
        Node *is_number = op_binary(OP_eq, trip.steps, trip.steps);
        steps = op_cast(op_where(is_number, trip.clamped, trip.low), I64);
    }
    Node *zero = quantization_spread(q, op_cast(q->zero_point, dtype_of(steps)), rank_of(x));
    return op_cast(op_add(steps, zero), q->dtype);
}

Node *decompose_quantization(const Node *old, Node **inputs) {
    Quantization q = quantization_of(old, inputs);
    return old->op == OP_quantize     ? decompose_quantize(inputs[0], &q)
           : old->op == OP_dequantize ? dequantized(inputs[0], &q, dtype_of(old))
                                      : round_trip_of(inputs[0], &q).value;
}
