#include "passes/passes.h"

#include "graph/counts.h"
#include "graph/rewrite.h"

#include <string.h>

/* Spreads the marks to all that is computed from a marked node. */
static void spread(const Graph *graph, bool *marked) {
    FOR_EACH (node, graph->nodes)
        marked[(*node)->id] |= reads_any(*node, marked);
}

static bool remembers(Arena *arena, const Graph *graph, bool only_inputs) {
    if (!graph->updates.count)
        return false;
    Arena *scratch = arena_create(arena);
    graph = pass_eval_mode(graph_copy(scratch, graph, NULL, NULL));
    bool *fresh = NEW_ARRAY(scratch, bool, graph->nodes.count),
         *carried = NEW_ARRAY(scratch, bool, graph->nodes.count), found = false;
    FOR_EACH (input, graph->inputs)
        fresh[input->node->id] = true;
    spread(graph, fresh);
    /* One buffer may feed another, as in a delay line. */
    for (bool grew = true; grew; spread(graph, carried)) {
        grew = false;
        FOR_EACH (update, graph->updates) {
            int from = update->value->id, to = update->target->id;
            if (!carried[to] && (!only_inputs || fresh[from] || carried[from]))
                grew = carried[to] = true;
        }
    }
    FOR_EACH (output, graph->outputs)
        found |= carried[output->node->id];
    arena_free(scratch);
    return found;
}

bool graph_has_state(Arena *arena, const Graph *graph) {
    return remembers(arena, graph, false);
}

bool graph_carries_state(Arena *arena, const Graph *graph) {
    return remembers(arena, graph, true);
}

Graph without_inference_writes(Arena *arena, const Graph *graph) {
    Arena *scratch = arena_create(arena);
    const Graph *eval = pass_eval_mode(graph_copy(scratch, graph, NULL, NULL));
    Map written = map_start(scratch);
    FOR_EACH (update, eval->updates)
        if (update->target->at->weight->role != WEIGHT_PARAMETER)
            map_put(&written, update->target->at->weight->name, update);
    Graph rest = *graph;
    memset(&rest.updates, 0, sizeof rest.updates);
    FOR_EACH (update, graph->updates)
        if (!map_get(&written, update->target->at->weight->name))
            PUSH(arena, rest.updates, *update);
    arena_free(scratch);
    return rest;
}
