/* Scatters, with and without reduction, and their kin among the gathers. */
#include "pt2/assertions.h"
#include "pt2/counts.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

typedef struct {
    int count;
    Node *indices[MAX_RANK];
} Places;

static Node *scatter_to(Node *x, const Places *places, Node *values, Combine combine) {
    if (dtype_of(x) == BOOL && (combine == COMBINE_ADD || combine == COMBINE_MUL))
        combine = combine == COMBINE_ADD ? COMBINE_MAX : COMBINE_MIN;
    return op_scatter(x, values, places->count, places->indices, false, combine);
}

static Node *identity_of(Node *x, Combine combine) {
    if (combine == COMBINE_MAX || combine == COMBINE_MIN)
        return op_constant(x->graph, dtype_of(x),
                           (combine == COMBINE_MAX ? scalar_lowest : scalar_highest)(dtype_of(x)));
    return op_like(x, combine == COMBINE_MUL);
}

/* Combines as the call's `reduce` says, or else as its variant does. */
static Node *reduce_into(Call *call, Node *x, const Places *places, Node *values) {
    static const char *const names[] = {"mean", "sum", "add", "prod", "multiply", "amax", "amin"};
    static const Combine combines[] = {COMBINE_ADD, COMBINE_ADD, COMBINE_ADD, COMBINE_MUL,
                                       COMBINE_MUL, COMBINE_MAX, COMBINE_MIN};
    if (!arg_is_given(call, "reduce"))
        return scatter_to(x, places, values, (Combine)call->variant);
    int choice = arg_choice(call, "reduce", COUNT_OF(names), names);
    bool includes_self = arg_bool(call, "include_self", true);
    Combine combine = combines[choice];
    Node *start =
        includes_self ? x : scatter_to(x, places, identity_of(x, combine), COMBINE_REPLACE);
    Node *y = scatter_to(start, places, values, combine);
    if (!includes_self && (combine == COMBINE_MAX || combine == COMBINE_MIN)) {
        /* An element of x that is left out still counts in a tie, and its share is lost. */
        Node *ties = both(is_equal(x, y), op_binary(OP_ne, x, start));
        start = op_where(ties, op_detach(x), start);
        return op_surrogate(y, scatter_to(start, places, values, combine));
    }
    if (choice || dtype_of(x) == BOOL)
        return y;
    Node *count = filled(call->graph, dtype_of(x), x->type.shape, includes_self);
    count = at_least(scatter_to(count, places, op_like(x, 1), COMBINE_ADD), 1);
    return is_float(dtype_of(x)) ? op_div(y, count) : floor_quotient(y, count);
}

static Node *scatter(Call *call) {
    Node *x = with_an_axis(arg_self(call)), *index = with_an_axis(arg_as(call, "index", I64));
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    Node *values = arg_as(call, "src|value", dtype_of(x));
    if (expr_is(shape_count(&index->type.shape), 0)) {
        arg_ignore(call, "reduce|include_self");
        return arg_self(call);
    }
    require_rank(index, rank_of(x));
    Places places = {.count = rank_of(x)};
    for (int i = 0; i < rank_of(x); i++) {
        places.indices[i] = i == axis ? index : positions_along(index, i);
        if (rank_of(values))
            values = op_slice(values, i, fixed(0), extent_of(index, i), 1);
    }
    return op_reshape(reduce_into(call, x, &places, values), arg_self(call)->type.shape);
}

static Node *index_reduce(Call *call) {
    Node *x = with_an_axis(arg_self(call)), *source = with_an_axis(arg_tensor(call, "source"));
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    source = product_of(op_move_axis(source, axis, 0), arg_as_or(call, "alpha", dtype_of(x), 1));
    Places places = {1, {flattened(arg_as(call, "index", I64))}};
    Node *y = reduce_into(call, op_move_axis(x, axis, 0), &places, source);
    return op_reshape(op_move_axis(y, 0, axis), arg_self(call)->type.shape);
}

