/* Gradients of views, padding, concatenation and indexing. */
#include "autograd/rules.h"

static Node *undo_unfold(const Node *unfold, Node *g) {
    Graph *graph = g->graph;
    int axis = (int)unfold->at->unfold.axis;
    Node *starts = op_mul(op_iota(graph, extent_of(g, axis)),
                          op_integer(graph, I64, unfold->at->unfold.stride));
    Node *taps = op_mul(op_iota(graph, extent_of(g, -1)),
                        op_integer(graph, I64, unfold->at->unfold.dilation));
    Node *places = op_add(op_unsqueeze(starts, 1), taps);
    Node *windows = op_move_axis(op_move_axis(g, axis, 0), rank_of(g) - 1, 1);
    Node *zeros = op_move_axis(zeros_like(unfold->inputs[0]), axis, 0);
    return op_move_axis(op_scatter(zeros, windows, 1, &places, false, COMBINE_ADD), 0, axis);
}

static Node *undo_view(const Node *view, Node *g) {
    const Node *x = view->inputs[0];
    int inverse[MAX_RANK];
    Axes repeated = 0;
    switch (view->op) {
    case OP_reshape: return op_reshape(g, x->type.shape);
    case OP_slice: return op_undo_slice(view, g);
    case OP_unfold: return undo_unfold(view, g);
    case OP_permute:
        for (int axis = 0; axis < rank_of(x); axis++)
            inverse[view->at->order[axis]] = axis;
        return op_permute(g, inverse);
    case OP_broadcast:
        for (int axis = 0; axis < rank_of(x); axis++)
            repeated |= expr_is(extent_of(x, axis), 1) ? AXIS(axis) : 0;
        return op_reduce(OP_sum, g, repeated);
    default: unreachable();
    }
}

static Node *picked(const Backward *step, Node *x) {
    return op_gather(x, step->node->input_count - 2, step->in + 2, step->at->indexing.wraps);
}

static Node *scattered(const Backward *step, Node *x, Node *updates, Combine combine) {
    return op_scatter(x, updates, step->node->input_count - 2, step->in + 2,
                      step->at->indexing.wraps, combine);
}

/* Those that equal the result share its gradient. */
static void extreme_scatter_rule(const Backward *step) {
    DType dtype = dtype_of(step->node);
    Node *kept = op_cast(op_binary(OP_eq, step->in[0], step->node), dtype);
    Node *won = op_cast(op_binary(OP_eq, step->in[1], picked(step, step->node)), dtype);
    Node *share = op_div(step->gradient, scattered(step, kept, won, COMBINE_ADD));
    GIVE(step, step->in[0], op_mul(kept, share));
    GIVE(step, step->in[1], op_mul(won, picked(step, share)));
}

/* Each factor's slope is the product of the others, found without dividing by a zero. */
static void product_scatter_rule(const Backward *step) {
    Node *zero[2], *factor[2];
    for (int i = 0; i < 2; i++) {
        Node *vanishes = compare_with(OP_eq, step->in[i], 0);
        zero[i] = op_cast(vanishes, dtype_of(step->node));
        factor[i] = op_where(vanishes, op_like(step->node, 1), step->in[i]);
    }
    Node *zeros = scattered(step, zero[0], zero[1], COMBINE_ADD);
    Node *whole = op_mul(step->gradient, scattered(step, factor[0], factor[1], COMBINE_MUL));
    for (int i = 0; i < 2; i++)
        GIVE(step, step->in[i],
             only_where(op_binary(OP_eq, i ? picked(step, zeros) : zeros, zero[i]),
                        op_div(i ? picked(step, whole) : whole, factor[i])));
}

static void scatter_rule(const Backward *step) {
    Node *g = step->gradient;
    int64_t combine = step->at->indexing.combine;
    if (combine == COMBINE_MUL) {
        product_scatter_rule(step);
    } else if (combine == COMBINE_MAX || combine == COMBINE_MIN) {
        extreme_scatter_rule(step);
    } else {
        GIVE(step, step->in[1], picked(step, g));
        GIVE(step, step->in[0],
             combine == COMBINE_ADD ? g : scattered(step, g, op_like(g, 0), COMBINE_REPLACE));
    }
}

void movement_rule(const Backward *step) {
    const Node *node = step->node;
    Node *g = step->gradient, *x = step->in[0];
    Expr start = fixed(0);
    switch (node->op) {
    case OP_pad:
        for (int axis = 0; axis < rank_of(x); axis++)
            g = op_slice(g, axis, step->at->pad.before[axis], extent_of(x, axis), 1);
        GIVE(step, x, g);
        break;
    case OP_concat:
        for (int i = 0, axis = (int)step->at->axis; i < node->input_count; i++) {
            GIVE(step, step->in[i], op_slice(g, axis, start, extent_of(step->in[i], axis), 1));
            start = expr_add(start, extent_of(step->in[i], axis));
        }
        break;
    case OP_gather:
        GIVE(step, x,
             op_scatter(zeros_like(x), g, node->input_count - 1, step->in + 1,
                        step->at->indexing.wraps, COMBINE_ADD));
        break;
    case OP_scatter: scatter_rule(step); break;
    default: GIVE(step, x, undo_view(node, g));
    }
}
