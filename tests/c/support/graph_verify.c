#include "support/graph_verify.h"

#include "graph/rewrite.h"
#include "graph/signature.h"

#include <string.h>

static void check(bool holds, const Node *node, const char *fault) {
    if (holds)
        return;
    if (!node)
        fail_with(ERROR_INTERNAL, "the graph is malformed: %s", fault);
    Blame blame;
    blame_push(&blame, "layer", node->layer);
    fail_with(ERROR_INTERNAL, "node %d (%s) is malformed: %s", node->id, op_info[node->op].name,
              fault);
}

static bool belongs(const Graph *graph, const Node *node) {
    return node && node->graph == graph && node->id >= 0 && node->id < graph->nodes.count &&
           graph->nodes.items[node->id] == node;
}

static bool is_size(const Graph *graph, Expr e) {
    for (int i = 0; i < expr_term_count(e); i++) {
        for (int j = 0; j < expr_term(e, i)->degree; j++) {
            const Atom *atom = expr_term(e, i)->factors[j];
            if (atom->pool != graph->pool || atom->variables ||
                (atom->kind == ATOM_SYMBOL && atom->id >= graph->symbols.count) ||
                !is_size(graph, atom->a) || !is_size(graph, atom->b))
                return false;
        }
    }
    return true;
}

static Expr check_size(void *context, Expr e) {
    const Node *node = context;
    check(is_size(node->graph, e), node, "an expression is not in the graph's own symbols");
    return e;
}

static void verify_node(const Graph *graph, int id) {
    Node *node = graph->nodes.items[id];
    check(belongs(graph, node) && node->id == id, node, "it is out of place");
    check(node->layer != NULL, node, "it has no layer name");
    for (int i = 0; i < node->input_count; i++)
        check(!node->inputs[i] || (belongs(graph, node->inputs[i]) && node->inputs[i]->id < id),
              node, "an input does not come before it in its graph");
    if (node->op == OP_input) {
        int64_t index = node->at->input.index;
        check(index >= 0 && index < graph->inputs.count && graph->inputs.items[index].node == node,
              node, "it is not among the graph's inputs");
    }
    AttributeKind kind = op_info[node->op].attributes;
    if (kind != ATTRIBUTES_NONE) {
        Attributes at;
        memcpy(&at, node->at, attribute_bytes(kind));
        attributes_map(kind, &at, check_size, node);
    }
}

static void verify_ports(const Graph *graph) {
    FOR_EACH (input, graph->inputs)
        check(belongs(graph, input->node) && input->node->op == OP_input, NULL,
              "an input is not one of its input nodes");
    FOR_EACH (output, graph->outputs)
        check(belongs(graph, output->node), NULL, "an output is not one of its nodes");
    FOR_EACH (update, graph->updates)
        check(belongs(graph, update->target) && belongs(graph, update->value) &&
                  update->target->op == OP_weight,
              NULL, "an update does not write one of its nodes to one of its weights");
    FOR_EACH (update, graph->input_updates)
        check(belongs(graph, update->target) && belongs(graph, update->value) &&
                  update->target->op == OP_input,
              NULL, "an update does not write one of its nodes to one of its inputs");
    FOR_EACH (assertion, graph->assertions)
        check(belongs(graph, assertion->violated), NULL,
              "an assertion is not about one of its nodes");
    for (int symbol = 0; symbol < graph->symbols.count; symbol++)
        check(graph->symbols.items[symbol].is_count ||
                  signature_source(graph, symbol, &(SymbolSource){0}),
              NULL, "no input's shape determines a symbol");
    FOR_EACH (guard, graph->guards) {
        check(is_size(graph, guard->value), NULL, "a guard is not in its own symbols");
        if (expr_has_count(guard->value)) /* Counts have no example. */
            continue;
        int64_t value = expr_hint(guard->value);
        check(guard->exact ? value == 0 : value >= 0, NULL, "the example breaks a guard");
    }
}

/* Rebuilding a node infers its type afresh. Types from two pools are compared as text. */
static void verify_types(Arena *arena, const Graph *graph) {
    Graph everything = *graph;
    memset(&everything.outputs, 0, sizeof everything.outputs);
    FOR_EACH (node, graph->nodes)
        PUSH(arena, everything.outputs, (Port){"", *node});
    const Graph *copy = graph_copy(arena, &everything, NULL, NULL);
    for (int id = 0; id < graph->nodes.count; id++)
        check(string_equal(type_describe(arena, &graph->nodes.items[id]->type),
                           type_describe(arena, &copy->outputs.items[id].node->type)),
              graph->nodes.items[id], "its type does not follow from its inputs");
}

void graph_verify(Arena *arena, const Graph *graph) {
    for (int id = 0; id < graph->nodes.count; id++)
        verify_node(graph, id);
    verify_ports(graph);
    Arena *scratch = arena_create(arena);
    verify_types(scratch, graph);
    arena_free(scratch);
}
