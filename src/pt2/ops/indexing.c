/* Reading and writing through tensors of indices. */
#include "pt2/counts.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

static Node *embedding(Call *call) {
    Node *weight = arg_tensor(call, "weight"), *index = arg_as(call, "indices", I64);
    Node *rows = rows_of_table(weight, index, arg_bool(call, "scale_grad_by_freq", false));
    int64_t padding = arg_int(call, "padding_idx", -1);
    arg_ignore(call, "sparse");
    if (padding < 0)
        return rows;
    Node *pads = op_binary(OP_eq, index, op_integer(call->graph, I64, padding));
    return op_where(op_unsqueeze(pads, rank_of(pads)), op_detach(rows), rows);
}

static Node *index_select(Call *call) {
    Node *x = arg_self(call), *index = with_an_axis(arg_as(call, "index", I64));
    Node *taken = op_take(with_an_axis(x), arg_axis(call, "dim", 0, rank_of(x)), index, false);
    return rank_of(x) ? taken : op_squeeze(taken, 0);
}

static Node *gather(Call *call) {
    Node *x = with_an_axis(arg_self(call)), *given = arg_as(call, "index", I64);
    Node *index = with_an_axis(given), *indices[MAX_RANK];
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    arg_ignore(call, "sparse_grad");
    if (expr_is(shape_count(&index->type.shape), 0))
        return filled(call->graph, dtype_of(x), given->type.shape, 0);
    if (rank_of(index) != rank_of(x))
        reject("its input and its index differ in their number of dimensions");
    for (int i = 0; i < rank_of(x); i++)
        indices[i] = i == axis ? index : op_position(call->graph, index->type.shape, i);
    return op_reshape(op_gather(x, rank_of(x), indices, false), given->type.shape);
}

/* x[i, :, j]: the indexed axes go first, and the axes that they give come first too, unless the
 * indexed axes were neighbours, whose place they then take. */
typedef struct {
    int count;
    Node *indices[MAX_RANK];
    int order[MAX_RANK]; /* of x's axes, the indexed ones first */
    Shape shape;         /* of the indices together */
    int place;
} Selection;

/* An index or NULL for each of x's first axes. A mask stands for the places where it is true. */
static int read_indices(Call *call, const Node *x, Node **indices) {
    int count, axis = 0, tensors = 0;
    Node **given = arg_tensors(call, "indices", &count);
    for (int i = 0; i < count; i++)
        tensors += given[i] != NULL;
    for (int i = 0; i < count; i++) {
        Node *index = given[i];
        bool is_mask = index && (dtype_of(index) == BOOL || dtype_of(index) == U8);
        last_axes(axis + (is_mask ? rank_of(index) : 1), rank_of(x));
        if (!is_mask) {
            indices[axis++] = index;
            continue;
        }
        if (!rank_of(index))
            unsupported("a mask without dimensions is not supported as an index");
        call_indices_of(call, truth_of(index), tensors == 1, indices + axis);
        for (int own = 0; own < rank_of(index); own++)
            if (!graph_assume_eq(call->graph, extent_of(index, own), extent_of(x, axis++)))
                reject("a mask has another shape than the dimensions that it indexes");
    }
    return axis;
}

static Selection read_selection(Call *call, const Node *x) {
    Node *indices[MAX_RANK] = {0};
    int given = read_indices(call, x, indices), rest = 0;
    Selection selection = {0};
    for (int i = 0; i < given; i++) {
        if (!indices[i])
            continue;
        selection.shape = shape_broadcast(call->graph, &selection.shape, &indices[i]->type.shape);
        selection.indices[selection.count] = op_cast(indices[i], I64);
        selection.order[selection.count++] = i;
    }
    if (!selection.count)
        reject("it is given no index");
    if (selection.order[selection.count - 1] - selection.order[0] == selection.count - 1)
        selection.place = selection.order[0];
    for (int i = 0; i < rank_of(x); i++)
        if (i >= given || !indices[i])
            selection.order[selection.count + rest++] = i;
    return selection;
}

/* Exchanges the first `front` axes with the `next` that follow them. */
static Node *exchange_axes(Node *x, int front, int next) {
    int order[MAX_RANK] = {0};
    for (int i = 0; i < rank_of(x); i++)
        order[i] = i < next ? front + i : i < front + next ? i - next : i;
    return op_permute(x, order);
}

static Node *selected(Node *x, const Selection *selection) {
    Node *picked =
        op_gather(op_permute(x, selection->order), selection->count, selection->indices, true);
    return exchange_axes(picked, selection->shape.rank, selection->place);
}

