/* The export schema's nodes, arguments and metas as JSON: to read them, and to write them. */
#ifndef TAPER_PT2_RECORDS_H
#define TAPER_PT2_RECORDS_H

#include "base/json_edit.h"
#include "pt2/damaged.h"
#include "pt2/tensor_meta.h"

typedef LIST(Json *) Records;

/* The `kind` of an argument, which torch 2.6 does not write. */
enum { RECORD_POSITIONAL = 1, RECORD_KEYWORD = 2 };

/* Whether the node calls any overload of one of these ATen operators, which spaces separate. */
bool record_calls(Json *node, const char *operators);
/* The argument with one of these names, which spaces separate. NULL if it is absent or None. */
Json *record_argument(Json *node, const char *names);
/* What an argument holds, whatever its tag. NULL for NULL. */
Json *record_value(Json *argument);
/* NULL unless the argument is one tensor. */
const char *record_tensor_name(Json *argument);
/* NULL unless the node has that result and it is one tensor. */
const char *record_result_name(Json *node, int index);
/* Each {"name": ...} that stands for a tensor in `json`, in order, but none within a subgraph. */
Records record_tensors(Arena *arena, Json *json);
Records record_subgraphs(Arena *arena, Json *node);
/* A text of the node's metadata, or "". */
const char *record_metadata(Json *node, const char *key);
/* The module that a node came from, or "". */
const char *record_layer(Arena *arena, Json *node);

Json *record_none(Arena *arena);
Json *record_bool(Arena *arena, bool value);
Json *record_int(Arena *arena, int64_t value);
Json *record_ints(Arena *arena, int count, const int64_t *values);
Json *record_real(Arena *arena, double value);
Json *record_string(Arena *arena, const char *value);
Json *record_dtype(Arena *arena, DType dtype);
Json *record_tensor(Arena *arena, const char *name);
Json *record_cpu(Arena *arena);
/* For a tensor on the CPU. */
Json *record_meta(Arena *arena, DType dtype, const Geometry *geometry, bool requires_grad);

/* A node with no arguments or results yet. `target` is as in "aten.add.Tensor". */
Json *record_node(Arena *arena, const char *target);
/* Adds the next argument, which is None if NULL. PyTorch places positional ones by their order, so
 * none may be skipped. */
void record_pass(Arena *arena, Json *node, const char *name, Json *argument);
void record_pass_keyword(Arena *arena, Json *node, const char *name, Json *argument);

#endif
