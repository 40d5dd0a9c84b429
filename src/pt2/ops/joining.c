/* Joining, splitting, repeating and padding. */
#include "pt2/counts.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <inttypes.h>

static Node **promoted_pieces(Call *call, int *count) {
    Node **pieces = arg_tensors(call, "tensors", count);
    if (!*count)
        reject("it is given no tensors");
    DType dtype = BOOL;
    for (int i = 0; i < *count; i++)
        dtype = promote_types(dtype, dtype_of(value_tensor(&arg(call, "tensors")->items[i])));
    for (int i = 0; i < *count; i++)
        pieces[i] = op_cast(pieces[i], dtype);
    return pieces;
}

/* A sum of many counts would make every later index long, so each few get a count of their own. */
static Node *concat_counted(Call *call, int count, Node **pieces, int axis) {
    enum { AT_ONCE = 8, FEW_TERMS = 2 };
    if (count > AT_ONCE) {
        int groups = (count + AT_ONCE - 1) / AT_ONCE;
        Node **joined = NEW_ARRAY(call->scratch, Node *, groups);
        for (int i = 0, first = 0; i < groups; i++, first += AT_ONCE)
            joined[i] = concat_counted(call, i + 1 < groups ? AT_ONCE : count - first,
                                       pieces + first, axis);
        return concat_counted(call, groups, joined, axis);
    }
    Node *all = op_concat(count, pieces, axis);
    Expr total = extent_of(all, axis);
    if (!expr_has_count(total) || expr_term_count(total) <= FEW_TERMS)
        return all;
    return op_slice(all, axis, fixed(0), call_recount(call, total), 1);
}

static Node *cat(Call *call) {
    int count, kept = 0;
    Node **pieces = promoted_pieces(call, &count);
    for (int i = 0; i < count; i++) /* an empty vector may be joined to anything */
        if (rank_of(pieces[i]) != 1 || !expr_is(extent_of(pieces[i], 0), 0))
            pieces[kept++] = pieces[i];
    arg_ignore(call, "dim");
    if (!kept)
        return pieces[0];
    int axis = arg_axis(call, "dim", 0, rank_of(pieces[0]));
    for (int i = 0; i < kept; i++)
        if (axis < rank_of(pieces[i]) && expr_has_count(extent_of(pieces[i], axis)))
            return concat_counted(call, kept, pieces, axis);
    return op_concat(kept, pieces, axis);
}

static Node *stack(Call *call) {
    int count;
    Node **pieces = promoted_pieces(call, &count);
    int axis = arg_axis(call, "dim", 0, rank_of(pieces[0]) + 1);
    for (int i = 0; i < count; i++)
        pieces[i] = op_unsqueeze(pieces[i], axis);
    return op_concat(count, pieces, axis);
}

static int split_axis(Call *call) {
    int rank = rank_of(arg_self(call));
    if (!rank)
        reject("a scalar cannot be split");
    return arg_axis(call, "dim", 0, rank);
}

/* The file fixes how many pieces there are, so that number is guarded. */
static Node *give_pieces(Call *call, Expr size, Expr count) {
    Node *x = arg_self(call);
    int axis = split_axis(call);
    int64_t pieces = pin_size(call, count);
    if (pieces != call->result_count)
        reject("it gives %" PRId64 " pieces, and the file lists %d", pieces, call->result_count);
    for (int i = 0; i < pieces; i++) {
        Expr start = expr_times(size, i);
        Expr length = i + 1 < pieces ? size : expr_sub(extent_of(x, axis), start);
        give(call, op_slice(x, axis, start, length, 1));
    }
    return NULL;
}

static Expr count_pieces(Expr extent, Expr size) {
    return expr_is(extent, 0) ? fixed(1) : expr_ceil_div(extent, size);
}

static Node *split(Call *call) {
    Node *x = arg_self(call);
    int axis = split_axis(call);
    const Value *sizes = arg(call, "split_size|split_sizes");
    if (sizes->kind != VALUE_LIST)
        return give_pieces(call, value_size(call, sizes),
                           count_pieces(extent_of(x, axis), value_size(call, sizes)));
    Expr start = fixed(0);
    for (int i = 0; i < sizes->count; i++) {
        give(call, op_slice(x, axis, start, value_size(call, &sizes->items[i]), 1));
        start = expr_add(start, value_size(call, &sizes->items[i]));
    }
    if (!graph_assume_eq(call->graph, start, extent_of(x, axis)))
        reject("its sizes do not add up");
    return NULL;
}

