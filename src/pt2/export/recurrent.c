/* RNNs, a layer and a direction at a time. PyTorch has no reversed layer by itself, so one runs
 * between two flips. Of an LSTM's cell states it gives only the last. */
#include "pt2/export/spell.h"

static Item *in_time_order(Listing *listing, const Node *rnn, Item *steps) {
    if (!rnn->at->rnn.reverse)
        return steps;
    return CALL(steps->type, "aten.flip.default", TENSOR("self", steps),
                INTS("dims", 1, (int64_t[]){0}));
}

/* In an autocast region, PyTorch may give 16 bits where a program records float32. */
static Item *in_own_dtype(Listing *listing, const Item *call, Item *result) {
    if (call->autocast <= 0)
        return result;
    return CALL(result->type, "aten._to_copy.default", TENSOR("self", result),
                DTYPE("*dtype", result->type.dtype));
}

static int list_parameters(Listing *listing, const Node *rnn, Item **parameters) {
    Node *const *in = rnn->inputs;
    Node *some_bias = in[5] ? in[5] : in[6];
    int count = 0;
    for (int i = 3; i < 8; i++) {
        Node *parameter = in[i];
        if (!parameter && some_bias && i != 7) /* it takes both biases or none */
            parameter = op_broadcast(op_like(some_bias, 0), some_bias->type.shape);
        if (parameter)
            parameters[count++] = spelled(listing, parameter);
    }
    return count;
}

Item *spell_rnn(Listing *listing, Node *node) {
    static const char *const targets[] = {[CELL_RELU] = "aten.rnn_relu.input",
                                          [CELL_TANH] = "aten.rnn_tanh.input",
                                          [CELL_LSTM] = "aten.lstm.input",
                                          [CELL_GRU] = "aten.gru.input"};
    Node *const *in = node->inputs;
    Item *x = in_time_order(listing, node, spelled(listing, in[0])), *parameters[5];
    Item *states[] = {spelled(listing, op_unsqueeze(in[1], 0)),
                      spelled(listing, in[2] ? op_unsqueeze(in[2], 0) : NULL)};
    int count = list_parameters(listing, node, parameters);
    Type type = node->type;
    type.shape.dim[2] = extent_of(in[1], 1);
    Item *steps = CALL(type, targets[node->at->rnn.cell], TENSOR("input", x),
                       in[2] ? TENSORS("hx", 2, states) : TENSOR("hx", states[0]),
                       TENSORS("params", count, parameters), FLAG("has_biases", in[5] || in[6]),
                       INT("num_layers", 1), REAL("dropout", 0), FLAG("train", false),
                       FLAG("bidirectional", false), FLAG("batch_first", false));
    listing_next_result(listing, steps, states[0]->type);
    if (listing->trainable && node->at->rnn.operands)
        steps->autocast = node->at->rnn.operands;
    Item *hidden = in_time_order(listing, node, in_own_dtype(listing, steps, steps));
    if (!in[2])
        return hidden;
    Item *last_cell =
        in_own_dtype(listing, steps, listing_next_result(listing, steps, states[1]->type));
    /* The two parts wait here for the slices that take them. */
    Item *whole = listing_refusal(listing, node->type, "it reads an LSTM's earlier cell states");
    PUSH(listing->arena, whole->spares, hidden);
    PUSH(listing->arena, whole->spares, last_cell);
    return whole;
}

static bool is_lstm(const Node *node) {
    return node->op == OP_rnn && node->at->rnn.cell == CELL_LSTM;
}

static Expr last_step(const Node *rnn) {
    return rnn->at->rnn.reverse ? fixed(0) : expr_plus(extent_of(rnn, 0), -1);
}

Item *spell_lstm_part(Listing *listing, Node *slice) {
    Node *x = slice->inputs[0], *step = x->op == OP_reshape ? x->inputs[0] : x;
    Node *rnn = step->op == OP_slice ? step->inputs[0] : step;
    if (!is_lstm(rnn) || slice->at->slice.axis != rank_of(x) - 1 || slice->at->slice.step != 1)
        return NULL;
    Expr start = slice->at->slice.start, count = slice->at->slice.count;
    Expr width = extent_of(rnn->inputs[1], 1);
    bool is_hidden = expr_is(start, 0) && expr_same(count, width);
    bool is_cell = expr_same(start, width) && expr_same(count, extent_of(rnn->inputs[2], 1));
    Item *const *parts = spelled(listing, rnn)->spares.items;
    if (x == rnn)
        return is_hidden ? parts[0] : NULL;
    if (!(is_hidden || is_cell) || x != op_select(rnn, 0, last_step(rnn)))
        return NULL;
    return CALL(slice->type, "aten.select.int", TENSOR("self", parts[is_cell]), INT("dim", 0),
                INT("index", is_cell || rnn->at->rnn.reverse ? 0 : -1));
}
