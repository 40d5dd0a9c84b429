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

static Node *picked(const Turn *turn, Node *x) {
    return op_gather(x, turn->node->input_count - 2, turn->in + 2, turn->at->indexing.wraps);
}

static Node *scattered(const Turn *turn, Node *x, Node *updates, Combine combine) {
    return op_scatter(x, updates, turn->node->input_count - 2, turn->in + 2,
                      turn->at->indexing.wraps, combine);
}

/* Those that equal the result share its gradient. */
static void extreme_scatter_rule(const Turn *turn) {
    DType dtype = dtype_of(turn->node);
    Node *kept = op_cast(op_binary(OP_eq, turn->in[0], turn->node), dtype);
    Node *won = op_cast(op_binary(OP_eq, turn->in[1], picked(turn, turn->node)), dtype);
    Node *share = op_div(turn->gradient, scattered(turn, kept, won, COMBINE_ADD));
    GIVE(turn, turn->in[0], op_mul(kept, share));
    GIVE(turn, turn->in[1], op_mul(won, picked(turn, share)));
}

/* Each factor's slope is the product of the others, found without dividing by a zero. */
static void product_scatter_rule(const Turn *turn) {
    Node *zero[2], *factor[2];
    for (int i = 0; i < 2; i++) {
        Node *vanishes = compare_with(OP_eq, turn->in[i], 0);
        zero[i] = op_cast(vanishes, dtype_of(turn->node));
        factor[i] = op_where(vanishes, op_like(turn->node, 1), turn->in[i]);
    }
    Node *zeros = scattered(turn, zero[0], zero[1], COMBINE_ADD);
    Node *whole = op_mul(turn->gradient, scattered(turn, factor[0], factor[1], COMBINE_MUL));
    for (int i = 0; i < 2; i++)
        GIVE(turn, turn->in[i],
             only_where(op_binary(OP_eq, i ? picked(turn, zeros) : zeros, zero[i]),
                        op_div(i ? picked(turn, whole) : whole, factor[i])));
}

static void scatter_rule(const Turn *turn) {
    Node *g = turn->gradient;
    int64_t combine = turn->at->indexing.combine;
    if (combine == COMBINE_MUL) {
        product_scatter_rule(turn);
    } else if (combine == COMBINE_MAX || combine == COMBINE_MIN) {
        extreme_scatter_rule(turn);
    } else {
        GIVE(turn, turn->in[1], picked(turn, g));
        GIVE(turn, turn->in[0],
             combine == COMBINE_ADD ? g : scattered(turn, g, op_like(g, 0), COMBINE_REPLACE));
    }
}

void movement_rule(const Turn *turn) {
    const Node *node = turn->node;
    Node *g = turn->gradient, *x = turn->in[0];
    Expr start = fixed(0);
    switch (node->op) {
    case OP_pad:
        for (int axis = 0; axis < rank_of(x); axis++)
            g = op_slice(g, axis, turn->at->pad.before[axis], extent_of(x, axis), 1);
        GIVE(turn, x, g);
        break;
    case OP_concat:
        for (int i = 0, axis = (int)turn->at->axis; i < node->input_count; i++) {
            GIVE(turn, turn->in[i], op_slice(g, axis, start, extent_of(turn->in[i], axis), 1));
            start = expr_add(start, extent_of(turn->in[i], axis));
        }
        break;
    case OP_gather:
        GIVE(turn, x,
             op_scatter(zeros_like(x), g, node->input_count - 1, turn->in + 1,
                        turn->at->indexing.wraps, COMBINE_ADD));
        break;
    case OP_scatter: scatter_rule(turn); break;
    default: GIVE(turn, x, undo_view(node, g));
    }
}
