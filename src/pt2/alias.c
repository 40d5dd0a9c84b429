/* Ends aliasing. Tensors that share memory form a tree: the root holds the memory's contents as a
 * node, and each view remembers the call that made it. A write through a view gives the root new
 * contents, and a view that is read after a write is derived again. */
#include "pt2/importer.h"

#include "base/integer.h"

enum { MAX_VIEW_DEPTH = 500 }; /* bounds the recursion */

struct Alias {
    Alias *root, *parent;
    const Call *call; /* its result number `index` is this view of the parent */
    int index, depth;
    Node *node;
    int version;  /* how many writes to the root `node` has seen */
    bool settled; /* a dropout whose result the root now holds */
};

Alias *alias_create(Importer *importer, Node *contents) {
    Alias *alias = NEW(importer->scratch, Alias);
    *alias = (Alias){.root = alias, .node = contents};
    return alias;
}

Alias *alias_view(const Call *call, int index) {
    Alias *parent = call->arguments[0].value.alias, *alias = NEW(call->scratch, Alias);
    if (parent->depth == MAX_VIEW_DEPTH)
        unsupported("it ends a chain of more than %d views", MAX_VIEW_DEPTH);
    *alias = (Alias){.root = parent->root,
                     .parent = parent,
                     .call = call,
                     .index = index,
                     .depth = parent->depth + 1,
                     .node = call->results.items[index].node,
                     .version = parent->root->version};
    return alias;
}

/* For a view's other operand, such as an index that is computed, in blank_like's graph. */
static Node *stand_in(Graph *graph, const Node *operand) {
    Scalar value;
    return !rank_of(operand) && node_is_constant(operand, &value)
               ? op_constant(graph, dtype_of(operand), value)
               : graph_add_input(graph, "blank", operand->type);
}

/* Result `index` of the handler, had the call's first argument been `first`. */
static Node *run_again(const Call *original, Handler *handler, int index, Node *first) {
    Call call = *original;
    call.graph = first->graph;
    call.arguments =
        arena_copy(call.scratch, call.arguments, (size_t)call.argument_count, sizeof(Argument));
    call.arguments[0].value.node = first;
    for (int i = 1; i < call.argument_count; i++) {
        Node **operand = &call.arguments[i].value.node;
        if (*operand && (*operand)->graph != call.graph)
            *operand = stand_in(call.graph, *operand);
    }
    call.results.items = NULL;
    call.results.count = call.results.capacity = 0;
    call_run(&call, handler);
    ensure(index < call.results.count);
    return call.results.items[index].node;
}

static Node *derive(const Alias *alias, Node *parent) {
    return alias->settled ? parent
                          : run_again(alias->call, alias->call->row->handler, alias->index, parent);
}

Node *alias_read(Alias *alias) {
    if (alias->version != alias->root->version) {
        alias->node = derive(alias, alias_read(alias->parent));
        alias->version = alias->root->version;
    }
    return alias->node;
}

Value alias_whole(const Value *tensor) {
    Alias *root = tensor->alias->root;
    return (Value){.kind = VALUE_TENSOR, .node = root->node, .alias = root};
}

/* What the view would be if its root held `contents`. */
static Node *view_of(const Alias *alias, Node *contents) {
    return alias->parent ? derive(alias, view_of(alias->parent, contents)) : contents;
}

/* A tensor of x's type about which nothing is known, in a graph of its own. The nodes of a view
 * of it spell out the view, where those of a view of x might be merged into x's. */
static Node *blank_like(Arena *scratch, const Node *x) {
    Graph *graph = graph_create(scratch);
    graph->pool = x->graph->pool;
    return graph_add_input(graph, "blank", x->type);
}

static bool can_undo(const Node *view) {
    for (; view->op != OP_input; view = view->inputs[0])
        if (view->op != OP_reshape && view->op != OP_permute && view->op != OP_detach &&
            (view->op != OP_slice || view->at->slice.step < 1))
            return false;
    return true;
}

/* Moves x, which has the view's shape, to the base's shape. */
static Node *undo_view(const Node *view, Node *x) {
    for (; view->op != OP_input; view = view->inputs[0]) {
        if (view->op == OP_slice) {
            x = op_undo_slice(view, x);
        } else if (view->op == OP_permute) {
            int inverse[MAX_RANK];
            for (int i = 0; i < rank_of(view); i++)
                inverse[view->at->order[i]] = i;
            x = op_permute(x, inverse);
        } else {
            x = op_reshape(x, view->inputs[0]->type.shape);
        }
    }
    return x;
}

/* The base, with `value` written through the view. It reads the base once, so that a long run of
 * writes stays a chain and does not become a tree. */
