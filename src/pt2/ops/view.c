/* Views, their copying twins, and the writes through them that decomposition spells out. */
#include "pt2/assertions.h"
#include "pt2/counts.h"
#include "pt2/importer.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include "base/integer.h"

/* Puts what is left of `count` for a size of -1. */
static Shape inferred(Call *call, Shape shape, Expr count) {
    for (int i = 0; i < shape.rank; i++) {
        if (expr_hint(shape.dim[i]) != -1 || expr_has_count(shape.dim[i]))
            continue;
        pin_size(call, shape.dim[i]);
        shape.dim[i] = fixed(1);
        shape.dim[i] = expr_div(count, shape_count(&shape));
    }
    return shape;
}

static Node *reshape(Call *call) {
    Node *x = arg_self(call);
    if (arg_is_given(call, "dtype") && arg_dtype(call, "dtype", F32) != dtype_of(x))
        unsupported("reading a tensor's bits as another dtype is not supported");
    if (arg_is_given(call, "dtype"))
        return x;
    Graph *graph = call->graph;
    Shape given = arg_shape(call, "size|shape");
    Node *view = op_reshape(x, inferred(call, given, shape_count(&x->type.shape)));
    for (int axis = 0; axis < given.rank; axis++)
        if (expr_is(given.dim[axis], -1))
            PUSH(graph->arena, graph->axis_notes,
                 (AxisNote){view, view, .inferred = AXIS(axis), .layer = graph->layer});
    return view;
}

static Node *reshape_as(Call *call) {
    return op_reshape(arg_self(call), arg_tensor(call, "other")->type.shape);
}

static Node *flatten(Call *call) {
    Node *x = with_an_axis(arg_self(call));
    int first = arg_axis(call, "start_dim", 0, rank_of(x));
    return join_axes(x, first, arg_axis(call, "end_dim", -1, rank_of(x)) + 1);
}

static Node *unflatten(Call *call) {
    Node *x = with_an_axis(arg_self(call));
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    Shape parts = inferred(call, arg_shape(call, "sizes"), extent_of(x, axis));
    Shape front = shape_join(shape_part(&x->type.shape, 0, axis), parts);
    return op_reshape(x, shape_join(front, shape_part(&x->type.shape, axis + 1, rank_of(x))));
}

/* A graph has one rank for each tensor, so a dynamic size that stays may not come to be 1. */
static Node *squeeze(Call *call) {
    Node *x = arg_self(call);
    const Value *dim = arg(call, "dim");
    Axes axes = dim->kind == VALUE_LIST && !dim->count ? 0 : arg_axes(call, "dim", rank_of(x));
    for (int i = 0; i < rank_of(x); i++) {
        Expr excess = expr_plus(extent_of(x, i), -1);
        if (!(axes & AXIS(i)) ||
            (!expr_has_count(excess) && graph_assume_eq(call->graph, excess, fixed(0))))
            continue;
        axes &= ~AXIS(i);
        call_assume_le(call, fixed(1), expr_max(excess, expr_times(excess, -1)),
                       "the model's squeeze() would also drop a dynamic dimension of size 1; name "
                       "the dimensions that it is meant to drop");
    }
    return op_drop_axes(x, axes);
}

static Node *unsqueeze(Call *call) {
    Node *x = arg_self(call);
    return op_unsqueeze(x, arg_axis(call, "dim", 0, rank_of(x) + 1));
}

static Node *permute(Call *call) {
    Node *x = arg_self(call);
    int64_t dims[MAX_RANK];
    int order[MAX_RANK] = {0};
    arg_ints(call, "dims", rank_of(x), 0, dims);
    for (int i = 0; i < rank_of(x); i++)
        order[i] = wrap_axis(dims[i], rank_of(x));
    return op_permute(x, order);
}

static Node *transpose(Call *call) {
    Node *x = arg_self(call);
    int rank = rank_of(x), first = arg_axis(call, "dim0|axis0", rank < 2 ? 0 : -2, rank);
    int second = arg_axis(call, "dim1|axis1", -1, rank);
    return first == second ? x : op_transpose(x, first, second);
}

static Node *reverse_axes(Call *call) {
    Node *x = arg_self(call);
    int order[MAX_RANK] = {0};
    for (int i = 0; i < rank_of(x); i++)
        order[i] = rank_of(x) - 1 - i;
    return op_permute(x, order);
}

static Node *expand(Call *call) {
    Node *x = arg_self(call);
    Shape shape = arg_shape(call, "size");
    arg_ignore(call, "implicit");
    for (int i = 1; i <= shape.rank && i <= rank_of(x); i++)
        if (expr_is(shape.dim[shape.rank - i], -1))
            shape.dim[shape.rank - i] = extent_of(x, -i);
    return op_broadcast(x, shape);
}

