#include "passes/passes.h"

#include "graph/build.h"
#include "graph/rewrite.h"

#include <string.h>

static Node *replace_weight(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)inputs;
    const Weight *other = old->op == OP_weight
                              ? map_find(rewrite->context, &old->at->weight, sizeof(Weight *))
                              : NULL;
    return other ? op_cast(op_weight(rewrite->to, other), dtype_of(old)) : NULL;
}

/* A master copy keeps its low bits wherever a write leaves the 16-bit value as it was. */
static void write_weight(Graph *graph, Node *read, Node *value) {
    Node *target = read->op == OP_cast ? read->inputs[0] : read;
    if (target != read)
        value = op_where(op_binary(OP_eq, value, read), target, op_cast(value, dtype_of(target)));
    graph_add_update(graph, target, value);
}

Graph *pass_replace_weights(const Graph *graph, const Map *replacements) {
    /* A master is read through a cast, which is no target, so writes travel as pairs of outputs. */
    Graph pure = *graph;
    memset(&pure.updates, 0, sizeof pure.updates);
    memset(&pure.outputs, 0, sizeof pure.outputs);
    FOR_EACH (output, graph->outputs)
        PUSH(graph->arena, pure.outputs, *output);
    FOR_EACH (update, graph->updates) {
        PUSH(graph->arena, pure.outputs, (Port){"", update->target});
        PUSH(graph->arena, pure.outputs, (Port){"", update->value});
    }
    Graph *result = graph_rewrite(&pure, replace_weight, (void *)replacements);
    for (int i = graph->outputs.count; i < pure.outputs.count; i += 2)
        write_weight(result, result->outputs.items[i].node, result->outputs.items[i + 1].node);
    result->outputs.count = graph->outputs.count;
    return result;
}
