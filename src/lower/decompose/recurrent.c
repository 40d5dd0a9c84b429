/* Recurrent layers and their adjoints, as loops over time. */
#include "lower/decompose/decomposer.h"

enum { RNN_X, RNN_H0, RNN_C0, RNN_W_IH, RNN_W_HH, RNN_B_IH, RNN_B_HH, RNN_W_HR };

typedef struct {
    Cell cell;
    DType operands;          /* of the products */
    Expr hidden, shown;      /* the widths of the gates and of h */
    Node *inputs;            /* [T, B, gates * H]: every step's input, projected */
    Node *candidate_bias;    /* a GRU adds this part of b_hh before its reset gate acts */
    Multiplier recurrent[4]; /* one for each gate, so that a unit's gates meet in registers */
    Multiplier projection;
} Recurrence;

static Node *gate_part(const Recurrence *r, Node *x, int axis, int gate) {
    return op_slice(x, axis, expr_times(r->hidden, gate), r->hidden, 1);
}

static Node *input_bias(Recurrence *r, Node **in) {
    Node *bias = in[RNN_B_HH];
    if (bias && r->cell == CELL_GRU) {
        r->candidate_bias = gate_part(r, bias, 0, 2);
        bias = op_pad(op_slice(bias, 0, fixed(0), expr_times(r->hidden, 2), 1), &(Expr){0},
                      &r->hidden, (Scalar){0});
    }
    return bias && in[RNN_B_IH] ? op_add(bias, in[RNN_B_IH]) : bias ? bias : in[RNN_B_IH];
}

/* Weights that change are packed once for all the steps, which repays it even for one sample. */
static Expr rows_of_steps(Decomposer *d, const Node *rnn, const Node *w) {
    Expr batch = extent_of(rnn, 1);
    bool repays = !traits_of(d->analysis, w)->frozen &&
                  expr_high(batch) < FEWEST_ROWS_TO_PACK_FOR &&
                  expr_hint(extent_of(rnn, 0)) >= 2 * (int64_t)FEWEST_ROWS_TO_PACK_FOR;
    return repays ? fixed(FEWEST_ROWS_TO_PACK_FOR) : batch;
}

/* One of the equal parts of a weight [n, k]. */
static Multiplier weight_multiplier(Decomposer *d, Node *w, int part, int parts, Expr rows) {
    Node *scales = take_scales(d, &w);
    Expr count = expr_div(extent_of(w, 0), fixed(parts)), start = expr_times(count, part);
    Multiplier result = multiplier_create(d, op_transpose(op_slice(w, 0, start, count, 1), 0, 1), 0,
                                          rows, parts - 1);
    result.scales = scales ? op_slice(scales, 0, start, count, 1) : NULL;
    return result;
}

static Recurrence recurrence_create(Decomposer *d, const Node *old, Node **in) {
    Cell cell = (Cell)old->at->rnn.cell;
    int gates = cell_gates(cell);
    Expr batch = extent_of(in[RNN_X], 1);
    Recurrence r = {.cell = cell,
                    .operands = rnn_operand_dtype(old),
                    .hidden = expr_div(extent_of(in[RNN_W_IH], 0), fixed(gates)),
                    .shown = extent_of(in[RNN_H0], 1)};
    static const int multiplied[] = {RNN_X, RNN_W_IH, RNN_W_HH, RNN_W_HR};
    for (int i = 0; i < COUNT_OF(multiplied); i++)
        in[multiplied[i]] = op_round_to(in[multiplied[i]], r.operands);
    Node *bias = input_bias(&r, in);
    Multiplier w =
        weight_multiplier(d, in[RNN_W_IH], 0, 1, expr_mul(extent_of(in[RNN_X], 0), batch));
    r.inputs = multiply(d, gathered_for_panels(d, in[RNN_X], &w), &w);
    r.inputs = bias ? op_add(r.inputs, bias) : r.inputs;
    Expr rows = rows_of_steps(d, old, in[RNN_W_HH]);
    for (int gate = 0; gate < gates; gate++)
        r.recurrent[gate] = weight_multiplier(d, in[RNN_W_HH], gate, gates, rows);
    if (in[RNN_W_HR])
        r.projection = weight_multiplier(d, in[RNN_W_HR], 0, 1, rows);
    return r;
}

static Node *sigmoid_of_sum(const Decomposer *d, Node *a, Node *b) {
    return decompose_activation(d, OP_sigmoid, op_add(a, b));
}

