#include "graph/rewrite.h"

#include "graph/counts.h"
#include "graph/signature.h"

#include <string.h>

typedef struct {
    Rewrite rewrite;
    Rule *rule;
    Expr *symbols; /* each old symbol in the new graph's terms; NULL if the graphs share a pool */
    bool whole;    /* unused nodes and axis notes are kept */
    int64_t first_site; /* of its random nodes, after those that the new graph has */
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
    if (old->at && old->op == OP_random)
        attributes.random.site = old->at->random.site + rewriter->first_site;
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

Node *rewrite_ahead(Rewrite *rewrite, const Node *old) {
    if (rewrite->mapped[old->id])
        return rewrite->mapped[old->id];
    Graph *to = rewrite->to;
    const char *layer = to->layer;
    bool keeps_dtypes = to->keeps_dtypes;
    Arena *scratch = arena_create(to->arena);
    LIST(const Node *) waiting = {0};
    PUSH(scratch, waiting, old);
    while (waiting.count) {
        const Node *node = waiting.items[waiting.count - 1];
        int before = waiting.count;
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i] && !rewrite->mapped[node->inputs[i]->id])
                PUSH(scratch, waiting, node->inputs[i]);
        for (const Node *count = NULL; (count = next_count_read(node, count));)
            if (!rewrite->mapped[count->id])
                PUSH(scratch, waiting, count);
        if (waiting.count > before)
            continue;
        waiting.count--;
        if (!rewrite->mapped[node->id])
            map_node(&(Rewriter){.rewrite = *rewrite}, scratch, node);
    }
    arena_free(scratch);
    to->layer = layer;
    to->keeps_dtypes = keeps_dtypes;
    return rewrite->mapped[old->id];
}

static void copy_guards_and_notes(Rewriter *rewriter) {
    const Graph *from = rewriter->rewrite.from;
    Graph *to = rewriter->rewrite.to;
    FOR_EACH (guard, from->guards) {
        Expr value = map_expr(rewriter->symbols, guard->value);
        to->layer = guard->layer;
        to->reason = guard->reason;
        if (expr_has_count(value)) {
            graph_add_guard(to, (Guard){value, guard->exact, guard->layer, guard->reason,
                                        map_expr(rewriter->symbols, guard->waiver)});
            continue;
        }
        if (guard->exact ? graph_assume_eq(to, value, fixed(0))
                         : graph_assume_le(to, fixed(0), value))
            continue;
        Blame blame;
        blame_push(&blame, "layer", guard->layer);
        reject("it does not allow these sizes%s%s", guard->reason ? ": " : "",
               guard->reason ? guard->reason : "");
    }
    to->reason = NULL;
    FOR_EACH (note, from->notes)
        PUSH(to->arena, to->notes, *note);
    to->layer = "";
}

static void copy_effects(const Rewrite *rewrite) {
    Graph *to = rewrite->to;
    Node **mapped = rewrite->mapped;
    FOR_EACH (update, rewrite->from->updates)
        graph_add_update(to, mapped[update->target->id], mapped[update->value->id]);
    FOR_EACH (assertion, rewrite->from->assertions) {
        to->layer = assertion->layer;
        graph_add_assertion(to, mapped[assertion->violated->id], assertion->message);
    }
    to->layer = "";
}

static Graph *run(Rewriter *rewriter, const Node *only) {
    Rewrite *rewrite = &rewriter->rewrite;
    const Graph *from = rewrite->from;
    Graph *to = rewrite->to;
    Arena *scratch = arena_create(to->arena);
    Node **mapped = rewrite->mapped = NEW_ARRAY(scratch, Node *, from->nodes.count);
    rewrite->uses = graph_count_uses(scratch, from, only);
    copy_guards_and_notes(rewriter);
    FOR_EACH (constant, from->constants)
        PUSH(to->arena, to->constants, *constant);
    FOR_EACH (input, from->inputs) {
        mapped[input->node->id] = copy_node(rewriter, input->node, NULL);
        PUSH(to->arena, to->inputs, (Port){input->name, mapped[input->node->id]});
    }
    FOR_EACH (old, from->nodes)
        if ((rewriter->whole || rewrite->uses[(*old)->id]) && !mapped[(*old)->id])
            map_node(rewriter, scratch, *old);
    for (int i = 0; rewriter->whole && i < from->axis_notes.count; i++) {
        AxisNote note = from->axis_notes.items[i];
        note.from = mapped[note.from->id];
        note.to = mapped[note.to->id];
        PUSH(to->arena, to->axis_notes, note);
    }
    graph_stand_at(to, NULL);
    FOR_EACH (node, from->tracked)
        PUSH(to->arena, to->tracked, *node ? mapped[(*node)->id] : NULL);
    if (only) {
        graph_add_output(to, "output", mapped[only->id]);
    } else {
        FOR_EACH (output, from->outputs)
            graph_add_output(to, output->name, mapped[output->node->id]);
        FOR_EACH (update, from->input_updates)
            graph_add_update(to, mapped[update->target->id], mapped[update->value->id]);
        copy_effects(rewrite);
    }
    arena_free(scratch);
    return to;
}

