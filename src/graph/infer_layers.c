/* The type rules of contractions, pools, norms, attention and RNNs. */
#include "graph/infer.h"

#include "base/integer.h"

/* No real window comes near it, and below it no sum or product of window fields overflows. */
static const int64_t window_limit = 1 << 30;

static bool in_window_range(int64_t value, int64_t least) {
    return value >= least && value <= window_limit;
}

static int spatial_rank(const Node *node, const Window *window) {
    int rank = rank_of(node->inputs[0]) - 2;
    require(node, rank >= 1 && rank <= MAX_SPATIAL, "the input needs one to three spatial axes");
    for (int i = 0; i < rank; i++) {
        require(node,
                in_window_range(window->stride[i], 1) && in_window_range(window->dilation[i], 1),
                "a stride or dilation is out of range");
        require(node,
                in_window_range(window->before[i], 0) &&
                    in_window_range(window->after[i],
                                    node->op == OP_conv_transpose ? -window_limit : 0),
                "the padding is out of range");
    }
    return rank;
}

static void require_positive(const Node *node, Expr value, const char *why) {
    require(node, graph_assume_le(node->graph, fixed(1), value), why);
}

/* The input positions that one window covers. */
static Expr window_span(const Window *window, int axis, Expr size) {
    return expr_plus(expr_times(expr_plus(size, -1), window->dilation[axis]), 1);
}

static Expr count_windows(const Node *node, const Window *window, int axis, Expr size, bool ceil) {
    Expr input = extent_of(node->inputs[0], 2 + axis), stride = fixed(window->stride[axis]);
    Expr room = expr_sub(expr_plus(input, window->before[axis] + window->after[axis]),
                         window_span(window, axis, size));
    Expr count = expr_plus(ceil ? expr_ceil_div(room, stride) : expr_div(room, stride), 1);
    if (ceil) /* No window starts beyond the input. */
        count = expr_min(count, expr_ceil_div(expr_plus(input, window->before[axis]), stride));
    require_positive(node, count, "the window is larger than the padded input");
    return count;
}

static Shape infer_conv(const Node *node) {
    const Node *x = node->inputs[0], *w = node->inputs[1];
    const Window *window = &node->at->conv.window;
    int64_t groups = node->at->conv.groups;
    int rank = spatial_rank(node, window);
    bool transposed = node->op == OP_conv_transpose;
    require(node, rank_of(w) == rank_of(x), "the ranks of input and weight differ");
    require(node,
            groups > 0 &&
                graph_assume_eq(node->graph, expr_mod(extent_of(w, 0), fixed(groups)), fixed(0)),
            "the groups do not divide the channels");
    Expr all = extent_of(w, 0), grouped = expr_times(extent_of(w, 1), groups);
    require(node, graph_assume_eq(node->graph, extent_of(x, 1), transposed ? all : grouped),
            "the input's channels do not match the weight");
    Shape shape = SHAPE(extent_of(x, 0), transposed ? grouped : all);
    if (node->op != OP_correlate)
        require_shape(node, input_of(node, 2), SHAPE(shape.dim[1]), "the bias does not match");
    for (int i = 0; i < rank; i++) {
        Expr size = extent_of(w, 2 + i);
        require_positive(node, size, "the kernel is empty");
        if (!transposed) {
            shape_push(&shape, count_windows(node, window, i, size, false));
            continue;
        }
        require_positive(node, extent_of(x, 2 + i), "the input is empty");
        Expr full = expr_add(expr_times(expr_plus(extent_of(x, 2 + i), -1), window->stride[i]),
                             window_span(window, i, size));
        shape_push(&shape, expr_plus(full, -window->before[i] - window->after[i]));
        require_positive(node, shape.dim[2 + i], "the padding leaves no output");
    }
    return shape;
}

static Shape infer_pool(const Node *node) {
    int rank = spatial_rank(node, &node->at->pool.window);
    Shape shape = shape_part(&node->inputs[0]->type.shape, 0, 2);
    for (int i = 0; i < rank; i++) {
        require(node, in_window_range(node->at->pool.size[i], 1), "the window is out of range");
        shape_push(&shape, count_windows(node, &node->at->pool.window, i,
                                         fixed(node->at->pool.size[i]), node->at->pool.ceil_mode));
    }
    return shape;
}