/* Returns the new h, and replaces an LSTM's c. `back` gets each gate's product with the old h. */
static Node *advance(Decomposer *d, const Recurrence *r, Expr step, Node *h, Node **c,
                     Node **back) {
    Node *in[4] = {0};
    for (int gate = 0; gate < cell_gates(r->cell); gate++) {
        in[gate] = gate_part(r, op_select(r->inputs, 0, step), 1, gate);
        back[gate] = multiply(d, op_round_to(h, r->operands), &r->recurrent[gate]);
    }
    switch (r->cell) {
    case CELL_RELU: return decompose_activation(d, OP_relu, op_add(in[0], back[0]));
    case CELL_TANH: return op_unary(OP_tanh, op_add(in[0], back[0]));
    case CELL_LSTM: {
        Node *kept = op_mul(sigmoid_of_sum(d, in[1], back[1]), *c);
        Node *candidate = op_unary(OP_tanh, op_add(in[2], back[2]));
        *c = op_add(kept, op_mul(sigmoid_of_sum(d, in[0], back[0]), candidate));
        Node *shown = op_unary(OP_tanh, *c);
        h = op_mul(sigmoid_of_sum(d, in[3], back[3]), shown);
        return r->projection.node ? multiply(d, op_round_to(h, r->operands), &r->projection) : h;
    }
    case CELL_GRU: {
        Node *past = r->candidate_bias ? op_add(back[2], r->candidate_bias) : back[2];
        Node *fresh =
            op_unary(OP_tanh, op_add(in[2], op_mul(sigmoid_of_sum(d, in[0], back[0]), past)));
        Node *change = op_sub(h, fresh);
        return op_add(fresh, op_mul(sigmoid_of_sum(d, in[1], back[1]), change));
    }
    }
    unreachable();
}

static Node *slot_part(Node *history, Expr slot, Expr start, Expr count) {
    return op_slice(op_select(history, 0, slot), 1, start, count, 1);
}

static Node *state_part(const Recurrence *r, Node *history, Expr slot, bool cell) {
    return slot_part(history, slot, cell ? r->shown : fixed(0), cell ? r->hidden : r->shown);
}

static void write_state(Loop *loop, const Recurrence *r, Expr slot, Node *h, Node *c) {
    loop_write(loop, state_part(r, loop->inputs[0], slot, false), h);
    if (c)
        loop_write(loop, state_part(r, loop->inputs[0], slot, true), c);
}

static Node *reserve_history(Node *like, Shape shape) {
    shape.dim[0] = expr_plus(shape.dim[0], 1);
    /* Rows that lie a power of two apart would crowd into a part of the cache. */
    if (expr_is(expr_mod(shape.dim[2], fixed(256)), 0))
        shape.dim[2] = expr_plus(shape.dim[2], 16);
    return loop_reserve(like, shape);
}

/* x, if the node is a run of its elements along the axis, from `start`; otherwise NULL. */
static const Node *sliced_operand(const Node *node, int axis, Expr start) {
    return node->op == OP_slice && node->at->slice.axis == axis && node->at->slice.step == 1 &&
                   expr_same(node->at->slice.start, start)
               ? node->inputs[0]
               : NULL;
}

static const Node *unreshaped(const Node *node) {
    return node->op == OP_reshape ? node->inputs[0] : node;
}

/* The RNN, if the node is the h that each of its steps starts from; otherwise NULL. */
static const Node *rnn_of_starting_states(const Node *node) {
    if (node->op != OP_concat || node->at->axis != 0 || node->input_count != 2)
        return NULL;
    for (int reverse = 0; reverse < 2; reverse++) {
        const Node *first = node->inputs[reverse];
        const Node *rnn = sliced_operand(node->inputs[!reverse], 0, fixed(reverse));
        if (rnn && rnn->op != OP_rnn)
            rnn = sliced_operand(rnn, 2, fixed(0));
        if (rnn && rnn->op == OP_rnn && rnn->at->rnn.reverse == reverse &&
            unreshaped(first) == unreshaped(rnn->inputs[RNN_H0]) &&
            expr_is(extent_of(first, 0), 1) && expr_same(extent_of(node, 0), extent_of(rnn, 0)) &&
            expr_same(extent_of(node, 2), extent_of(rnn->inputs[RNN_H0], 1)))
            return rnn;
    }
    return NULL;
}

/* The RNN, if the node is those states times its recurrent weights, which its gradient asks for. */
static const Node *rnn_of_recurrent_products(const Node *node) {
    const Node *rnn = node->op == OP_matmul ? rnn_of_starting_states(node->inputs[0]) : NULL;
    if (!rnn || rnn->at->rnn.operands || is_half(dtype_of(rnn)))
        return NULL;
    const Node *w = node->inputs[1];
    w = w->op == OP_broadcast ? w->inputs[0] : w;
    if (w->op != OP_reshape || !expr_is(extent_of(w, 0), 1) ||
        !expr_same(extent_of(w, 1), extent_of(w->inputs[0], 0)))
        return NULL;
    w = w->inputs[0];
    return w->op == OP_permute && w->inputs[0] == rnn->inputs[RNN_W_HH] && w->at->order[0] == 1
               ? rnn
               : NULL;
}

/* A GPU finds them again in one large product, for less than its steps would take to store them. */
static bool keeps_recurrent_products(const Decomposer *d, const Node *rnn) {
    FOR_EACH (node, rnn->graph->nodes)
        if (d->target.device->prepacks && rnn_of_recurrent_products(*node) == rnn)
            return true;
    return false;
}