static Node *index_fill(Call *call) {
    Node *x = with_an_axis(arg_self(call)), *index = flattened(arg_as(call, "index", I64));
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    Node *value = arg_as(call, "value", dtype_of(x));
    Node *y = op_scatter(op_move_axis(x, axis, 0), value, 1, &index, true, COMBINE_REPLACE);
    y = op_move_axis(y, 0, axis);
    if (arg(call, "value")->kind == VALUE_TENSOR) { /* an index that repeats counts once for it */
        Node *is_filled = filled(call->graph, BOOL, SHAPE(extent_of(x, axis)), 0);
        is_filled = op_scatter(is_filled, op_like(is_filled, 1), 1, &index, true, COMBINE_REPLACE);
        y = op_surrogate(y, op_where(op_along(is_filled, axis, rank_of(x)), value, x));
    }
    return op_reshape(y, arg_self(call)->type.shape);
}

static Node *put(Call *call) {
    Node *x = arg_self(call), *index = flattened(arg_as(call, "index", I64));
    Combine sum = dtype_of(x) == BOOL ? COMBINE_MAX : COMBINE_ADD;
    Node *y = op_scatter(flattened(x), flattened(arg_tensor(call, "source")), 1, &index, true,
                         arg_bool(call, "accumulate", false) ? sum : COMBINE_REPLACE);
    return op_reshape(y, x->type.shape);
}

static Node *take(Call *call) {
    return op_take(flattened(arg_self(call)), 0, arg_as(call, "index", I64), true);
}

static Node *take_along_dim(Call *call) {
    Node *x = arg_self(call), *index = arg_as(call, "indices", I64), *indices[MAX_RANK];
    if (!arg_is_given(call, "dim"))
        return op_take(flattened(x), 0, flattened(index), false);
    int axis = arg_axis(call, "dim", 0, rank_of(x));
    require_rank(index, rank_of(x));
    for (int i = 0; i < rank_of(x); i++)
        indices[i] = i == axis ? index : positions_along(x, i);
    return op_gather(x, rank_of(x), indices, true);
}

/* The source gains a first element, which the places before the first true one read. */
static Node *masked_scatter(Call *call) {
    Node *x = arg_self(call), *mask = truth_of(arg_tensor(call, "mask"));
    Shape shape = shape_broadcast(call->graph, &x->type.shape, &mask->type.shape);
    Node *count = op_scan(op_cast(flattened(op_broadcast(mask, shape)), I64), 0, COMBINE_ADD);
    Node *source = padded_along(flattened(arg_tensor(call, "source")), 0, fixed(1), fixed(0), 0);
    return op_where(mask, op_reshape(op_take(source, 0, count, false), shape), x);
}

static Node *one_hot(Call *call) {
    Node *x = arg_as(call, "self", I64);
    Expr count = arg_size(call, "num_classes", fixed(-1));
    if (expr_high(count) < 0)
        count = call_result_count(
            call, plus(op_squeeze(op_reduce(OP_max, flattened(x), AXIS(0)), 0), 1), NULL);
    Node *classes = op_iota(call->graph, count);
    Node *checked = op_take(classes, 0, x, false); /* a class out of range is an error */
    return op_cast(is_equal(op_unsqueeze(checked, rank_of(x)), classes), I64);
}

static Node *nonzero_static(Call *call) {
    Node *x = arg_self(call), *columns[MAX_RANK];
    Node *filler = arg_as_or(call, "fill_value", I64, -1);
    Expr count = arg_size(call, "size", fixed(0));
    if (!rank_of(x))
        return op_broadcast(filler, SHAPE(count, fixed(0)));
    Node *place = op_unsqueeze(places_of_true(flattened(truth_of(x)), count), 1);
    Node *is_spare = is_less(place, op_like(place, 0));
    for (int i = rank_of(x) - 1; i >= 0; i--) {
        Node *extent = op_extent(call->graph, expr_max(extent_of(x, i), fixed(1)));
        columns[i] = op_binary(OP_fmod, place, extent);
        place = op_div(place, extent);
    }
    return op_where(is_spare, filler, op_concat(rank_of(x), columns, 1));
}

