/* Constructors of views, padding, concatenation and indexing. */
#include "graph/build.h"

static void require_axis_below(const Node *x, int axis, int end) {
    if (axis < 0 || axis >= end)
        reject("%s has no axis %d", type_describe(x->graph->arena, &x->type), axis);
}

Shape shape_broadcast(Graph *graph, const Shape *a, const Shape *b) {
    if (a->rank < b->rank)
        return shape_broadcast(graph, b, a);
    Shape shape = *a;
    for (int i = 0; i < b->rank; i++) {
        Expr *extent = &shape.dim[a->rank - b->rank + i], other = b->dim[i];
        if (expr_is(*extent, 1)) {
            *extent = other;
        } else if (expr_is(other, 1)) {
            continue;
        } else if (graph_assume_eq(graph, *extent, other)) {
            *extent = expr_is_fixed(other) ? other : *extent;
        } else if (graph_assume_eq(graph, *extent, fixed(1))) {
            *extent = other;
        } else if (!graph_assume_eq(graph, other, fixed(1))) {
            reject("the shapes %s and %s do not broadcast", shape_describe(graph->arena, a),
                   shape_describe(graph->arena, b));
        }
    }
    return shape;
}

Node *op_broadcast(Node *x, Shape shape) {
    if (shape_same(&x->type.shape, &shape))
        return x;
    Shape from = x->type.shape;
    while (from.rank < shape.rank)
        from = shape_with(&from, 0, fixed(1));
    for (int i = 0; i < from.rank && i < shape.rank; i++)
        if (expr_hint(shape.dim[i]) != 1 && !expr_has_count(from.dim[i]) &&
            graph_assume_eq(x->graph, from.dim[i], fixed(1)))
            from.dim[i] = fixed(1);
    x = graph_note_axes(x, op_reshape(x, from), 0, AXIS(from.rank - rank_of(x)) - 1);
    if (shape_same(&from, &shape))
        return x;
    Node *node = op_make(OP_broadcast, (Attributes){.shape = shape}, x);
    return x->op == OP_broadcast ? op_broadcast(x->inputs[0], shape) : node;
}

Node *op_reshape(Node *x, Shape shape) {
    if (x->op == OP_reshape)
        x = x->inputs[0];
    if (shape_same(&x->type.shape, &shape))
        return x;
    return op_make(OP_reshape, (Attributes){.shape = shape}, x);
}

Node *op_squeeze(Node *x, int axis) {
    require_axis_below(x, axis, rank_of(x));
    return op_drop_axes(x, AXIS(axis));
}

Node *op_drop_axes(Node *x, Axes axes) {
    Shape shape = {0};
    for (int i = 0; i < rank_of(x); i++)
        if (!(axes & AXIS(i)))
            shape_push(&shape, extent_of(x, i));
    return graph_note_axes(x, op_reshape(x, shape), axes, 0);
}

Node *op_unsqueeze(Node *x, int axis) {
    require_axis_below(x, axis, rank_of(x) + 1);
    return graph_note_axes(x, op_reshape(x, shape_with(&x->type.shape, axis, fixed(1))), 0,
                           AXIS(axis));
}

Node *op_along(Node *vector, int axis, int rank) {
    Shape shape = {0};
    for (int i = 0; i < rank; i++)
        shape_push(&shape, i == axis ? shape_count(&vector->type.shape) : fixed(1));
    return op_reshape(vector, shape);
}

Node *op_permute(Node *x, const int *order) {
    Attributes attributes = {.order = {0}};
    bool changes = false;
    for (int i = 0; i < rank_of(x); i++) {
        require_axis_below(x, order[i], rank_of(x));
        attributes.order[i] = x->op == OP_permute ? x->at->order[order[i]] : order[i];
        changes |= attributes.order[i] != i;
    }
    if (x->op == OP_permute)
        x = x->inputs[0];
    return changes ? op_make(OP_permute, attributes, x) : x;
}

