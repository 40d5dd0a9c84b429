#include "graph/loops.h"

#include "graph/build.h"
#include "graph/infer.h"

Node *op_carry(Node *first_value, Node *head) {
    return graph_make(first_value->graph, OP_carry, 2, (Node *[]){first_value, head}, NULL);
}

Node *op_final(Node *loop, Node *carry) {
    return graph_make(loop->graph, OP_final, 2, (Node *[]){loop, carry}, NULL);
}

static bool is_head(const Node *node) {
    return node->op == OP_carry && node->input_count == 1;
}

static void check_pairs(const Node *loop) {
    require(loop, loop->input_count % 2 == 0, "it takes pairs of a carry and its next value");
    for (int i = 0; i < loop->input_count; i += 2) {
        const Node *carry = loop->inputs[i];
        require(loop, carry->op == OP_carry && head_of(carry) == loop->inputs[0],
                "it takes the carries of one head, and that first");
        require_same_dtypes(loop, i, i + 2);
        require_shape(loop, loop->inputs[i + 1], carry->type.shape, "a carry's shape changes");
    }
}

Type infer_loop_type(const Node *node) {
    const Node *first = node->inputs[0], *second = input_of(node, 1);
    if (node->op == OP_final) {
        require(node,
                first->op == OP_while && second->op == OP_carry &&
                    head_of(second) == first->inputs[0],
                "it takes a while and one of its carries");
        return second->type;
    }
    if (node->op == OP_while)
        check_pairs(node);
    else
        require(node, second ? is_head(second) : dtype_of(first) == BOOL && !rank_of(first),
                "a loop's head must be a carry of a bool scalar");
    return first->type;
}

bool *nodes_in_loops(Arena *arena, const Graph *graph) {
    bool *inside = graph_live_nodes(arena, graph);
    for (int id = graph->nodes.count - 1, head = graph->nodes.count; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        if (inside[id] && node->op == OP_while && node->inputs[0]->id < head)
            head = node->inputs[0]->id;
        inside[id] = id >= head;
    }
    return inside;
}

Node *op_turn_number(Graph *graph) {
    Node *number = NULL;
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        Node *node = graph->nodes.items[id];
        if (node->op == OP_while)
            id = node->inputs[0]->id;
        if (!is_head(node))
            continue;
        Node *turn = op_carry(op_integer(graph, I32, 0), node);
        number = number ? op_add(op_mul(number, op_like(turn, MAX_TURNS + 1)), turn) : turn;
    }
    return number;
}

Node *op_while_with_turns(int input_count, Node *const *inputs) {
    Graph *graph = inputs[0]->graph;
    LIST(Node *) pairs = {0};
    for (int i = 0; i < input_count; i++)
        PUSH(graph->arena, pairs, inputs[i]);
    for (int id = inputs[0]->id + 1, end = graph->nodes.count; id < end; id++) {
        Node *node = graph->nodes.items[id];
        bool is_new = node->op == OP_carry && head_of(node) == inputs[0];
        for (int i = 0; is_new && i < input_count; i += 2)
            is_new = inputs[i] != node;
        if (!is_new)
            continue;
        Node *next = op_add(node, op_like(node, 1));
        PUSH(graph->arena, pairs, node);
        PUSH(graph->arena, pairs, next);
    }
    return op_make_from(OP_while, NULL, pairs.count, pairs.items);
}

void refuse_escape(const Node *carry) {
    Blame blame;
    blame_push(&blame, "layer", carry->layer);
    unsupported("its loop has an effect outside itself, or a branch that assumes something of a "
                "size from data, which is not supported");
}
