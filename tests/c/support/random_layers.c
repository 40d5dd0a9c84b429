/* Each layer takes a node that was made before, if that has a fitting rank. */
#include "support/random_graphs.h"

#include "base/integer.h"

#include <math.h>

static DType number_dtype(GraphDraft *draft, DType dtype, bool real) {
    bool fits = real ? is_float(dtype) : dtype != BOOL;
    return fits ? dtype : (DType)(one_in(draft, 4) ? F16 + draw(draft, 4) : F32);
}

static Node *first_operand(GraphDraft *draft, Shape shape, bool real) {
    Node *x = draft->made.count ? draw_node(draft) : NULL;
    while (x && rank_of(x) < shape.rank && !one_in(draft, 4))
        x = op_unsqueeze(x, draw(draft, rank_of(x) + 1));
    if (x && rank_of(x) == shape.rank)
        return converted(draft, x, number_dtype(draft, dtype_of(x), real));
    return draw_operand(draft, number_dtype(draft, draw_dtype(draft), real), shape);
}

/* Extents drawn one after another, which a list of arguments would not promise. */
static Shape draw_extents(GraphDraft *draft, int rank, const int *most) {
    Shape shape = {0};
    for (int i = 0; i < rank; i++)
        shape_push(&shape, draw_extent(draft, most[i]));
    return shape;
}

static Node *maybe_parameter(GraphDraft *draft, Node *like, Expr count) {
    return one_in(draft, 3) ? NULL : draw_parameter(draft, dtype_of(like), SHAPE(count));
}

static void limit_work(const GraphDraft *draft, const Node *result, Expr depth) {
    double work = (double)expr_hint(shape_count(&result->type.shape)) * (double)expr_hint(depth);
    if (work > 4e4 * pow(draft->scale, 3))
        reject("it is too much work");
}

Node *make_matmul(GraphDraft *draft) {
    int rank = 2 + (one_in(draft, 2) ? draw(draft, 3) : 0), scale = draft->scale;
    const int most[] = {3, 4, 17 * scale, one_in(draft, 2) ? 9 : 20 * scale};
    Node *a = first_operand(draft, draw_extents(draft, rank, most + 4 - rank), false);
    Shape shape = a->type.shape;
    for (int axis = 0; axis < rank - 2; axis++)
        shape.dim[axis] = expr_is(shape.dim[axis], 1) && one_in(draft, 3) ? draw_extent(draft, 3)
                          : one_in(draft, 2)                              ? fixed(1)
                                                                          : shape.dim[axis];
    shape.dim[rank - 2] = extent_of(a, -1);
    shape.dim[rank - 1] =
        one_in(draft, 3) ? extent_of(a, -1 - draw(draft, 2)) : draw_extent(draft, 35 * scale);
    Node *b = one_in(draft, 2) ? draw_parameter(draft, dtype_of(a), shape)
                               : draw_operand(draft, dtype_of(a), shape);
    narrow_operands(draft, &a, &b, rank - 1);
    Node *y = one_in(draft, 6) ? op_matmul(op_transpose(b, rank - 2, rank - 1),
                                           op_transpose(a, rank - 2, rank - 1))
                               : op_matmul(a, b);
    limit_work(draft, y, extent_of(a, -1));
    return y;
}

static Node *draw_image(GraphDraft *draft, bool real) {
    int spatial = one_in(draft, 2) ? 2 : 1 + draw(draft, 3), scale = draft->scale;
    int side = spatial == 1 ? 12 * scale : spatial == 2 ? 4 + 3 * scale : 3 + scale;
    const int most[] = {2, one_in(draft, 3) ? 4 : 10 * scale, side, side, side};
    return first_operand(draft, draw_extents(draft, 2 + spatial, most), real);
}

