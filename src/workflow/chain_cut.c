/* Takes a chain's graph apart at its seams. */
#include "workflow/chain.h"

#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/signature.h"

#include <string.h>

typedef struct {
    Arena *arena;
    const Chain *chain;
    const Graph *whole;
    int link;
    const Seam **seams; /* by node, or NULL */
    Node **inputs;      /* the link's new ones, once they are made */
} Cutting;

static const Seam **find_seams(Arena *arena, const Chain *chain, const Graph *whole) {
    Map by_flag = map_start(arena);
    FOR_EACH (seam, chain->seams)
        *map_slot(&by_flag, &seam->flag, sizeof(Weight *)) = seam;
    const Seam **seams = NEW_ARRAY(arena, const Seam *, whole->nodes.count);
    const bool *live = graph_live_nodes(arena, whole);
    FOR_EACH (node, whole->nodes) {
        if ((*node)->op != OP_where || !live[(*node)->id])
            continue;
        const Node *flag = (*node)->inputs[0];
        while (is_view(flag->op))
            flag = flag->inputs[0];
        if (flag->op == OP_weight)
            seams[(*node)->id] = map_find(&by_flag, &flag->at->weight, sizeof(Weight *));
    }
    return seams;
}

static void add_inputs(Cutting *cutting, Graph *to) {
    const Link *link = &cutting->chain->links[cutting->link];
    const Graph *own = link->model->graph, *whole = cutting->whole;
    if (cutting->inputs)
        return;
    cutting->inputs = NEW_ARRAY(cutting->arena, Node *, own->inputs.count + 1);
    for (int i = 0; i < own->inputs.count; i++) {
        Feed feed = link->feeds[i];
        const Port *port =
            &(feed.is_output ? whole->outputs.items : whole->inputs.items)[feed.index];
        cutting->inputs[i] = graph_add_input(to, own->inputs.items[i].name, port->node->type);
    }
}

/* What belongs to other models is left with nothing to read it. */
static Node *cut_node(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)inputs;
    Cutting *cutting = rewrite->context;
    const Link *link = &cutting->chain->links[cutting->link];
    const Seam *seam = cutting->seams[old->id];
    add_inputs(cutting, rewrite->to);
    if (seam && seam->state)
        return op_weight(rewrite->to, seam->state);
    if (seam && seam->link == cutting->link)
        return cutting->inputs[seam->input];
    if (old->op != OP_input)
        return NULL;
    for (int i = 0; i < link->model->graph->inputs.count; i++)
        if (!link->feeds[i].is_output && link->feeds[i].index == old->at->input.index)
            return cutting->inputs[i];
    return op_broadcast(op_integer(rewrite->to, dtype_of(old), 0), old->type.shape);
}

/* NULL for a layer of another model's. */
static const char *own_name(const Link *link, const char *layer) {
    size_t length = strlen(link->model->name);
    if (!string_starts_with(layer, link->model->name) || (layer[length] && layer[length] != '.'))
        return NULL;
    return layer + length + (layer[length] == '.');
}

