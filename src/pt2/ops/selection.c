/* Operators that pick elements by their values, so that the result's size depends on data. */
#include "pt2/counts.h"
#include "pt2/importer.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

static Node *nonzero(Call *call) {
    Node *x = arg_self(call), *columns[MAX_RANK] = {0};
    call_indices_of(call, with_an_axis(truth_of(x)), true, columns);
    if (!rank_of(x))
        return filled(call->graph, I64, SHAPE(extent_of(columns[0], 0), fixed(0)), 0);
    for (int axis = 0; axis < rank_of(x); axis++)
        columns[axis] = op_unsqueeze(columns[axis], 1);
    return op_concat(rank_of(x), columns, 1);
}

static Node *nonzero_by_axis(Call *call) {
    Node *mask = with_an_axis(truth_of(arg_self(call))), *indices[MAX_RANK] = {0};
    call_indices_of(call, mask, true, indices);
    for (int axis = 0; axis < rank_of(mask); axis++)
        give(call, indices[axis]);
    return NULL;
}

static Node *masked_select(Call *call) {
    Node *x = arg_self(call), *mask = truth_of(arg_tensor(call, "mask"));
    Shape shape = shape_broadcast(call->graph, &x->type.shape, &mask->type.shape);
    Node *places = call_places_of(call, flattened(op_broadcast(mask, shape)), true);
    return op_take(flattened(op_broadcast(x, shape)), 0, places, false);
}

/* The order of a matrix's rows, by a stable sort on each column from the last. */
static Node *order_of_rows(Call *call, Node *rows) {
    enum { MOST_COLUMNS = 256 };
    int64_t columns = pin_size(call, extent_of(rows, 1));
    if (columns > MOST_COLUMNS)
        unsupported("it sorts slices of more than %d elements", MOST_COLUMNS);
    Node *order = NULL;
    while (columns--) {
        Node *keys = op_select(rows, 1, fixed(columns));
        Node *moves = op_make(OP_argsort, (Attributes){.sort = {0}},
                              order ? op_take(keys, 0, order, false) : keys);
        order = order ? op_take(order, 0, moves, false) : moves;
    }
    return order;
}

/* Whether each row starts a run of equal ones. NaN equals nothing. */
static Node *starts_of_runs(Node *rows) {
    Node *place = op_iota(rows->graph, extent_of(rows, 0));
    Node *before = op_take(rows, 0, at_least(plus(place, -1), 0), false);
    Node *differs = op_squeeze(op_reduce(OP_max, op_binary(OP_ne, rows, before), AXIS(1)), 1);
    return either(differs, is_equal(place, op_like(place, 0)));
}

static Node *lengths_of_runs(Node *starts, Expr total) {
    Node *end = op_unsqueeze(size_as(starts->graph, total, I64), 0);
    Node *edges = op_concat(2, (Node *[]){starts, end}, 0);
    return op_sub(op_slice(edges, 0, fixed(1), extent_of(starts, 0), 1), starts);
}

/* The variant is whether it sorts first. On a CPU, PyTorch does so even if it is not asked to. */
static Node *unique(Call *call) {
    Node *given = arg_self(call);
    bool has_axis = arg_is_given(call, "dim");
    int axis = arg_axis(call, "dim", 0, rank_of(given));
    arg_ignore(call, "sorted|return_inverse|return_counts");
    Node *x = has_axis ? op_move_axis(with_an_axis(given), axis, 0) : flattened(given);
    Expr total = extent_of(x, 0);
    Shape slice = shape_without(&x->type.shape, 0);
    Node *rows = op_reshape(x, SHAPE(total, shape_count(&slice)));
    Node *order =
        call->variant && !expr_is(shape_count(&slice), 0) ? order_of_rows(call, rows) : NULL;
    rows = order ? op_take(rows, 0, order, false) : rows;
    Node *is_start = starts_of_runs(rows), *starts = call_places_of(call, is_start, true);
    Node *values =
        op_reshape(op_take(rows, 0, starts, false), shape_with(&slice, 0, extent_of(starts, 0)));
    Node *inverse = plus(op_scan(op_cast(is_start, I64), 0, COMBINE_ADD), -1);
    if (order)
        inverse = op_scatter(filled(call->graph, I64, SHAPE(total), 0), inverse, 1, &order, false,
                             COMBINE_REPLACE);
    give(call, op_move_axis(values, 0, axis));
    give(call, has_axis ? inverse : op_reshape(inverse, given->type.shape));
    return lengths_of_runs(starts, total);
}

static Node *bincount(Call *call) {
    Node *x = require_rank(arg_as(call, "self", I64), 1);
    DType dtype = recorded_dtype(call);
    Node *weights = arg_is_given(call, "weights") ? arg_as(call, "weights", dtype)
                                                  : op_real(call->graph, dtype, 1);
    Expr least = arg_size(call, "minlength", fixed(0));
    Node *needed = plus(op_squeeze(op_reduce(OP_max, x, AXIS(0)), 0), 1);
    bool is_bounded = sizes_recorded_bound(call->importer, call->first_meta) < INT64_MAX;
    Expr bound = expr_max(least, fixed(USUAL_BOUND));
    Expr bins = call_result_count(call, greater_of(needed, size_as(call->graph, least, I64)),
                                  is_bounded ? NULL : &bound);
    return op_scatter(filled(call->graph, dtype, SHAPE(bins), 0), weights, 1, &x, false,
                      COMBINE_ADD);
}

const Operator selection_operators[] = {
    {"nonzero argwhere", nonzero, 0, 0},
    {"nonzero_numpy where.default", nonzero_by_axis, 0, 0},
    {"masked_select", masked_select, 0, 0},
    {"_unique _unique2 unique_dim", unique, true, 0},
    {"unique_consecutive unique_dim_consecutive", unique, false, 0},
    {"bincount", bincount, 0, 0},
    {0},
};