Node *op_transpose(Node *x, int first, int second) {
    require_axis_below(x, first, rank_of(x));
    require_axis_below(x, second, rank_of(x));
    int order[MAX_RANK] = {0};
    for (int i = 0; i < rank_of(x); i++)
        order[i] = i == first ? second : i == second ? first : i;
    return op_permute(x, order);
}

Node *op_move_axis(Node *x, int from, int to) {
    require_axis_below(x, from, rank_of(x));
    require_axis_below(x, to, rank_of(x));
    int order[MAX_RANK] = {0};
    for (int i = 0, next = 0; i < rank_of(x); i++) {
        next += next == from;
        order[i] = i == to ? from : next++;
    }
    return op_permute(x, order);
}

/* If the slice of a concatenation is exactly one of its pieces, that piece. */
static Node *whole_piece(const Node *x, int axis, Expr start, Expr count) {
    Expr at = fixed(0);
    for (int i = 0; x->op == OP_concat && x->at->axis == axis && i < x->input_count; i++) {
        if (expr_same(at, start) && expr_same(extent_of(x->inputs[i], axis), count))
            return x->inputs[i];
        at = expr_add(at, extent_of(x->inputs[i], axis));
    }
    return NULL;
}

Node *op_slice(Node *x, int axis, Expr start, Expr count, int64_t step) {
    require_axis_below(x, axis, rank_of(x));
    if (expr_is(count, 1) && step)
        step = 1;
    if (step == 1 && expr_is(start, 0) && expr_same(count, extent_of(x, axis)))
        return graph_note_axes(x, x, AXIS(axis), AXIS(axis));
    Node *piece = step == 1 ? whole_piece(x, axis, start, count) : NULL;
    if (piece)
        return graph_note_axes(x, piece, AXIS(axis), AXIS(axis));
    Node *slice = op_make(OP_slice, ((Attributes){.slice = {axis, step, start, count}}), x);
    bool looks_last = expr_is(count, 1) && expr_same(expr_plus(start, 1), extent_of(x, axis));
    return looks_last ? graph_note_axes(x, slice, AXIS(axis), AXIS(axis)) : slice;
}

Node *op_last(Node *x, int axis) {
    require_axis_below(x, axis, rank_of(x));
    Expr start = expr_plus(extent_of(x, axis), -1);
    if (expr_is(start, 0) || whole_piece(x, axis, start, fixed(1)))
        return op_slice(x, axis, start, fixed(1), 1);
    return op_make(OP_slice, ((Attributes){.slice = {axis, 1, start, fixed(1)}}), x);
}

Node *op_select(Node *x, int axis, Expr index) {
    return op_squeeze(op_slice(x, axis, index, fixed(1), 1), axis);
}

Node *op_flip(Node *x, int axis) {
    require_axis_below(x, axis, rank_of(x));
    return op_slice(x, axis, expr_plus(extent_of(x, axis), -1), extent_of(x, axis), -1);
}

Node *op_unfold(Node *x, int axis, Expr size, int64_t stride, int64_t dilation) {
    return op_make(OP_unfold, ((Attributes){.unfold = {axis, stride, dilation, size}}), x);
}

Node *op_pad(Node *x, const Expr *before, const Expr *after, Scalar value) {
    Attributes attributes = {.pad = {.value = scalar_convert(value, dtype_of(x), dtype_of(x))}};
    Shape padded = x->type.shape;
    bool pads = false;
    for (int i = 0; i < rank_of(x); i++) {
        attributes.pad.before[i] = expr_max(before[i], fixed(0));
        attributes.pad.after[i] = expr_max(after[i], fixed(0));
        pads |= !expr_is(attributes.pad.before[i], 0) || !expr_is(attributes.pad.after[i], 0);
        padded.dim[i] = expr_add(padded.dim[i], expr_add(before[i], after[i]));
    }
    /* Padding comes first, since a crop on one side may reach into the other's padding. */
    x = pads ? op_make(OP_pad, attributes, x) : x;
    for (int i = 0; i < padded.rank; i++)
        if (!expr_same(attributes.pad.before[i], before[i]) ||
            !expr_same(attributes.pad.after[i], after[i]))
            x = op_slice(x, i, expr_sub(attributes.pad.before[i], before[i]), padded.dim[i], 1);
    return x;
}