static Shape infer_matmul(const Node *node) {
    const Node *a = node->inputs[0], *b = node->inputs[1];
    require(node, rank_of(a) >= 2 && rank_of(b) == rank_of(a), "it needs matrices of equal rank");
    Shape shape = a->type.shape, batch = shape_part(&shape, 0, shape.rank - 2);
    require_shape(node, b, shape_join(batch, SHAPE(extent_of(a, -1), extent_of(b, -1))),
                  "the shapes do not match");
    shape.dim[shape.rank - 1] = extent_of(b, -1);
    return shape;
}

static bool has_dtype(const Node *optional, DType dtype) {
    return !optional || dtype_of(optional) == dtype;
}

static Shape infer_attention(const Node *node, DType dtype) {
    const Node *q = node->inputs[0], *k = node->inputs[1], *v = node->inputs[2];
    const Node *mask = input_of(node, 3);
    require(node, rank_of(q) == 4 && rank_of(k) == 4 && rank_of(v) == 4, "it needs four axes");
    Expr batch = extent_of(q, 0), heads = extent_of(q, 1), queries = extent_of(q, 2);
    Expr groups = extent_of(k, 1), keys = extent_of(k, 2);
    require_shape(node, k, SHAPE(batch, groups, keys, extent_of(q, 3)), "the keys do not match");
    require_shape(node, v, SHAPE(batch, groups, keys, extent_of(v, 3)), "the values do not match");
    require_shape(node, mask, SHAPE(batch, heads, queries, keys), "the mask does not match");
    require(node,
            expr_same(heads, groups) ||
                (expr_hint(groups) > 0 &&
                 graph_assume_eq(node->graph, expr_mod(heads, groups), fixed(0))),
            "the key heads do not divide the query heads");
    require(node, !mask || dtype_of(mask) == BOOL || dtype_of(mask) == dtype,
            "the mask must be bool or of the queries' dtype");
    require(node, !node->at->attention.operands || is_half((DType)node->at->attention.operands),
            "weights are rounded only to 16 bits");
    return SHAPE(batch, heads, queries, extent_of(v, 3));
}

static Shape infer_attention_adjoint(const Node *node) {
    DType dtype = dtype_of(node->inputs[0]);
    Shape result = infer_attention(node, dtype);
    int64_t gives = node->at->attention.gives;
    require(node, gives >= GIVES_DQ && gives <= GIVES_DV, "it gives dq, dk or dv");
    for (int i = 4; i < node->input_count; i++) {
        require_shape(node, node->inputs[i], result, "the result or its gradient does not match");
        require(node, has_dtype(node->inputs[i], dtype), "the dtypes differ");
    }
    return node->inputs[gives - GIVES_DQ]->type.shape;
}

static Shape infer_attend(const Node *node, DType dtype) {
    Shape result = infer_attention(node, dtype), rows = shape_part(&result, 0, 3);
    int64_t gives = node->at->attention.gives;
    require_shape(node, input_of(node, 4), rows, "the ends do not match");
    require(node, has_dtype(input_of(node, 4), I32), "the ends must be int32");
    if (gives == GIVES_RESULT || gives == GIVES_STATISTICS)
        return gives == GIVES_RESULT ? result : shape_with(&rows, 0, fixed(2));
    return node->inputs[gives - GIVES_DQ]->type.shape;
}

static Shape infer_rnn(const Node *node) {
    Node *const *in = node->inputs;
    int64_t cell = node->at->rnn.cell;
    require(node, cell >= CELL_RELU && cell <= CELL_GRU, "there is no such cell");
    require(node, (cell == CELL_LSTM) == (in[2] != NULL) && (cell == CELL_LSTM || !in[7]),
            "an LSTM, and only an LSTM, has a cell state and may have a projection");
    require(node, rank_of(in[0]) == 3 && rank_of(in[1]) == 2 && (!in[2] || rank_of(in[2]) == 2),
            "the input needs three axes and the state two");
    Expr batch = extent_of(in[0], 1), output = extent_of(in[1], 1);
    Expr hidden = in[7] ? extent_of(in[2], 1) : output,
         gates = expr_times(hidden, cell_gates(cell));
    require_shape(node, in[1], SHAPE(batch, output), "the hidden state does not match");
    require_shape(node, in[2], SHAPE(batch, hidden), "the cell state does not match");
    require_shape(node, in[3], SHAPE(gates, extent_of(in[0], 2)),
                  "the input weight does not match");
    require_shape(node, in[4], SHAPE(gates, output), "the recurrent weight does not match");
    require_shape(node, in[5], SHAPE(gates), "a bias does not match");
    require_shape(node, in[6], SHAPE(gates), "a bias does not match");
    require_shape(node, in[7], SHAPE(output, hidden), "the projection does not match");
    return SHAPE(extent_of(in[0], 0), batch, in[2] ? expr_add(output, hidden) : output);
}

