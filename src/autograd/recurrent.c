/* The gradient of an RNN. Every step's state is in its result, so the gates are found again for all
 * steps at once, and only a linear recurrence is left to go step by step. */
#include "autograd/rules.h"

enum { X, H0, C0, W_IH, W_HH, B_IH, B_HH, W_HR };

typedef struct {
    const Backward *step;
    Node *given[8], *y; /* the RNN's inputs and result, in float32 at least */
    DType multiplies;   /* the dtype of the products' operands */
    int gates;
    Expr hidden, shown;
    Node *h, *c;          /* the state that each step starts from */
    Node *in, *back;      /* the gates' two parts: from the input, and from h */
    Node *unprojected;    /* an LSTM's h before w_hr */
    Node *candidate_rate; /* a GRU's: the slope of h along its candidate's input part */
    Node *operands[9];    /* of the adjoint */
    int operand_count;
} Unrolled;

static Node *columns(Node *x, Expr start, Expr count) {
    return op_slice(x, rank_of(x) - 1, start, count, 1);
}

static Node *gate_of(const Unrolled *rnn, Node *x, int gate) {
    return columns(x, expr_times(rnn->hidden, gate), rnn->hidden);
}

static Node *gate_sum(const Unrolled *rnn, int gate) {
    return op_add(gate_of(rnn, rnn->in, gate), gate_of(rnn, rnn->back, gate));
}

static Node *states_before(const Backward *step, Node *initial, Node *states) {
    bool reverse = step->at->rnn.reverse;
    Expr steps = extent_of(states, 0);
    Node *pieces[2];
    pieces[reverse] = op_unsqueeze(initial, 0);
    pieces[!reverse] = op_slice(states, 0, fixed(reverse), expr_plus(steps, -1), 1);
    return op_concat(2, pieces, 0);
}

static Node *product(const Unrolled *rnn, Node *a, Node *b) {
    return op_matmul(op_round_to(a, rnn->multiplies), op_round_to(b, rnn->multiplies));
}

static Node *linear(const Unrolled *rnn, Node *x, Node *weight, Node *bias) {
    x = product(rnn, x, op_transpose(weight, 0, 1));
    return bias ? op_add(x, bias) : x;
}

static Node *sigmoid_slope(Node *y) {
    return op_mul(y, taken_from(1, y));
}

static Node *tanh_slope(Node *y) {
    return taken_from(1, op_mul(y, y));
}

static void add_factor(Unrolled *rnn, Node *factor) {
    rnn->operands[rnn->operand_count++] = factor;
}

static void lstm_factors(Unrolled *rnn) {
    Node *shown = op_unary(OP_tanh, columns(rnn->y, rnn->shown, rnn->hidden));
    Node *gate[4];
    for (int i = 0; i < 4; i++)
        gate[i] = op_unary(i == 2 ? OP_tanh : OP_sigmoid, gate_sum(rnn, i));
    add_factor(rnn, op_mul(gate[2], sigmoid_slope(gate[0])));
    add_factor(rnn, op_mul(rnn->c, sigmoid_slope(gate[1])));
    add_factor(rnn, op_mul(gate[0], tanh_slope(gate[2])));
    add_factor(rnn, op_mul(shown, sigmoid_slope(gate[3])));
    add_factor(rnn, gate[1]);
    add_factor(rnn, op_mul(gate[3], tanh_slope(shown)));
    rnn->unprojected = op_mul(gate[3], shown);
}

static void gru_factors(Unrolled *rnn) {
    Node *reset = op_unary(OP_sigmoid, gate_sum(rnn, 0)),
         *keep = op_unary(OP_sigmoid, gate_sum(rnn, 1));
    Node *past = gate_of(rnn, rnn->back, 2);
    Node *fresh = op_unary(OP_tanh, op_add(gate_of(rnn, rnn->in, 2), op_mul(reset, past)));
    rnn->candidate_rate = op_mul(taken_from(1, keep), tanh_slope(fresh));
    add_factor(rnn, op_mul(op_mul(rnn->candidate_rate, past), sigmoid_slope(reset)));
    add_factor(rnn, op_mul(op_sub(rnn->h, fresh), sigmoid_slope(keep)));
    add_factor(rnn, op_mul(rnn->candidate_rate, reset));
    add_factor(rnn, keep);
}

