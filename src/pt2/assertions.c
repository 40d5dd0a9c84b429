#include "pt2/assertions.h"

void call_forbid(Call *call, Node *violated, const char *message) {
    Node *any = op_reduce(OP_max, violated, all_axes(rank_of(violated)));
    graph_add_assertion(call->graph, op_reshape(any, (Shape){0}),
                        string_format(call->graph->arena, "%.400s", message));
}

bool call_assume_le(Call *call, Expr a, Expr b, const char *reason) {
    call->graph->reason = reason;
    bool holds = graph_assume_le(call->graph, a, b);
    call->graph->reason = NULL;
    return holds;
}
