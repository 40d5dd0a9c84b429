/* CTC, as a loop over time whose one kernel advances every state of every sample. */
#include "lower/decompose/decomposer.h"

#include "graph/ctc.h"
#include "graph/rewrite.h"

#include <math.h>

static Node *expand_loss(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)rewrite;
    return old->op == OP_ctc_loss ? ctc_losses(old, inputs) : NULL;
}

const Graph *with_trellises(const Graph *graph) {
    FOR_EACH (node, graph->nodes)
        if ((*node)->op == OP_ctc_loss)
            return graph_rewrite(graph, expand_loss, NULL);
    return graph;
}

static Node *log_sum_exp(Node *const terms[3]) {
    Node *peak = op_binary(OP_maximum, op_binary(OP_maximum, terms[0], terms[1]), terms[2]);
    peak = op_where(op_binary(OP_eq, peak, op_like(peak, -INFINITY)), op_like(peak, 0), peak);
    Node *sum = op_unary(OP_exp, op_sub(terms[0], peak));
    for (int i = 1; i < 3; i++)
        sum = op_add(sum, op_unary(OP_exp, op_sub(terms[i], peak)));
    return op_add(op_unary(OP_log, sum), peak);
}

/* Two states that no path reaches stand before each row, so that a step needs no border. */
Node *decompose_trellis(Node *scores, Node *costs) {
    enum { MARGIN = 2 };
    Graph *graph = scores->graph;
    Expr steps = extent_of(scores, 0), states = extent_of(scores, 2);
    Shape shape = SHAPE(expr_plus(steps, 1), extent_of(scores, 1), expr_plus(states, MARGIN));
    scores = arranged(scores, NULL);
    costs = arranged(costs, NULL);
    Loop start = loop_open(loop_reserve(scores, shape), fixed(1), false);
    Node *never = op_like(scores, -INFINITY), *state = op_iota(graph, states);
    Node *margin = op_slice(start.inputs[0], 2, fixed(0), fixed(MARGIN), 1);
    Node *first = op_slice(op_select(start.inputs[0], 0, fixed(0)), 1, fixed(MARGIN), states, 1);
    Node *origin = op_where(op_binary(OP_eq, state, op_like(state, 0)), op_like(scores, 0), never);
    loop_write(&start, margin, op_broadcast(never, margin->type.shape));
    loop_write(&start, first, op_broadcast(origin, first->type.shape));
    Node *history = loop_close(&start);

    Loop loop = loop_open(history, steps, false);
    Node *before = op_select(history, 0, loop.iteration), *ways[3];
    for (int i = 0; i < 3; i++)
        ways[i] = op_slice(before, 1, fixed(MARGIN - i), states, 1);
    ways[2] = op_add(ways[2], costs);
    Node *after = op_select(history, 0, expr_plus(loop.iteration, 1));
    loop_write(&loop, op_slice(after, 1, fixed(MARGIN), states, 1),
               op_add(log_sum_exp(ways), op_select(scores, 0, loop.iteration)));
    return op_slice(loop_close(&loop), 2, fixed(MARGIN), states, 1);
}
