/* NumPy's ways to rearrange, stack and split, and the shuffles of pictures. */
#include "pt2/counts.h"
#include "pt2/importer.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <inttypes.h>

static Node *movedim(Call *call) {
    Node *x = arg_self(call);
    int rank = rank_of(x), order[MAX_RANK] = {0};
    Shape sources = arg_shape(call, "source"), targets = arg_shape(call, "destination");
    Axes moved = 0, taken = 0;
    for (int i = 0; i < sources.rank; i++) {
        int source = wrap_axis(pin_size(call, sources.dim[i]), rank);
        int target = wrap_axis(pin_size(call, targets.dim[i]), rank);
        order[target] = source;
        moved |= AXIS(source);
        taken |= AXIS(target);
    }
    for (int i = 0, next = 0; i < rank; i++) {
        while (moved & AXIS(next))
            next++;
        order[i] = taken & AXIS(i) ? order[i] : next++;
    }
    return op_permute(x, order);
}

/* The variant is the axis. */
static Node *flip_one(Call *call) {
    return op_flip(arg_self(call), call->variant);
}

static Node *rot90(Call *call) {
    Node *x = arg_self(call);
    int64_t plane[] = {0, 1};
    if (arg_is_given(call, "dims"))
        arg_ints(call, "dims", 2, 0, plane);
    int first = wrap_axis(plane[0], rank_of(x)), second = wrap_axis(plane[1], rank_of(x));
    int64_t turns = arg_int(call, "k", 1) & 3;
    x = turns == 1 || turns == 2 ? op_flip(x, second) : x;
    x = turns >= 2 ? op_flip(x, first) : x;
    return turns % 2 ? op_transpose(x, first, second) : x;
}

/* Gives a view of each tensor in the list that is the first argument. `view` finds one tensor as
 * its first argument, that tensor's place as its second, and then the call's own. */
static Node *give_view_of_each(Call *call, Handler *view) {
    const Value *list = arg_at(call, 0);
    Operator *row = NEW(call->scratch, Operator);
    *row = (Operator){call->row->names, view, call->variant, VIEW};
    for (int i = 0; i < list->count; i++) {
        Call *part = NEW(call->scratch, Call);
        *part = (Call){.importer = call->importer,
                       .graph = call->graph,
                       .scratch = call->scratch,
                       .name = call->name,
                       .row = row,
                       .variant = call->variant,
                       .argument_count = call->argument_count + 2};
        part->arguments = NEW_ARRAY(call->scratch, Argument, part->argument_count);
        part->arguments[0] = (Argument){"self", list->items[i], true};
        part->arguments[1] =
            (Argument){"place", {.kind = VALUE_INTEGER, .integer = fixed(i)}, true};
        for (int j = 0; j < call->argument_count; j++)
            part->arguments[j + 2] = call->arguments[j];
        call_run(part, view);
        Value result = part->results.items[0];
        result.alias = alias_view(part, 0);
        give_value(call, result);
    }
    return NULL;
}

static Node *with_rank(Node *x, int rank) {
    while (rank_of(x) < rank)
        x = op_unsqueeze(x, rank_of(x) == 2 ? 2 : 0);
    return x;
}

static Node *at_least_rank(Call *call) {
    return with_rank(arg_self(call), call->variant);
}

static Node *each_at_least_rank(Call *call) {
    return give_view_of_each(call, at_least_rank);
}

static Node *broadcast_to_all(Call *call) {
    const Value *all = arg(call, "tensors");
    Shape shape = {0};
    for (int i = 0; i < all->count; i++)
        shape = shape_broadcast(call->graph, &shape, &value_tensor(&all->items[i])->type.shape);
    return op_broadcast(arg_self(call), shape);
}

static Node *broadcast_tensors(Call *call) {
    return give_view_of_each(call, broadcast_to_all);
}

static Shape grid_shape(Call *call) {
    const Value *all = arg(call, "tensors");
    Shape shape = {0};
    for (int i = 0; i < all->count; i++)
        shape_push(&shape, shape_count(&value_tensor(&all->items[i])->type.shape));
    return shape;
}

static Node *spread_over_grid(Call *call) {
    Shape shape = grid_shape(call);
    Node *x = op_along(arg_self(call), (int)arg_int(call, "place", 0), shape.rank);
    bool is_cartesian = string_equal(arg_string(call, "indexing", "ij"), "xy") && shape.rank > 1;
    return is_cartesian ? op_transpose(op_broadcast(x, shape), 0, 1) : op_broadcast(x, shape);
}

static Node *meshgrid(Call *call) {
    arg_ignore(call, "indexing");
    return give_view_of_each(call, spread_over_grid);
}

static Node *cartesian_product(Call *call) {
    int count;
    Node **columns = arg_tensors_as(call, "tensors", recorded_dtype(call), &count);
    if (count == 1) { /* PyTorch returns the tensor itself */
        give_value(call, arg(call, "tensors")->items[0]);
        return NULL;
    }
    Shape shape = grid_shape(call);
    for (int i = 0; i < count; i++)
        columns[i] =
            op_unsqueeze(flattened(op_broadcast(op_along(columns[i], i, count), shape)), 1);
    return op_concat(count, columns, 1);
}

