#include "graph/counts.h"

#include "base/integer.h"
#include "graph/build.h"

#include <string.h>

static Expr limit_of(Expr e, bool upper);

static Expr limit_of_atom(const Atom *atom, bool upper) {
    if (atom->is_count)
        return upper ? atom->a : fixed(0);
    if (!expr_has_count(expr_of_atom(atom)))
        return expr_of_atom(atom);
    Expr a = limit_of(atom->a, upper);
    switch (atom->kind) {
    case ATOM_MIN: return expr_min(a, limit_of(atom->b, upper));
    case ATOM_MAX: return expr_max(a, limit_of(atom->b, upper));
    case ATOM_SCALE: return expr_scale(a, atom_factor(atom));
    case ATOM_MOD: return upper ? limit_of(atom->b, true) : fixed(0);
    default:
        if (!expr_has_count(atom->b))
            return expr_div(a, atom->b);
        return (upper ? expr_max : expr_min)(a, fixed(0));
    }
}

/* A bound on `e`, above or below, that mentions no count. */
static Expr limit_of(Expr e, bool upper) {
    if (!expr_has_count(e))
        return e;
    Expr sum = fixed(e.constant);
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        Expr product = fixed(term->coefficient);
        for (int j = 0; j < term->degree; j++) {
            Expr factor = limit_of_atom(term->factors[j], upper == (term->coefficient > 0));
            /* Products are of sizes, whose factors are not negative where it matters. */
            product = expr_mul(product, term->degree > 1 ? expr_max(factor, fixed(0)) : factor);
        }
        sum = expr_add(sum, product);
    }
    return sum;
}

Expr extent_bound(Expr extent) {
    return expr_max(limit_of(extent, true), fixed(0));
}

Expr graph_add_count(Graph *graph, Expr bound) {
    bound = extent_bound(bound);
    int64_t most = expr_hint(bound); /* Schedules need some value to be chosen for. */
    int64_t hint = max_int(most / 4, min_int(most, 8));
    PUSH(graph->arena, graph->symbols, (Symbol){0, expr_high(bound), hint, true, .bound = bound});
    graph->has_counts = true;
    return graph_symbol(graph, graph->symbols.count - 1);
}

Expr op_count(Node *value, Expr bound) {
    Attributes at = {.extent = graph_add_count(value->graph, bound)};
    return op_make(OP_count, at, value)->at->extent;
}

typedef struct {
    const Graph *graph;
    int after, next;
} Search;

static Expr find_next(void *context, Expr e) {
    Search *search = context;
    int id = search->after;
    do
        id = expr_next_count(e, id);
    while (id >= 0 && !search->graph->symbols.items[id].node);
    if (id >= 0 && (search->next < 0 || id < search->next))
        search->next = id;
    return e;
}

const Node *next_count_read(const Node *node, const Node *previous) {
    if (!node->graph->has_counts || !node->at || node->op == OP_count)
        return NULL;
    Search search = {node->graph, previous ? symbol_of_count(previous) : -1, -1};
    AttributeKind kind = op_info[node->op].attributes;
    Attributes attributes;
    memcpy(&attributes, node->at, attribute_bytes(kind));
    attributes_map(kind, &attributes, find_next, &search);
    return search.next < 0 ? NULL : node->graph->symbols.items[search.next].node;
}

bool reads_any(const Node *node, const bool *marked) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && marked[node->inputs[i]->id])
            return true;
    for (const Node *count = NULL; (count = next_count_read(node, count));)
        if (marked[count->id])
            return true;
    return false;
}

void mark_reads(const Node *node, bool *marked) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i])
            marked[node->inputs[i]->id] = true;
    for (const Node *count = NULL; (count = next_count_read(node, count));)
        marked[count->id] = true;
}

bool is_sized_by_data(const Node *node) {
    for (int axis = 0; axis < rank_of(node); axis++)
        if (expr_has_count(extent_of(node, axis)))
            return true;
    return false;
}

bool graph_waives_guards(const Graph *graph) {
    FOR_EACH (guard, graph->guards)
        if (expr_has_count(guard->waiver))
            return true;
    return false;
}

bool is_settled_before(Expr e, const Node *node) {
    FOR_EACH_COUNT (id, e) {
        const Node *count = node->graph->symbols.items[id].node;
        if (!count || count->id > node->id)
            return false;
    }
    return true;
}

bool outputs_mention(const Graph *graph, int count) {
    FOR_EACH (output, graph->outputs)
        for (int axis = 0; axis < rank_of(output->node); axis++)
            if (expr_next_count(extent_of(output->node, axis), count - 1) == count)
                return true;
    return false;
}
