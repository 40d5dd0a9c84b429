/* LSTM, GRU and plain RNN. Every spelling has the same gate order and the same order of weights:
 * by layer, then direction, then w_ih, w_hh, [b_ih, b_hh], [w_hr]. */
#include "pt2/importer.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

typedef struct {
    Node *input, *hidden, *input_bias, *hidden_bias, *projection;
} Weights;

typedef struct {
    Node *all;   /* h at every step */
    Node *h, *c; /* after the last one; c is NULL but for an LSTM */
} States;

/* In an autocast region the file may record a float32 result, though the products are 16-bit. */
static States run_layer(const Call *call, Cell cell, bool reverse, Node *x, Node *h, Node *c,
                        const Weights *w) {
    if (!reverse && unflipped(x, 0)) { /* as a written file has a layer's second direction */
        States states = run_layer(call, cell, true, unflipped(x, 0), h, c, w);
        states.all = op_flip(states.all, 0);
        return states;
    }
    int64_t operands = dtype_of(x) == F32 ? call->importer->autocast.dtype : 0;
    Node *steps = op_make(OP_rnn, ((Attributes){.rnn = {cell, reverse, operands}}), x, h, c,
                          w->input, w->hidden, w->input_bias, w->hidden_bias, w->projection);
    Node *last = reverse ? op_select(steps, 0, fixed(0)) : op_squeeze(op_last(steps, 0), 0);
    Expr width = extent_of(h, 1);
    Node *all = op_slice(steps, 2, fixed(0), width, 1);
    Node *last_h = op_slice(last, 1, fixed(0), width, 1);
    return (States){all, last_h, c ? op_slice(last, 1, width, extent_of(c, 1), 1) : NULL};
}

static Weights weights_from(Node *const *list, int count) {
    return (Weights){list[0], list[1], count >= 4 ? list[2] : NULL, count >= 4 ? list[3] : NULL,
                     count % 2 ? list[count - 1] : NULL};
}

static void refuse_packed(Call *call) {
    const Value *sizes = arg(call, "batch_sizes");
    if (sizes->kind == VALUE_TENSOR || sizes->count)
        unsupported("packed sequences are not supported; pad them to one length");
}

/* `h` and `c` hold the initial state of each layer and direction. */
static Node *run_stack(Call *call, Cell cell, Node *h, Node *c) {
    refuse_packed(call);
    arg_ignore(call, "has_biases|weight_stride0|weight_buf|hidden_size|proj_size|dropout_state");
    int count, directions = 1 + arg_bool(call, "bidirectional", false);
    Node **weights = arg_tensors(call, "params|weight", &count);
    int64_t layers = arg_int(call, "num_layers", 1);
    int runs = layers > 0 && layers <= count ? (int)layers * directions : 0;
    int each = runs ? count / runs : 0;
    if (each < 2 || each > 5 || each * runs != count)
        reject("its %d weights do not match its layers", count);
    bool batch_first = arg_bool(call, "batch_first", false);
    Attributes between = {.dropout = {arg_bool(call, "train", false), arg_real(call, "dropout", 0),
                                      0, call->source.mode}};

    Node *x = batch_first ? op_transpose(arg_self(call), 0, 1) : arg_self(call), *outputs[2];
    Node **last_h = NEW_ARRAY(call->scratch, Node *, runs);
    Node **last_c = NEW_ARRAY(call->scratch, Node *, runs);
    for (int run = 0; run < runs; run++) {
        int direction = run % directions;
        if (run && !direction && between.dropout.rate > 0)
            x = op_make(OP_dropout, between, x);
        Weights own = weights_from(weights + run * each, each);
        Node *first_h = op_select(h, 0, fixed(run));
        States states = run_layer(call, cell, direction, x, first_h,
                                  c ? op_select(c, 0, fixed(run)) : NULL, &own);
        outputs[direction] = states.all;
        last_h[run] = op_unsqueeze(states.h, 0);
        last_c[run] = c ? op_unsqueeze(states.c, 0) : NULL;
        if (direction == directions - 1)
            x = op_concat(directions, outputs, 2);
    }
    give(call, batch_first ? op_transpose(x, 0, 1) : x);
    give(call, op_concat(runs, last_h, 0));
    /* Some versions record the final state with four dimensions. */
    call->importer->doubts_shapes |= call_records_rank(call, 1) == 4;
    return c ? op_concat(runs, last_c, 0) : NULL;
}