/* With the whole's symbols. Shared state travels as further outputs, each after its buffer. */
static Graph *cut_out(Cutting *cutting) {
    Arena *arena = cutting->arena;
    const Link *link = &cutting->chain->links[cutting->link];
    const Graph *own = link->model->graph, *whole = cutting->whole;
    Graph part = {.arena = arena,
                  .pool = whole->pool,
                  .nodes = whole->nodes,
                  .constants = own->constants,
                  .symbols = whole->symbols,
                  .has_counts = whole->has_counts,
                  .guards = whole->guards};
    for (int i = 0; i < own->outputs.count; i++)
        PUSH(arena, part.outputs,
             (Port){own->outputs.items[i].name, whole->outputs.items[link->first_output + i].node});
    FOR_EACH (node, whole->nodes) {
        const Seam *seam = cutting->seams[(*node)->id];
        if (seam && seam->state && seam->link == cutting->link) {
            PUSH(arena, part.outputs, (Port){"", *node});
            PUSH(arena, part.outputs, (Port){"", (*node)->inputs[1]});
        }
    }
    FOR_EACH (update, whole->updates) /* by its layer, since a narrowed KV cache is a new buffer */
        if (!cutting->seams[update->value->id] && own_name(link, update->target->layer))
            PUSH(arena, part.updates, *update);
    FOR_EACH (assertion, whole->assertions)
        if (own_name(link, assertion->layer))
            PUSH(arena, part.assertions,
                 (Assertion){assertion->violated, own_name(link, assertion->layer),
                             assertion->message});
    Graph *graph = graph_rewrite(&part, cut_node, cutting);
    add_inputs(cutting, graph);
    for (int i = own->outputs.count; i < graph->outputs.count; i += 2)
        graph_add_update(graph, graph->outputs.items[i].node, graph->outputs.items[i + 1].node);
    graph->outputs.count = own->outputs.count;
    return graph;
}

typedef struct {
    const int64_t *sizes;
    bool is_found;
} Search;

static Expr find_foreign(void *context, const Atom *symbol) {
    Search *search = context;
    search->is_found |= search->sizes[symbol->id] >= 0;
    return expr_of_atom(symbol);
}

static bool has_foreign_symbol(Expr e, const int64_t *sizes) {
    Search search = {sizes, false};
    expr_rewrite(e, find_foreign, &search);
    return search.is_found;
}

/* Other models' symbols go, and what was assumed of them. */
static Graph *with_own_symbols(Arena *arena, const Link *link, Graph *graph) {
    int64_t *sizes = NEW_ARRAY(arena, int64_t, graph->symbols.count + 1);
    SymbolSource source;
    for (int i = 0; i < graph->symbols.count; i++) {
        const Symbol *symbol = &graph->symbols.items[i];
        bool is_own = symbol->is_count ? symbol->node && own_name(link, symbol->node->layer)
                                       : signature_source(graph, i, &source);
        sizes[i] = is_own ? -1 : symbol->hint;
    }
    FOR_EACH (input, graph->inputs)
        for (int axis = 0; axis < rank_of(input->node); axis++)
            if (has_foreign_symbol(extent_of(input->node, axis), sizes))
                unsupported("dimension %d of its input '%.300s' is a size that an earlier model "
                            "works out, and that a file cannot state; give that input in the data",
                            axis, input->name);
    int kept = 0;
    FOR_EACH (guard, graph->guards)
        if (!has_foreign_symbol(guard->value, sizes) && !has_foreign_symbol(guard->waiver, sizes))
            graph->guards.items[kept++] = *guard;
    graph->guards.count = kept;
    return graph_copy(arena, graph, sizes, NULL);
}

const Graph **chain_cut(Arena *arena, const Chain *chain, const Graph *graph) {
    const Graph *whole = graph_copy(arena, graph, NULL, NULL);
    const Seam **seams = find_seams(arena, chain, whole);
    const Graph **graphs = NEW_ARRAY(arena, const Graph *, chain->models.count);
    FOR_EACH (update, whole->updates) {
        int owners = 0;
        for (int i = 0; i < chain->models.count; i++)
            owners += own_name(&chain->links[i], update->target->layer) != NULL;
        ensure(seams[update->value->id] || owners == 1);
    }
    for (int i = 0; i < chain->models.count; i++) {
        const Link *link = &chain->links[i];
        Blame blame;
        blame_push(&blame, "model", link->model->name);
        Graph *own = with_own_symbols(arena, link,
                                      cut_out(&(Cutting){arena, chain, whole, i, .seams = seams}));
        FOR_EACH (node, own->nodes) {
            const char *layer = own_name(link, (*node)->layer);
            (*node)->layer = layer ? layer : "";
        }
        graphs[i] = own;
        blame_pop(&blame);
    }
    return graphs;
}