static Window draw_window(GraphDraft *draft, int spatial, int64_t *size) {
    Window window = {0};
    bool pointwise = one_in(draft, 5);
    for (int i = 0; i < spatial; i++) {
        size[i] = pointwise ? 1 : draw_size(draft, spatial == 1 ? 13 : spatial == 2 ? 5 : 3);
        window.stride[i] = one_in(draft, 2) ? 1 : 1 + draw(draft, 3);
        window.dilation[i] = one_in(draft, 4) ? 1 + draw(draft, 3) : 1;
        window.before[i] = one_in(draft, 3) ? 0 : draw(draft, (int)size[i] / 2 + 2);
        window.after[i] = one_in(draft, 3) ? draw(draft, 3) : window.before[i];
    }
    return window;
}

static int64_t draw_groups(GraphDraft *draft, Expr channels) {
    if (!expr_is_fixed(channels) || !channels.constant || one_in(draft, 2))
        return 1;
    int64_t groups = one_in(draft, 2) ? channels.constant : 2 + draw(draft, 4);
    while (channels.constant % groups)
        groups--;
    return groups;
}

static Node *batch_norm(GraphDraft *draft, Node *x) {
    Node *vectors[4];
    DType dtype = is_half(dtype_of(x)) && one_in(draft, 2) ? F32 : dtype_of(x);
    for (int i = 0; i < 4; i++)
        vectors[i] = finite_only(draw_parameter(draft, dtype, SHAPE(extent_of(x, 1))));
    Node *variance = op_add(op_unary(OP_abs, vectors[3]), op_like(vectors[3], 0.5));
    return op_make(OP_batch_norm, ((Attributes){.batch_norm = {.epsilon = 1e-3}}), x, vectors[0],
                   vectors[1], vectors[2], variance);
}

static Node *convolution(GraphDraft *draft, Op op) {
    Node *x = draw_image(draft, false);
    int spatial = rank_of(x) - 2;
    int64_t size[MAX_SPATIAL], groups = draw_groups(draft, extent_of(x, 1));
    Attributes attributes = {.conv = {draw_window(draft, spatial, size), groups}};
    Expr inputs = expr_div(extent_of(x, 1), fixed(groups));
    int64_t outputs = groups > 1 && one_in(draft, 2) ? 1 + one_in(draft, 3)
                      : groups > 4                   ? draw_size(draft, 5)
                                                     : draw_size(draft, 18 * draft->scale);
    Shape shape = op == OP_conv ? SHAPE(fixed(outputs * groups), inputs)
                                : SHAPE(extent_of(x, 1), fixed(outputs));
    shape = shape_join(shape, shape_fixed(spatial, size));
    Node *w = draw_parameter(draft, dtype_of(x), shape);
    for (int i = 0; i < spatial && op == OP_conv_transpose; i++)
        attributes.conv.window.after[i] -= one_in(draft, 3) ? draw(draft, 3) : 0;
    w = op == OP_conv ? w : finite_only(w); /* whose padding is no part of its meaning */
    if (op == OP_conv_transpose && !shape_is_fixed(&w->type.shape))
        reject("its weight must have a fixed shape");
    narrow_operands(draft, &x, &w, op != OP_conv);
    Node *bias = maybe_parameter(draft, x, fixed(outputs * groups));
    Node *y = op_make(op, attributes, x, w, bias);
    limit_work(draft, y, expr_div(shape_count(&shape), fixed(outputs * groups)));
    return is_float(dtype_of(y)) && one_in(draft, 5) ? batch_norm(draft, y) : y;
}

Node *make_conv(GraphDraft *draft) {
    return convolution(draft, OP_conv);
}

Node *make_conv_transpose(GraphDraft *draft) {
    return convolution(draft, OP_conv_transpose);
}

Node *make_correlate(GraphDraft *draft) {
    Node *y = convolution(draft, OP_conv);
    y = y->op == OP_conv ? y : y->inputs[0];
    if (!is_float(dtype_of(y)))
        reject("integers have no gradient");
    Node *dy = draw_operand(draft, dtype_of(y), y->type.shape);
    return graph_make(draft->graph, OP_correlate, 3, (Node *[]){y->inputs[0], y->inputs[1], dy},
                      y->at);
}

