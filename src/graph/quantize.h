/* The operators between real numbers and integer codes. */
#ifndef TAPER_GRAPH_QUANTIZE_H
#define TAPER_GRAPH_QUANTIZE_H

#include "graph/graph.h"

/* The code q stands for (q - zero_point) * scale. */
typedef struct {
    /* An f32 or f64, and an i32. Each is a scalar, or a vector that lies along `axis`. */
    Node *scale, *zero_point;
    int axis;
    DType dtype; /* of the codes */
    int64_t least, most;
} Quantization;

Node *op_quantize(Node *x, const Quantization *quantization);
Node *op_dequantize(Node *codes, const Quantization *quantization, DType real);
Node *op_fake_quantize(Node *x, const Quantization *quantization);

static inline bool is_quantization(Op op) {
    return op == OP_quantize || op == OP_dequantize || op == OP_fake_quantize;
}

/* Of one of the three like `node`, with these inputs. */
Quantization quantization_of(const Node *node, Node *const *inputs);
/* Whether scale and zero point are both scalars. */
bool is_per_tensor(const Quantization *quantization);
/* The scale or zero point, shaped to broadcast against a tensor of `rank` axes. */
Node *quantization_spread(const Quantization *quantization, Node *parameter, int rank);

/* dequantize, written out. */
Node *dequantized(Node *codes, const Quantization *quantization, DType real);

/* fake_quantize, written out. Its gradient and its lowering both take the pieces from here. */
typedef struct {
    Node *scaled, *steps; /* x / scale, in float32 at least; and that rounded */
    Node *low, *high;     /* the codes' range, less the zero point */
    Node *clamped;        /* the steps, within that range */
    Node *value;
} RoundTrip;

RoundTrip round_trip_of(Node *x, const Quantization *quantization);

#endif