static Shape infer_rnn_adjoint(const Node *node) {
    Node *const *in = node->inputs;
    int64_t cell = node->at->rnn.cell;
    require(node, cell >= CELL_RELU && cell <= CELL_GRU, "there is no such cell");
    int gates = cell_gates(cell);
    require(node, node->input_count == 3 + gates + (gates > 1) + (cell == CELL_LSTM),
            "the number of factors is wrong");
    require(node, rank_of(in[1]) == 2 && rank_of(in[3]) == 3 && (cell == CELL_LSTM || !in[2]),
            "the operands do not match");
    Shape shape = in[3]->type.shape;
    for (int i = 4; i < node->input_count; i++)
        require_shape(node, in[i], shape, "the factors' shapes differ");
    Expr hidden = shape.dim[2], shown = in[2] ? extent_of(in[1], 1) : hidden;
    require_shape(node, in[1], SHAPE(expr_times(hidden, gates), shown),
                  "the weight does not match");
    require_shape(node, in[2], SHAPE(shown, hidden), "the projection does not match");
    shape.dim[2] = cell == CELL_LSTM ? expr_add(shown, hidden) : shown;
    require_shape(node, in[0], shape, "the gradient does not match");
    shape.dim[2] = expr_add(shown, expr_times(hidden, gates + (gates > 1)));
    return shape;
}

/* The shape of a contraction's second operand. */
static Shape second_operand(const Node *node, Shape batch, Shape depth) {
    Expr columns = node->at->contract.columns, width = fixed(node->at->contract.width);
    if (!width.constant)
        return shape_join(shape_join(batch, depth), SHAPE(columns));
    shape_push(&batch, expr_ceil_div(columns, width));
    return shape_join(shape_join(batch, depth), SHAPE(width));
}

static Shape infer_contraction(const Node *node) {
    const Shape *a = &node->inputs[0]->type.shape;
    int64_t batch_axes = node->at->contract.batch_axes, depth_axes = node->at->contract.depth_axes;
    int end = a->rank - (node->op == OP_pack);
    require(node,
            batch_axes >= 0 && depth_axes >= 0 && batch_axes <= end &&
                depth_axes <= end - batch_axes && node->at->contract.width >= (node->op == OP_pack),
            "the axes do not add up");
    Shape batch = shape_part(a, 0, (int)batch_axes);
    Shape depth = shape_part(a, end - (int)depth_axes, end);
    Shape columns = SHAPE(node->at->contract.columns);
    if (node->op == OP_pack) {
        require_shape(node, node->inputs[0], shape_join(shape_join(batch, depth), columns),
                      "the axes do not add up");
        return second_operand(node, batch, depth);
    }
    require_shape(node, node->inputs[1], second_operand(node, batch, depth),
                  "the shapes do not match");
    return shape_join(shape_part(a, 0, end - (int)depth_axes), columns);
}

