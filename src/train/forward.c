#include "train/forward.h"

#include "graph/rewrite.h"
#include "graph/signature.h"
#include "passes/passes.h"

const Graph *forward_graph(Arena *arena, const Graph *graph, const Batch *batch) {
    bool is_whole = batch->shard.rows == batch->shard.all_rows;
    graph =
        (is_whole ? pass_first_rows : pass_relax)(arena, graph, batch->input_count, batch->inputs);
    int64_t *sizes = NEW_ARRAY(arena, int64_t, graph->symbols.count),
            *kept = NEW_ARRAY(arena, int64_t, graph->symbols.count);
    signature_match(arena, graph, batch->input_count, batch->inputs, sizes);
    for (int i = 0; i < graph->symbols.count; i++)
        kept[i] = -1;
    FOR_EACH (input, graph->inputs) {
        Expr first = rank_of(input->node) ? extent_of(input->node, 0) : fixed(0);
        const Atom *atom = expr_term_count(first) == 1 ? expr_term(first, 0)->factors[0] : NULL;
        if (atom && atom->kind == ATOM_SYMBOL)
            kept[atom->id] = sizes[atom->id];
    }
    return graph_copy(arena, graph, kept, NULL);
}

typedef struct {
    Arena *arena;
    const Graph *graph;
    Batch batch;
} Whole;

static void make_whole(void *argument) {
    Whole *whole = argument;
    whole->graph = forward_graph(whole->arena, whole->graph, &whole->batch);
}

const Graph *whole_forward_graph(Arena *arena, const Graph *graph, const Batch *batch) {
    Tensor *inputs = arena_copy(arena, batch->inputs, (size_t)batch->input_count, sizeof *inputs);
    for (int i = 0; i < batch->input_count; i++)
        inputs[i].shape[0] = batch->shard.all_rows;
    Whole whole = {arena, graph, {batch->input_count, .inputs = inputs}};
    Error error;
    return accepts(make_whole, &whole, &error) ? whole.graph : NULL;
}