static Node *expand_as(Call *call) {
    return op_broadcast(arg_self(call), arg_tensor(call, "other")->type.shape);
}

static bool names_last(const Node *x, int axis, Expr index) {
    return expr_is(index, -1) && axis < rank_of(x) && expr_low(extent_of(x, axis)) > 0;
}

static Handler slice;

static Node *end_of_slice(Call *call, const char *name, Node *extent, Node *otherwise) {
    if (!arg_is_given(call, name))
        return otherwise;
    Node *end = arg_as(call, name, I64), *zero = op_like(end, 0);
    return lesser_of(greater_of(op_where(is_less(end, zero), op_add(end, extent), end), zero),
                     extent);
}

/* A slice with an end that only the run can tell. Where the file knows its length, so do we. */
static Node *slice_by_numbers(Call *call, Node *x, int axis) {
    int64_t step = arg_int(call, "step", 1);
    if (step < 1 || axis >= rank_of(x))
        reject("a slice needs a dimension and a positive step");
    Expr all = extent_of(x, axis), length;
    Call model = *call; /* A view may be replayed in another graph than that of its numbers. */
    model.graph = arg(call, arg(call, "start")->node ? "start" : "end")->node->graph;
    Node *extent = size_as(model.graph, all, I64), *zero = op_like(extent, 0);
    Node *start = end_of_slice(&model, "start", extent, zero);
    Node *span = greater_of(op_sub(end_of_slice(&model, "end", extent, extent), start), zero);
    Node *count = op_div(plus(span, (double)step - 1), op_like(span, (double)step));
    bool is_own = call->row->handler == slice && call_records_rank(call, 0) == rank_of(x);
    if (is_own &&
        sizes_read(call->importer, json_item(json_field(call->first_meta, "sizes"), axis),
                   &length) &&
        !expr_has_count(length)) {
        call_forbid(&model, op_binary(OP_ne, count, size_as(model.graph, length, I64)),
                    "a slice is not as long as the export took it to be");
        start = value_as(call, &(Value){.kind = VALUE_NUMBER, .node = start}, I64);
        return op_take(x, axis, op_add(times(op_iota(call->graph, length), (double)step), start),
                       false);
    }
    Expr bound = expr_ceil_div(all, fixed(step));
    length = is_own ? call_result_count(call, count, &bound) : call_count(call, count, bound);
    return op_slice(x, axis, arg_is_given(call, "start") ? call_count(call, start, all) : fixed(0),
                    length, step);
}

static Node *slice(Call *call) {
    Node *x = arg_self(call);
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    if (arg(call, "start")->node || arg(call, "end")->node)
        return slice_by_numbers(call, x, axis);
    Expr start = arg_size(call, "start", fixed(0)), end = arg_size(call, "end", fixed(INT64_MAX));
    int64_t step = arg_int(call, "step", 1);
    if (step == 1 && expr_is(end, INT64_MAX) && names_last(x, axis, start))
        return op_last(x, axis);
    return python_slice(x, axis, start, end, step);
}

/* An index that only the run can tell makes these two a gather. */
static Node *narrow(Call *call) {
    Node *x = with_an_axis(arg_self(call));
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    Expr length = arg_size(call, "length", fixed(0));
    if (arg(call, "start")->node) {
        Node *start = op_reshape(arg_as(call, "start", I64), (Shape){0});
        return op_take(x, axis, op_add(op_iota(call->graph, length), start), true);
    }
    Expr start = wrap_index(call->graph, arg_size(call, "start", fixed(0)), extent_of(x, axis));
    return op_slice(x, axis, start, length, 1);
}

static Node *select_one(Call *call) {
    Node *x = with_an_axis(arg_self(call));
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    if (arg(call, "index")->node)
        return op_take(x, axis, arg_as(call, "index", I64), true);
    Expr index = arg_size(call, "index", fixed(0));
    if (names_last(x, axis, index))
        return op_squeeze(op_last(x, axis), axis);
    return op_select(x, axis, wrap_index(call->graph, index, extent_of(x, axis)));
}

static Node *unfold(Call *call) {
    Node *x = arg_self(call);
    int axis = arg_axis(call, "dimension", 0, rank_of(x));
    Expr size = arg_size(call, "size", fixed(1));
    Node *windows = op_unfold(with_an_axis(x), axis, size, arg_int(call, "step", 1), 1);
    return rank_of(x) ? windows : op_reshape(windows, SHAPE(size));
}