Node *make_pool(GraphDraft *draft) {
    bool averages = one_in(draft, 2);
    Node *x = draw_image(draft, averages);
    Attributes attributes = {.pool = {.ceil_mode = one_in(draft, 2)}};
    attributes.pool.window = draw_window(draft, rank_of(x) - 2, attributes.pool.size);
    attributes.pool.counts_padding = averages && one_in(draft, 2);
    attributes.pool.divisor = averages && one_in(draft, 4) ? 1 + draw(draft, 7) : 0;
    return op_make(averages ? OP_avg_pool : OP_max_pool, attributes, x);
}

Node *make_norm(GraphDraft *draft) {
    int rank = 1 + draw(draft, 4), kind = draw(draft, 8);
    const int most[] = {3, 5 * draft->scale, 9, 40 * draft->scale};
    Node *x = first_operand(draft, draw_extents(draft, rank, most + 4 - rank), true);
    int axis = one_in(draft, 2) ? rank - 1 : draw(draft, rank);
    if (kind < 3)
        return op_on_axis(kind ? OP_softmax : OP_log_softmax, x, axis);
    if (kind == 3 && rank > 1)
        return one_in(draft, 4) ? op_make(OP_dropout, ((Attributes){.dropout = {.rate = 0.5}}), x)
                                : batch_norm(draft, x);
    Axes axes = one_in(draft, 4) ? draw(draft, (int)AXIS(rank)) : AXIS(rank) - AXIS(axis);
    return op_make(OP_normalize, ((Attributes){.normalize = {axes, kind < 7, 1e-3}}), x);
}

/* Long enough to be summed in stages, or in double. */
Node *make_long_sum(GraphDraft *draft) {
    Shape shape = draw_extents(draft, 3, (int[]){4, 6, 20});
    int along = draw(draft, 3);
    Expr count = shape_count(&shape);
    shape = shape_with(&shape, along,
                       fixed((8000 + draw(draft, 50000)) / max_int(expr_hint(count), 1)));
    Node *x = draw_leaf(draft, number_dtype(draft, draw_dtype(draft), true), shape);
    Axes axes = AXIS(along) | draw(draft, 16) | (one_in(draft, 2) ? draw(draft, 16) : 0);
    if (one_in(draft, 2))
        return op_reduce(one_in(draft, 2) ? OP_sum : OP_mean, x, axes);
    return op_make(OP_normalize, ((Attributes){.normalize = {axes, 1, 1e-3}}), x);
}

/* Some masks are the same along a whole row, so that half of the rows are fully masked. */
static Node *draw_mask(GraphDraft *draft, Node *q, Expr keys) {
    Shape shape = q->type.shape;
    shape.dim[3] = keys;
    Shape own = shape;
    for (int axis = 0; axis < 4; axis++)
        own.dim[axis] = one_in(draft, axis < 2 ? 2 : 4) ? fixed(1) : own.dim[axis];
    int kind = draw(draft, 3);
    Node *mask = draw_operand(draft, kind ? BOOL : dtype_of(q), own);
    return op_broadcast(kind == 1 ? op_where(mask, op_like(q, 0), op_like(q, -INFINITY)) : mask,
                        shape);
}

