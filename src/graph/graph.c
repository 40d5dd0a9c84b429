#include "graph/graph.h"

#include "base/limits.h"
#include "graph/counts.h"
#include "graph/infer.h"

#include <inttypes.h>
#include <string.h>

Graph *graph_create(Arena *arena) {
    Graph *graph = NEW(arena, Graph);
    *graph = (Graph){.arena = arena,
                     .pool = expr_pool_create(arena),
                     .layer = "",
                     .known_nodes = map_start(arena),
                     .known_guards = map_start(arena)};
    return graph;
}

Expr graph_add_symbol(Graph *graph, int64_t low, int64_t high, int64_t hint) {
    if (low < 0 || hint < low || hint > high)
        reject("a dynamic size has the example %" PRId64 " and the range %" PRId64 " to %" PRId64,
               hint, low, high);
    PUSH(graph->arena, graph->symbols, (Symbol){low, high, .hint = hint});
    return graph_symbol(graph, graph->symbols.count - 1);
}

Expr graph_symbol(const Graph *graph, int id) {
    const Symbol *symbol = &graph->symbols.items[id];
    return symbol->is_count ? expr_count(graph->pool, id, symbol->bound, symbol->hint)
                            : expr_symbol(graph->pool, id, symbol->low, symbol->high, symbol->hint);
}

Node *graph_add_input(Graph *graph, const char *name, Type type) {
    Node *node =
        graph_make(graph, OP_input, 0, NULL, &(Attributes){.input = {graph->inputs.count, type}});
    PUSH(graph->arena, graph->inputs, (Port){string_copy(graph->arena, name), node});
    return node;
}

void graph_add_output(Graph *graph, const char *name, Node *node) {
    ensure(node->graph == graph);
    PUSH(graph->arena, graph->outputs, (Port){string_copy(graph->arena, name), node});
}

void graph_add_update(Graph *graph, Node *target, Node *value) {
    bool is_input = target->op == OP_input;
    ensure((is_input || target->op == OP_weight) && target->graph == graph &&
           value->graph == graph);
    const char *noun = is_input ? "input" : "buffer";
    const char *name =
        is_input ? graph->inputs.items[target->at->input.index].name : target->at->weight->name;
    bool fits = dtype_of(target) == dtype_of(value) && rank_of(target) == rank_of(value);
    for (int i = 0; fits && i < rank_of(target); i++)
        fits = graph_assume_eq(graph, extent_of(target, i), extent_of(value, i));
    if (!fits)
        reject("%s '%s' is %s, and %s is written to it", noun, name,
               type_describe(graph->arena, &target->type),
               type_describe(graph->arena, &value->type));
    Updates *updates = is_input ? &graph->input_updates : &graph->updates;
    FOR_EACH (update, *updates)
        if (update->target == target)
            reject("%s '%s' is written twice", noun, name);
    if (value != target)
        PUSH(graph->arena, *updates, (Update){target, value});
}

void graph_add_assertion(Graph *graph, Node *violated, const char *message) {
    ensure(violated->graph == graph);
    if (dtype_of(violated) != BOOL || rank_of(violated))
        reject("an assertion needs a bool scalar");
    if (violated->op != OP_constant || violated->at->constant.value.integer)
        PUSH(graph->arena, graph->assertions, (Assertion){violated, graph->layer, message});
}

void graph_note(Graph *graph, const char *format, ...) {
    Text text = text_start(graph->arena);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&text, format, arguments);
    va_end(arguments);
    PUSH(graph->arena, graph->notes, (Note){graph->layer, text.chars});
}

void graph_stand_at(Graph *graph, const Node *old) {
    graph->layer = old ? old->layer : "";
    graph->keeps_dtypes = old && old->keeps_dtype;
}

Node *graph_note_axes(const Node *from, Node *to, Axes dropped, Axes added) {
    Graph *graph = to->graph;
    if (dropped || added)
        PUSH(graph->arena, graph->axis_notes,
             (AxisNote){from, to, dropped, added, .layer = graph->layer});
    return to;
}

static bool is_equal(const Node *a, const Node *b, size_t bytes) {
    return a->op == b->op && a->keeps_dtype == b->keeps_dtype && a->input_count == b->input_count &&
           (!a->input_count ||
            memcmp(a->inputs, b->inputs, (size_t)a->input_count * sizeof(Node *)) == 0) &&
           (!bytes || memcmp(a->at, b->at, bytes) == 0);
}