/* x's elements in the order of their addresses, which must leave no gaps. */
static Node *in_memory_order(Node *x, const Geometry *geometry) {
    int order[MAX_RANK] = {0};
    for (int i = 0; i < rank_of(x); i++) {
        int64_t recorded = geometry->sizes[i];
        if (recorded != UNKNOWN_SIZE && recorded != expr_hint(extent_of(x, i)))
            unsupported("its strides are those of another size"); /* as after a new last layer */
        int at = i;
        for (; at && geometry->strides[order[at - 1]] < geometry->strides[i]; at--)
            order[at] = order[at - 1];
        order[at] = i;
    }
    int64_t stride = 1;
    for (int i = rank_of(x) - 1; i >= 0; i--) {
        int64_t size = geometry->sizes[order[i]];
        if (size > 1 && geometry->strides[order[i]] != stride)
            unsupported("its input has gaps or overlaps in memory");
        stride = checked_mul(stride, size);
    }
    return join_axes(op_permute(x, order), 0, rank_of(x));
}

static Node *as_strided(Call *call) {
    Graph *graph = call->graph;
    Node *x = arg_self(call);
    if (expr_has_count(shape_count(&x->type.shape)))
        unsupported("its input has a size that depends on data");
    Geometry geometry = meta_geometry(arg_at(call, 0)->json);
    Shape shape = arg_shape(call, "size"), strides = arg_shape(call, "stride");
    Expr first = arg_size(call, "storage_offset", fixed(geometry.offset));
    Expr last = first = expr_sub(first, fixed(geometry.offset));
    bool changes = !expr_is(first, 0) || !shape_same(&shape, &x->type.shape);
    Node *index = op_broadcast(op_extent(graph, first), shape);
    for (int i = 0; i < shape.rank; i++) {
        changes |= !expr_is(shape.dim[i], 1) && !expr_is(strides.dim[i], geometry.strides[i]);
        index =
            op_add(index, op_mul(op_position(graph, shape, i), op_extent(graph, strides.dim[i])));
        last = expr_add(last, expr_mul(expr_plus(shape.dim[i], -1), strides.dim[i]));
    }
    if (!changes)
        return x;
    Node *flat = in_memory_order(x, &geometry);
    if (!expr_is(shape_count(&shape), 0) &&
        (!graph_assume_le(graph, fixed(0), first) ||
         !graph_assume_le(graph, expr_plus(last, 1), extent_of(flat, 0))))
        unsupported("it reaches memory outside its input");
    return op_gather(flat, 1, &index, false);
}

static Node *slice_scatter(Call *call) {
    return call_replace_view(call, slice, arg_tensor(call, "src"));
}

static Node *select_scatter(Call *call) {
    return call_replace_view(call, select_one, arg_tensor(call, "src"));
}

static Node *as_strided_scatter(Call *call) {
    return call_replace_view(call, as_strided, arg_tensor(call, "src"));
}

const Operator view_operators[] = {
    {"view _unsafe_view", reshape, 0, VIEW},
    {"reshape", reshape, 0, VIEW_IF_POSSIBLE},
    {"view_copy", reshape, 0, 0},
    {"view_as reshape_as", reshape_as, 0, VIEW_IF_POSSIBLE},
    {"flatten ravel", flatten, 0, VIEW_IF_POSSIBLE},
    {"unflatten", unflatten, 0, VIEW},
    {"squeeze", squeeze, 0, VIEW},
    {"squeeze_copy", squeeze, 0, 0},
    {"unsqueeze", unsqueeze, 0, VIEW},
    {"unsqueeze_copy", unsqueeze, 0, 0},
    {"permute", permute, 0, VIEW},
    {"permute_copy", permute, 0, 0},
    {"transpose swapaxes swapdims t mT mH adjoint matrix_H", transpose, 0, VIEW},
    {"transpose_copy t_copy", transpose, 0, 0},
    {"numpy_T", reverse_axes, 0, VIEW},
    {"expand broadcast_to", expand, 0, VIEW},
    {"expand_copy", expand, 0, 0},
    {"expand_as", expand_as, 0, VIEW},
    {"slice", slice, 0, VIEW},
    {"slice_copy", slice, 0, 0},
    {"narrow", narrow, 0, VIEW},
    {"narrow_copy", narrow, 0, 0},
    {"select", select_one, 0, VIEW},
    {"select_copy", select_one, 0, 0},
    {"unfold", unfold, 0, VIEW},
    {"unfold_copy", unfold, 0, 0},
    {"as_strided", as_strided, 0, VIEW},
    {"as_strided_copy", as_strided, 0, 0},
    {"slice_scatter", slice_scatter, 0, 0},
    {"select_scatter", select_scatter, 0, 0},
    {"as_strided_scatter", as_strided_scatter, 0, 0},
    {0},
};
