#include "support/draft.h"

#include "base/integer.h"
#include "graph/counts.h"
#include "graph/rewrite.h"
#include "support/oracle.h"

int draw(GraphDraft *draft, int count) {
    return (int)random_int(&draft->random, 0, count - 1);
}

bool one_in(GraphDraft *draft, int count) {
    return !draw(draft, count);
}

DType draw_dtype(GraphDraft *draft) {
    return one_in(draft, 6) ? (DType)draw(draft, DTYPE_COUNT) : draft->dtype;
}

int64_t draw_size(GraphDraft *draft, int most) {
    most = (int)min_int(most, draft->largest);
    if (most < 9 || one_in(draft, 3))
        return 1 + draw(draft, one_in(draft, 2) ? (int)min_int(most, 4) : most);
    int lanes = most > 32 && one_in(draft, 2) ? 16 : most > 16 ? 8 : 4;
    int whole = lanes * (1 + draw(draft, most / lanes));
    return min_int(whole + draw(draft, 3) - 1, most);
}

Expr draw_extent(GraphDraft *draft, int most) {
    if (draft->symbols.count && one_in(draft, 3)) {
        Expr symbol = draft->symbols.items[draw(draft, draft->symbols.count)];
        if (expr_hint(symbol) <= 2 * most)
            return one_in(draft, 6) ? expr_plus(symbol, 1 + draw(draft, 3)) : symbol;
    }
    return fixed(one_in(draft, draft->empty_odds) ? 0 : draw_size(draft, most));
}

Shape draw_shape(GraphDraft *draft, int rank) {
    Shape shape = {.rank = rank};
    int room = one_in(draft, 8) ? 3000 : 400, first = rank ? draw(draft, rank) : 0;
    for (int i = 0; i < rank; i++) {
        Expr extent = draw_extent(draft, (int)max_int(min_int(room, i ? 18 : room / 6), 2));
        shape.dim[(first + i) % rank] = extent;
        room /= (int)max_int(expr_hint(extent), 1);
    }
    return shape;
}