static Node *write_by_mask(Node *base, const Node *view, Node *value) {
    Graph *graph = base->graph;
    Expr count = shape_count(&view->type.shape);
    if (expr_is(count, 0))
        return base;
    if (expr_same(count, shape_count(&base->type.shape)))
        return undo_view(view, value);
    Node *mask = undo_view(view, op_broadcast(op_integer(graph, BOOL, 1), view->type.shape));
    Scalar constant;
    if (node_is_constant(value, &constant))
        return op_where(mask, op_constant(graph, dtype_of(value), constant), base);
    return op_where(mask, undo_view(view, value), base);
}

static Node *places_in(Node *base) {
    return op_reshape(op_iota(base->graph, shape_count(&base->type.shape)), base->type.shape);
}

/* For any view, given as that view of places_in(base). */
static Node *write_by_places(Node *base, Node *places, Node *value) {
    Node *flat = op_reshape(base, SHAPE(shape_count(&base->type.shape)));
    return op_reshape(op_scatter(flat, value, 1, &places, false, COMBINE_REPLACE),
                      base->type.shape);
}

static Node *fit_to(Node *value, const Node *view) {
    return op_broadcast(op_cast(value, dtype_of(view)), view->type.shape);
}

static void write_through(Call *call, Alias *alias, Node *value) {
    Alias *root = alias->root;
    Node *base = root->node;
    if (alias == root) {
        root->node = fit_to(value, base);
    } else {
        Node *view = view_of(alias, blank_like(call->scratch, base));
        if (dtype_of(view) != dtype_of(base))
            unsupported("it writes through a view of another dtype");
        value = fit_to(value, view);
        root->node = can_undo(view) ? write_by_mask(base, view, value)
                                    : write_by_places(base, view_of(alias, places_in(base)), value);
    }
    root->version++;
}

/* A dropout that is off is a view, but training turns it on. Derived again after a write through
 * it, it would then drop twice. So its result first becomes the memory's contents. */
static void settle_dropouts(Call *call, Alias *alias) {
    if (!alias->parent)
        return;
    settle_dropouts(call, alias->parent);
    if (alias->node->op != OP_dropout)
        return;
    Node *node = alias_read(alias);
    if (node->op == OP_dropout && node->inputs[0] == alias_read(alias->parent)) {
        write_through(call, alias->parent, node);
        alias->settled = true;
    }
}

void call_write(Call *call, const Value *target, Node *value) {
    value_tensor(target);
    settle_dropouts(call, target->alias);
    write_through(call, target->alias, value);
}

Node *call_replace_view(Call *call, Handler *view, Node *value) {
    Node *base = arg_self(call);
    value = fit_to(value, view(call));
    Node *path = run_again(call, view, 0, blank_like(call->scratch, base));
    return can_undo(path) ? write_by_mask(base, path, value)
                          : write_by_places(base, run_again(call, view, 0, places_in(base)), value);
}

/* Drops axes of extent 1 and joins neighbours that step through memory as one. Two tensors that
 * are then alike visit the same addresses in the same order. */
static Geometry coalesced(const Geometry *geometry) {
    Geometry runs = {0};
    for (int i = 0; i < geometry->rank; i++) {
        int64_t size = geometry->sizes[i], stride = geometry->strides[i];
        if (size == 1)
            continue;
        if (runs.rank && runs.strides[runs.rank - 1] == checked_mul(size, stride))
            size = checked_mul(size, runs.sizes[--runs.rank]);
        runs.sizes[runs.rank] = size;
        runs.strides[runs.rank++] = stride;
    }
    return runs;
}

/* PyTorch copies only where a view will not do, and a copy then has other strides. */
static bool same_addresses(Json *first, Json *second) {
    Geometry before = meta_geometry(first), after = meta_geometry(second);
    Geometry a = coalesced(&before), b = coalesced(&after);
    bool same = a.rank == b.rank;
    for (int i = 0; same && i < a.rank; i++)
        same = a.sizes[i] == b.sizes[i] && a.strides[i] == b.strides[i];
    return same;
}

bool call_gives_view(const Call *call, Json *meta) {
    int flags = call->row->flags;
    if (call->copies || !call->argument_count || call->arguments[0].value.kind != VALUE_TENSOR)
        return false;
    if (!(flags & VIEW_IF_POSSIBLE))
        return flags & VIEW;
    Json *source = call->arguments[0].value.json;
    return json_same(json_find(source, "dtype"), json_find(meta, "dtype")) &&
           json_same(json_find(source, "device"), json_find(meta, "device")) &&
           same_addresses(source, meta);
}
