#include "graph/infer.h"

#include "base/integer.h"
#include "base/limits.h"
#include "graph/loops.h"

void reject_node(const Node *node, const char *why) {
    Text operands = text_start(node->graph->arena);
    for (int i = 0; i < node->input_count && i < 8; i++)
        if (node->inputs[i])
            text_add(&operands, "%s%s", operands.length ? ", " : " of ",
                     type_describe(operands.arena, &node->inputs[i]->type));
    reject("%s%s: %s", op_info[node->op].name, operands.chars, why);
}

void require_shape(const Node *node, const Node *operand, Shape shape, const char *why) {
    if (!operand)
        return;
    require(node, rank_of(operand) == shape.rank, why);
    for (int i = 0; i < shape.rank; i++)
        require(node, graph_assume_eq(node->graph, extent_of(operand, i), shape.dim[i]), why);
}

void require_same_dtypes(const Node *node, int first, int end) {
    for (int i = first + 1; i < end && i < node->input_count; i++)
        require(node,
                !node->inputs[i] || dtype_of(node->inputs[i]) == dtype_of(node->inputs[first]),
                "the dtypes differ");
}

static void require_axis(const Node *node, int64_t axis) {
    require(node, axis >= 0 && axis < rank_of(node->inputs[0]), "there is no such axis");
}

static void require_nonnegative(const Node *node, Expr value, const char *why) {
    require(node, graph_assume_le(node->graph, fixed(0), value), why);
}

static DType checked_dtype(const Node *node, int64_t dtype) {
    require(node, dtype >= 0 && dtype < DTYPE_COUNT, "there is no such dtype");
    return (DType)dtype;
}

static Shape checked_shape(const Node *node, const Shape *shape) {
    require(node, shape->rank >= 0 && shape->rank <= MAX_RANK, "the rank is out of range");
    for (int i = 0; i < shape->rank; i++)
        require_nonnegative(node, shape->dim[i], "an extent is negative");
    return shape_of(shape->rank, shape->dim);
}

static Type infer_leaf(const Node *node) {
    const Attributes *at = node->at;
    switch (node->op) {
    case OP_input:
        return (Type){checked_dtype(node, at->input.type.dtype), 0,
                      checked_shape(node, &at->input.type.shape)};
    case OP_weight:
        weight_check(at->weight);
        return (Type){at->weight->dtype, 0, shape_fixed(at->weight->rank, at->weight->shape)};
    case OP_constant: return (Type){.dtype = checked_dtype(node, at->constant.dtype)};
    case OP_extent: return (Type){.dtype = I64};
    default:
        require_nonnegative(node, at->extent, "the count is negative");
        return (Type){I64, 0, SHAPE(at->extent)};
    }
}

static Type infer_elementwise(const Node *node) {
    int first = node->op == OP_where;
    Type type = node->inputs[first]->type;
    for (int i = 0; i < node->input_count; i++)
        require_shape(node, node->inputs[i], type.shape, "the shapes differ");
    require_same_dtypes(node, first, node->input_count);
    switch (op_info[node->op].class) {
    case CLASS_COMPARISON: type.dtype = BOOL; break;
    case CLASS_ARITHMETIC: require(node, type.dtype != BOOL, "it takes no bool"); break;
    case CLASS_BITWISE:
        require(node, !is_float(type.dtype), "it takes no floats");
        require(node,
                type.dtype != BOOL || (node->op != OP_shift_left && node->op != OP_shift_right),
                "it takes no bool");
        break;
    case CLASS_FUNCTION:
    case CLASS_ACTIVATION: require(node, is_float(type.dtype), "it takes only floats"); break;
    case CLASS_LOWERED:
        require(node, type.dtype == F32, "it takes only f32");
        type.dtype = node->op == OP_fma ? F32 : I32;
        break;
    default:
        if (node->op == OP_cast)
            type.dtype = checked_dtype(node, node->at->cast);
        require(node, !first || dtype_of(node->inputs[0]) == BOOL, "the condition must be bool");
    }
    return type;
}

static Shape infer_reshape(const Node *node, const Shape *from) {
    Shape to = checked_shape(node, &node->at->shape);
    if (!graph_assume_eq(node->graph, shape_count(from), shape_count(&to)))
        reject_node(node, string_format(node->graph->arena, "its elements do not fill %s",
                                        shape_describe(node->graph->arena, &to)));
    return to;
}