Node *make_attention(GraphDraft *draft) {
    int scale = draft->scale;
    bool is_long = scale > 1 && one_in(draft, 4); /* enough for several blocks of queries */
    Shape shape = draw_extents(draft, 4, (int[]){2, 4, 9 * scale, is_long ? 5 : 9 * scale});
    shape.dim[2] = is_long ? expr_plus(shape.dim[2], 240 + 256 * one_in(draft, 4)) : shape.dim[2];
    Node *q = first_operand(draft, shape, true);
    shape = q->type.shape;
    shape.dim[1] = one_in(draft, 2) || !expr_hint(shape.dim[1])
                       ? shape.dim[1]
                       : fixed(draw_groups(draft, shape.dim[1]));
    shape.dim[2] = one_in(draft, 2) && !is_long ? shape.dim[2] : draw_extent(draft, 18 * scale);
    Node *k = draw_operand(draft, dtype_of(q), shape);
    shape.dim[3] = one_in(draft, 2) ? shape.dim[3] : draw_extent(draft, 9 * scale);
    /* Whether a value that gets no weight is read at all is not part of the meaning. */
    Node *v = draw_operand(draft, dtype_of(q), shape);
    v = v->op == OP_input && !draft->has_specials ? v : finite_only(v);
    Node *mask = one_in(draft, 2) ? draw_mask(draft, q, shape.dim[2]) : NULL;
    Attributes attributes = {.attention = {.scale = 0.25, .causal = one_in(draft, 3)}};
    attributes.attention.zero_empty = one_in(draft, 2);
    Node *y = op_make(OP_attention, attributes, q, k, v, mask);
    limit_work(draft, y, shape.dim[2]);
    return y;
}

static Node *draw_rnn_weight(GraphDraft *draft, Node *like, Expr rows, Expr columns) {
    Node *w = draw_parameter(draft, dtype_of(like), SHAPE(rows, columns));
    return op_mul(finite_only(w), op_like(w, 0.25)); /* or the recurrence would be chaotic */
}

Node *make_rnn(GraphDraft *draft) {
    int scale = draft->scale;
    Node *in[8] = {
        first_operand(draft, draw_extents(draft, 3, (int[]){5, 3 * scale, 5 * scale}), true)};
    Attributes attributes = {.rnn = {.cell = draw(draft, 4)}};
    attributes.rnn.reverse = one_in(draft, 2);
    bool lstm = attributes.rnn.cell == CELL_LSTM, projects = lstm && one_in(draft, 3);
    Expr hidden = fixed(draw_size(draft, 10 * scale)), batch = extent_of(in[0], 1);
    Expr shown = projects ? fixed(draw_size(draft, 5 * scale)) : hidden;
    Expr gates = expr_times(hidden, cell_gates(attributes.rnn.cell));
    in[1] = draw_operand(draft, dtype_of(in[0]), SHAPE(batch, shown));
    in[2] = lstm ? draw_operand(draft, dtype_of(in[0]), SHAPE(batch, hidden)) : NULL;
    in[2] = lstm && draft->has_specials ? finite_only(in[2]) : in[2]; /* a gate may underflow */
    in[3] = draw_parameter(draft, dtype_of(in[0]), SHAPE(gates, extent_of(in[0], 2)));
    in[4] = draw_rnn_weight(draft, in[0], gates, shown);
    in[5] = maybe_parameter(draft, in[0], gates);
    in[6] = maybe_parameter(draft, in[0], gates);
    in[7] = projects ? draw_rnn_weight(draft, in[0], shown, hidden) : NULL;
    return op_make_from(OP_rnn, &attributes, COUNT_OF(in), in);
}

Node *make_rnn_adjoint(GraphDraft *draft) {
    Node *y = make_rnn(draft), *w_hh = y->inputs[4];
    int gates = cell_gates(y->at->rnn.cell);
    int count = 3 + gates + (gates > 1) + (y->at->rnn.cell == CELL_LSTM);
    Node *in[9] = {draw_operand(draft, dtype_of(y), y->type.shape), w_hh, y->inputs[7]};
    Shape shape = y->type.shape;
    shape.dim[2] = expr_div(extent_of(w_hh, 0), fixed(gates));
    for (int i = 3; i < count; i++)
        in[i] = op_mul(finite_only(draw_operand(draft, dtype_of(y), shape)), op_like(y, 0.25));
    return op_make_from(OP_rnn_adjoint, y->at, count, in);
}
