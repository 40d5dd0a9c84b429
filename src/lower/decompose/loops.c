/* Attention and recurrent layers, as loops over small graphs. */
#include "lower/decompose/decomposer.h"

#include "base/integer.h"

#include <math.h>

/* The queries of one head that are scored together. */
typedef struct {
    Expr batch, head, start, count;
} Block;

static Node *pick_head(Node *x, Expr batch, Expr head) {
    return op_select(op_select(x, 0, batch), 0, head);
}

static Node *pick_block(Node *x, const Block *block) {
    return op_slice(pick_head(x, block->batch, block->head), 0, block->start, block->count, 1);
}

/* Enough queries to repay reading the keys, and few enough that their scores stay in cache. */
static Expr count_blocks(const Decomposer *d, Expr queries, Expr keys) {
    enum { FEWEST_QUERIES = 24, MOST_QUERIES = 256 };
    int64_t fit =
        d->target.device->l2_bytes / 4 / (int64_t)sizeof(float) / max_int(expr_hint(keys), 1);
    int64_t most = max_int(min_int(fit, MOST_QUERIES), FEWEST_QUERIES);
    return expr_high(queries) <= most ? fixed(1) : expr_ceil_div(queries, fixed(most));
}

/* One head's part of x [B, G, K, n]: packed in the loop if only this iteration will use it. */
static Multiplier head_multiplier(Decomposer *d, Node *x, const Multiplier *whole, Expr batch,
                                  Expr group, Expr rows) {
    if (!whole->node)
        return multiplier_create(d, pick_head(x, batch, group), 0, rows, 0);
    Multiplier part = *whole;
    part.node = pick_head(whole->node, batch, group);
    part.attributes.contract.batch_axes = 0;
    return part;
}

static Node *mask_scores(const Node *old, Node *scores, Node *mask, const Block *block) {
    Graph *graph = scores->graph;
    Node *never = op_like(scores, -INFINITY);
    if (mask) {
        mask = pick_block(mask, block);
        scores = dtype_of(mask) == BOOL ? op_where(mask, scores, never) : op_add(scores, mask);
    }
    if (!old->at->attention.causal)
        return scores;
    Node *query =
        op_add(op_along(op_iota(graph, block->count), 0, 2), op_extent(graph, block->start));
    Node *key = op_iota(graph, extent_of(scores, 1));
    return op_where(op_binary(OP_le, op_cast(key, I32), op_cast(query, I32)), scores, never);
}

static Node *replace_value(Node *x, double from, double to) {
    return op_where(op_binary(OP_eq, x, op_like(x, from)), op_like(x, to), x);
}

Node *decompose_attention(Decomposer *d, const Node *old, Node **inputs) {
    Node *whole = attend_at_once(d, old, inputs);
    if (whole)
        return whole;
    Node *q = inputs[0], *keys = op_transpose(inputs[1], 2, 3), *values = inputs[2];
    Expr batch = extent_of(q, 0), heads = extent_of(q, 1), queries = extent_of(q, 2);
    Expr sharing = expr_div(heads, extent_of(keys, 1));
    Expr blocks = count_blocks(d, queries, extent_of(keys, 3)),
         rows = expr_ceil_div(queries, blocks);
    Multiplier all_keys = {0}, all_values = {0};
    if (!expr_is(blocks, 1)) {
        all_keys = multiplier_create(d, keys, 2, rows, 0);
        all_values = multiplier_create(d, values, 2, rows, 0);
    }
    /* Heads side by side, as the projection that follows wants them. */
    Node *memory = loop_reserve(q, SHAPE(batch, queries, heads, extent_of(values, 3)));
    Loop loop = loop_open(memory, expr_mul(expr_mul(batch, heads), blocks), true);
    Expr pair = expr_div(loop.iteration, blocks);
    /* The last block overlaps the one before, which writes some rows twice with equal values. */
    Block block = {
        expr_div(pair, heads), expr_mod(pair, heads),
        expr_min(expr_mul(expr_mod(loop.iteration, blocks), rows), expr_sub(queries, rows)), rows};
    Expr group = expr_div(block.head, sharing);

    Multiplier k = head_multiplier(d, keys, &all_keys, block.batch, group, rows);
    Node *scores =
        op_mul(multiply(d, pick_block(q, &block), &k), op_like(q, old->at->attention.scale));
    scores = mask_scores(old, scores, inputs[3], &block);
    Node *greatest = op_reduce(OP_max, scores, AXIS(1));
    if (old->at->attention.zero_empty)
        greatest = replace_value(greatest, -INFINITY, 0);
    Node *powers = op_unary(OP_exp, op_sub(scores, greatest));
    Node *scale = op_div(op_like(q, 1), replace_value(op_reduce(OP_sum, powers, AXIS(1)), 0, 1));
    Multiplier v = head_multiplier(d, values, &all_values, block.batch, group, rows);
    Node *result = op_mul(multiply(d, powers, &v), scale);
    loop_write(&loop, pick_block(op_transpose(memory, 1, 2), &block), result);
    return op_transpose(loop_close(&loop), 1, 2);
}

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
    r.inputs = multiply(d, in[RNN_X], &w);
    r.inputs = bias ? op_add(r.inputs, bias) : r.inputs;
    for (int gate = 0; gate < gates; gate++)
        r.recurrent[gate] = weight_multiplier(d, in[RNN_W_HH], gate, gates, batch);
    if (in[RNN_W_HR])
        r.projection = weight_multiplier(d, in[RNN_W_HR], 0, 1, batch);
    return r;
}