static Node *chunk(Call *call) {
    Expr extent = extent_of(arg_self(call), split_axis(call));
    Expr chunks = fixed(arg_int(call, "chunks", 1)), size = expr_ceil_div(extent, chunks);
    return give_pieces(call, size, expr_is(extent, 0) ? chunks : count_pieces(extent, size));
}

static Node *unbind(Call *call) {
    int axis = split_axis(call);
    give_pieces(call, fixed(1), extent_of(arg_self(call), axis));
    FOR_EACH (piece, call->results)
        piece->node = op_squeeze(piece->node, axis);
    return NULL;
}

static Node *repeat(Call *call) {
    Node *x = arg_self(call);
    Shape times = arg_shape(call, "repeats|dims");
    while (times.rank < rank_of(x))
        times = shape_with(&times, 0, fixed(1));
    while (rank_of(x) < times.rank)
        x = op_unsqueeze(x, 0);
    for (int i = 0; i < times.rank; i++) {
        Shape copies = shape_with(&x->type.shape, i, times.dim[i]);
        x = join_axes(op_broadcast(op_unsqueeze(x, i), copies), i, i + 2);
    }
    return x;
}

static Node *flip(Call *call) {
    Node *x = arg_self(call);
    Axes axes = arg(call, "dims")->count ? arg_axes(call, "dims", rank_of(x)) : 0;
    for (int i = 0; i < rank_of(x); i++)
        if (axes & AXIS(i))
            x = unflipped(x, i) ? unflipped(x, i) : op_flip(x, i);
    return x;
}

static Node *roll_axis(Node *x, int axis, Expr shift) {
    Expr extent = extent_of(x, axis);
    if (expr_is(extent, 0))
        return x;
    Expr moved = expr_mod(shift, extent), kept = expr_sub(extent, moved);
    Node *tail = op_slice(x, axis, kept, moved, 1);
    return op_concat(2, (Node *[]){tail, op_slice(x, axis, fixed(0), kept, 1)}, axis);
}

/* A shift from item() may be negative, which a count cannot be. */
static Node *roll_by(Call *call, Node *x, int axis, const Value *shift) {
    if (shift->kind != VALUE_NUMBER)
        return roll_axis(x, axis, value_size(call, shift));
    Expr extent = extent_of(x, axis);
    Node *period = op_extent(call->graph, expr_max(extent, fixed(1)));
    Node *moved = floor_remainder(value_as(call, shift, I64), period);
    return roll_axis(x, axis, call_count(call, moved, extent));
}

static Node *roll(Call *call) {
    Node *x = arg_self(call);
    const Value *given = arg(call, "shifts");
    bool is_list = given->kind == VALUE_LIST;
    const Value *shifts = is_list ? given->items : given;
    Shape axes = arg_shape(call, "dims");
    if ((is_list ? given->count : 1) < (axes.rank ? axes.rank : 1))
        reject("it needs a shift for each dimension");
    if (!axes.rank || !rank_of(x))
        return op_reshape(roll_by(call, flattened(x), 0, shifts), x->type.shape);
    for (int i = 0; i < axes.rank; i++)
        x = roll_by(call, x, wrap_axis(pin_size(call, axes.dim[i]), rank_of(x)), &shifts[i]);
    return x;
}

/* Rolls each axis by half its extent, which the variant rounds up. */
static Node *roll_halfway(Call *call) {
    Node *x = arg_self(call);
    Axes axes = arg_axes(call, "dim", rank_of(x));
    for (int i = 0; i < rank_of(x); i++)
        if (axes & AXIS(i))
            x = roll_axis(x, i, expr_div(expr_plus(extent_of(x, i), call->variant), fixed(2)));
    return x;
}

enum { CONSTANT, REFLECT, REPLICATE, CIRCULAR };