Graph *graph_with_symbols_of(const Graph *graph) {
    Graph *to = graph_create(graph->arena);
    to->pool = graph->pool;
    to->has_counts = graph->has_counts;
    FOR_EACH (symbol, graph->symbols) {
        Symbol unsettled = *symbol;
        unsettled.node = NULL;
        PUSH(to->arena, to->symbols, unsettled);
    }
    return to;
}

Graph *graph_rewrite(const Graph *graph, Rule *rule, void *context) {
    Graph *to = graph_with_symbols_of(graph);
    return run(&(Rewriter){{graph, to, .context = context}, .rule = rule}, NULL);
}

static Rewriter start_copy(Arena *arena, const Graph *graph, const int64_t *sizes) {
    Graph *to = graph_create(arena);
    Expr *symbols = NEW_ARRAY(arena, Expr, graph->symbols.count);
    for (int i = 0; i < graph->symbols.count; i++) {
        Symbol old = graph->symbols.items[i];
        symbols[i] = old.is_count             ? graph_add_count(to, map_expr(symbols, old.bound))
                     : sizes && sizes[i] >= 0 ? fixed(sizes[i])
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

static Expr inlined_symbol(Graph *to, const Graph *from, int index, Node *const *inputs,
                           int64_t size) {
    Symbol old = from->symbols.items[index];
    SymbolSource source;
    if (!signature_source(from, index, &source) || !inputs[source.input])
        return size >= 0 ? fixed(size) : graph_add_symbol(to, old.low, old.high, old.hint);
    Expr extent = extent_of(inputs[source.input], source.axis);
    Expr value = expr_div(expr_plus(extent, -source.shift), fixed(source.scale));
    if (!graph_assume_le(to, fixed(old.low), value) ||
        (old.high < INT64_MAX && !graph_assume_le(to, value, fixed(old.high))))
        reject("the input '%.300s' is out of its range", from->inputs.items[source.input].name);
    return value;
}

static Node *inlined_input(Rewriter *rewriter, const Port *port, Node *given) {
    Graph *to = rewriter->rewrite.to;
    Type type = port->node->type;
    for (int axis = 0; axis < type.shape.rank; axis++) {
        type.shape.dim[axis] = map_expr(rewriter->symbols, type.shape.dim[axis]);
        if (given && !graph_assume_eq(to, type.shape.dim[axis], extent_of(given, axis)))
            reject("the input '%.300s' has another size", port->name);
    }
    return given ? given : graph_add_input(to, port->name, type);
}

Node **graph_inline(Graph *to, const Graph *from, Node *const *inputs, const int64_t *sizes) {
    Arena *scratch = arena_create(to->arena);
    Rewriter rewriter = {{from, to, NEW_ARRAY(scratch, Node *, from->nodes.count),
                          .uses = graph_count_uses(scratch, from, NULL)},
                         .symbols = NEW_ARRAY(scratch, Expr, from->symbols.count)};
    Node **mapped = rewriter.rewrite.mapped;
    FOR_EACH (node, to->nodes)
        if ((*node)->op == OP_random && (*node)->at->random.site >= rewriter.first_site)
            rewriter.first_site = (*node)->at->random.site + 1;
    for (int i = 0; i < from->inputs.count; i++) {
        const Node *own = from->inputs.items[i].node;
        ensure(!inputs[i] ||
               (dtype_of(inputs[i]) == dtype_of(own) && rank_of(inputs[i]) == rank_of(own)));
    }
    for (int i = 0; i < from->symbols.count; i++) {
        const Symbol *old = &from->symbols.items[i];
        rewriter.symbols[i] = old->is_count
                                  ? graph_add_count(to, map_expr(rewriter.symbols, old->bound))
                                  : inlined_symbol(to, from, i, inputs, sizes[i]);
    }
    for (int i = 0; i < from->inputs.count; i++) {
        const Port *port = &from->inputs.items[i];
        mapped[port->node->id] = inlined_input(&rewriter, port, inputs[i]);
    }
    copy_guards_and_notes(&rewriter);
    FOR_EACH (old, from->nodes)
        if (rewriter.rewrite.uses[(*old)->id] && !mapped[(*old)->id])
            map_node(&rewriter, scratch, *old);
    graph_stand_at(to, NULL);
    copy_effects(&rewriter.rewrite);
    Node **outputs = NEW_ARRAY(to->arena, Node *, from->outputs.count);
    for (int i = 0; i < from->outputs.count; i++)
        outputs[i] = mapped[from->outputs.items[i].node->id];
    arena_free(scratch);
    return outputs;
}
