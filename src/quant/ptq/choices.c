#include "quant/ptq/choices.h"

#include "graph/build.h"
#include "graph/counts.h"
#include "graph/loops.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

static bool is_float_weight(const Node *node) {
    return node->op == OP_weight && is_float(dtype_of(node));
}

/* What depends on a weight and on an input. */
static bool *find_noisy(Arena *arena, const Graph *graph) {
    bool *weighted = NEW_ARRAY(arena, bool, graph->nodes.count),
         *varies = NEW_ARRAY(arena, bool, graph->nodes.count),
         *noisy = NEW_ARRAY(arena, bool, graph->nodes.count);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        weighted[node->id] = is_float_weight(node) || reads_any(node, weighted);
        varies[node->id] = node->op == OP_input || reads_any(node, varies);
        noisy[node->id] = weighted[node->id] && varies[node->id];
    }
    return noisy;
}

bool *find_unlike(Arena *arena, const Graph *graph) {
    bool *unlike = NEW_ARRAY(arena, bool, graph->nodes.count);
    if (!graph->has_counts)
        return unlike;
    const bool *noisy = find_noisy(arena, graph);
    bool is_wary = graph_waives_guards(graph); /* and then no output may reach into a branch */
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        bool chooses = node->op == OP_count && (noisy[node->id] || is_wary);
        for (int i = 1; node->op == OP_gather && i < node->input_count; i++)
            chooses |= noisy[node->inputs[i]->id];
        /* Rows that go back to where they came from, as an expert's do, are alike again. */
        bool puts_back = node->op == OP_scatter && is_float(dtype_of(node)) && !is_wary;
        unlike[node->id] =
            puts_back ? unlike[node->inputs[0]->id] : chooses || reads_any(node, unlike);
    }
    return unlike;
}

bool hides_a_layer(Arena *arena, const Graph *graph, const bool *unlike, const bool *compared) {
    const bool *live = graph_live_nodes(arena, graph);
    bool *shows = NEW_ARRAY(arena, bool, graph->nodes.count);
    for (int i = 0; i < graph->outputs.count; i++)
        shows[graph->outputs.items[i].node->id] |= compared[i];
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        bool is_layer = op_info[node->op].policy == POLICY_NARROW ||
                        (node->op == OP_gather && is_float_weight(node->inputs[0]) &&
                         node->inputs[0]->at->weight->role == WEIGHT_PARAMETER);
        if (shows[id])
            mark_reads(node, shows);
        else if (live[id] && unlike[id] && is_layer)
            return true;
    }
    return false;
}

typedef struct {
    Node **twins;         /* by old id; NULL where that is the node itself */
    const bool *is_state; /* which both copies share, */
    const bool *in_loops; /* as they do these, in which nothing is rounded */
} Doubling;

/* Training replaces weights by their names. */
static Node *twin_weight(Graph *graph, const Weight *weight) {
    Weight *twin = arena_copy(graph->arena, weight, 1, sizeof *weight);
    twin->name = string_format(graph->arena, "float/%s", weight->name);
    return op_weight(graph, twin);
}

/* A floor is one too, since its coordinate's fraction must go with the index that is made of it. */
static bool is_choice(const Node *node) {
    return !is_float(dtype_of(node)) || (node->op >= OP_floor && node->op <= OP_rint);
}

static Node *double_node(Rewrite *rewrite, const Node *old, Node **inputs) {
    const Doubling *doubling = rewrite->context;
    Node **twin = &doubling->twins[old->id];
    if (is_float_weight(old) && !doubling->is_state[old->id])
        *twin = twin_weight(rewrite->to, old->at->weight);
    if (doubling->in_loops[old->id] || old->op == OP_final)
        return NULL;
    Node **operands = NEW_ARRAY(rewrite->to->arena, Node *, old->input_count);
    bool differs = false;
    for (int i = 0; i < old->input_count; i++) {
        Node *other = old->inputs[i] ? doubling->twins[old->inputs[i]->id] : NULL;
        operands[i] = other ? other : inputs[i];
        differs |= other != NULL;
    }
    if (!differs)
        return NULL;
    Node *node = graph_make(rewrite->to, old->op, old->input_count, operands, old->at);
    *twin = is_choice(old) ? NULL : node;
    return *twin ? NULL : node;
}

Graph *with_float_choices(const Graph *graph) {
    Arena *scratch = arena_create(graph->arena);
    bool *is_state = NEW_ARRAY(scratch, bool, graph->nodes.count);
    Graph rest = without_norm_updates(scratch, graph);
    FOR_EACH (update, rest.updates)
        is_state[update->target->id] = true;
    Doubling doubling = {NEW_ARRAY(scratch, Node *, graph->nodes.count), is_state,
                         nodes_in_loops(scratch, graph)};
    Graph *result = graph_rewrite(graph, double_node, &doubling);
    arena_free(scratch);
    return result;
}