/* The variant is the number of spatial axes. */
static Node *max_unpool(Call *call) {
    Node *x = arg_self(call);
    last_axes(call->variant, rank_of(x));
    arg_ignore(call, "stride|padding");
    int first = rank_of(x) - call->variant;
    Shape batch = shape_part(&x->type.shape, 0, first), sizes = arg_shape(call, "output_size");
    Shape rows = SHAPE(shape_count(&batch), count_along_axes(x, ~all_axes(first)));
    Node *index = op_reshape(arg_as(call, "indices", I64), rows);
    Places places = {2, {positions_along(index, 0), index}};
    Node *zeros = filled(call->graph, dtype_of(x), SHAPE(rows.dim[0], shape_count(&sizes)), 0);
    return op_reshape(scatter_to(zeros, &places, op_reshape(x, rows), COMBINE_REPLACE),
                      shape_join(batch, sizes));
}

/* What lies outside every segment goes to one more at each end. */
static Node *segment_reduce(Call *call) {
    static const char *const names[] = {"mean", "sum", "prod", "max", "min"};
    static const Combine combines[] = {COMBINE_ADD, COMBINE_ADD, COMBINE_MUL, COMBINE_MAX,
                                       COMBINE_MIN};
    Node *x = with_an_axis(arg_self(call));
    int axis = arg_axis(call, "axis", 0, rank_of(x));
    int choice = arg_choice(call, "reduce", COUNT_OF(names), names);
    bool is_checked = !arg_bool(call, "unsafe", false);
    bool has_offsets = arg_is_given(call, "offsets");
    Node *bounds = require_rank(arg_as(call, has_offsets ? "offsets" : "lengths", I64), axis + 1);
    if (!has_offsets && is_checked)
        require_counts(call, bounds, axis, extent_of(x, axis));
    if (!has_offsets)
        bounds = padded_along(op_scan(bounds, axis, COMBINE_ADD), axis, fixed(1), fixed(0), 0);
    Node *positions = op_position(call->graph, shape_part(&x->type.shape, 0, axis + 1), axis);
    Places places = {.count = axis + 1};
    for (int i = 0; i <= axis; i++)
        places.indices[i] =
            i < axis ? positions_along(positions, i) : bisect(bounds, positions, true);
    Shape shape = x->type.shape;
    shape.dim[axis] = expr_plus(extent_of(bounds, axis), 1);
    bool has_initial = arg_is_given(call, "initial");
    Node *y = has_initial ? arg_as(call, "initial", dtype_of(x)) : identity_of(x, combines[choice]);
    y = scatter_to(op_broadcast(y, shape), &places, x, combines[choice]);
    if (has_initial && combines[choice] >= COMBINE_MAX) { /* it takes no share of a tie */
        Node *start = op_broadcast(identity_of(x, combines[choice]), shape);
        Node *own = scatter_to(start, &places, x, combines[choice]);
        y = op_surrogate(y, zero_unless(is_equal(own, y), own));
    }
    if (!choice) {
        Node *count = filled(call->graph, dtype_of(x), shape, 0);
        count = scatter_to(count, &places, op_like(x, 1), COMBINE_ADD);
        y = op_div(y, at_least(count, has_initial));
    }
    return op_slice(y, axis, fixed(1), expr_plus(shape.dim[axis], -2), 1);
}

enum { BAG_SUM, BAG_MEAN, BAG_MAX };

/* Padding, and what lies beyond a last offset, go to one more bag at the end. */
static Node *bag_of_each(Call *call, Node *indices, Node *offsets, Expr bags) {
    Graph *graph = call->graph;
    Expr count = extent_of(indices, 0);
    Node *previous = padded_along(offsets, 0, fixed(1), fixed(-1), 0);
    call_forbid(call, is_less(offsets, previous), "the offsets of its bags must not decrease");
    Node *starts = filled(graph, I64, SHAPE(expr_plus(count, 1)), 0);
    starts = op_scatter(starts, op_like(starts, 1), 1, &offsets, false, COMBINE_ADD);
    Node *bag = plus(op_scan(op_slice(starts, 0, fixed(0), count, 1), 0, COMBINE_ADD), -1);
    if (!arg_is_given(call, "padding_idx"))
        return bag;
    Expr padding = arg_size(call, "padding_idx", fixed(0));
    if (call->variant) /* the inner operator spells "none" as -1 */
        padding = wrap_index(graph, padding, extent_of(arg_self(call), 0));
    return op_where(is_equal(indices, op_extent(graph, padding)), op_extent(graph, bags), bag);
}

