/* CTC's loss and its gradient, written out over trellises. A target's states are its labels, with a
 * blank before, between and after them. `inputs` stand for the node's own. */
#ifndef TAPER_GRAPH_CTC_H
#define TAPER_GRAPH_CTC_H

#include "graph/graph.h"

Node *ctc_losses(const Node *node, Node *const *inputs);
/* The gradient [T, B, C] of each sample's loss. As in PyTorch, it is the one with respect to the
 * scores before log_softmax, which that function's own gradient then leaves as it is. */
Node *ctc_slopes(const Node *node, Node *const *inputs);

#endif
