/* Loops whose number of turns only a run can tell. The graph stays flat, so a pass treats a body as
 * it does any other nodes. Each value that passes from turn to turn is a `carry`. The first is the
 * loop's head, a bool scalar that says whether there is another turn. A `while` gives each carry
 * its next value, and the body lies between the head and that. Only a `final` leads out of it. */
#ifndef TAPER_GRAPH_LOOPS_H
#define TAPER_GRAPH_LOOPS_H

#include "graph/graph.h"

/* Without a head, it is the head of a new loop. */
Node *op_carry(Node *first_value, Node *head);
Node *op_final(Node *loop, Node *carry);

static inline const Node *head_of(const Node *carry) {
    return carry->input_count > 1 ? carry->inputs[1] : carry;
}

static inline bool is_loop_op(Op op) {
    return op == OP_carry || op == OP_while || op == OP_final;
}

Type infer_loop_type(const Node *node);
/* For each node by id, whether it lies from the head to the `while` of a loop that a run needs. */
bool *nodes_in_loops(Arena *arena, const Graph *graph);
/* For a pass's rule: an i32 scalar that tells apart the turns of the loops that its next node will
 * lie in, or NULL if there are none. The rule must then make each `while` with the next function.
 */
Node *op_turn_number(Graph *graph);
/* It also advances the carries that op_turn_number has added. */
Node *op_while_with_turns(int input_count, Node *const *inputs);
/* For a carry that something reads from outside its loop. */
_Noreturn void refuse_escape(const Node *carry);

#endif