static Node *pad_from_inside(Node *x, int axis, Expr before, Expr after, int mode) {
    Graph *graph = x->graph;
    Expr extent = extent_of(x, axis);
    Node *last = op_extent(graph, expr_plus(extent, -1));
    Node *index = op_iota(graph, expr_add(extent, expr_add(before, after)));
    index = op_sub(index, op_extent(graph, before));
    if (mode == REFLECT)
        index = op_sub(last, op_unary(OP_abs, op_sub(last, op_unary(OP_abs, index))));
    else if (mode == REPLICATE)
        index = op_binary(OP_minimum, op_binary(OP_maximum, index, op_like(index, 0)), last);
    else { /* this one crops before it pads */
        Expr first = expr_max(expr_times(before, -1), fixed(0));
        Expr kept = expr_add(expr_sub(extent, first), expr_min(after, fixed(0)));
        Node *start = op_extent(graph, first);
        index = op_add(floor_remainder(op_sub(index, start), op_extent(graph, kept)), start);
    }
    return op_take(x, axis, index, false);
}

static int padding_mode(Call *call) {
    static const char *const names[] = {"constant", "reflect", "replicate", "circular"};
    const char *name = arg_string(call, "mode", names[call->variant]);
    for (int mode = 0; mode < COUNT_OF(names); mode++)
        if (string_equal(name, names[mode]))
            return mode;
    unsupported("the padding mode '%.50s' is not supported", name);
}

static Node *pad(Call *call) {
    Node *x = arg_self(call);
    int mode = padding_mode(call), rank = rank_of(x);
    const Value *amounts = arg(call, "pad|padding");
    last_axes(amounts->count / 2, rank);
    Expr before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int i = 0; i < amounts->count / 2; i++) {
        before[rank - 1 - i] = value_offset(call, &amounts->items[2 * i]);
        after[rank - 1 - i] = value_offset(call, &amounts->items[2 * i + 1]);
    }
    Scalar value;
    if (!node_is_constant(arg_as_or(call, "value", dtype_of(x), 0), &value))
        unsupported("it pads with a value that only the run can tell");
    if (mode == CONSTANT)
        return op_pad(x, before, after, value);
    for (int i = 0; i < rank; i++)
        if (!expr_is(before[i], 0) || !expr_is(after[i], 0))
            x = pad_from_inside(x, i, before[i], after[i], mode);
    return x;
}

/* Cuts each tensor, padded with zeros, into equal chunks, and joins those of one number. */
static Node *join_chunks(Call *call) {
    int count;
    Node **pieces = arg_tensors_as(call, "tensors", recorded_dtype(call), &count);
    int axis = arg_axis(call, "dim", 0, rank_of(pieces[0]));
    int64_t chunks = arg_int(call, "num_chunks", 1);
    if (chunks < 1)
        reject("it needs at least one chunk");
    for (int i = 0; i < count; i++) {
        Node *x = pieces[i];
        last_axes(axis + 1, rank_of(x));
        Expr each = expr_ceil_div(extent_of(x, axis), fixed(chunks));
        Shape tail = SHAPE(fixed(chunks), expr_mul(each, shape_count_after(&x->type.shape, axis)));
        x = op_pad_axis(x, axis, fixed(0), expr_sub(expr_times(each, chunks), extent_of(x, axis)));
        pieces[i] = op_reshape(x, shape_join(shape_part(&x->type.shape, 0, axis), tail));
    }
    return op_concat(count, pieces, axis + 1);
}

const Operator joining_operators[] = {
    {"cat concat concatenate", cat, 0, 0},
    {"stack", stack, 0, 0},
    {"split split_with_sizes unsafe_split unsafe_split_with_sizes", split, 0, VIEW},
    {"split_copy split_with_sizes_copy", split, 0, 0},
    {"chunk unsafe_chunk", chunk, 0, VIEW},
    {"unbind", unbind, 0, VIEW},
    {"unbind_copy", unbind, 0, 0},
    {"repeat tile", repeat, 0, 0},
    {"flip", flip, 0, 0},
    {"roll", roll, 0, 0},
    {"fft_fftshift", roll_halfway, 0, 0},
    {"fft_ifftshift", roll_halfway, 1, 0},
    {"pad constant_pad_nd", pad, CONSTANT, 0},
    {"reflection_pad1d reflection_pad2d reflection_pad3d", pad, REFLECT, 0},
    {"replication_pad1d replication_pad2d replication_pad3d", pad, REPLICATE, 0},
    {"_pad_circular", pad, CIRCULAR, 0},
    {"_chunk_cat", join_chunks, 0, 0},
    {0},
};
