#include "graph/signature.h"

#include "base/integer.h"

#include <inttypes.h>
#include <stdio.h>

static const Shape *declared_shape(const Graph *graph, int input) {
    return &graph->inputs.items[input].node->type.shape;
}

bool signature_source(const Graph *graph, int symbol, SymbolSource *source) {
    for (int input = 0; input < graph->inputs.count; input++) {
        const Shape *shape = declared_shape(graph, input);
        for (int axis = 0; axis < shape->rank; axis++) {
            if (expr_term_count(shape->dim[axis]) != 1)
                continue;
            const Term *term = expr_term(shape->dim[axis], 0);
            const Atom *atom = term->factors[0];
            if (term->degree == 1 && atom->kind == ATOM_SYMBOL && atom->id == symbol) {
                *source = (SymbolSource){input, axis, term->coefficient, shape->dim[axis].constant};
                return true;
            }
        }
    }
    return false;
}

/* Only reads, unlike expr_rewrite: threads may share the graph. */
static bool mentions(Expr e, int symbol) {
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        for (int j = 0; j < term->degree; j++) {
            const Atom *atom = term->factors[j];
            if (atom->kind == ATOM_SYMBOL ? atom->id == symbol
                                          : mentions(atom->a, symbol) || mentions(atom->b, symbol))
                return true;
        }
    }
    return false;
}

static void add_value(Text *text, const Graph *graph, int symbol, const int64_t *sizes) {
    text_add(text, "s%d = %" PRId64, symbol, sizes[symbol]);
    SymbolSource source;
    if (graph->symbols.items[symbol].is_count)
        text_add(text, " (from the data)");
    else if (signature_source(graph, symbol, &source))
        text_add(text, " (from dimension %d of input '%s')", source.axis,
                 graph->inputs.items[source.input].name);
}

static void add_range(Text *text, const Graph *graph, int symbol) {
    const Symbol *range = &graph->symbols.items[symbol];
    if (range->high == INT64_MAX)
        text_add(text, "s%d at least %" PRId64, symbol, range->low);
    else
        text_add(text, "s%d from %" PRId64 " to %" PRId64, symbol, range->low, range->high);
}

/* A caller may be refused any number of times, and must not grow by it. */
static _Noreturn void refuse(Arena *scratch, const char *words) {
    char message[ERROR_MESSAGE_BYTES];
    snprintf(message, sizeof message, "%s", words);
    arena_free(scratch);
    reject("%s", message);
}

/* With `sizes`, a symbol that another input has settled is shown by its value. */
static _Noreturn void reject_input(Arena *parent, const Graph *graph, int input,
                                   const Tensor *actual, const int64_t *sizes) {
    const Port *port = &graph->inputs.items[input];
    const Shape *shape = declared_shape(graph, input);
    Arena *arena = arena_create(parent);
    Text limits = text_start(arena);
    for (int symbol = 0; symbol < graph->symbols.count; symbol++) {
        bool mentioned = false;
        for (int axis = 0; axis < shape->rank; axis++)
            mentioned |= mentions(shape->dim[axis], symbol);
        if (!mentioned)
            continue;
        text_add(&limits, limits.length ? " and " : " with ");
        SymbolSource source;
        if (sizes && signature_source(graph, symbol, &source) && source.input != input)
            add_value(&limits, graph, symbol, sizes);
        else
            add_range(&limits, graph, symbol);
    }
    refuse(arena, string_format(arena, "input '%.300s' must be %s%s, but is %s", port->name,
                                type_describe(arena, &port->node->type), limits.chars,
                                tensor_describe(arena, actual)));
}

static _Noreturn void reject_count(Arena *parent, const Graph *graph, int count) {
    Arena *arena = arena_create(parent);
    Text names = text_start(arena);
    FOR_EACH (port, graph->inputs)
        text_add(&names, "%s'%s' %s", names.length ? ", " : ": ", port->name,
                 type_describe(arena, &port->node->type));
    refuse(arena, string_format(arena, "%d input%s given, but the model takes %d%s", count,
                                count == 1 ? " was" : "s were", graph->inputs.count, names.chars));
}

