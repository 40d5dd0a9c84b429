#include "lower/int8/codes.h"

#include "graph/build.h"

bool same_qparams(const Quantization *a, const Quantization *b) {
    Scalar scale, zero;
    return is_per_tensor(a) && a->scale == b->scale && a->zero_point == b->zero_point &&
           a->dtype == b->dtype && node_is_constant(a->zero_point, &zero) &&
           node_is_constant(a->scale, &scale) && scale.real > 1e-30 && scale.real < 1e30;
}

/* The axis of the view that is its input's `axis`, whole and alone; or -1. */
static int axis_in_view(const Node *view, int axis) {
    const Shape *from = &view->inputs[0]->type.shape, *to = &view->type.shape;
    for (int i = 0; i < to->rank; i++) {
        bool same = view->op == OP_permute ? view->at->order[i] == axis
                    : view->op == OP_reshape
                        ? expr_same(shape_count_after(to, i), shape_count_after(from, axis))
                    : view->op == OP_slice  ? i == axis && i != view->at->slice.axis
                    : view->op == OP_unfold ? i == axis && i != view->at->unfold.axis
                                            : i == axis;
        if (same && expr_same(to->dim[i], from->dim[axis]))
            return i;
    }
    return -1;
}

static Node *on_codes(const Node *old, Node *const *inputs, int count) {
    Graph *graph = inputs[0]->graph;
    Node **codes = arena_copy(graph->arena, inputs, (size_t)old->input_count, sizeof *inputs);
    for (int i = 0; i < count; i++)
        codes[i] = inputs[i]->inputs[0];
    return graph_make(graph, old->op, old->input_count, codes, old->at);
}

/* An embedding picks each row's scale along with the row, so that the table stays codes. */
static Node *gather_rows(const Node *old, Node *const *inputs, Quantization q) {
    Node *codes = on_codes(old, inputs, 1), *index = inputs[1];
    Shape rows = shape_part(&codes->type.shape, rank_of(index) - 1, rank_of(codes));
    rows.dim[0] = shape_count(&index->type.shape);
    index = op_reshape(index, SHAPE(rows.dim[0]));
    Node **parameters[] = {&q.scale, &q.zero_point};
    for (int i = 0; i < COUNT_OF(parameters); i++)
        if (rank_of(*parameters[i]))
            *parameters[i] = op_gather(*parameters[i], 1, &index, old->at->indexing.wraps);
    return op_reshape(op_dequantize(op_reshape(codes, rows), &q, dtype_of(old)), old->type.shape);
}

static Node *pad_codes(const Node *old, Node *codes, const Quantization *q) {
    Scalar zero;
    if (old->at->pad.value.integer || !node_is_constant(q->zero_point, &zero) ||
        zero.integer < q->least || zero.integer > q->most)
        return NULL;
    return op_pad(codes, old->at->pad.before, old->at->pad.after, zero);
}

/* Every window of an undilated pool holds an element, so none gives -inf, which has no code. */
static bool windows_are_filled(const Node *pool) {
    const Window *window = &pool->at->pool.window;
    for (int i = 0; i < rank_of(pool) - 2; i++)
        if (window->dilation[i] > 1 || window->before[i] >= pool->at->pool.size[i] ||
            window->after[i] >= pool->at->pool.size[i] ||
            expr_low(extent_of(pool->inputs[0], 2 + i)) < 1)
            return false;
    return true;
}

/* These need codes that rise with their values, and the same everywhere. */
static Node *ordered_codes(const Node *old, Node *const *inputs, const Quantization *q) {
    Node *codes = inputs[0]->inputs[0];
    int64_t zero = q->zero_point->at->constant.value.integer;
    switch (old->op) {
    case OP_max_pool: return windows_are_filled(old) ? on_codes(old, inputs, 1) : NULL;
    case OP_pad: return pad_codes(old, codes, q);
    case OP_relu:
        return zero < q->least || zero > q->most
                   ? NULL
                   : op_binary(OP_maximum, codes, op_integer(codes->graph, q->dtype, zero));
    case OP_concat:
        for (int i = 1; i < old->input_count; i++) {
            if (inputs[i]->op != OP_dequantize)
                return NULL;
            Quantization other = quantization_of(inputs[i], inputs[i]->inputs);
            if (!same_qparams(q, &other) || other.least != q->least || other.most != q->most)
                return NULL;
        }
        return on_codes(old, inputs, old->input_count);
    default: return NULL;
    }
}

Node *move_codes(const Node *old, Node *const *inputs) {
    if (inputs[0]->op != OP_dequantize)
        return NULL;
    Quantization q = quantization_of(inputs[0], inputs[0]->inputs);
    Node *codes = NULL;
    if (is_view(old->op)) {
        q.axis = is_per_tensor(&q) ? 0 : axis_in_view(old, q.axis);
        codes = q.axis < 0 ? NULL : on_codes(old, inputs, 1);
    } else if (old->op == OP_gather && is_per_tensor(&q)) {
        codes = on_codes(old, inputs, 1);
    } else if (old->op == OP_gather) {
        bool by_rows = q.axis == 0 && old->input_count == 2 && rank_of(inputs[1]);
        return by_rows ? gather_rows(old, inputs, q) : NULL;
    } else if (same_qparams(&q, &q) && q.zero_point->op == OP_constant) {
        codes = ordered_codes(old, inputs, &q);
    }
    return codes ? op_dequantize(codes, &q, dtype_of(old)) : NULL;
}