static Node *index_by_tensors(Call *call) {
    Selection selection = read_selection(call, arg_self(call));
    return selected(arg_self(call), &selection);
}

static Node *put_selected(Node *x, const Selection *selection, Node *values, Combine combine,
                          bool wraps) {
    Shape shape = selected(x, selection)->type.shape;
    while (rank_of(values) > shape.rank)
        values = op_squeeze(values, 0);
    values = exchange_axes(op_broadcast(values, shape), selection->place, selection->shape.rank);
    Node *written = op_scatter(op_permute(x, selection->order), values, selection->count,
                               selection->indices, wraps, combine);
    int inverse[MAX_RANK] = {0};
    for (int i = 0; i < rank_of(x); i++)
        inverse[selection->order[i]] = i;
    return op_permute(written, inverse);
}

/* x[:, mask] = value, where one value serves every place that is picked; otherwise NULL. */
static Node *put_by_mask(Call *call, Node *x, Node *values, bool accumulates) {
    int count;
    Node **indices = arg_tensors(call, "indices", &count);
    for (int i = 0; i + 1 < count; i++)
        if (indices[i])
            return NULL;
    Node *mask = count ? indices[count - 1] : NULL;
    if (!mask || dtype_of(mask) != BOOL)
        return NULL;
    int rest = rank_of(x) - (count - 1) - rank_of(mask);
    while (rank_of(values) > rest && rank_of(values) && expr_is(extent_of(values, 0), 1))
        values = op_squeeze(values, 0);
    if (rank_of(values) > rest)
        return NULL;
    for (int i = 0; i < rest; i++)
        mask = op_unsqueeze(mask, rank_of(mask));
    if (accumulates)
        values = op_binary(dtype_of(x) == BOOL ? OP_bit_or : OP_add, x, values);
    return op_where(mask, values, x);
}

static Node *index_put(Call *call) {
    Node *x = arg_self(call), *values = arg_as(call, "values", dtype_of(x));
    bool accumulates = arg_bool(call, "accumulate", false);
    Node *masked = put_by_mask(call, x, values, accumulates);
    if (masked)
        return masked;
    Selection selection = read_selection(call, x);
    Combine sum = dtype_of(x) == BOOL ? COMBINE_MAX : COMBINE_ADD;
    return put_selected(x, &selection, values, accumulates ? sum : COMBINE_REPLACE, true);
}

/* Where the mask is false, an index may be anything. The variant adds values in. */
static Node *index_under_mask(Call *call) {
    Node *x = arg_self(call), *mask = arg_tensor(call, "mask");
    Selection selection = read_selection(call, x);
    for (int i = 0; i < selection.count; i++) {
        Expr extent = extent_of(x, selection.order[i]);
        Node *index =
            lesser_of(selection.indices[i], op_extent(call->graph, expr_plus(extent, -1)));
        selection.indices[i] =
            greater_of(index, op_extent(call->graph, expr_times(extent, -call->variant)));
    }
    bool is_empty = expr_is(shape_count(&x->type.shape), 0);
    arg_ignore(call, "values");
    if (call->variant)
        return is_empty ? x
                        : put_selected(x, &selection,
                                       zero_unless(mask, arg_as(call, "values", dtype_of(x))),
                                       dtype_of(x) == BOOL ? COMBINE_MAX : COMBINE_ADD, true);
    Node *fill = arg_as(call, "fill", dtype_of(x)), *picked = selected(x, &selection);
    return is_empty ? op_broadcast(fill, picked->type.shape) : op_where(mask, picked, fill);
}

static Node *index_copy(Call *call) {
    Node *x = with_an_axis(arg_self(call)), *index = with_an_axis(arg_as(call, "index", I64));
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    Node *source = op_move_axis(with_an_axis(arg_tensor(call, "source")), axis, 0);
    Node *written = op_scatter(op_move_axis(x, axis, 0), source, 1, &index, false, COMBINE_REPLACE);
    return op_reshape(op_move_axis(written, 0, axis), arg_self(call)->type.shape);
}

const Operator indexing_operators[] = {
    {"embedding", embedding, 0, 0},
    {"index_select", index_select, 0, 0},
    {"gather", gather, 0, 0},
    {"index _unsafe_index", index_by_tensors, 0, 0},
    {"index_put _unsafe_index_put", index_put, 0, 0},
    {"_unsafe_masked_index", index_under_mask, false, 0},
    {"_unsafe_masked_index_put_accumulate", index_under_mask, true, 0},
    {"index_copy", index_copy, 0, 0},
    {0},
};
