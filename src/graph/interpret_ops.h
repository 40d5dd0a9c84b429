/* What the interpreter's files share. */
#ifndef TAPER_GRAPH_INTERPRET_OPS_H
#define TAPER_GRAPH_INTERPRET_OPS_H

#include "graph/interpret.h"

/* A dense, row-major tensor with its elements widened. */
typedef struct {
    DType dtype;
    int rank;
    int64_t shape[MAX_RANK], count;
    Scalar *data; /* NULL for an optional input that is absent */
} Value;

/* One node to compute. `result` starts as zeros, is not empty, and is rounded afterwards. */
typedef struct {
    const Node *node;
    const Attributes *at;
    const Value *inputs; /* as many as the operator may take, unless it takes any number */
    Value *result;
    const int64_t *sizes;
    Arena *scratch;
} Step;

/* The product of the extents from `first` up to, and not including, `end`. */
int64_t value_span(const Value *value, int first, int end);
/* The distance between neighbours along an axis. */
int64_t value_stride(const Value *value, int axis);
/* Where each index of `shape`, in row-major order, lies under these strides. */
int64_t *strided_offsets(Arena *arena, int rank, const int64_t *shape, const int64_t *strides);
/* Unrounded. */
Scalar combine_scalars(Combine combine, DType dtype, Scalar a, Scalar b);
/* Softmax in place. */
void softmax_row(double *row, int64_t count);

/* interpret_movement.c */
void interpret_view(const Step *step);
void interpret_pad(const Step *step);
void interpret_concat(const Step *step);
void interpret_gather(const Step *step);
void interpret_scatter(const Step *step);
void interpret_pack(const Step *step);

/* interpret_rows.c */
void interpret_reduction(const Step *step);
void interpret_argmax(const Step *step);
void interpret_scan(const Step *step);
void interpret_argsort(const Step *step);
void interpret_normalize(const Step *step);
void interpret_softmax(const Step *step);

/* interpret_boxes.c */
void interpret_nms(const Step *step);

/* interpret_quantize.c */
void interpret_quantization(const Step *step);

/* interpret_ctc.c */
void interpret_ctc_loss(const Step *step);
void interpret_trellis(const Step *step);

/* interpret_layers.c */
void interpret_matmul(const Step *step);
void interpret_contract(const Step *step);
void interpret_conv(const Step *step);
void interpret_conv_transpose(const Step *step);
void interpret_correlate(const Step *step);
void interpret_pool(const Step *step);
void interpret_batch_norm(const Step *step);
void interpret_attention(const Step *step);
void interpret_attention_adjoint(const Step *step);
void interpret_rnn(const Step *step);
void interpret_rnn_adjoint(const Step *step);

#endif
