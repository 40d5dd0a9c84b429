/* Gradients of matmul and the convolutions, as more of the same. */
#include "autograd/rules.h"

#include "graph/norms.h"

static Node *transposed(Node *x) {
    return op_transpose(x, rank_of(x) - 2, rank_of(x) - 1);
}

static Node *as_matrix(Node *x) {
    return op_reshape(x, SHAPE(count_along_axes(x, AXIS(rank_of(x) - 1) - 1), extent_of(x, -1)));
}

/* The one matrix that b repeats over the batch, or NULL. */
static Node *shared_matrix(Node *b) {
    Node *source = b->op == OP_broadcast ? b->inputs[0] : b;
    bool whole = expr_same(extent_of(source, -2), extent_of(b, -2)) &&
                 expr_same(extent_of(source, -1), extent_of(b, -1));
    return whole && expr_is(count_along_axes(source, AXIS(rank_of(b) - 2) - 1), 1) ? source : NULL;
}

static bool is_stored_transposed(const Node *x) {
    x = x->op == OP_reshape ? x->inputs[0] : x;
    return x->op == OP_permute && x->at->order[rank_of(x) - 1] != rank_of(x) - 1;
}

void matmul_rule(const Backward *step) {
    Node *a = step->in[0], *b = step->in[1], *g = step->gradient, *shared = shared_matrix(b);
    GIVE(step, a, op_matmul(g, transposed(shared ? shared : b)));
    if (shared) { /* the batch joins the sum, so no gradient is stored for each of its members */
        a = as_matrix(a);
        g = as_matrix(g);
        b = shared;
    }
    /* A gradient is best laid out as the value that it belongs to. */
    GIVE(step, b,
         is_stored_transposed(b) ? transposed(op_matmul(transposed(g), a))
                                 : op_matmul(transposed(a), g));
}

/* The last window may stop short of the padded input's end, by up to a stride less one. */
static Node *spread_back(const Backward *step) {
    const Node *x = step->in[0];
    Attributes at = {.conv = step->at->conv};
    Window *window = &at.conv.window;
    for (int i = 0; i < rank_of(x) - 2; i++) {
        Expr span = expr_times(expr_plus(extent_of(step->in[1], 2 + i), -1), window->dilation[i]);
        Expr room = expr_plus(expr_sub(extent_of(x, 2 + i), span),
                              window->before[i] + window->after[i] - 1);
        window->after[i] -= expr_high(expr_mod(room, fixed(window->stride[i])));
    }
    Node *dx = op_make(OP_conv_transpose, at, step->gradient, step->in[1]);
    for (int axis = 2; axis < rank_of(x); axis++)
        dx = op_slice(dx, axis, fixed(0), extent_of(x, axis), 1);
    return dx;
}

static void transposed_conv_rule(const Backward *step) {
    Attributes at = {.conv = step->at->conv};
    Node *g = step->gradient;
    for (int i = 0; i < rank_of(g) - 2; i++) {
        int64_t *after = &at.conv.window.after[i];
        if (*after < 0) { /* no tap reaches that part of the output */
            g = op_pad_axis(g, 2 + i, fixed(0), fixed(*after));
            *after = 0;
        }
    }
    GIVE(step, step->in[0], op_make(OP_conv, at, g, step->in[1]));
    GIVE(step, step->in[1], op_make(OP_correlate, at, g, step->in[1], step->in[0]));
}

void conv_rule(const Backward *step) {
    Node *g = step->gradient;
    GIVE(step, input_of(step->node, 2), op_reduce(OP_sum, g, (AXIS(rank_of(g)) - 1) & ~AXIS(1)));
    if (step->node->op == OP_conv_transpose) {
        transposed_conv_rule(step);
        return;
    }
    GIVE(step, step->in[0], spread_back(step));
    GIVE(step, step->in[1],
         op_make(OP_correlate, (Attributes){.conv = step->at->conv}, step->in[0], step->in[1], g));
}

/* dv comes just before dk, so that one kernel can give both. */
void attention_rule(const Backward *step) {
    Node *inputs[] = {step->in[0], step->in[1],   step->in[2], input_of(step->node, 3),
                      step->node,  step->gradient};
    ensure(!wants(step, inputs[3]) && step->at->attention.dropout_rate == 0);
    Attributes at = {.attention = step->at->attention};
    for (int i = 2; i >= 0; i--) {
        at.attention.gives = GIVES_DQ + i;
        GIVE(step, step->in[i], op_make_from(OP_attention_adjoint, &at, COUNT_OF(inputs), inputs));
    }
}