static void draw_order(GraphDraft *draft, int rank, int *order) {
    for (int i = 0; i < rank; i++) {
        int other = draw(draft, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
}

Node *shuffle_axes(GraphDraft *draft, Node *x) {
    int order[MAX_RANK] = {0};
    draw_order(draft, rank_of(x), order);
    return op_permute(x, order);
}

static Node *add_weight(GraphDraft *draft, DType dtype, const Shape *shape, WeightRole role) {
    Arena *arena = draft->graph->arena;
    int64_t extents[MAX_RANK];
    for (int i = 0; i < shape->rank; i++)
        extents[i] = shape->dim[i].constant;
    Tensor *tensor = NEW(arena, Tensor);
    *tensor = tensor_create(arena, dtype, shape->rank, extents);
    for (int64_t i = 0, count = tensor_count(tensor); i < count; i++)
        tensor_set(tensor, i,
                   is_float(dtype) ? random_real(&draft->random) : draw(draft, 7) % 5 - 1);
    Weight *weight =
        weight_of_tensor(arena, string_format(arena, "w%d", draft->graph->nodes.count), tensor);
    weight->role = role;
    if (role == WEIGHT_BUFFER && draft->is_live)
        weight->live = arena_copy(arena, tensor->data, (size_t)tensor_bytes(tensor), 1);
    Node *node = op_weight(draft->graph, weight);
    if (role == WEIGHT_BUFFER)
        PUSH(arena, draft->states, node);
    return node;
}

enum { LARGEST_ROOM = 100000 };

Node *add_named_input(GraphDraft *draft, const char *name, DType dtype, Shape shape) {
    Shape room = shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (expr_has_count(shape.dim[axis]))
            room.dim[axis] = extent_bound(shape.dim[axis]);
    if (!shape_same(&room, &shape) && expr_hint(shape_count(&room)) > LARGEST_ROOM)
        reject("it is too large");
    Node *x = graph_add_input(draft->graph, name, (Type){dtype, 0, room});
    for (int axis = 0; axis < shape.rank; axis++)
        if (expr_has_count(shape.dim[axis]))
            x = op_slice(x, axis, fixed(0), shape.dim[axis], 1);
    return x;
}

static Node *add_input(GraphDraft *draft, DType dtype, Shape shape) {
    Graph *graph = draft->graph;
    const char *stem = draft->has_specials && one_in(draft, 2) ? "special" : "x";
    return add_named_input(draft, string_format(graph->arena, "%s%d", stem, graph->inputs.count),
                           dtype, shape);
}

static Node *draw_plain_leaf(GraphDraft *draft, DType dtype, Shape shape) {
    int kind = draw(draft, 24);
    if (kind == 0)
        return op_broadcast(op_real(draft->graph, dtype, draw(draft, 9) / 2.0 - 1), shape);
    if (kind == 1 && shape.rank)
        return converted(draft, op_position(draft->graph, shape, draw(draft, shape.rank)), dtype);
    if (kind < 9 && shape_is_fixed(&shape))
        return add_weight(draft, dtype, &shape, kind < 4 ? WEIGHT_BUFFER : WEIGHT_PARAMETER);
    return add_input(draft, dtype, shape);
}

/* Another way to say the example's extent, which the graph must then assume to be equal. */
static Expr respell(GraphDraft *draft, Expr extent) {
    Expr other = draft->symbols.items[draw(draft, draft->symbols.count)];
    if (expr_has_count(other) || expr_has_count(extent))
        return extent;
    return expr_hint(other) == expr_hint(extent) ? other
           : one_in(draft, 8)                    ? fixed(expr_hint(extent))
                                                 : extent;
}

Node *draw_leaf(GraphDraft *draft, DType dtype, Shape shape) {
    for (int axis = 0; axis < shape.rank && draft->symbols.count; axis++)
        shape.dim[axis] = one_in(draft, 20) ? respell(draft, shape.dim[axis]) : shape.dim[axis];
    int kind = draw(draft, 8), order[MAX_RANK] = {0}, back[MAX_RANK] = {0};
    Shape stored = shape;
    if (kind == 0) {
        for (int axis = 0; axis < shape.rank; axis++)
            stored.dim[axis] = one_in(draft, 2) ? fixed(1) : shape.dim[axis];
        return op_broadcast(draw_plain_leaf(draft, dtype, stored), shape);
    }
    if (kind > 2)
        return draw_plain_leaf(draft, dtype, shape);
    draw_order(draft, shape.rank, order);
    for (int axis = 0; axis < shape.rank; axis++) {
        stored.dim[axis] = shape.dim[order[axis]];
        back[order[axis]] = axis;
    }
    return op_permute(draw_plain_leaf(draft, dtype, stored), back);
}

Node *draw_node(GraphDraft *draft) {
    int count = draft->made.count;
    if (!count || one_in(draft, 16)) {
        DType dtype = draw_dtype(draft);
        int rank = one_in(draft, 12) ? 0 : 1 + draw(draft, 4);
        PUSH(draft->graph->arena, draft->made, draw_leaf(draft, dtype, draw_shape(draft, rank)));
        return draft->made.items[count];
    }
    return draft->made.items[draw(draft, 10) < draft->branching ? draw(draft, count) : count - 1];
}

Node *draw_array(GraphDraft *draft) {
    Node *x = draw_node(draft);
    return rank_of(x) ? x : op_unsqueeze(x, 0);
}

/* x under this shape, or NULL if that would take an assumption about the symbols. */
static Node *refit(GraphDraft *draft, Node *x, Shape shape) {
    bool broadcasts = rank_of(x) <= shape.rank;
    for (int i = 1; broadcasts && i <= rank_of(x); i++)
        broadcasts =
            expr_is(extent_of(x, -i), 1) || expr_same(extent_of(x, -i), shape.dim[shape.rank - i]);
    if (broadcasts)
        return op_broadcast(x, shape);
    Expr held = shape_count(&x->type.shape), wanted = shape_count(&shape);
    if (!expr_same(held, wanted) && (!expr_proves_le(wanted, held) || !one_in(draft, 4)))
        return NULL;
    Node *flat = op_reshape(x, SHAPE(held));
    return op_reshape(op_slice(flat, 0, expr_sub(held, wanted), wanted, 1), shape);
}

Node *draw_operand(GraphDraft *draft, DType dtype, Shape shape) {
    for (int tries = draft->made.count ? draw(draft, 5) : 0; tries > 0; tries--) {
        Node *x = refit(draft, draft->made.items[draw(draft, draft->made.count)], shape);
        if (x)
            return converted(draft, x, dtype);
    }
    return draw_leaf(draft, dtype, shape);
}

Node *draw_parameter(GraphDraft *draft, DType dtype, Shape shape) {
    if (shape_is_fixed(&shape) && !one_in(draft, 3))
        return add_weight(draft, dtype, &shape, WEIGHT_PARAMETER);
    return draw_operand(draft, dtype, shape);
}

Node *draw_buffer(GraphDraft *draft, DType dtype, Shape shape) {
    return add_weight(draft, dtype, &shape, WEIGHT_BUFFER);
}

bool is_rough(const Node *x) {
    return rough_nodes(x->graph->arena, x->graph)[x->id];
}

Node *exact(GraphDraft *draft, Node *x) {
    return is_rough(x) ? add_input(draft, dtype_of(x), x->type.shape) : x;
}

Node *converted(GraphDraft *draft, Node *x, DType dtype) {
    if (!is_float(dtype))
        return op_cast(exact(draft, x), dtype);
    bool may_be_huge = dtype_of(x) == I16 || dtype_of(x) == I32 || dtype_of(x) == I64;
    return may_be_huge ? op_clamp(op_cast(x, dtype), -40, 40) : op_cast(x, dtype);
}

Node *finite_only(Node *x) {
    if (!is_float(dtype_of(x)) || (x->op == OP_weight && !is_rough(x)))
        return x;
    return op_clamp(op_where(op_binary(OP_eq, x, x), x, op_like(x, 0)), -4, 4);
}

GraphDraft draft_start(Arena *arena, uint64_t seed, int scale, int largest) {
    GraphDraft draft = {graph_create(arena), seed, .scale = scale, .largest = largest};
    draft.branching = 1 + draw(&draft, 9);
    draft.empty_odds = one_in(&draft, 10) ? 6 : 200;
    draft.dtype = one_in(&draft, 4)   ? (DType)draw(&draft, DTYPE_COUNT)
                  : one_in(&draft, 4) ? I32
                                      : F32;
    draft.is_live = one_in(&draft, 2);
    draft.has_specials = one_in(&draft, 5);
    for (int i = 0, count = one_in(&draft, 2) ? 0 : 1 + one_in(&draft, 3); i < count; i++) {
        int64_t low = draw(&draft, 3);
        int64_t hint = max_int(low, draw_size(&draft, one_in(&draft, 3) ? 20 * scale : 5));
        hint = i && one_in(&draft, 2) ? expr_hint(draft.symbols.items[0]) : hint;
        low = min_int(low, hint);
        int64_t high = one_in(&draft, 2) ? INT64_MAX : hint + draw_size(&draft, 70) - 1;
        Expr symbol = graph_add_symbol(draft.graph, low, high, hint);
        graph_add_input(draft.graph, i ? "s1" : "s0", (Type){BOOL, 0, SHAPE(symbol)});
        PUSH(arena, draft.symbols, symbol);
    }
    return draft;
}

static void add_output(GraphDraft *draft, Node *node) {
    Graph *graph = draft->graph;
    graph_add_output(graph, string_format(graph->arena, "y%d", graph->outputs.count), node);
}

static bool has_update(const Graph *graph, const Node *state) {
    FOR_EACH (update, graph->updates)
        if (update->target == state)
            return true;
    return false;
}

Graph *draft_finish(GraphDraft *draft) {
    Graph *graph = draft->graph;
    for (int i = 0; i < draft->states.count; i++) {
        Node *state = draft->states.items[i];
        if (has_update(graph, state))
            continue;
        Node *value = draw_operand(draft, dtype_of(state), state->type.shape);
        if (dtype_of(state) != BOOL && one_in(draft, 3))
            value = op_sub(state, value);
        if (rank_of(state) && one_in(draft, 6))
            value = op_flip(state, draw(draft, rank_of(state)));
        graph_add_update(graph, state, value);
    }
    for (int i = draft->made.count - 1; i >= 0; i--) {
        Node *node = draft->made.items[i];
        bool unused = !graph_count_uses(graph->arena, graph, NULL)[node->id];
        if (unused || !graph->outputs.count || one_in(draft, 8))
            add_output(draft, node);
    }
    if (one_in(draft, 10))
        add_output(draft, graph->outputs.items[draw(draft, graph->outputs.count)].node);
    if (graph->inputs.count && one_in(draft, 10))
        add_output(draft, graph->inputs.items[draw(draft, graph->inputs.count)].node);
    if (draft->states.count && one_in(draft, 4))
        add_output(draft, draft->states.items[draw(draft, draft->states.count)]);
    return graph;
}

Node *draw_codes(GraphDraft *draft, DType dtype, Shape shape) {
    Node *node = add_weight(draft, dtype, &shape, WEIGHT_PARAMETER);
    uint8_t *bytes = node->at->weight->storage->source;
    for (int64_t i = 0; i < node->at->weight->storage->bytes; i++)
        bytes[i] = (uint8_t)(one_in(draft, 4) ? 127 + draw(draft, 2) : draw(draft, 256));
    return node;
}