enum { HORIZONTAL = 1, VERTICAL, DEPTHWISE, COLUMNS }; /* the first three are also least ranks */

static int axis_in_direction(int direction, const Node *x) {
    return direction == DEPTHWISE ? 2 : direction != VERTICAL && rank_of(x) > 1;
}

static Node *stack_in_direction(Call *call) {
    int count, kept = 0;
    Node **pieces = arg_tensors_as(call, "tensors", recorded_dtype(call), &count);
    for (int i = 0; i < count; i++) {
        Node *x = with_rank(pieces[i], call->variant == COLUMNS ? 1 : call->variant);
        pieces[i] = call->variant == COLUMNS && rank_of(x) == 1 ? op_unsqueeze(x, 1) : x;
    }
    int axis = axis_in_direction(call->variant, pieces[0]);
    for (int i = 0; i < count; i++) /* an empty vector may be joined to anything */
        if (rank_of(pieces[i]) != 1 || !expr_is(extent_of(pieces[i], 0), 0))
            pieces[kept++] = pieces[i];
    return kept ? op_concat(kept, pieces, axis) : pieces[0];
}

static Node *tensor_split(Call *call) {
    Node *x = with_an_axis(arg_self(call));
    int axis = call->variant ? axis_in_direction(call->variant, x) : 0;
    axis = arg_axis(call, "dim", axis, rank_of(x));
    const Value *cuts = arg_at(call, 1);
    if (cuts->kind == VALUE_TENSOR)
        unsupported("a tensor of cuts is not supported; give it their tolist()");
    int64_t count = cuts->kind == VALUE_LIST ? cuts->count + 1 : value_int(call, cuts);
    if (count != call->result_count)
        reject("it gives %" PRId64 " pieces, and the file lists %d", count, call->result_count);
    Expr extent = extent_of(x, axis), start = fixed(0);
    for (int i = 1; i <= count; i++) {
        Expr end = extent;
        if (i < count && cuts->kind == VALUE_LIST)
            end = value_offset(call, &cuts->items[i - 1]);
        else if (i < count) /* the first pieces take what is left over */
            end = expr_add(expr_times(expr_div(extent, fixed(count)), i),
                           expr_min(expr_mod(extent, fixed(count)), fixed(i)));
        give(call, python_slice(x, axis, start, end, 1));
        start = end;
    }
    return NULL;
}

static Node *repeat_by_counts(Call *call, Node *x, int axis) {
    Node *counts = op_broadcast(arg_as(call, "repeats", I64), SHAPE(extent_of(x, axis)));
    Node *places =
        op_iota(call->graph, arg_is_given(call, "output_size")
                                 ? arg_size(call, "output_size", fixed(0))
                                 : call_result_count(call, sum_along(counts, AXIS(0)), NULL));
    require_counts(call, counts, 0, extent_of(places, 0));
    return op_take(x, axis, bisect(op_scan(counts, 0, COMBINE_ADD), places, true), false);
}

static Node *repeat_interleave(Call *call) {
    Node *x = arg_is_given(call, "dim") ? with_an_axis(arg_self(call)) : flattened(arg_self(call));
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    if (arg(call, "repeats")->kind == VALUE_TENSOR)
        return repeat_by_counts(call, x, axis);
    arg_ignore(call, "output_size");
    Shape copies = shape_with(&x->type.shape, axis + 1, arg_size(call, "repeats", fixed(1)));
    return join_axes(op_broadcast(op_unsqueeze(x, axis + 1), copies), axis, axis + 2);
}

static Node *repeat_positions(Call *call) {
    Node *positions = positions_along(require_rank(arg_self(call), 1), 0);
    return op_cast(repeat_by_counts(call, positions, 0), recorded_dtype(call));
}

/* Splits the last three axes into five, puts those in `order`, and joins them into `joined`. */
static Node *shuffled(Node *x, Shape split, const int *order, Shape joined) {
    Shape batch = shape_part(&x->type.shape, 0, rank_of(x) - 3);
    x = op_reshape(x, shape_join(batch, split));
    int axes[MAX_RANK] = {0};
    for (int i = 0; i < rank_of(x); i++)
        axes[i] = i < batch.rank ? i : batch.rank + order[i - batch.rank];
    return op_reshape(op_permute(x, axes), shape_join(batch, joined));
}

static Node *pixel_shuffle(Call *call) {
    Node *x = arg_self(call);
    last_axes(3, rank_of(x));
    Expr factor = fixed(arg_int(call, "upscale_factor", 1));
    Expr channels = expr_div(extent_of(x, -3), expr_mul(factor, factor));
    Expr height = extent_of(x, -2), width = extent_of(x, -1);
    return shuffled(x, SHAPE(channels, factor, factor, height, width), (int[]){0, 3, 1, 4, 2},
                    SHAPE(channels, expr_mul(height, factor), expr_mul(width, factor)));
}

