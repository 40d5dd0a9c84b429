/* Diagonals and the matrices built from them. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

static Expr positive_part(Expr size) {
    return expr_max(size, fixed(0));
}

/* The diagonal becomes the last axis. */
static Node *diagonal_of(Node *x, int row_axis, int column_axis, Expr offset) {
    last_axes(2, rank_of(x));
    if (row_axis == column_axis)
        reject("its two dimensions are the same");
    x = op_move_axis(x, row_axis, 0);
    x = op_move_axis(x, column_axis + (column_axis < row_axis), 1);
    Expr row = positive_part(expr_times(offset, -1)), column = positive_part(offset);
    Expr length = expr_min(expr_sub(extent_of(x, 0), row), expr_sub(extent_of(x, 1), column));
    Node *step = op_iota(x->graph, positive_part(length));
    Node *indices[] = {op_add(step, op_extent(x->graph, row)),
                       op_add(step, op_extent(x->graph, column))};
    return op_move_axis(op_gather(x, 2, indices, false), 0, rank_of(x) - 2);
}

/* The variant is the default for the first of the two axes. */
static Node *diagonal(Call *call) {
    Node *x = arg_self(call);
    return diagonal_of(x, arg_axis(call, "dim1", call->variant, rank_of(x)),
                       arg_axis(call, "dim2", call->variant + 1, rank_of(x)),
                       arg_size(call, "offset|diagonal", fixed(0)));
}

static Node *diagonal_scatter(Call *call) {
    return call_replace_view(call, diagonal, arg_tensor(call, "src"));
}

static Node *trace(Call *call) {
    return sum_along(diagonal_of(operand_at(call, 0), 0, 1, fixed(0)), AXIS(0));
}

static Node *on_diagonal(Graph *graph, Expr rows, Expr columns, Expr offset) {
    Node *row = op_unsqueeze(op_iota(graph, rows), 1);
    return is_equal(op_add(row, op_extent(graph, offset)), op_iota(graph, columns));
}

/* x's last axis becomes a diagonal of the result's last two. */
static Node *embedded(Call *call, Node *x) {
    int last = rank_of(x) - 1;
    Expr offset = arg_size(call, "offset|diagonal", fixed(0));
    x = padded_along(x, last, positive_part(offset), positive_part(expr_times(offset, -1)), 0);
    Expr size = extent_of(x, last);
    return zero_unless(on_diagonal(call->graph, size, size, offset), op_unsqueeze(x, last));
}

static Node *diag_embed(Call *call) {
    Node *y = embedded(call, with_an_axis(arg_self(call)));
    int rank = rank_of(y), order[MAX_RANK] = {0};
    int row_axis = arg_axis(call, "dim1", -2, rank), column_axis = arg_axis(call, "dim2", -1, rank);
    for (int i = 0, next = 0; i < rank; i++)
        order[i] = i == row_axis ? rank - 2 : i == column_axis ? rank - 1 : next++;
    return op_permute(y, order);
}

static Node *diagflat(Call *call) {
    return embedded(call, flattened(arg_self(call)));
}

static Node *diag(Call *call) {
    return rank_of(arg_self(call)) == 1 ? diagflat(call) : diagonal(call);
}

static Node *eye(Call *call) {
    arg_ignore(call, "dtype");
    Expr rows = arg_size(call, "n", fixed(0));
    Node *ones = on_diagonal(call->graph, rows, arg_size(call, "m", rows), fixed(0));
    return op_cast(ones, recorded_dtype(call));
}

/* With `wrap`, a tall matrix's diagonal starts again after each gap of one row. */
static Node *fill_diagonal(Call *call) {
    Node *x = arg_self(call);
    last_axes(2, rank_of(x));
    Node *row = positions_along(x, 0), *is_hit = op_integer(call->graph, BOOL, 1);
    if (arg_bool(call, "wrap", false))
        row = op_binary(OP_fmod, row, op_extent(call->graph, expr_plus(extent_of(x, 1), 1)));
    for (int i = 1; i < rank_of(x); i++)
        is_hit = both(is_hit, is_equal(row, positions_along(x, i)));
    return op_where(is_hit, arg_as(call, "fill_value", dtype_of(x)), x);
}

static Node *block_diag(Call *call) {
    int count;
    Node **blocks = arg_tensors_as(call, "tensors", recorded_dtype(call), &count);
    Expr before = fixed(0), after = fixed(0);
    for (int i = 0; i < count; i++) {
        while (rank_of(blocks[i]) < 2)
            blocks[i] = op_unsqueeze(blocks[i], 0);
        after = expr_add(after, extent_of(blocks[i], 1));
    }
    for (int i = 0; i < count; i++) {
        Expr width = extent_of(blocks[i], 1);
        after = expr_sub(after, width);
        blocks[i] = padded_along(blocks[i], 1, before, after, 0);
        before = expr_add(before, width);
    }
    return op_concat(count, blocks, 0);
}

/* The sizes are pinned, so the count that the file records holds. */
static Node *triangle_indices(Call *call) {
    Graph *graph = call->graph;
    arg_ignore(call, "dtype");
    Expr rows = fixed(arg_int(call, "row", 0)), columns = fixed(arg_int(call, "col", 0));
    Node *edge = op_add(op_unsqueeze(op_iota(graph, rows), 1),
                        op_integer(graph, I64, arg_int(call, "offset", 0)));
    Node *column = op_iota(graph, columns);
    Node *mask = call->variant ? op_binary(OP_le, edge, column) : op_binary(OP_le, column, edge);
    Expr count = fixed(meta_geometry(call->first_meta).sizes[1]);
    Node *places = op_unsqueeze(places_of_true(flattened(mask), count), 0);
    Node *width = op_extent(graph, expr_max(columns, fixed(1)));
    Node *pairs[] = {op_div(places, width), op_binary(OP_fmod, places, width)};
    return op_cast(op_concat(2, pairs, 0), recorded_dtype(call));
}

const Operator diagonal_operators[] = {
    {"diagonal", diagonal, 0, VIEW},
    {"linalg_diagonal", diagonal, -2, VIEW},
    {"diagonal_copy", diagonal, 0, 0},
    {"diagonal_scatter", diagonal_scatter, 0, 0},
    {"trace", trace, 0, IN_FLOAT},
    {"diag_embed", diag_embed, 0, 0},
    {"diagflat", diagflat, 0, 0},
    {"diag", diag, 0, 0},
    {"eye", eye, 0, 0},
    {"fill_diagonal", fill_diagonal, 0, 0},
    {"block_diag", block_diag, 0, 0},
    {"tril_indices", triangle_indices, false, 0},
    {"triu_indices", triangle_indices, true, 0},
    {0},
};