static Shape infer_broadcast(const Node *node, const Shape *from) {
    Shape to = checked_shape(node, &node->at->shape);
    bool fits = to.rank == from->rank;
    for (int i = 0; fits && i < to.rank; i++)
        fits = expr_is(from->dim[i], 1) || graph_assume_eq(node->graph, from->dim[i], to.dim[i]);
    if (!fits)
        reject_node(node, string_format(node->graph->arena, "it cannot become %s",
                                        shape_describe(node->graph->arena, &to)));
    return to;
}

static Shape infer_permute(const Node *node, const Shape *from) {
    Shape to = {0};
    Axes seen = 0;
    for (int i = 0; i < from->rank; i++) {
        int64_t axis = node->at->order[i];
        require_axis(node, axis);
        require(node, !(seen & AXIS(axis)), "an axis is repeated");
        seen |= AXIS(axis);
        shape_push(&to, from->dim[axis]);
    }
    return to;
}

static Shape infer_slice(const Node *node, Shape shape) {
    Graph *graph = node->graph;
    int64_t axis = node->at->slice.axis, step = node->at->slice.step;
    Expr start = node->at->slice.start, count = node->at->slice.count;
    require_axis(node, axis);
    require(node, step != 0, "the step is zero");
    require_nonnegative(node, count, "the count is negative");
    /* These bounds hold of an empty slice too, so they need no case on the count. */
    Expr last = expr_add(start, expr_times(expr_plus(count, -1), step));
    Expr low = step > 0 ? start : last, high = step > 0 ? last : start;
    bool inside = expr_is(count, 0) || graph->in_idle_loop ||
                  (graph_assume_le(graph, fixed(0), low) &&
                   graph_assume_le(graph, expr_plus(high, 1), shape.dim[axis]));
    require(node, inside || graph_assume_eq(graph, count, fixed(0)), "it reaches outside the axis");
    shape.dim[axis] = count;
    return shape;
}

static Shape infer_unfold(const Node *node, Shape shape) {
    int64_t axis = node->at->unfold.axis, stride = node->at->unfold.stride;
    Expr size = node->at->unfold.size;
    require_axis(node, axis);
    require(node, stride > 0 && node->at->unfold.dilation > 0, "steps must be positive");
    require_nonnegative(node, size, "the window's size is negative");
    Expr span = expr_plus(expr_times(expr_plus(size, -1), node->at->unfold.dilation), 1);
    Expr room = expr_sub(shape.dim[axis], span);
    require_nonnegative(node, room, "the window is larger than the axis");
    shape.dim[axis] = expr_plus(expr_div(room, fixed(stride)), 1);
    shape_push(&shape, size);
    return shape;
}

static Shape infer_pad(const Node *node, Shape shape) {
    for (int i = 0; i < shape.rank; i++) {
        require_nonnegative(node, node->at->pad.before[i], "the padding is negative");
        require_nonnegative(node, node->at->pad.after[i], "the padding is negative");
        shape.dim[i] =
            expr_add(shape.dim[i], expr_add(node->at->pad.before[i], node->at->pad.after[i]));
    }
    return shape;
}

static Shape infer_concat(const Node *node, Shape shape) {
    require_axis(node, node->at->axis);
    require_same_dtypes(node, 0, node->input_count);
    int axis = (int)node->at->axis;
    Expr total = fixed(0);
    for (int i = 0; i < node->input_count; i++) {
        require(node, rank_of(node->inputs[i]) == shape.rank, "the ranks differ");
        shape.dim[axis] = extent_of(node->inputs[i], axis);
        require_shape(node, node->inputs[i], shape, "the other axes differ");
        total = expr_add(total, shape.dim[axis]);
    }
    shape.dim[axis] = total;
    return shape;
}

/* The shape that the indices, from input `first` on, pick. */
static Shape infer_picked(const Node *node, const Shape *source, int first) {
    int count = node->input_count - first;
    require(node, count <= source->rank, "there are more indices than axes");
    Shape index = node->inputs[first]->type.shape;
    for (int i = first; i < node->input_count; i++) {
        require(node, dtype_of(node->inputs[i]) == I64, "indices must be int64");
        require_shape(node, node->inputs[i], index, "the indices' shapes differ");
    }
    return shape_join(index, shape_part(source, count, source->rank));
}

