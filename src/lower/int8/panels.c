#include "lower/int8/panels.h"

#include "base/integer.h"
#include "graph/build.h"

/* A GPU's panel is as wide as 16 bytes of its narrowest scales. */
enum { LANE_BYTES = 4, PANEL_VECTORS = 2, GPU_COLUMNS = 8 };

static int64_t panel_width(const Device *device) {
    return device->prepacks ? PANEL_VECTORS * device->lanes : GPU_COLUMNS;
}

/* What is added to each code, since x86 multiplies unsigned bytes by signed ones. */
static int64_t code_bias(const Device *device, const PackedMatrix *w) {
    return !device->prepacks || (w->bits == 8 && device->has_signed_dots) ? 0 : 1 << (w->bits - 1);
}

static Node *integer(const Node *beside, int64_t value) {
    return op_integer(beside->graph, I32, value);
}

static Node *in_row_order(Node *x) {
    Attributes attributes = {.order = {0}};
    for (int i = 0; i < rank_of(x); i++)
        attributes.order[i] = i;
    return op_make(OP_arrange, attributes, x);
}

/* Zeros fill the axis to a multiple of `unit`. */
static Node *padded(Node *x, int axis, int64_t unit) {
    int64_t extent = extent_of(x, axis).constant;
    return op_pad_axis(x, axis, fixed(0), fixed(ceil_div(extent, unit) * unit - extent));
}

static Expr count_chunks(const PackedMatrix *w) {
    return expr_ceil_div(extent_of(w->codes, 1), fixed(w->chunk));
}

/* [panels, chunks, words, width, bytes]. The low halves of a word's bytes hold as many codes, and
 * the high halves the next. On a GPU a word is a whole chunk, and each column's lie in one run. */
static Node *code_panels(const Device *device, const PackedMatrix *w) {
    int64_t width = panel_width(device), halves = 8 / w->bits, bias = code_bias(device, w);
    int64_t word = device->prepacks ? LANE_BYTES : w->chunk / halves;
    Node *codes = padded(padded(w->codes, 0, width), 1, w->chunk);
    codes = op_reshape(codes, SHAPE(expr_div(extent_of(codes, 0), fixed(width)), fixed(width),
                                    count_chunks(w), fixed(w->chunk / halves / word), fixed(halves),
                                    fixed(word)));
    Node *bytes = op_cast(op_select(codes, 4, fixed(0)), I32);
    if (halves == 2 && !bias)
        bytes = op_binary(OP_bit_and, bytes, integer(codes, 15));
    if (halves == 2)
        bytes =
            op_add(bytes, op_mul(op_cast(op_select(codes, 4, fixed(1)), I32), integer(codes, 16)));
    bytes = op_add(bytes, integer(codes, halves == 2 ? 17 * bias : bias));
    bytes = op_cast(bytes, bias ? U8 : I8);
    return device->prepacks ? in_row_order(op_move_axis(bytes, 1, 3))
                            : op_move_axis(in_row_order(bytes), 1, 3);
}

/* [panels, groups, width] */
static Node *scale_panels(const Device *device, const PackedMatrix *w) {
    Expr width = fixed(panel_width(device));
    Node *scales = padded(w->scales, 0, width.constant);
    Shape shape = SHAPE(expr_div(extent_of(scales, 0), width), width, extent_of(scales, 1));
    return in_row_order(op_transpose(op_reshape(scales, shape), 1, 2));
}

/* Repeats each index along the axis, until there are `count`. */
static Node *stretched(Node *x, int axis, Expr count) {
    Shape repeated = shape_with(&x->type.shape, axis + 1, expr_div(count, extent_of(x, axis))),
          joined = x->type.shape;
    joined.dim[axis] = count;
    return op_reshape(op_broadcast(op_unsqueeze(x, axis + 1), repeated), joined);
}