static Node *sigmoid_of_sum(Node *a, Node *b) {
    return decompose_activation(OP_sigmoid, op_add(a, b));
}

/* Returns the new h, and replaces an LSTM's c. */
static Node *advance(Decomposer *d, const Recurrence *r, Expr step, Node *h, Node **c) {
    Node *in[4] = {0}, *back[4] = {0};
    for (int gate = 0; gate < cell_gates(r->cell); gate++) {
        in[gate] = gate_part(r, op_select(r->inputs, 0, step), 1, gate);
        back[gate] = multiply(d, op_round_to(h, r->operands), &r->recurrent[gate]);
    }
    switch (r->cell) {
    case CELL_RELU: return decompose_activation(OP_relu, op_add(in[0], back[0]));
    case CELL_TANH: return op_unary(OP_tanh, op_add(in[0], back[0]));
    case CELL_LSTM: {
        Node *kept = op_mul(sigmoid_of_sum(in[1], back[1]), *c);
        Node *candidate = op_unary(OP_tanh, op_add(in[2], back[2]));
        *c = op_add(kept, op_mul(sigmoid_of_sum(in[0], back[0]), candidate));
        Node *shown = op_unary(OP_tanh, *c);
        h = op_mul(sigmoid_of_sum(in[3], back[3]), shown);
        return r->projection.node ? multiply(d, op_round_to(h, r->operands), &r->projection) : h;
    }
    case CELL_GRU: {
        Node *past = r->candidate_bias ? op_add(back[2], r->candidate_bias) : back[2];
        Node *fresh =
            op_unary(OP_tanh, op_add(in[2], op_mul(sigmoid_of_sum(in[0], back[0]), past)));
        Node *change = op_sub(h, fresh);
        return op_add(fresh, op_mul(sigmoid_of_sum(in[1], back[1]), change));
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

/* The history has a slot for the initial state beside those of the steps, so each step reads its
 * neighbour's slot and nothing is copied. */
Node *decompose_rnn(Decomposer *d, const Node *old, Node **inputs) {
    Recurrence r = recurrence_create(d, old, inputs);
    bool reverse = old->at->rnn.reverse;
    Expr steps = extent_of(old, 0);
    Shape shape = old->type.shape;
    Loop start = loop_open(reserve_history(inputs[RNN_X], shape), fixed(1), false);
    write_state(&start, &r, reverse ? steps : fixed(0), inputs[RNN_H0], inputs[RNN_C0]);
    Node *history = loop_close(&start);

    Loop loop = loop_open(history, steps, false);
    Expr step = reverse ? expr_sub(expr_plus(steps, -1), loop.iteration) : loop.iteration;
    Expr previous = expr_plus(step, reverse);
    Node *c = inputs[RNN_C0] ? state_part(&r, history, previous, true) : NULL;
    Node *h = advance(d, &r, step, state_part(&r, history, previous, false), &c);
    write_state(&loop, &r, expr_plus(step, !reverse), h, c);
    history = op_slice(loop_close(&loop), 0, fixed(!reverse), steps, 1);
    return op_slice(history, 2, fixed(0), extent_of(old, 2), 1);
}

Node *decompose_rnn_adjoint(Decomposer *d, const Node *old, Node **inputs) {
    Node *dy = inputs[0], **factors = inputs + 3;
    Cell cell = (Cell)old->at->rnn.cell;
    int gates = cell_gates(cell);
    bool descends = !old->at->rnn.reverse;
    Expr steps = extent_of(old, 0), batch = extent_of(old, 1), hidden = extent_of(factors[0], 2);
    Expr shown = extent_of(inputs[1], 1), width = expr_times(hidden, gates),
         kept_at = expr_add(width, shown);
    DType operands = rnn_operand_dtype(old);
    Multiplier recurrent = multiplier_create(d, op_round_to(inputs[1], operands), 0, batch, 0);
    Multiplier projection =
        inputs[2] ? multiplier_create(d, op_round_to(inputs[2], operands), 0, batch, 0)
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