Node *graph_make(Graph *graph, Op op, int input_count, Node *const *inputs,
                 const Attributes *attributes) {
    ensure(inputs || !input_count);
    while (input_count && input_count > op_info[op].least_inputs && !inputs[input_count - 1])
        input_count--;
    size_t bytes = attribute_bytes(op_info[op].attributes);
    ensure(attributes || !bytes);
    uint64_t hash = hash_mix(hash_bytes(attributes, bytes), op);
    for (int i = 0; i < input_count; i++) {
        ensure(!inputs[i] || inputs[i]->graph == graph);
        hash = hash_mix(hash, inputs[i] ? (uint64_t)inputs[i]->id : UINT64_MAX);
    }
    Node draft = {graph,      graph->nodes.count,   op, input_count, (Node **)inputs,
                  attributes, .layer = graph->layer};
    draft.keeps_dtype =
        graph->keeps_dtypes && (op_info[op].policy == POLICY_NARROW || op == OP_gather);
    void **slot = map_slot(&graph->known_nodes, &hash, sizeof hash);
    /* Two of one tensor differ, or each moves the running statistics. */
    bool unique = op == OP_dropout || op == OP_reserve || op == OP_batch_norm || op == OP_carry;
    if (*slot && !unique && is_equal(*slot, &draft, bytes))
        return *slot;

    if (graph->nodes.count == MAX_NODES)
        reject("the graph would have more than %d nodes, which is the limit", MAX_NODES);
    draft.type = infer_type(&draft);
    draft.inputs = arena_copy(graph->arena, inputs, (size_t)input_count, sizeof(Node *));
    draft.at = bytes ? arena_copy(graph->arena, attributes, bytes, 1) : NULL;
    Node *node = arena_copy(graph->arena, &draft, 1, sizeof draft);
    PUSH(graph->arena, graph->nodes, node);
    *slot = node;
    if (op == OP_count)
        graph->symbols.items[symbol_of_count(node)].node = node;
    return node;
}

/* True if no such guard was known. */
static bool note_guard(Graph *graph, Expr value, bool exact) {
    struct {
        Expr value;
        int64_t exact;
    } key = {value, exact};
    void **slot = map_slot(&graph->known_guards, &key, sizeof key);
    bool is_new = !*slot;
    *slot = graph;
    return is_new;
}

void graph_add_guard(Graph *graph, Guard guard) {
    note_guard(graph, guard.value, guard.exact);
    PUSH(graph->arena, graph->guards, guard);
}

static void add_guard(Graph *graph, Expr value, bool exact) {
    /* A variable is a lowered loop's index, which its maker keeps in range. */
    if (!expr_variables(value) && note_guard(graph, value, exact))
        PUSH(graph->arena, graph->guards,
             (Guard){value, exact, graph->layer, graph->reason,
                     expr_has_count(value) ? graph->waiver : fixed(0)});
}

static bool differ_by_counts(Expr a, Expr b) {
    return (expr_has_count(a) || expr_has_count(b)) && expr_has_count(expr_sub(b, a));
}

bool graph_assume_eq(Graph *graph, Expr a, Expr b) {
    if (expr_hint(a) != expr_hint(b) && !differ_by_counts(a, b))
        return false;
    if (!expr_same(a, b))
        add_guard(graph, expr_sub(a, b), true);
    return true;
}

bool graph_assume_le(Graph *graph, Expr a, Expr b) {
    if (expr_hint(a) > expr_hint(b) && !differ_by_counts(a, b))
        return false;
    if (!expr_proves_le(a, b))
        add_guard(graph, expr_sub(b, a), false);
    return true;
}

bool graph_decide_le(Graph *graph, Expr a, Expr b) {
    ensure(!differ_by_counts(a, b));
    return graph_assume_le(graph, a, b) || !graph_assume_le(graph, expr_plus(b, 1), a);
}

void graph_limit_sizes(Graph *graph) {
    const char *layer = graph->layer;
    FOR_EACH (node, graph->nodes) {
        Expr count = fixed(1);
        for (int i = 0; i < rank_of(*node); i++)
            count = expr_mul(count, expr_max(extent_of(*node, i), fixed(1)));
        graph->layer = (*node)->layer;
        if (!expr_is_fixed(count) && expr_high(count) > MAX_ELEMENTS)
            add_guard(graph, expr_sub(fixed(MAX_ELEMENTS), count), false);
    }
    graph->layer = layer;
}

const Graph *graph_without_assertions(Arena *arena, const Graph *graph) {
    Graph *rest = arena_copy(arena, graph, 1, sizeof *graph);
    rest->assertions.count = 0;
    return rest;
}

bool graph_writes_input(const Graph *graph, int index) {
    FOR_EACH (update, graph->input_updates)
        if (update->target->at->input.index == index)
            return true;
    return false;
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
    for (int i = 0; graph->has_counts && i < graph->guards.count; i++) {
        FOR_EACH_COUNT (id, graph->guards.items[i].waiver)
            if (graph->symbols.items[id].node)
                uses[graph->symbols.items[id].node->id]++;
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        for (const Node *count = NULL; uses[id] && (count = next_count_read(node, count));)
            uses[count->id]++;
        for (int i = 0; uses[id] && i < node->input_count; i++)
            if (node->inputs[i])
                uses[node->inputs[i]->id]++;
    }
    return uses;
}

bool *graph_live_nodes(Arena *arena, const Graph *graph) {
    const int *uses = graph_count_uses(arena, graph, NULL);
    bool *live = NEW_ARRAY(arena, bool, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++)
        live[id] = uses[id];
    return live;
}

double graph_weight_bytes(Arena *arena, const Graph *graph) {
    const bool *live = graph_live_nodes(arena, graph);
    double bytes = 0;
    FOR_EACH (node, graph->nodes)
        if (live[(*node)->id] && (*node)->op == OP_weight)
            bytes += (double)expr_hint(shape_count(&(*node)->type.shape)) *
                     dtype_info[dtype_of(*node)].bytes;
    return bytes;
}
