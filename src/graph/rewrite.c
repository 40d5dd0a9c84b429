#include "graph/rewrite.h"

#include <string.h>

typedef struct {
    Rewrite rewrite;
    Rule *rule;
    Expr *symbols; /* each old symbol in the new graph's terms; NULL if the graphs share a pool */
    bool whole;    /* unused nodes and shortcuts are kept */
} Rewriter;

static Expr new_symbol(void *symbols, const Atom *symbol) {
    return ((Expr *)symbols)[symbol->id];
}

static Expr map_expr(void *symbols, Expr e) {
    return symbols ? expr_rewrite(e, new_symbol, symbols) : e;
}

static Node *copy_node(Rewriter *rewriter, const Node *old, Node **inputs) {
    AttributeKind kind = op_info[old->op].attributes;
    Attributes attributes;
    if (old->at)
        memcpy(&attributes, old->at, attribute_bytes(kind));
    attributes_map(kind, &attributes, map_expr, rewriter->symbols);
    return graph_make(rewriter->rewrite.to, old->op, old->input_count, inputs, &attributes);
}

static void map_node(Rewriter *rewriter, Arena *scratch, const Node *old) {
    Rewrite *rewrite = &rewriter->rewrite;
    /* Rules may look at optional inputs that are absent. */
    Node **inputs = NEW_ARRAY(scratch, Node *, old->input_count + 2);
    for (int i = 0; i < old->input_count; i++)
        inputs[i] = old->inputs[i] ? rewrite->mapped[old->inputs[i]->id] : NULL;
    Blame blame;
    blame_push(&blame, "layer", old->layer);
    graph_stand_at(rewrite->to, old);
    Node *node = rewriter->rule ? rewriter->rule(rewrite, old, inputs) : NULL;
    if (node) {
        ensure(dtype_of(node) == dtype_of(old) && rank_of(node) == rank_of(old));
        for (int i = 0; i < rank_of(old); i++)
            ensure(graph_assume_eq(rewrite->to, extent_of(node, i), extent_of(old, i)));
    }
    rewrite->mapped[old->id] = node ? node : copy_node(rewriter, old, inputs);
    blame_pop(&blame);
}

static void copy_guards_and_notes(Rewriter *rewriter) {
    const Graph *from = rewriter->rewrite.from;
    Graph *to = rewriter->rewrite.to;
    FOR_EACH (guard, from->guards) {
        Expr value = map_expr(rewriter->symbols, guard->value);
        to->layer = guard->layer;
        to->reason = guard->reason;
        if (guard->exact ? graph_assume_eq(to, value, fixed(0))
                         : graph_assume_le(to, fixed(0), value))
            continue;
        Blame blame;
        blame_push(&blame, "layer", guard->layer);
        reject("it does not allow these sizes%s%s", guard->reason ? ": " : "",
               guard->reason ? guard->reason : "");
    }
    to->reason = NULL;
    FOR_EACH (constant, from->constants)
        PUSH(to->arena, to->constants, *constant);
    FOR_EACH (note, from->notes)
        PUSH(to->arena, to->notes, *note);
    to->layer = "";
}

int *graph_count_uses(Arena *arena, const Graph *graph, const Node *only) {
    int *uses = NEW_ARRAY(arena, int, graph->nodes.count);
    if (only) {
        uses[only->id]++;
    } else {
        FOR_EACH (output, graph->outputs)
            uses[output->node->id]++;
        FOR_EACH (update, graph->updates) {
            uses[update->target->id]++;
            uses[update->value->id]++;
        }
        FOR_EACH (update, graph->input_updates) {
            uses[update->target->id]++;
            uses[update->value->id]++;
        }
        FOR_EACH (assertion, graph->assertions)
            uses[assertion->violated->id]++;
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        for (int i = 0; uses[id] && i < node->input_count; i++)
            if (node->inputs[i])
                uses[node->inputs[i]->id]++;
    }
    return uses;
}

static Graph *run(Rewriter *rewriter, const Node *only) {
    Rewrite *rewrite = &rewriter->rewrite;
    const Graph *from = rewrite->from;
    Graph *to = rewrite->to;
    graph_require_nodes(from);
    Arena *scratch = arena_create(to->arena);
    Node **mapped = rewrite->mapped = NEW_ARRAY(scratch, Node *, from->nodes.count);
    rewrite->uses = graph_count_uses(scratch, from, only);
    copy_guards_and_notes(rewriter);
    FOR_EACH (input, from->inputs) {
        mapped[input->node->id] = copy_node(rewriter, input->node, NULL);
        PUSH(to->arena, to->inputs, (Port){input->name, mapped[input->node->id]});
    }
    FOR_EACH (old, from->nodes)
        if ((rewriter->whole || rewrite->uses[(*old)->id]) && !mapped[(*old)->id])
            map_node(rewriter, scratch, *old);
    for (int i = 0; rewriter->whole && i < from->shortcuts.count; i++) {
        Shortcut old = from->shortcuts.items[i];
        to->layer = old.layer;
        graph_shortcut(mapped[old.from->id], mapped[old.to->id], old.dropped, old.added);
    }
    for (int i = 0; rewriter->whole && i < from->wildcards.count; i++) {
        Wildcard old = from->wildcards.items[i];
        PUSH(to->arena, to->wildcards, (Wildcard){mapped[old.view->id], old.axis, old.layer});
    }
    graph_stand_at(to, NULL);
    FOR_EACH (mark, from->marks)
        PUSH(to->arena, to->marks, *mark ? mapped[(*mark)->id] : NULL);
    if (only) {
        graph_add_output(to, "output", mapped[only->id]);
    } else {
        FOR_EACH (output, from->outputs)
            graph_add_output(to, output->name, mapped[output->node->id]);
        FOR_EACH (update, from->updates)
            graph_add_update(to, mapped[update->target->id], mapped[update->value->id]);
        FOR_EACH (update, from->input_updates)
            graph_add_update(to, mapped[update->target->id], mapped[update->value->id]);
        FOR_EACH (assertion, from->assertions) {
            to->layer = assertion->layer;
            graph_add_assertion(to, mapped[assertion->violated->id], assertion->message);
        }
        to->layer = "";
    }
    arena_free(scratch);
    return to;
}

Graph *graph_rewrite(const Graph *graph, Rule *rule, void *context) {
    Graph *to = graph_create(graph->arena);
    to->pool = graph->pool;
    FOR_EACH (symbol, graph->symbols)
        PUSH(to->arena, to->symbols, *symbol);
    return run(&(Rewriter){{graph, to, .context = context}, rule, NULL, false}, NULL);
}

static Rewriter start_copy(Arena *arena, const Graph *graph, const int64_t *sizes) {
    Graph *to = graph_create(arena);
    Expr *symbols = NEW_ARRAY(arena, Expr, graph->symbols.count);
    for (int i = 0; i < graph->symbols.count; i++) {
        Symbol old = graph->symbols.items[i];
        symbols[i] = sizes && sizes[i] >= 0 ? fixed(sizes[i])
                                            : graph_add_symbol(to, old.low, old.high, old.hint);
    }
    return (Rewriter){{.from = graph, .to = to}, .symbols = symbols};
}

Graph *graph_copy(Arena *arena, const Graph *graph, const int64_t *sizes, const Node *only) {
    Rewriter rewriter = start_copy(arena, graph, sizes);
    return run(&rewriter, only);
}

Graph *graph_copy_whole(Arena *arena, const Graph *graph) {
    Rewriter rewriter = start_copy(arena, graph, NULL);
    rewriter.whole = true;
    return run(&rewriter, NULL);
}
