#include "graph/ctc.h"

#include "graph/build.h"

#include <math.h>

typedef struct {
    Node *by_class;              /* the log-probabilities as [B, C, T] */
    Node *time, *sample, *state; /* positions, which broadcast to [T, B, states] */
    Node *steps, *last;          /* [B, 1]: each sample's input length, and its last state */
    Node *labels;                /* [B, states], and the blank after the last */
} Lattice;

static Node *plus(Node *x, double number) {
    return op_add(x, op_like(x, number));
}

static Node *at_least_zero(Node *x) {
    return op_binary(OP_maximum, x, op_like(x, 0));
}

static Node *is_impossible(Node *logarithm) {
    return op_binary(OP_eq, logarithm, op_like(logarithm, -INFINITY));
}

static Lattice lattice_of(const Node *node, Node *const *in) {
    Graph *graph = in[0]->graph;
    Expr states = expr_plus(expr_times(extent_of(in[1], 1), 2), 1);
    Node *lengths = op_unsqueeze(in[3], 1);
    Lattice l = {.by_class = op_move_axis(in[0], 0, 2),
                 .time = op_along(op_iota(graph, extent_of(in[0], 0)), 0, 3),
                 .sample = op_along(op_iota(graph, extent_of(in[0], 1)), 0, 2),
                 .state = op_iota(graph, states),
                 .steps = op_unsqueeze(in[2], 1),
                 .last = op_add(lengths, lengths)};
    Node *one = op_like(l.state, 1), *targets = op_pad_axis(in[1], 1, fixed(0), fixed(1));
    Node *is_odd = op_binary(OP_eq, op_binary(OP_bit_and, l.state, one), one);
    l.labels = op_where(op_binary(OP_bit_and, is_odd, op_binary(OP_lt, l.state, l.last)),
                        op_take(targets, 1, op_binary(OP_shift_right, l.state, one), false),
                        op_integer(graph, I64, node->at->ctc.blank));
    return l;
}

static Node *scores_of(const Lattice *l) {
    return op_move_axis(op_gather(l->by_class, 2, (Node *[]){l->sample, l->labels}, false), 2, 0);
}

/* A path may skip the blank between two labels that differ. */
static Node *trellis_of(Node *scores, Node *labels) {
    Node *earlier =
        op_slice(op_pad_axis(labels, 1, fixed(2), fixed(0)), 1, fixed(0), extent_of(labels, 1), 1);
    Node *costs =
        op_where(op_binary(OP_ne, labels, earlier), op_like(scores, 0), op_like(scores, -INFINITY));
    return op_make_from(OP_trellis, NULL, 2, (Node *[]){scores, costs});
}

static Node *pick(const Lattice *l, Node *x, Node *time, Node *state) {
    return op_gather(x, 3, (Node *[]){time, l->sample, state}, false);
}

/* [B, 1]. A path ends in the last label, or in the blank after it. */
static Node *log_likelihoods(const Lattice *l, Node *alpha) {
    Node *in_blank = pick(l, alpha, l->steps, l->last), *never = op_like(alpha, -INFINITY);
    Node *in_label = op_where(op_binary(OP_lt, op_like(l->last, 0), l->last),
                              pick(l, alpha, l->steps, at_least_zero(plus(l->last, -1))), never);
    Node *high = op_binary(OP_maximum, in_blank, in_label);
    Node *gap = op_sub(op_binary(OP_minimum, in_blank, in_label), high);
    return op_where(is_impossible(high), never,
                    op_add(high, op_unary(OP_log1p, op_unary(OP_exp, gap))));
}

Node *ctc_losses(const Node *node, Node *const *inputs) {
    Lattice l = lattice_of(node, inputs);
    Node *total = log_likelihoods(&l, trellis_of(scores_of(&l), l.labels));
    Node *loss = op_unary(OP_neg, total);
    if (node->at->ctc.zero_infinity)
        loss = op_where(is_impossible(total), op_like(loss, 0), loss);
    return op_squeeze(loss, 1);
}

/* The backward variables are the forward ones of each sample reversed within its own lengths. */
static Node *backward_variables(const Lattice *l, Node *scores) {
    Node *time = at_least_zero(op_sub(plus(l->steps, -1), l->time));
    Node *state = at_least_zero(op_sub(l->last, l->state));
    Node *labels = op_gather(l->labels, 2, (Node *[]){l->sample, state}, false);
    return pick(l, trellis_of(pick(l, scores, time, state), labels), plus(time, 1), state);
}

Node *ctc_slopes(const Node *node, Node *const *inputs) {
    Lattice l = lattice_of(node, inputs);
    Node *scores = scores_of(&l), *alpha = trellis_of(scores, l.labels), *zero = op_like(scores, 0);
    Node *total = log_likelihoods(&l, alpha);
    Node *through = op_add(op_slice(alpha, 0, fixed(1), extent_of(scores, 0), 1),
                           op_sub(backward_variables(&l, scores), scores));
    Node *is_unused =
        op_binary(OP_bit_or, op_binary(OP_lt, l.last, l.state), is_impossible(scores));
    Node *visits = op_where(is_unused, zero, op_unary(OP_exp, op_sub(through, total)));
    visits = op_scatter(op_broadcast(zero, l.by_class->type.shape), op_move_axis(visits, 0, 2), 2,
                        (Node *[]){l.sample, l.labels}, false, COMBINE_ADD);
    Node *is_ignored = op_binary(OP_le, l.steps, l.time);
    if (node->at->ctc.zero_infinity)
        is_ignored = op_binary(OP_bit_or, is_ignored, is_impossible(total));
    return op_where(is_ignored, zero,
                    op_sub(op_unary(OP_exp, inputs[0]), op_move_axis(visits, 2, 0)));
}