/* An LSTM's state is the list [h, c]. */
static void read_state(Call *call, Node **h, Node **c) {
    const Value *state = arg(call, "hx");
    *h = value_tensor(state->count == 2 ? &state->items[0] : state);
    *c = state->count == 2 ? value_tensor(&state->items[1]) : NULL;
}

static Node *generic(Call *call) {
    Node *h, *c;
    read_state(call, &h, &c);
    return run_stack(call, (Cell)call->variant, h, c);
}

/* All vendors number the cells as Cell does. */
static Cell read_mode(Call *call) {
    int64_t mode = arg_int(call, "mode", -1);
    if (mode < CELL_RELU || mode > CELL_GRU)
        reject("its mode names no kind of cell");
    return (Cell)mode;
}

static Node *vendor(Call *call) {
    Cell cell = read_mode(call);
    arg_ignore(call, "cx");
    return run_stack(call, cell, arg_tensor(call, "hx"),
                     cell == CELL_LSTM ? arg_tensor(call, "cx") : NULL);
}

/* Its input is time-major whatever batch_first says, and absent biases are fillers. */
static Node *mkldnn_layer(Call *call) {
    refuse_packed(call);
    if (read_mode(call) != CELL_LSTM)
        unsupported("it is supported only for an LSTM");
    Node *list[] = {arg_tensor(call, "weight0"), arg_tensor(call, "weight1"),
                    arg_tensor(call, "weight2"), arg_tensor(call, "weight3")};
    Weights weights = weights_from(list, arg_bool(call, "has_biases", true) ? 4 : 2);
    arg_ignore(call, "hidden_size|num_layers|bidirectional|batch_first|train");
    Node *h = arg_tensor(call, "hx_"), *c = arg_tensor(call, "cx_");
    Node *first_h = join_axes(h, 0, rank_of(h) - 1), *first_c = join_axes(c, 0, rank_of(c) - 1);
    States states = run_layer(call, CELL_LSTM, arg_bool(call, "reverse", false), arg_self(call),
                              first_h, first_c, &weights);
    give(call, states.all);
    give(call, op_reshape(states.h, h->type.shape));
    return op_reshape(states.c, c->type.shape);
}

static Node *one_step(Call *call) {
    Node *h, *c;
    read_state(call, &h, &c);
    Weights weights = {arg_tensor(call, "w_ih"), arg_tensor(call, "w_hh"),
                       arg_optional_tensor(call, "b_ih"), arg_optional_tensor(call, "b_hh"), NULL};
    States states = run_layer(call, (Cell)call->variant, false, op_unsqueeze(arg_self(call), 0), h,
                              c, &weights);
    give(call, states.h);
    return states.c;
}

const Operator recurrent_operators[] = {
    {"lstm", generic, CELL_LSTM, AUTOCASTS},
    {"gru", generic, CELL_GRU, AUTOCASTS},
    {"rnn_tanh", generic, CELL_TANH, AUTOCASTS},
    {"rnn_relu", generic, CELL_RELU, AUTOCASTS},
    {"_cudnn_rnn miopen_rnn", vendor, 0, AUTOCASTS},
    {"mkldnn_rnn_layer", mkldnn_layer, 0, AUTOCASTS},
    {"lstm_cell", one_step, CELL_LSTM, AUTOCASTS},
    {"gru_cell", one_step, CELL_GRU, AUTOCASTS},
    {"rnn_tanh_cell", one_step, CELL_TANH, AUTOCASTS},
    {"rnn_relu_cell", one_step, CELL_RELU, AUTOCASTS},
    {0},
};
