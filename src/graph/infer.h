/* The type rule of each operator. */
#ifndef TAPER_GRAPH_INFER_H
#define TAPER_GRAPH_INFER_H

#include "graph/graph.h"

/* The type of a node whose other fields are set. Rejects operands and attributes that do not fit,
 * and records guards where the fit depends on symbols. */
Type infer_type(const Node *node);

/* Shared by the files that implement it. */
_Noreturn void reject_node(const Node *node, const char *why);
void require_shape(const Node *node, const Node *operand, Shape shape, const char *why);
void require_same_dtypes(const Node *node, int first, int end);
Type infer_layer_type(const Node *node);
Type infer_ctc_type(const Node *node);

static inline void require(const Node *node, bool holds, const char *why) {
    if (!holds)
        reject_node(node, why);
}

#endif