static void require_combine(const Node *node, int64_t combine, Combine least) {
    require(node, combine >= least && combine <= COMBINE_MIN, "there is no such combination");
    require(node,
            dtype_of(node->inputs[0]) != BOOL || (combine != COMBINE_ADD && combine != COMBINE_MUL),
            "it takes no bool");
}

static Type infer_reduction(const Node *node, Type type) {
    Axes axes = node->at->axes;
    require(node, axes >= 0 && axes < AXIS(type.shape.rank), "there is no such axis");
    require(node, node->op != OP_mean || is_float(type.dtype), "it takes only floats");
    require(node, type.dtype != BOOL || node->op == OP_max || node->op == OP_min,
            "it takes no bool");
    for (int i = 0; i < type.shape.rank; i++)
        if (axes & AXIS(i))
            type.shape.dim[i] = fixed(1);
    return type;
}

static DType infer_quantization(const Node *node) {
    const Node *x = node->inputs[0], *scale = node->inputs[1], *zero_point = node->inputs[2];
    DType dtype = checked_dtype(node, node->at->codes.dtype);
    bool decodes = node->op == OP_dequantize;
    DType codes = decodes ? dtype_of(x) : dtype, real = decodes ? dtype : dtype_of(x);
    require(node, is_float(real) && codes >= U8 && codes <= I32,
            "it goes between floats and integers of 32 bits or fewer");
    require(node, (dtype_of(scale) == F32 || dtype_of(scale) == F64) && dtype_of(zero_point) == I32,
            "the scale must be f32 or f64, and the zero point i32");
    int64_t least = node->at->codes.least, most = node->at->codes.most, axis = node->at->codes.axis;
    require(node,
            scalar_lowest(codes).integer <= least && least <= most &&
                most <= scalar_highest(codes).integer,
            "the range of codes does not fit their dtype");
    if (axis || rank_of(scale) || rank_of(zero_point))
        require_axis(node, axis);
    for (int i = 1; i <= 2; i++)
        if (rank_of(node->inputs[i]))
            require_shape(node, node->inputs[i], SHAPE(extent_of(x, (int)axis)),
                          "there must be one scale and zero point, or one for each channel");
    return node->op == OP_fake_quantize ? real : dtype;
}

static DType infer_random(const Node *node) {
    DType dtype = checked_dtype(node, node->at->random.dtype);
    bool is_whole = node->at->random.distribution == DISTRIBUTION_INTEGERS;
    require(node, is_whole ? dtype == I64 : is_float(dtype), "it cannot draw that dtype");
    if (is_whole)
        require(
            node,
            graph_assume_le(node->graph, expr_plus(node->at->random.low, 1), node->at->random.high),
            "the range is empty");
    return dtype;
}

