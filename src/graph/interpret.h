/* The slow, obvious interpreter: the oracle for generated code, and never a way to run a model.
 * Each node is computed in double or int64 and then rounded to its dtype. A scatter also rounds
 * each update to float32, if its dtype is no wider. */
#ifndef TAPER_GRAPH_INTERPRET_H
#define TAPER_GRAPH_INTERPRET_H

#include "graph/graph.h"

/* One element of an elementwise op whose operands have `dtype` (for where, the values' dtype),
 * rounded to `result`. False for an integer division by zero. */
bool evaluate_element(Op op, DType dtype, DType result, const Scalar *operands, Scalar *value);

/* Fills outputs[i] for each output, and then one entry for each update, allocated in `arena`.
 * Batch norm and dropout must be in eval mode. */
void interpret(Arena *arena, const Graph *graph, const Tensor *inputs, Tensor *outputs);

#endif
