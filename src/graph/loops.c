#include "graph/loops.h"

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

const Node *graph_first_loop(Arena *arena, const Graph *graph) {
    Arena *scratch = arena_create(arena);
    const bool *live = graph_live_nodes(scratch, graph);
    const Node *first = NULL;
    FOR_EACH (node, graph->nodes)
        if (!first && live[(*node)->id] && (*node)->op == OP_while)
            first = *node;
    arena_free(scratch);
    return first;
}

bool graph_is_in_loop(const Graph *graph) {
    int open = 0;
    FOR_EACH (node, graph->nodes)
        open += is_head(*node) - ((*node)->op == OP_while);
    return open > 0;
}

void refuse_escape(const Node *carry) {
    Blame blame;
    blame_push(&blame, "layer", carry->layer);
    unsupported("its loop has an effect outside itself, or a branch that assumes something of a "
                "size from data, which is not supported");
}