static Type infer_other(const Node *node) {
    Type type = node->inputs[0]->type;
    const Attributes *at = node->at;
    switch (node->op) {
    case OP_reshape: type.shape = infer_reshape(node, &type.shape); break;
    case OP_broadcast: type.shape = infer_broadcast(node, &type.shape); break;
    case OP_permute: type.shape = infer_permute(node, &type.shape); break;
    case OP_arrange: infer_permute(node, &type.shape); break;
    case OP_slice: type.shape = infer_slice(node, type.shape); break;
    case OP_unfold: type.shape = infer_unfold(node, type.shape); break;
    case OP_pad: type.shape = infer_pad(node, type.shape); break;
    case OP_concat: type.shape = infer_concat(node, type.shape); break;
    case OP_gather: type.shape = infer_picked(node, &type.shape, 1); break;
    case OP_scatter:
        require_same_dtypes(node, 0, 2);
        require_combine(node, at->indexing.combine, COMBINE_REPLACE);
        require_shape(node, node->inputs[1], infer_picked(node, &type.shape, 2),
                      "the updates do not match the indices");
        break;
    case OP_choose:
        require(node, type.dtype == BOOL && !type.shape.rank,
                "the condition must be a bool scalar");
        require_same_dtypes(node, 1, 3);
        type = node->inputs[1]->type;
        require_shape(node, node->inputs[2], type.shape, "the shapes differ");
        break;
    case OP_count:
        require(node, type.dtype == I64 && !type.shape.rank, "it takes an int64 scalar");
        require(node, expr_atom(at->extent) && expr_atom(at->extent)->is_count,
                "its extent must be a count");
        break;
    case OP_carry:
    case OP_while:
    case OP_final: return infer_loop_type(node);
    case OP_argmax:
    case OP_argmin:
        require_axis(node, at->axis);
        require_nonnegative(node, expr_plus(type.shape.dim[at->axis], -1), "the axis is empty");
        type.shape.dim[at->axis] = fixed(1);
        type.dtype = I64;
        break;
    case OP_scan:
        require_axis(node, at->scan.axis);
        require_combine(node, at->scan.combine, COMBINE_ADD);
        break;
    case OP_argsort:
        require_axis(node, at->sort.axis);
        type.dtype = I64;
        break;
    case OP_nms:
        require(node, (type.dtype == F32 || type.dtype == F64) && type.shape.rank == 2,
                "it takes a matrix of float32 or float64");
        require_shape(node, node->inputs[0], SHAPE(type.shape.dim[0], fixed(4)),
                      "each box needs 4 numbers");
        return (Type){.dtype = BOOL, .shape = SHAPE(type.shape.dim[0])};
    case OP_suppress: return (Type){.dtype = BOOL, .shape = node->inputs[1]->type.shape};
    case OP_quantize:
    case OP_dequantize:
    case OP_fake_quantize: type.dtype = infer_quantization(node); break;
    case OP_random: type.dtype = infer_random(node); break;
    case OP_ctc_loss:
    case OP_trellis: return infer_ctc_type(node);
    case OP_stack:
        require_same_dtypes(node, 0, node->input_count);
        for (int i = 0; i < node->input_count; i++)
            require_shape(node, node->inputs[i], type.shape, "the shapes differ");
        type.shape = shape_with(&type.shape, 0, fixed(node->input_count));
        break;
    case OP_exchange:
        require(node,
                (type.dtype == F32 || type.dtype == F64) && type.shape.rank == 1 &&
                    expr_is_fixed(type.shape.dim[0]),
                "it takes a vector of float32 or float64, of a fixed length");
        require(node, at->exchange == COMBINE_ADD || at->exchange == COMBINE_MAX,
                "it only adds or takes the greatest");
        break;
    case OP_await: require(node, node->inputs[0]->op == OP_exchange, "it takes an exchange"); break;
    case OP_reserve:
    case OP_repeat: break;
    default: return infer_layer_type(node);
    }
    return type;
}

static bool is_optional(Op op, int index) {
    if (op == OP_rnn)
        return index == 2 || index >= 5;
    if (op == OP_attention_adjoint || op == OP_attend)
        return index == 3 || (op == OP_attend && index > 3);
    if (op == OP_rnn_adjoint)
        return index == 2;
    return index >= op_info[op].least_inputs && op_info[op].most_inputs <= 5;
}

Type infer_type(const Node *node) {
    const OpInfo *info = &op_info[node->op];
    require(node, node->input_count >= info->least_inputs && node->input_count <= info->most_inputs,
            "the number of inputs is wrong");
    for (int i = 0; i < node->input_count; i++)
        require(node, is_optional(node->op, i) || node->inputs[i], "an input is missing");
    Type type = info->class == CLASS_LEAF        ? infer_leaf(node)
                : is_elementwise(node->op)       ? infer_elementwise(node)
                : info->class == CLASS_REDUCTION ? infer_reduction(node, node->inputs[0]->type)
                                                 : infer_other(node);
    /* A guard on a count is taken on trust, even where its bound is too small. */
    for (int i = 0; i < type.shape.rank; i++)
        require(node,
                !expr_is_fixed(type.shape.dim[i]) || type.shape.dim[i].constant >= 0 ||
                    !node->graph->has_counts,
                "no size that the data may give is large enough");
    /* Empty axes aside, so that strides cannot overflow either. */
    int64_t count = 1;
    for (int i = 0; i < type.shape.rank; i++)
        count = checked_mul(count, max_int(expr_hint(type.shape.dim[i]), 1));
    if (count > MAX_ELEMENTS)
        reject("a tensor would be %s, and the limit is 2^48 elements",
               type_describe(node->graph->arena, &type));
    return type;
}
