/* Views, padding, concatenation and indexing. Nothing here counts on a tensor's strides. */
#include "pt2/export/spell.h"

/* Whether `to` is `from` with its axes from `first` to `last` joined. */
static bool joins(const Shape *from, const Shape *to, int first, int last) {
    Shape inner = shape_part(from, first, last + 1), joined = shape_part(from, 0, first);
    shape_push(&joined, shape_count(&inner));
    joined = shape_join(joined, shape_part(from, last + 1, from->rank));
    return shape_same(&joined, to);
}

Item *spell_reshape(Listing *listing, Node *node) {
    Node *x = node->inputs[0];
    Shape shape = node->type.shape;
    int fewer = rank_of(x) - shape.rank, dynamic = 0, last_dynamic = 0;
    for (int first = shape.rank - 1; fewer > 0 && first >= 0; first--)
        if (joins(&x->type.shape, &shape, first, first + fewer))
            return CALL(node->type, "aten.flatten.using_ints", NODE("self", x),
                        INT("start_dim", first), INT("end_dim", first + fewer));
    for (int axis = 0; axis < shape.rank; axis++) {
        dynamic += !expr_is_fixed(shape.dim[axis]);
        last_dynamic = expr_is_fixed(shape.dim[axis]) ? last_dynamic : axis;
    }
    if (dynamic == 1 && expr_hint(shape_count(&shape)) > 0 &&
        expr_same(shape_count(&shape), shape_count(&x->type.shape)))
        shape.dim[last_dynamic] = fixed(-1); /* spares the calls that would compute it */
    return CALL(node->type, "aten.reshape.default", NODE("self", x),
                SIZES("shape", shape.rank, shape.dim));
}

/* A reader clamps a slice's ends, and would not see that its length is the count. */
static Item *narrowed(Listing *listing, const Node *slice, Item *x, Expr start) {
    return CALL(slice->type, "aten.narrow.default", TENSOR("self", x),
                INT("dim", slice->at->slice.axis), SIZE("start", start),
                SIZE("length", slice->at->slice.count));
}

Item *spell_slice(Listing *listing, Node *node) {
    Item *part = spell_lstm_part(listing, node);
    if (part)
        return part;
    Node *x = node->inputs[0];
    int axis = (int)node->at->slice.axis;
    int64_t step = node->at->slice.step;
    Expr start = node->at->slice.start, count = node->at->slice.count, all = extent_of(x, axis);
    if (step == -1 && expr_same(count, all))
        return CALL(node->type, "aten.flip.default", NODE("self", x),
                    INTS("dims", 1, &node->at->slice.axis));
    if (expr_is(count, 0))
        return spell_filled(listing, node, (Scalar){0});
    if (step < 0)
        return spelled(listing, op_slice(op_flip(x, axis), axis,
                                         expr_sub(expr_plus(all, -1), start), count, -step));
    if (step == 0)
        return spelled(listing,
                       op_broadcast(op_slice(x, axis, start, fixed(1), 1), node->type.shape));
    Expr end = expr_add(start, expr_times(count, step));
    bool is_counted = expr_has_count(start) || expr_has_count(count) || expr_has_count(all);
    if (step == 1 && is_counted)
        return narrowed(listing, node, spelled(listing, x), start);
    if (expr_is(count, 1) && expr_is_fixed(all) &&
        expr_same(end, all)) /* the last, if resized too */
        start = fixed(-1);
    Item *slice = CALL(
        node->type, "aten.slice.Tensor", NODE("self", x), INT("dim", axis), SIZE("start", start),
        SIZE("end", expr_same(end, all) ? fixed(INT64_MAX) : end), INT("step", step));
    return is_counted ? narrowed(listing, node, slice, fixed(0)) : slice;
}