Node *op_pad_axis(Node *x, int axis, Expr before, Expr after) {
    Expr befores[MAX_RANK] = {0}, afters[MAX_RANK] = {0};
    befores[axis] = before;
    afters[axis] = after;
    return op_pad(x, befores, afters, (Scalar){0});
}

Node *op_undo_slice(const Node *slice, Node *x) {
    int axis = (int)slice->at->slice.axis;
    int64_t step = slice->at->slice.step;
    Expr start = slice->at->slice.start, count = extent_of(x, axis);
    if (step < 0) {
        start = expr_add(start, expr_times(expr_plus(count, -1), step));
        step = -step;
        x = op_flip(x, axis);
    }
    Shape spaced = x->type.shape;
    spaced.dim[axis] = expr_times(count, step);
    if (step > 1)
        x = op_reshape(op_pad_axis(op_unsqueeze(x, axis + 1), axis + 1, fixed(0), fixed(step - 1)),
                       spaced);
    return op_pad_axis(
        x, axis, start,
        expr_sub(extent_of(slice->inputs[0], axis), expr_add(start, spaced.dim[axis])));
}

Node *op_concat(int count, Node *const *pieces, int axis) {
    if (count < 1)
        reject("there is nothing to concatenate");
    Attributes attributes = {.axis = axis};
    Node *all = op_make_from(OP_concat, &attributes, count, pieces);
    Node **kept = NEW_ARRAY(all->graph->arena, Node *, count);
    int kept_count = 0;
    for (int i = 0; i < count; i++)
        if (!expr_is(extent_of(pieces[i], axis), 0))
            kept[kept_count++] = pieces[i];
    if (kept_count < 2)
        return kept_count ? kept[0] : pieces[0];
    return op_make_from(OP_concat, &attributes, kept_count, kept);
}

/* Puts the indices, broadcast together, in `operands`, and returns their shape. */
static Shape broadcast_indices(const Node *x, int count, Node *const *indices, Node **operands) {
    if (count < 1 || count > rank_of(x))
        reject("%s cannot take %d indices", type_describe(x->graph->arena, &x->type), count);
    Shape shape = {0};
    for (int i = 0; i < count; i++)
        shape = shape_broadcast(x->graph, &shape, &indices[i]->type.shape);
    for (int i = 0; i < count; i++)
        operands[i] = op_broadcast(indices[i], shape);
    return shape;
}

Node *op_gather(Node *x, int count, Node *const *indices, bool wraps) {
    Node *operands[MAX_RANK + 1] = {x};
    broadcast_indices(x, count, indices, operands + 1);
    return op_make_from(OP_gather, &(Attributes){.indexing = {wraps, 0}}, count + 1, operands);
}

Node *op_scatter(Node *x, Node *updates, int count, Node *const *indices, bool wraps,
                 Combine combine) {
    Node *operands[MAX_RANK + 2] = {x};
    Shape shape = broadcast_indices(x, count, indices, operands + 2);
    operands[1] =
        op_broadcast(updates, shape_join(shape, shape_part(&x->type.shape, count, rank_of(x))));
    return op_make_from(OP_scatter, &(Attributes){.indexing = {wraps, combine}}, count + 2,
                        operands);
}

Node *op_take(Node *x, int axis, Node *index, bool wraps) {
    Node *taken = op_gather(op_move_axis(x, axis, 0), 1, &index, wraps);
    int order[MAX_RANK] = {0}, picked = rank_of(index);
    for (int i = 0; i < rank_of(taken); i++)
        order[i] = i < axis ? picked + i : i < axis + picked ? i - axis : i;
    return op_permute(taken, order);
}
