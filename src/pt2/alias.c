/* Ends aliasing. Tensors that share memory form a tree: the root holds the memory's contents as a
 * node, and each view remembers the call that made it. A write through a view gives the root new
 * contents, and a view that is read after a write is derived again.
 *
 * Values belong to the memory, but gradients belong to tensors, as in PyTorch's autograd. A write
 * that autograd does not see, under no_grad or through a detached view, changes the values and
 * leaves the gradient on the path that it had. */
#include "pt2/importer.h"

#include "base/integer.h"

enum { MAX_VIEW_DEPTH = 500 }; /* bounds the recursion */

struct Alias {
    Alias *root, *parent;
    const Call *call; /* its result number `index` is this view of the parent */
    int index, depth;
    Node *node;
    int version;          /* how many writes to the root `node` has seen */
    bool settled;         /* a dropout whose result the root now holds */
    const Weight *weight; /* whose own memory a root is, and no copy of it */
    bool untracked;       /* made in the region without gradients that is being imported */
    bool detached;        /* a view that passes no gradient to its parent */
    Node *history;        /* where such a view's gradient goes, once it has been written to */
};

Alias *alias_create(Importer *importer, Node *contents) {
    Alias *alias = NEW(importer->scratch, Alias);
    *alias = (Alias){.root = alias, .node = contents, .untracked = importer->without_gradients};
    return alias;
}

Alias *alias_of_source(Importer *importer, Node *source) {
    Alias *alias = alias_create(importer, source);
    alias->weight = source->op == OP_weight ? source->at->weight : NULL;
    return alias;
}

bool alias_is_of_weight(const Alias *alias) {
    return alias->root->weight;
}

/* The tensor whose history a write through the alias changes. */
static Alias *owner_of(Alias *alias) {
    while (alias->parent && !alias->detached)
        alias = alias->parent;
    return alias;
}

bool alias_is_detached(Alias *alias) {
    return owner_of(alias) != alias->root;
}

/* Where these have nothing to do, PyTorch returns the very tensor and no view of it. */
static bool returns_argument(const Call *call, int index) {
    const Node *result = call->results.items[index].node;
    return result->op == OP_dropout ||
           (result == call->arguments[0].value.node &&
            call_is(call, "contiguous to type_as flatten positive resolve_conj resolve_neg dropout "
                          "feature_dropout alpha_dropout feature_alpha_dropout broadcast_tensors "
                          "atleast_1d atleast_2d atleast_3d real conj"));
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
                     .version = parent->root->version,
                     .untracked = call->importer->without_gradients &&
                                  (parent->untracked || !returns_argument(call, index)),
                     .detached = call_is(call, "detach detach_")};
    return alias;
}

/* For a view's other operand, such as an index that is computed, in blank_like's graph. */
static Node *stand_in(Graph *graph, const Node *operand) {
    Scalar value;
    return !rank_of(operand) && node_is_constant(operand, &value)
               ? op_constant(graph, dtype_of(operand), value)
               : graph_add_input(graph, "blank", operand->type);
}

/* Result `index` of the handler, had the call's first argument been `first`. Numbers stay in the
 * model's graph, which alone can make counts of them. */
static Node *run_again(const Call *original, Handler *handler, int index, Node *first) {
    Call call = *original;
    call.graph = first->graph;
    call.arguments =
        arena_copy(call.scratch, call.arguments, (size_t)call.argument_count, sizeof(Argument));
    call.arguments[0].value.node = first;
    for (int i = 1; i < call.argument_count; i++) {
        Node **operand = &call.arguments[i].value.node;
        if (*operand && (*operand)->graph != call.graph &&
            call.arguments[i].value.kind != VALUE_NUMBER)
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
        Node *node = derive(alias, alias_read(alias->parent));
        alias->node = alias->history    ? op_surrogate(node, alias->history)
                      : alias->detached ? op_detach(node)
                                        : node;
        alias->version = alias->root->version;
    }
    return alias->node;
}

Node *alias_leave_untracked(Importer *importer, Alias *alias) {
    if (!is_float(dtype_of(alias_read(alias))) && alias->untracked)
        importer_cut_gradient(importer, alias->node, NULL);
    for (Alias *link = alias; link && link->untracked; link = link->parent) {
        link->node = op_detach(link->node);
        link->detached |= link->parent && !link->parent->untracked;
        link->untracked = false;
    }
    return alias->node;
}