Item *spell_unfold(Listing *listing, Node *node) {
    Node *x = node->inputs[0];
    int axis = (int)node->at->unfold.axis;
    int64_t stride = node->at->unfold.stride, dilation = node->at->unfold.dilation;
    Expr size = node->at->unfold.size;
    if (dilation == 1)
        return CALL(node->type, "aten.unfold.default", NODE("self", x), INT("dimension", axis),
                    SIZE("size", size), INT("step", stride));
    Expr span = expr_plus(expr_times(expr_plus(size, -1), dilation), 1);
    Node *windows = op_unfold(x, axis, span, stride, 1);
    return spelled(listing, op_slice(windows, rank_of(x), fixed(0), size, dilation));
}

Item *spell_pad(Listing *listing, Node *node) {
    Expr amounts[2 * MAX_RANK];
    int count = 0, needed = 0;
    for (int axis = rank_of(node) - 1; axis >= 0; axis--) {
        amounts[count++] = node->at->pad.before[axis];
        amounts[count++] = node->at->pad.after[axis];
        if (!expr_is(amounts[count - 2], 0) || !expr_is(amounts[count - 1], 0))
            needed = count;
    }
    Json *value = scalar_record(listing->arena, dtype_of(node), node->at->pad.value);
    return CALL(node->type, "aten.constant_pad_nd.default", NODE("self", node->inputs[0]),
                SIZES("pad", needed, amounts), LITERAL("value", value));
}

Item *spell_concat(Listing *listing, Node *node) {
    Item **pieces = NEW_ARRAY(listing->arena, Item *, node->input_count);
    for (int i = 0; i < node->input_count; i++)
        pieces[i] = spelled(listing, node->inputs[i]);
    return CALL(node->type, "aten.cat.default", TENSORS("tensors", node->input_count, pieces),
                INT("dim", node->at->axis));
}

/* Whether each element of the index is its own place along the axis. */
static bool is_position(Node *index, int axis) {
    return index == op_position(index->graph, index->type.shape, axis);
}

/* The one axis of x that these indices choose along, as torch.gather's index does; or else -1. */
static int chosen_axis(const Node *x, int count, Node *const *indices) {
    int chosen = 0, choices = 0;
    if (count != rank_of(x) || count != rank_of(indices[0]))
        return -1;
    for (int axis = 0; axis < count; axis++) {
        if (!is_position(indices[axis], axis)) {
            chosen = axis;
            choices++;
        }
    }
    return choices <= 1 ? chosen : -1;
}

/* PyTorch's subscripts count a negative index from the end. Where the graph takes one for an error,
 * it becomes one past the end. */
static Item **subscripts(Listing *listing, const Node *node, int first) {
    Item **items = NEW_ARRAY(listing->arena, Item *, node->input_count - first);
    for (int i = first; i < node->input_count; i++) {
        Node *index = node->inputs[i];
        if (!node->at->indexing.wraps)
            index = op_where(op_binary(OP_lt, index, op_like(index, 0)),
                             op_extent(node->graph, extent_of(node->inputs[0], i - first)), index);
        items[i - first] = spelled(listing, index);
    }
    return items;
}

static Node *as_vector(Node *x) {
    return op_reshape(x, SHAPE(shape_count(&x->type.shape)));
}

Item *spell_gather(Listing *listing, Node *node) {
    Node *x = node->inputs[0], *index = node->inputs[1];
    int count = node->input_count - 1;
    bool wraps = node->at->indexing.wraps;
    if (!wraps && count == 1 && rank_of(x) == 2 && is_float(dtype_of(x)))
        return CALL(node->type, "aten.embedding.default", NODE("weight", x),
                    NODE("indices", index));
    if (!wraps && count == 1 && rank_of(index) == 1)
        return CALL(node->type, "aten.index_select.default", NODE("self", x), INT("dim", 0),
                    NODE("index", index));
    if (!wraps && count == 1) {
        Node *rows = op_gather(x, 1, (Node *[]){as_vector(index)}, false);
        Item *flat = spelled(listing, rows);
        return CALL(node->type, "aten.reshape.default", TENSOR("self", flat),
                    SIZES("shape", rank_of(node), node->type.shape.dim));
    }
    int axis = wraps ? -1 : chosen_axis(x, count, node->inputs + 1);
    if (axis >= 0)
        return CALL(node->type, "aten.gather.default", NODE("self", x), INT("dim", axis),
                    NODE("index", node->inputs[1 + axis]));
    return CALL(node->type, "aten.index.Tensor", NODE("self", x),
                TENSORS("indices", count, subscripts(listing, node, 1)));
}

