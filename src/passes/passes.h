/* Passes from graph to graph. Each returns a new graph in its argument's arena. */
#ifndef TAPER_PASSES_PASSES_H
#define TAPER_PASSES_PASSES_H

#include "graph/graph.h"

/* Batch norms use their running statistics and dropout goes. */
Graph *pass_eval_mode(const Graph *graph);
/* Whether that changes what the node computes. */
bool node_is_training(const Node *node);

/* What model.train() does. If any layer was exported in training mode, those in eval mode were
 * meant to be, and stay so. Otherwise a note says what the export has lost, unless its model
 * `is_modeless`. The updates of the batch norms' buffers are left to the caller. */
Graph *pass_train_mode(const Graph *graph, bool freezes_norms, bool is_modeless);

/* A shallow copy, only to be rewritten, that writes none of the training batch norms' buffers. */
Graph without_norm_updates(Arena *arena, const Graph *graph);

/* The name of the batch counter that goes with a batch norm's running mean or variance. */
char *batch_counter_name(Arena *arena, const char *statistic);

/* Reads and writes other weights: the map has one for each `const Weight *` to replace. A 16-bit
 * weight's may be a float32 master copy. */
Graph *pass_replace_weights(const Graph *graph, const Map *replacements);

/* Writes out normalize and batch_norm, as norms.h spells them. */
Graph *pass_expand_norms(const Graph *graph);

/* Folds each eval-mode batch norm into the convolution or linear layer before it. This changes
 * rounding. One that cannot be folded stays, with a note. */
Graph *pass_fold_norms(const Graph *graph);

/* Makes one attention op of each matmul, scale, mask, softmax and matmul. This changes rounding.
 * One that cannot be fused stays, with a note. Dropout must be gone. Heads that repeat their keys
 * and values share them instead. */
Graph *pass_recognize_attention(const Graph *graph);

/* Makes quantize and dequantize ops of the arithmetic that spells them out. It reads weights, to
 * learn the range of their codes. Any gradients must have been added. A graph without 8-bit weights
 * or casts is returned as it is. */
Graph *pass_recognize_quantization(Graph *graph);

/* Where one row of a product's result is all that is used, multiplies that row alone. */
Graph *pass_select_early(const Graph *graph);

/* Gives float32 contractions operands of this 16-bit dtype, by the policies of the op table. No
 * output changes its type. One that is left alone gets a note. Norms should have been folded, and a
 * training step's gradients added. F32 stands for TF32, which lowering brings in: the pass then
 * only marks the contractions that must keep their dtype. */
Graph *pass_autocast(const Graph *graph, DType dtype);
/* For each node by id, the narrowest dtype that the pass lets it or its products have. */
DType *autocast_dtypes(Arena *arena, const Graph *graph, DType dtype);

/* Whether an output depends on earlier runs, through a buffer that inference writes. */
bool graph_has_state(Arena *arena, const Graph *graph);
/* Whether it depends on their inputs, and not only on their number. */
bool graph_carries_state(Arena *arena, const Graph *graph);
/* A shallow copy, only to be rewritten, that writes none of the buffers that inference does. */
Graph without_inference_writes(Arena *arena, const Graph *graph);

#endif