static _Noreturn void reject_guard(Arena *parent, const Graph *graph, const Guard *guard,
                                   const int64_t *sizes) {
    Arena *arena = arena_create(parent);
    Text text = text_start(arena);
    if (guard_is_limit(guard)) {
        text_add(&text, "the limit of 2^48 elements in a tensor");
    } else {
        expr_print(&text, (Expr){0, guard->value.terms});
        text_add(&text, " %s %" PRId64,
                 guard->exact ? "==" : ">=", checked_mul(guard->value.constant, -1));
    }
    const char *separator = ", but ";
    for (int symbol = 0; symbol < graph->symbols.count; symbol++) {
        if (!mentions(guard->value, symbol))
            continue;
        text_add(&text, "%s", separator);
        add_value(&text, graph, symbol, sizes);
        separator = " and ";
    }
    if (guard->reason)
        text_add(&text, ": %s", guard->reason);
    Blame blame;
    blame_push(&blame, "layer", guard->layer);
    refuse(arena, string_format(arena, "the %ssizes must satisfy %s",
                                expr_has_count(guard->value) ? "" : "input ", text.chars));
}

static bool is_settled(Expr e, const int64_t *sizes) {
    FOR_EACH_COUNT (id, e)
        if (sizes[id] == UNSETTLED)
            return false;
    return true;
}

void signature_check(Arena *arena, const Graph *graph, const Guard *guard, const int64_t *sizes) {
    if (!is_settled(guard->value, sizes) || !is_settled(guard->waiver, sizes) ||
        expr_evaluate(guard->waiver, sizes))
        return;
    int64_t value = expr_evaluate(guard->value, sizes);
    if (guard->exact ? value != 0 : value < 0)
        reject_guard(arena, graph, guard, sizes);
}

void signature_settle(const Graph *graph, int symbol, int64_t value, int64_t *sizes) {
    int64_t bound = expr_evaluate(graph->symbols.items[symbol].bound, sizes);
    if (value < 0)
        reject("the data gives a size of %" PRId64 ", which is negative", value);
    if (value > bound)
        reject("the data gives a size of %" PRId64 ", and its bound is %" PRId64
               "; torch._check(size <= N) in the model sets that bound",
               value, bound);
    sizes[symbol] = value;
}

static int64_t solve(Arena *arena, const Graph *graph, int symbol, const Tensor *inputs) {
    const Symbol *range = &graph->symbols.items[symbol];
    SymbolSource source;
    if (range->is_count)
        return UNSETTLED;
    if (!signature_source(graph, symbol, &source))
        return range->hint;
    int64_t extent = inputs[source.input].shape[source.axis];
    int64_t value = extent < 0 ? 0 : checked_sub(extent, source.shift) / source.scale;
    if (extent < 0 || value < range->low || value > range->high ||
        value * source.scale + source.shift != extent)
        reject_input(arena, graph, source.input, &inputs[source.input], NULL);
    return value;
}

void signature_match(Arena *arena, const Graph *graph, int count, const Tensor *inputs,
                     int64_t *sizes) {
    if (count != graph->inputs.count)
        reject_count(arena, graph, count);
    for (int i = 0; i < count; i++) {
        const Node *node = graph->inputs.items[i].node;
        if (inputs[i].dtype != dtype_of(node) || inputs[i].rank != rank_of(node))
            reject_input(arena, graph, i, &inputs[i], NULL);
    }
    for (int symbol = 0; symbol < graph->symbols.count; symbol++)
        sizes[symbol] = solve(arena, graph, symbol, inputs);
    for (int i = 0; i < count; i++)
        for (int axis = 0; axis < inputs[i].rank; axis++)
            if (inputs[i].shape[axis] != expr_evaluate(declared_shape(graph, i)->dim[axis], sizes))
                reject_input(arena, graph, i, &inputs[i], sizes);
    FOR_EACH (guard, graph->guards)
        signature_check(arena, graph, guard, sizes);
}

bool input_is_number(const Node *input) {
    return dtype_of(input) == I64 && rank_of(input) == 2 && !expr_is_fixed(extent_of(input, 0)) &&
           expr_is(extent_of(input, 1), 0);
}

Tensor type_resolve(const Type *type, const int64_t *sizes) {
    Tensor tensor = {.dtype = type->dtype, .rank = type->shape.rank};
    for (int axis = 0; axis < tensor.rank; axis++)
        tensor.shape[axis] = expr_at_most(type->shape.dim[axis], sizes);
    return tensor;
}

void type_settle(const Type *type, const int64_t *sizes, Tensor *tensor) {
    for (int axis = 0; axis < type->shape.rank; axis++)
        tensor->shape[axis] = expr_evaluate(type->shape.dim[axis], sizes);
}

void reject_endless_loop(const char *layer) {
    Blame blame;
    blame_push(&blame, "layer", layer);
    reject("a loop has not ended after %d turns, which is the limit", MAX_TURNS);
}