static Type infer_groups(const Node *node) {
    const Node *x = node->inputs[GROUPED_INPUT], *panels = node->inputs[GROUPED_PANELS];
    const Node *x_scales = input_of(node, GROUPED_INPUT_SCALES),
               *offsets = input_of(node, GROUPED_OFFSETS);
    Expr columns = node->at->contract.columns, width = fixed(node->at->contract.width);
    require(node,
            rank_of(x) == 3 && rank_of(panels) == 5 && width.constant > 0 &&
                !node->at->contract.batch_axes && !node->at->contract.siblings,
            "the axes do not add up");
    Expr rows = extent_of(x, 0), groups = extent_of(x, 1), words = extent_of(panels, 2);
    Expr count = expr_ceil_div(columns, width), depth = extent_of(x, 2);
    Expr word = extent_of(panels, 4), bytes = expr_mul(words, word);
    require(node,
            expr_is_fixed(depth) && depth.constant > 0 && depth.constant <= 32 &&
                (expr_same(depth, bytes) || expr_same(depth, expr_times(bytes, 2))),
            "the codes do not fill their words");
    require_shape(node, panels, SHAPE(count, groups, words, width, word),
                  "the panels do not match");
    require_shape(node, node->inputs[GROUPED_SCALES], SHAPE(count, groups, width),
                  "the scales do not match");
    require_shape(node, x_scales, SHAPE(rows, groups), "the input's scales do not match");
    require_shape(node, offsets, SHAPE(rows, groups), "the offsets do not match");
    require(node,
            (dtype_of(x) == I8 || (dtype_of(x) == F32 && !offsets)) &&
                (dtype_of(panels) == U8 || dtype_of(panels) == I8) &&
                register_dtype(dtype_of(node->inputs[GROUPED_SCALES])) == F32 &&
                has_dtype(x_scales, F32) && has_dtype(offsets, I32),
            "the dtypes do not match");
    return (Type){F32, .shape = SHAPE(rows, columns)};
}

static void check_batch_norm(const Node *node) {
    require(node, rank_of(node->inputs[0]) >= 2, "the input needs a channel axis");
    for (int i = 1; i < 5; i++) {
        require(node, is_float(dtype_of(node->inputs[i])), "it takes only floats");
        require_shape(node, node->inputs[i], SHAPE(extent_of(node->inputs[0], 1)),
                      "a parameter does not match the channels");
    }
}

Type infer_layer_type(const Node *node) {
    Type type = node->inputs[0]->type;
    const Attributes *at = node->at;
    Op op = node->op;
    if (op == OP_contract_groups)
        return infer_groups(node);
    bool any_number = op == OP_matmul || op == OP_conv || op == OP_conv_transpose ||
                      op == OP_max_pool || op == OP_pack || op == OP_contract;
    require(node, any_number ? type.dtype != BOOL : is_float(type.dtype),
            any_number ? "it takes no bool" : "it takes only floats");
    if (op != OP_batch_norm && op != OP_contract) /* whose operands may differ in width */
        require_same_dtypes(node, 0,
                            op_info[op].attributes == ATTRIBUTES_ATTENTION ? 3 : node->input_count);
    if (op_info[op].attributes == ATTRIBUTES_RNN && at->rnn.operands)
        require(node, type.dtype == F32 && is_half((DType)at->rnn.operands),
                "only float32 operands are rounded, and only to 16 bits");
    Axes axes = 0;
    switch (op) {
    case OP_matmul: type.shape = infer_matmul(node); break;
    case OP_conv:
    case OP_conv_transpose: type.shape = infer_conv(node); break;
    case OP_max_pool:
    case OP_avg_pool: type.shape = infer_pool(node); break;
    case OP_batch_norm: check_batch_norm(node); break;
    case OP_normalize: axes = at->normalize.axes; break;
    case OP_softmax:
    case OP_log_softmax: axes = at->axis >= 0 && at->axis < MAX_RANK ? AXIS(at->axis) : -1; break;
    case OP_dropout:
        require(node, at->dropout.rate >= 0 && at->dropout.rate <= 1, "the rate is out of range");
        axes = at->dropout.shared;
        break;
    case OP_attention:
        require(node, at->attention.gives == GIVES_RESULT, "it gives only its result");
        type.shape = infer_attention(node, type.dtype);
        break;
    case OP_attention_adjoint: type.shape = infer_attention_adjoint(node); break;
    case OP_attend:
        type.dtype = register_dtype(type.dtype);
        type.shape = infer_attend(node, type.dtype);
        break;
    case OP_rnn: type.shape = infer_rnn(node); break;
    case OP_correlate:
        require_shape(node, node->inputs[2], infer_conv(node), "the gradient does not match");
        type = node->inputs[1]->type;
        break;
    case OP_rnn_adjoint: type.shape = infer_rnn_adjoint(node); break;
    case OP_pack: type.shape = infer_contraction(node); break;
    case OP_contract:
        type.shape = infer_contraction(node);
        type.dtype = register_dtype(is_float(type.dtype) ? type.dtype : dtype_of(node->inputs[1]));
        break;
    default: unreachable();
    }
    require(node, axes >= 0 && axes < AXIS(type.shape.rank), "there is no such axis");
    return type;
}
