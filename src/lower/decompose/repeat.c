#include "lower/decompose/repeat.h"

#include "graph/build.h"
#include "lower/kernel.h"

Node *loop_reserve(Node *like, Shape shape) {
    Node *type = op_broadcast(op_like(like, 0), shape);
    return graph_make(like->graph, OP_reserve, 1, &type, NULL);
}

/* The body's nodes must be its own, so equal ones are not shared across its edge. */
Loop loop_open(Node *memory, Expr count, bool parallel) {
    Graph *graph = memory->graph;
    Loop loop = {.graph = graph,
                 .iteration = expr_variable(graph->pool, VARIABLE_ITERATION, count),
                 .attributes = {.repeat = {count, graph->nodes.count, parallel}},
                 .outer_nodes = graph->known_nodes,
                 .count = 1,
                 .inputs = {memory}};
    graph->known_nodes = map_start(graph->arena);
    graph->in_idle_loop = !expr_hint(count);
    return loop;
}

void loop_write(Loop *loop, Node *view, Node *value) {
    ensure(loop->count + 2 <= COUNT_OF(loop->inputs));
    loop->inputs[loop->count++] = view;
    loop->inputs[loop->count++] = value;
}

Node *loop_close(Loop *loop) {
    loop->graph->known_nodes = loop->outer_nodes;
    loop->graph->in_idle_loop = false;
    return op_make_from(OP_repeat, &loop->attributes, loop->count, loop->inputs);
}

Loop loop_beside(const Loop *loop, Node *memory) {
    Loop other = *loop;
    other.count = 1;
    other.inputs[0] = memory;
    return other;
}

Loop loop_open_repair(Node *filled) {
    return loop_open(filled, fixed(1), false);
}

Node *loop_close_repair(Loop *loop, Node *is_sound) {
    Node *repaired = loop_close(loop);
    return op_make_from(OP_choose, NULL, 3, (Node *[]){is_sound, loop->inputs[0], repaired});
}

bool is_repair(const Node *node) {
    return node->op == OP_choose && node->inputs[2]->op == OP_repeat &&
           node->inputs[2]->inputs[0] == node->inputs[1];
}