static Node *pixel_unshuffle(Call *call) {
    Node *x = arg_self(call);
    last_axes(3, rank_of(x));
    Expr factor = fixed(arg_int(call, "downscale_factor", 1)), channels = extent_of(x, -3);
    Expr height = expr_div(extent_of(x, -2), factor), width = expr_div(extent_of(x, -1), factor);
    return shuffled(x, SHAPE(channels, height, factor, width, factor), (int[]){0, 2, 4, 1, 3},
                    SHAPE(expr_mul(channels, expr_mul(factor, factor)), height, width));
}

static Node *channel_shuffle(Call *call) {
    Node *x = arg_self(call);
    last_axes(2, rank_of(x));
    Expr groups = fixed(arg_int(call, "groups", 1));
    Shape split = SHAPE(extent_of(x, 0), groups, expr_div(extent_of(x, 1), groups));
    Node *grouped = op_reshape(x, shape_join(split, shape_part(&x->type.shape, 2, rank_of(x))));
    return join_axes(op_transpose(grouped, 1, 2), 1, 3);
}

static bool has_row_major_strides(Call *call) {
    Geometry geometry = meta_geometry(arg_at(call, 0)->json);
    uint64_t stride = 1;
    for (int i = geometry.rank - 1; i >= 0; stride *= (uint64_t)geometry.sizes[i--])
        if (geometry.sizes[i] != 1 && (uint64_t)geometry.strides[i] != stride)
            return false;
    return true;
}

static void require_default_format(Call *call) {
    enum { CONTIGUOUS_FORMAT = 1 };
    const Value *format = arg(call, "memory_format");
    if (format->kind != VALUE_NONE && !expr_is(format->integer, CONTIGUOUS_FORMAT))
        unsupported("memory formats other than the contiguous one are not supported");
}

static Node *is_contiguous(Call *call) {
    Node *x = arg_self(call);
    require_default_format(call);
    for (int i = 0; i < rank_of(x); i++)
        pin_size(call, extent_of(x, i));
    bool answer = has_row_major_strides(call) || !expr_hint(shape_count(&x->type.shape));
    give_value(call, (Value){.kind = VALUE_BOOL, .integer = fixed(answer)});
    return NULL;
}

static Node *resize(Call *call) {
    Node *x = arg_self(call), *model = arg_optional_tensor(call, "the_template");
    Shape shape = model ? model->type.shape : arg_shape(call, "size");
    require_default_format(call);
    if (!has_row_major_strides(call) ||
        !graph_assume_le(call->graph, shape_count(&shape), shape_count(&x->type.shape)))
        unsupported("it is supported only on a contiguous tensor that does not grow");
    return op_reshape(op_slice(flattened(x), 0, fixed(0), shape_count(&shape), 1), shape);
}

const Operator rearranging_operators[] = {
    {"movedim moveaxis", movedim, 0, VIEW},
    {"flipud", flip_one, 0, 0},
    {"fliplr", flip_one, 1, 0},
    {"rot90", rot90, 0, 0},
    {"atleast_1d", at_least_rank, 1, VIEW},
    {"atleast_2d", at_least_rank, 2, VIEW},
    {"atleast_3d", at_least_rank, 3, VIEW},
    {"atleast_1d.Sequence", each_at_least_rank, 1, 0},
    {"atleast_2d.Sequence", each_at_least_rank, 2, 0},
    {"atleast_3d.Sequence", each_at_least_rank, 3, 0},
    {"broadcast_tensors", broadcast_tensors, 0, 0},
    {"meshgrid", meshgrid, 0, 0},
    {"cartesian_prod", cartesian_product, 0, 0},
    {"hstack", stack_in_direction, HORIZONTAL, 0},
    {"vstack row_stack", stack_in_direction, VERTICAL, 0},
    {"dstack", stack_in_direction, DEPTHWISE, 0},
    {"column_stack", stack_in_direction, COLUMNS, 0},
    {"tensor_split", tensor_split, 0, VIEW},
    {"hsplit", tensor_split, HORIZONTAL, VIEW},
    {"vsplit", tensor_split, VERTICAL, VIEW},
    {"dsplit", tensor_split, DEPTHWISE, VIEW},
    {"repeat_interleave", repeat_interleave, 0, 0},
    {"repeat_interleave.Tensor", repeat_positions, 0, 0},
    {"pixel_shuffle", pixel_shuffle, 0, 0},
    {"pixel_unshuffle", pixel_unshuffle, 0, 0},
    {"channel_shuffle native_channel_shuffle", channel_shuffle, 0, 0},
    {"sym_is_contiguous", is_contiguous, 0, 0},
    {"resize_ resize_as_", resize, 0, VIEW},
    {"resize resize_as", resize, 0, 0},
    {0},
};