/* A stand-in for the bags' maxima, through which the first of equal rows gets the gradient. */
static Node *first_maxima(Node *maxima, const Places *bags, Node *rows) {
    Node *place = positions_along(rows, 0), *never = identity_of(place, COMBINE_MIN);
    Node *won = is_equal(rows, op_take(maxima, 0, bags->indices[0], false));
    Node *first = scatter_to(op_broadcast(never, maxima->type.shape), bags,
                             op_where(won, place, never), COMBINE_MIN);
    won = is_equal(place, op_take(first, 0, bags->indices[0], false));
    return scatter_to(filled(rows->graph, dtype_of(rows), maxima->type.shape, 0), bags,
                      zero_unless(won, rows), COMBINE_ADD);
}

static Node *embedding_bag(Call *call) {
    arg_ignore(call, "sparse");
    int64_t mode = arg_int(call, "mode", BAG_SUM);
    Node *indices = flattened(arg_as(call, "indices", I64));
    Node *offsets = flattened(arg_as(call, "offsets", I64));
    Expr bags = expr_plus(extent_of(offsets, 0), -arg_bool(call, "include_last_offset", false));
    Node *rows = widened(rows_of_table(require_rank(arg_self(call), 2), indices,
                                       arg_bool(call, "scale_grad_by_freq", false)));
    if (arg_is_given(call, "per_sample_weights"))
        rows = op_mul(rows, op_along(arg_as(call, "per_sample_weights", dtype_of(rows)), 0, 2));
    Places places = {1, {bag_of_each(call, indices, offsets, bags)}};
    Combine combine = mode == BAG_MAX ? COMBINE_MAX : COMBINE_ADD;
    Shape shape = SHAPE(expr_plus(bags, 1), extent_of(rows, 1));
    Node *y = scatter_to(op_broadcast(identity_of(rows, combine), shape), &places, rows, combine);
    if (mode == BAG_MAX)
        y = op_surrogate(y, first_maxima(y, &places, rows));
    Node *size = filled(call->graph, dtype_of(rows), SHAPE(shape.dim[0], fixed(1)), 0);
    size = scatter_to(size, &places, op_like(size, 1), COMBINE_ADD);
    if (mode != BAG_SUM)
        y = zero_unless(truth_of(size), mode == BAG_MEAN ? op_div(y, size) : y);
    return op_cast(op_slice(y, 0, fixed(0), bags, 1), recorded_dtype(call));
}

static Node *embedding_renorm(Call *call) {
    Node *weight = require_rank(arg_self(call), 2);
    Node *indices = flattened(arg_as(call, "indices", I64));
    Node *rows = widened(op_take(weight, 0, indices, true));
    Node *norm = vector_norm(rows, AXIS(1), arg_real(call, "norm_type", 2));
    Node *limit = arg_as(call, "max_norm", dtype_of(rows));
    rows = op_where(is_less(limit, norm), op_mul(rows, op_div(limit, plus(norm, 1e-7))), rows);
    return op_scatter(weight, op_cast(rows, dtype_of(weight)), 1, &indices, true, COMBINE_REPLACE);
}

const Operator scattering_operators[] = {
    {"scatter scatter_reduce", scatter, COMBINE_REPLACE, IN_FLOAT},
    {"scatter_add", scatter, COMBINE_ADD, IN_FLOAT},
    {"index_add index_reduce", index_reduce, COMBINE_ADD, IN_FLOAT},
    {"index_fill", index_fill, 0, 0},
    {"put", put, 0, 0},
    {"take", take, 0, 0},
    {"take_along_dim", take_along_dim, 0, 0},
    {"masked_scatter", masked_scatter, 0, 0},
    {"one_hot", one_hot, 0, 0},
    {"nonzero_static", nonzero_static, 0, 0},
    {"max_unpool2d", max_unpool, 2, 0},
    {"max_unpool3d", max_unpool, 3, 0},
    {"segment_reduce", segment_reduce, 0, IN_FLOAT},
    {"embedding_bag", embedding_bag, true, 0},
    {"_embedding_bag _embedding_bag_forward_only", embedding_bag, false, 0},
    {"embedding_renorm", embedding_renorm, 0, 0},
    {0},
};