Node *packed_product(const Device *device, Node *x, Node *x_scales, const PackedMatrix *w) {
    Expr chunks = count_chunks(w), rows = extent_of(x, 0), columns = extent_of(w->codes, 0);
    x = in_row_order(op_reshape(padded(x, 1, w->chunk), SHAPE(rows, chunks, fixed(w->chunk))));
    Node *offsets = NULL;
    if (dtype_of(x) == I8 && code_bias(device, w))
        offsets = op_mul(op_squeeze(op_reduce(OP_sum, op_cast(x, I32), AXIS(2)), 2),
                         integer(x, -code_bias(device, w)));
    Attributes at = {.contract = {.depth_axes = 2,
                                  .width = panel_width(device),
                                  .columns = expr_max(columns, fixed(2))}}; /* lanes need an axis */
    Node *y = op_make(OP_contract_groups, at, x, code_panels(device, w),
                      stretched(scale_panels(device, w), 1, chunks),
                      x_scales ? stretched(x_scales, 1, chunks) : NULL, offsets);
    return op_slice(y, 1, fixed(0), columns, 1);
}

/* A view of panels, whose lanes are on that axis, with a first axis of rows. */
static Node *by_rows(Node *panels, int lanes, Expr rows) {
    Node *x = op_move_axis(panels, lanes, 1);
    Shape shape = shape_without(&x->type.shape, 0);
    shape.dim[0] = expr_mul(shape.dim[0], extent_of(x, 0));
    return op_slice(op_reshape(x, shape), 0, fixed(0), rows, 1);
}

/* Both halves of each byte, on a new axis before the last. */
static Node *signed_halves(Node *bytes) {
    int axis = rank_of(bytes) - 1;
    Shape shape = shape_with(&bytes->type.shape, axis, fixed(2));
    Node *half = op_unsqueeze(op_cast(op_iota(bytes->graph, fixed(2)), I32), 1);
    Node *shift = op_sub(integer(bytes, 28), op_mul(half, integer(bytes, 4)));
    bytes = op_binary(OP_shift_left, op_broadcast(op_unsqueeze(bytes, axis), shape), shift);
    return op_binary(OP_shift_right, bytes, integer(bytes, 28));
}

Node *packed_rows(const Device *device, const PackedMatrix *w, Node *index, bool wraps) {
    Expr rows = extent_of(w->codes, 0), depth = extent_of(w->codes, 1);
    Shape shape = shape_join(index->type.shape, SHAPE(depth));
    Expr count = shape_count(&index->type.shape);
    index = op_reshape(index, SHAPE(count));
    Node *codes =
        op_cast(op_gather(by_rows(code_panels(device, w), 3, rows), 1, &index, wraps), I32);
    if (w->bits == 4 && !code_bias(device, w))
        codes = signed_halves(codes);
    else if (w->bits == 4)
        codes = op_concat(2,
                          (Node *[]){op_binary(OP_bit_and, codes, integer(codes, 15)),
                                     op_binary(OP_shift_right, codes, integer(codes, 4))},
                          3);
    codes = op_sub(codes, integer(codes, code_bias(device, w)));
    codes = op_reshape(codes, SHAPE(count, expr_times(count_chunks(w), w->chunk)));
    Node *scales = op_gather(by_rows(scale_panels(device, w), 2, rows), 1, &index, wraps);
    return op_reshape(op_mul(op_cast(op_slice(codes, 1, fixed(0), depth, 1), F32),
                             stretched(op_cast(scales, F32), 1, depth)),
                      shape);
}

Node *packed_row_sums(const PackedMatrix *w) {
    Expr groups = extent_of(w->scales, 1);
    Node *codes = op_reshape(
        w->codes, SHAPE(extent_of(w->codes, 0), groups, expr_div(extent_of(w->codes, 1), groups)));
    Node *sums = op_squeeze(op_reduce(OP_sum, op_cast(codes, I32), AXIS(2)), 2);
    sums = op_mul(op_cast(sums, F64), op_cast(w->scales, F64));
    return op_cast(op_squeeze(op_reduce(OP_sum, sums, AXIS(1)), 1), F32);
}