Value alias_whole(const Value *tensor) {
    Alias *root = tensor->alias->root;
    return (Value){.kind = VALUE_TENSOR, .node = root->node, .alias = root};
}

/* What the view would be if its ancestor `top` held `contents`. */
static Node *view_of(const Alias *alias, const Alias *top, Node *contents) {
    return alias == top ? contents : derive(alias, view_of(alias->parent, top, contents));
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

/* Whether a view of a blank negates elements, as a conjugate does. */
static bool negates(const Node *view) {
    FOR_EACH (node, view->graph->nodes)
        if ((*node)->op == OP_neg && is_float(dtype_of(*node)))
            return true;
    return false;
}

/* What the ancestor `top` would be, with `value` written through the alias. */
static Node *written(Call *call, const Alias *alias, Alias *top, Node *value) {
    Node *base = alias_read(top);
    if (alias == top)
        return fit_to(value, base);
    Node *view = view_of(alias, top, blank_like(call->scratch, base));
    if (dtype_of(view) != dtype_of(base))
        unsupported("it writes through a view of another dtype");
    if (negates(view))
        unsupported("it writes through a conjugate view; call conj_physical() for a copy");
    value = fit_to(value, view);
    return can_undo(view) ? write_by_mask(base, view, value)
                          : write_by_places(base, view_of(alias, top, places_in(base)), value);
}

/* New values for a tensor whose gradient goes on as it did. */
static Node *with_history_of(Node *old, Node *value) {
    bool is_leaf = old->op == OP_weight && old->at->weight->role != WEIGHT_PARAMETER;
    return is_leaf || old->op == OP_detach ? op_detach(value) : op_surrogate(value, old);
}

static void write_through(Call *call, Alias *alias, Node *value, bool tracked) {
    Alias *root = alias->root, *owner = owner_of(alias);
    /* Autograd allows no other write to a parameter. An export under no_grad shows no region. */
    const Weight *weight = owner->weight;
    tracked &= !(weight && weight->role == WEIGHT_PARAMETER && !weight->fixed);
    if (tracked && owner != root)
        owner->history = written(call, alias, owner, value);
    Node *contents = written(call, alias, root, value);
    bool is_seen = root->untracked || (tracked && owner == root);
    root->node = is_seen ? contents : with_history_of(root->node, contents);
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
        write_through(call, alias->parent, node, true);
        alias->settled = true;
    }
}

void call_write(Call *call, const Value *target, Node *value) {
    value_tensor(target);
    settle_dropouts(call, target->alias);
    write_through(call, target->alias, value, !call->importer->without_gradients);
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
static bool same_addresses(Importer *importer, Json *first, Json *second) {
    Geometry before = sizes_typical_geometry(importer, first);
    Geometry after = sizes_typical_geometry(importer, second);
    Geometry a = coalesced(&before), b = coalesced(&after);
    bool same = a.rank == b.rank;
    for (int i = 0; same && i < a.rank; i++)
        same = a.sizes[i] == b.sizes[i] && a.strides[i] == b.strides[i];
    return same;
}

/* PyTorch's lazy bit: a complex view is still to be conjugated, or a real one to be negated. */
static bool is_unresolved(const Alias *alias) {
    bool is_set = false;
    for (; alias->parent; alias = alias->parent) {
        if (!meta_is_complex(alias->call->arguments[0].value.json))
            continue;
        if (call_is(alias->call, "real"))
            break;
        is_set ^= call_is(alias->call, "conj _conj mH adjoint matrix_H");
    }
    return is_set;
}

bool call_gives_view(const Call *call, Json *meta) {
    int flags = call->row->flags;
    if (call->copies || !call->argument_count || call->arguments[0].value.kind != VALUE_TENSOR)
        return false;
    if (call_is(call, meta_is_complex(meta) ? "resolve_conj" : "resolve_neg"))
        return !is_unresolved(call->arguments[0].value.alias);
    if (!(flags & VIEW_IF_POSSIBLE))
        return flags & VIEW;
    Json *source = call->arguments[0].value.json;
    return json_same(json_find(source, "dtype"), json_find(meta, "dtype")) &&
           json_same(json_find(source, "device"), json_find(meta, "device")) &&
           same_addresses(call->importer, source, meta);
}