static Item *scatter_along(Listing *listing, const Node *node, int axis, Node *index) {
    static const char *const reductions[] = {[COMBINE_ADD] = "sum",
                                             [COMBINE_MUL] = "prod",
                                             [COMBINE_MAX] = "amax",
                                             [COMBINE_MIN] = "amin"};
    Given given[] = {NODE("self", node->inputs[0]), INT("dim", axis), NODE("index", index),
                     NODE("src", node->inputs[1]), LITERAL("reduce", NULL)};
    if (node->at->indexing.combine == COMBINE_REPLACE)
        return listing_call(listing, node->type, "aten.scatter.src", COUNT_OF(given) - 1, given);
    given[4] = WORD("reduce", reductions[node->at->indexing.combine]);
    return listing_call(listing, node->type, "aten.scatter_reduce.two", COUNT_OF(given), given);
}

/* The same scatter, with the axes that it indexes joined into one. An index out of range stays so.
 */
static Node *with_one_index(const Node *scatter) {
    Node *x = scatter->inputs[0], *place = op_integer(x->graph, I64, 0);
    Node *is_inside = op_integer(x->graph, BOOL, true);
    int count = scatter->input_count - 2;
    for (int axis = 0; axis < count; axis++) {
        Node *index = scatter->inputs[2 + axis], *extent = op_extent(x->graph, extent_of(x, axis));
        place = op_add(op_mul(place, extent), index);
        is_inside = op_binary(OP_bit_and, is_inside, op_binary(OP_le, op_like(index, 0), index));
        is_inside = op_binary(OP_bit_and, is_inside, op_binary(OP_lt, index, extent));
    }
    place = op_where(is_inside, place, op_like(place, -1));
    Shape indexed = shape_part(&x->type.shape, 0, count);
    Shape rest = shape_part(&x->type.shape, count, rank_of(x));
    Node *rows = op_reshape(x, shape_with(&rest, 0, shape_count(&indexed)));
    Combine combine = (Combine)scatter->at->indexing.combine;
    return op_reshape(op_scatter(rows, scatter->inputs[1], 1, &place, false, combine),
                      x->type.shape);
}

Item *spell_scatter(Listing *listing, Node *node) {
    Node *x = node->inputs[0], *updates = node->inputs[1], *index = node->inputs[2];
    int count = node->input_count - 2;
    bool wraps = node->at->indexing.wraps;
    int64_t combine = node->at->indexing.combine;
    int axis = wraps ? -1 : chosen_axis(x, count, node->inputs + 2);
    if (axis >= 0)
        return scatter_along(listing, node, axis, node->inputs[2 + axis]);
    if (!wraps && count == 1 && rank_of(index) == 1 && combine == COMBINE_REPLACE)
        return CALL(node->type, "aten.index_copy.default", NODE("self", x), INT("dim", 0),
                    NODE("index", index), NODE("source", updates));
    bool adds = combine == (dtype_of(x) == BOOL ? COMBINE_MAX : COMBINE_ADD);
    if (adds || combine == COMBINE_REPLACE)
        return CALL(node->type, "aten.index_put.default", NODE("self", x),
                    TENSORS("indices", count, subscripts(listing, node, 2)),
                    NODE("values", updates), FLAG("accumulate", adds));
    if (wraps)
        return listing_refusal(listing, node->type, "its scatter has no spelling in PyTorch");
    if (count > 1)
        return spelled(listing, with_one_index(node));
    if (rank_of(index) == 1)
        return scatter_along(
            listing, node, 0,
            op_broadcast(op_along(index, 0, rank_of(updates)), updates->type.shape));
    Shape rows = x->type.shape;
    rows.dim[0] = shape_count(&index->type.shape);
    return spelled(listing, op_scatter(x, op_reshape(updates, rows), 1,
                                       (Node *[]){as_vector(index)}, false, (Combine)combine));
}
