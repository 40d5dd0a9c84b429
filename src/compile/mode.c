#include "compile/mode.h"

#include "graph/norms.h"
#include "graph/rewrite.h"
#include "passes/fit.h"
#include "passes/passes.h"
#include "step/draws.h"

const char *const mode_names[2] = {"eval", "exported"};

static const Node *find_live(Arena *arena, const Graph *graph, bool (*is_wanted)(const Node *)) {
    Arena *scratch = arena_create(arena);
    const bool *live = graph_live_nodes(scratch, graph);
    const Node *found = NULL;
    for (int id = 0; id < graph->nodes.count && !found; id++)
        if (live[id] && is_wanted(graph->nodes.items[id]))
            found = graph->nodes.items[id];
    arena_free(scratch);
    return found;
}

void require_mode(Arena *arena, const Graph *graph, Mode mode) {
    const Node *layer = mode ? NULL : find_live(arena, graph, node_is_training);
    if (!layer)
        return;
    Blame blame;
    blame_push(&blame, "layer", layer->layer);
    bool is_norm = layer->op == OP_batch_norm || !rank_of(layer); /* a spectral norm's switch */
    reject("its %s was exported in training mode. Give --mode eval (the option mode) to switch the "
           "model as model.eval() does, or --mode exported to run it as it is, with dropout on and "
           "each batch's own statistics",
           is_norm ? "norm" : "dropout");
}

/* A training norm's result does not depend on its running statistics, so they need not move. */
static Graph *with_batch_statistics(const Graph *graph) {
    Graph rest = without_norm_updates(graph->arena, graph);
    Graph *result = pass_expand_norms(&rest);
    const bool *live = graph_live_nodes(graph->arena, result);
    Map read = map_start(graph->arena);
    FOR_EACH (node, result->nodes)
        if (live[(*node)->id] && (*node)->op == OP_weight)
            map_put(&read, (*node)->at->weight->name, *node);
    FOR_EACH (node, graph->nodes) {
        if (!is_training_norm(*node))
            continue;
        Blame blame;
        blame_push(&blame, "layer", result->layer = (*node)->layer);
        for (int i = 3; i < 5; i++) {
            const Node *statistic = (*node)->inputs[i];
            if (statistic->op == OP_weight && map_get(&read, statistic->at->weight->name))
                unsupported("the model reads '%.300s', which only training moves on",
                            statistic->at->weight->name);
        }
        Expr count = count_along_axes(*node, norm_training_axes(*node));
        if (!graph_assume_le(result, fixed(2), count))
            reject("a norm in training mode needs more than one value for each channel");
        blame_pop(&blame);
    }
    result->layer = "";
    return result;
}

static bool is_random(const Node *node) {
    return node->op == OP_random;
}

bool graph_draws(Arena *arena, const Graph *graph) {
    return find_live(arena, graph, is_random);
}

Graph *graph_with_draws(Graph *graph, Mode mode, uint64_t seed, int rank) {
    const Node *first = find_live(graph->arena, graph, is_random);
    if (!first)
        return graph;
    Graph *result = write_out_random_nodes(graph, seed, rank);
    result->layer = first->layer;
    if (mode != MODE_EXPORTED && find_live(graph->arena, graph, node_is_training))
        graph_note(result, "it draws random numbers in eval mode too. If the model does so only "
                           "while training, export it after model.eval()");
    result->layer = "";
    return result;
}

Graph *graph_in_mode(const Graph *graph, Mode mode, uint64_t seed) {
    bool trains = find_live(graph->arena, graph, node_is_training);
    if (trains && mode == MODE_EXPORTED) {
        if (find_live(graph->arena, graph, is_training_norm))
            graph = with_batch_statistics(graph);
        graph = write_out_seeded_draws(graph, seed);
    }
    Graph *result = pass_eval_mode(graph);
    if (trains && mode == MODE_UNCHOSEN)
        graph_note(result, "the model was exported for training, and runs in eval mode: batch "
                           "norms use their running statistics, and dropout is off");
    return result;
}

bool mode_keeps_rows_apart(Arena *arena, const Graph *graph, const int64_t *sizes, Mode mode) {
    if (!graph_exported_batch(graph))
        graph = graph_copy(arena, graph, sizes, NULL);
    return graph_keeps_rows_apart(arena, graph) &&
           !(mode == MODE_EXPORTED && find_live(arena, graph, is_training_norm));
}