static Unrolled unroll(const Backward *step) {
    Node **in = step->in, *y = widened(step->node);
    Cell cell = (Cell)step->at->rnn.cell;
    Unrolled rnn = {.step = step,
                    .y = y,
                    .multiplies = rnn_operand_dtype(step->node),
                    .gates = cell_gates(cell),
                    .hidden = expr_div(extent_of(in[W_HH], 0), fixed(cell_gates(cell))),
                    .shown = extent_of(in[H0], 1),
                    .operands = {widened(step->gradient), widened(in[W_HH]), widened(in[W_HR])},
                    .operand_count = 3};
    for (int i = 0; i < COUNT_OF(rnn.given); i++)
        rnn.given[i] = widened(in[i]);
    in = rnn.given;
    rnn.h = states_before(step, in[H0], columns(y, fixed(0), rnn.shown));
    rnn.c = in[C0] ? states_before(step, in[C0], columns(y, rnn.shown, rnn.hidden)) : NULL;
    rnn.in = linear(&rnn, in[X], in[W_IH], in[B_IH]);
    rnn.back = linear(&rnn, rnn.h, in[W_HH], in[B_HH]);
    if (cell == CELL_LSTM)
        lstm_factors(&rnn);
    else if (cell == CELL_GRU)
        gru_factors(&rnn);
    else
        add_factor(&rnn, cell == CELL_TANH ? tanh_slope(y) : op_cast(exceeds(y, 0), dtype_of(y)));
    return rnn;
}

static Node *all_rows(Node *x) {
    return op_reshape(x, SHAPE(expr_mul(extent_of(x, 0), extent_of(x, 1)), extent_of(x, 2)));
}

static Node *weight_gradient(const Unrolled *rnn, Node *output_gradient, Node *input) {
    return product(rnn, op_transpose(all_rows(output_gradient), 0, 1), all_rows(input));
}

void rnn_rule(const Backward *step) {
    Unrolled rnn = unroll(step);
    Attributes at = {.rnn = step->at->rnn};
    at.rnn.operands = is_half(rnn.multiplies) ? rnn.multiplies : 0;
    Node **in = step->in,
         *adjoint = op_make_from(OP_rnn_adjoint, &at, rnn.operand_count, rnn.operands);
    Expr width = expr_times(rnn.hidden, rnn.gates);
    Node *back = columns(adjoint, fixed(0), width), *dh = columns(adjoint, width, rnn.shown),
         *front = back;
    if (rnn.candidate_rate)
        front = op_concat(2,
                          (Node *[]){columns(back, fixed(0), expr_times(rnn.hidden, 2)),
                                     op_mul(dh, rnn.candidate_rate)},
                          2);
    Node *first = op_select(
        adjoint, 0, step->at->rnn.reverse ? expr_plus(extent_of(adjoint, 0), -1) : fixed(0));
    Node *kept = rnn.gates > 1 ? columns(first, expr_add(width, rnn.shown), rnn.hidden) : NULL;
    Node *dh0 = product(&rnn, columns(first, fixed(0), width), rnn.given[W_HH]);
    GIVE(step, in[H0], rnn.candidate_rate ? op_add(dh0, kept) : dh0);
    GIVE(step, in[C0], kept);
    GIVE(step, in[X], product(&rnn, front, rnn.given[W_IH]));
    GIVE(step, in[W_IH], weight_gradient(&rnn, front, rnn.given[X]));
    GIVE(step, in[W_HH], weight_gradient(&rnn, back, rnn.h));
    GIVE(step, in[B_IH], op_reduce(OP_sum, front, AXIS(0) | AXIS(1)));
    GIVE(step, in[B_HH], op_reduce(OP_sum, back, AXIS(0) | AXIS(1)));
    GIVE(step, in[W_HR], weight_gradient(&rnn, dh, rnn.unprojected));
}