Node *kept_recurrent_products(const Decomposer *d, const Node *old) {
    const Node *rnn = rnn_of_recurrent_products(old);
    return rnn ? map_find(&d->recurrent_products, &rnn, sizeof rnn) : NULL;
}

/* The history has a slot for the initial state beside those of the steps, so each step reads its
 * neighbour's slot and nothing is copied. */
Node *decompose_rnn(Decomposer *d, const Node *old, Node **inputs) {
    Recurrence r = recurrence_create(d, old, inputs);
    bool reverse = old->at->rnn.reverse;
    int kept_gates = keeps_recurrent_products(d, old) ? cell_gates(r.cell) : 0;
    Expr steps = extent_of(old, 0), states = extent_of(old, 2),
         products = expr_times(r.hidden, kept_gates);
    Shape shape = old->type.shape;
    shape.dim[2] = expr_add(states, products);
    Loop start = loop_open(reserve_history(inputs[RNN_X], shape), fixed(1), false);
    write_state(&start, &r, reverse ? steps : fixed(0), inputs[RNN_H0], inputs[RNN_C0]);
    Node *history = loop_close(&start);

    Loop loop = loop_open(history, steps, false);
    Expr step = reverse ? expr_sub(expr_plus(steps, -1), loop.iteration) : loop.iteration;
    Expr previous = expr_plus(step, reverse);
    Node *c = inputs[RNN_C0] ? state_part(&r, history, previous, true) : NULL;
    Node *back[4] = {0};
    Node *h = advance(d, &r, step, state_part(&r, history, previous, false), &c, back);
    Expr slot = expr_plus(step, !reverse);
    write_state(&loop, &r, slot, h, c);
    for (int gate = 0; gate < kept_gates; gate++)
        loop_write(&loop, gate_part(&r, slot_part(history, slot, states, products), 1, gate),
                   back[gate]);
    history = op_slice(loop_close(&loop), 0, fixed(!reverse), steps, 1);
    if (kept_gates)
        *map_slot(&d->recurrent_products, &old, sizeof old) =
            op_slice(history, 2, states, products, 1);
    return op_slice(history, 2, fixed(0), states, 1);
}

Node *decompose_rnn_adjoint(Decomposer *d, const Node *old, Node **inputs) {
    Node *dy = inputs[0], **factors = inputs + 3;
    Cell cell = (Cell)old->at->rnn.cell;
    int gates = cell_gates(cell);
    bool descends = !old->at->rnn.reverse;
    Expr steps = extent_of(old, 0), rows = rows_of_steps(d, old, inputs[1]),
         hidden = extent_of(factors[0], 2);
    Expr shown = extent_of(inputs[1], 1), width = expr_times(hidden, gates),
         kept_at = expr_add(width, shown);
    DType operands = rnn_operand_dtype(old);
    Multiplier recurrent = multiplier_create(d, op_round_to(inputs[1], operands), 0, rows, 0);
    Multiplier projection = inputs[2]
                                ? multiplier_create(d, op_round_to(inputs[2], operands), 0, rows, 0)
                                : (Multiplier){0};
    Loop start = loop_open(reserve_history(dy, old->type.shape), fixed(1), false);
    Node *empty = op_select(start.inputs[0], 0, descends ? steps : fixed(0));
    loop_write(&start, empty, op_broadcast(op_like(dy, 0), empty->type.shape));
    Node *history = loop_close(&start);

    Loop loop = loop_open(history, steps, false);
    Expr step = descends ? expr_sub(expr_plus(steps, -1), loop.iteration) : loop.iteration;
    Expr last = expr_plus(step, descends), slot = expr_plus(step, !descends);
    Node *last_gates = op_round_to(slot_part(history, last, fixed(0), width), operands);
    Node *dh = op_add(multiply(d, last_gates, &recurrent), slot_part(dy, step, fixed(0), shown));
    if (cell == CELL_GRU)
        dh = op_add(dh, slot_part(history, last, kept_at, hidden));
    Node *unit = projection.node ? multiply(d, op_round_to(dh, operands), &projection) : dh,
         *state = unit;
    if (cell == CELL_LSTM)
        state = op_add(op_add(op_mul(unit, op_select(factors[5], 0, step)),
                              slot_part(dy, step, shown, hidden)),
                       slot_part(history, last, kept_at, hidden));
    loop_write(&loop, slot_part(history, slot, width, shown), dh);
    for (int i = 0; i < gates + (gates > 1); i++)
        loop_write(
            &loop, slot_part(history, slot, i < gates ? expr_times(hidden, i) : kept_at, hidden),
            op_mul(cell == CELL_LSTM && i == 3 ? unit : state, op_select(factors[i], 0, step)));
    history = op_slice(loop_close(&loop), 0, fixed(!descends), steps, 1);
    return op_slice(history, 2, fixed(0), extent_of(old, 2), 1);
}
