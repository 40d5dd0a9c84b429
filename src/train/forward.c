/* The model's graph for one batch size, from which a step is made. */
#include "train/trainer_internal.h"

#include "graph/rewrite.h"
#include "passes/fit.h"

#include <string.h>

/* A shallow copy whose later outputs are only the norms, since their statistics must move. A mean
 * over the batch that is returned beside the scores then pins no size. */
static const Graph *without_other_outputs(Arena *arena, const Graph *graph, int outputs) {
    if (graph->outputs.count <= outputs)
        return graph;
    Graph *rest = arena_copy(arena, graph, 1, sizeof *graph);
    memset(&rest->outputs, 0, sizeof rest->outputs);
    for (int i = 0; i < outputs; i++)
        PUSH(arena, rest->outputs, graph->outputs.items[i]);
    const bool *live = graph_live_nodes(arena, graph), *scored = graph_live_nodes(arena, rest);
    FOR_EACH (node, graph->nodes)
        if ((*node)->op == OP_batch_norm && live[(*node)->id] && !scored[(*node)->id])
            PUSH(arena, rest->outputs, (Port){"norm", *node});
    return rest;
}

const Graph *forward_graph(Arena *arena, const Graph *graph, int outputs, const Batch *batch) {
    bool is_whole = batch->shard.rows == batch->shard.all_rows;
    const Graph *needed = without_other_outputs(arena, graph, outputs);
    Fit fit = fit_rows(arena, needed, batch->input_count, batch->inputs, is_whole);
    graph = fit.graph == needed ? graph : fit.graph;
    int64_t *kept = NEW_ARRAY(arena, int64_t, graph->symbols.count);
    for (int i = 0; i < graph->symbols.count; i++)
        kept[i] = -1;
    FOR_EACH (input, graph->inputs) {
        Expr first = rank_of(input->node) ? extent_of(input->node, 0) : fixed(0);
        const Atom *atom = expr_term_count(first) == 1 ? expr_term(first, 0)->factors[0] : NULL;
        if (atom && atom->kind == ATOM_SYMBOL)
            kept[atom->id] = fit.sizes[atom->id];
    }
    return graph_copy(arena, graph, kept, NULL);
}

typedef struct {
    Arena *arena;
    const Graph *graph;
    int outputs;
    Batch batch;
} Whole;

static void make_whole(void *argument) {
    Whole *whole = argument;
    whole->graph = forward_graph(whole->arena, whole->graph, whole->outputs, &whole->batch);
}

const Graph *whole_forward_graph(Arena *arena, const Graph *graph, int outputs,
                                 const Batch *batch) {
    Tensor *inputs = arena_copy(arena, batch->inputs, (size_t)batch->input_count, sizeof *inputs);
    for (int i = 0; i < batch->input_count; i++)
        if (inputs[i].shape[0] == batch->shard.rows)
            inputs[i].shape[0] = batch->shard.all_rows;
    Whole whole = {arena, graph, outputs, {batch->input_count, .inputs = inputs}};
    Error error;
    return accepts(make_whole, &whole, &error) ? whole.graph : NULL;
}
