/* Decides which nodes to compute and when to free them. Their meanings are in interpret_*.c. */
#include "graph/interpret_ops.h"

#include "graph/counts.h"
#include "graph/loops.h"
#include "graph/signature.h"

#include <string.h>

typedef LIST(const Node *) NodeStack;

typedef struct {
    Arena *home; /* holds the value; NULL until it is computed */
    Value value;
    int uses; /* that are still to come */
} Slot;

typedef struct {
    Arena *arena;
    const Tensor *inputs;
    int64_t *sizes;
    Slot *slots; /* by node id */
    NodeStack wanted, released;
    int open_loops; /* inside which a use frees nothing, since the next turn may come to it again */
} Interpreter;

int64_t value_span(const Value *value, int first, int end) {
    uint64_t span = 1; /* it can wrap only in an empty tensor, where nothing is read */
    for (int axis = first; axis < end; axis++)
        span *= (uint64_t)value->shape[axis];
    return (int64_t)span;
}

int64_t value_stride(const Value *value, int axis) {
    return value_span(value, axis + 1, value->rank);
}

int64_t *strided_offsets(Arena *arena, int rank, const int64_t *shape, const int64_t *strides) {
    int64_t total = 1, count = 1;
    for (int axis = 0; axis < rank; axis++)
        total *= shape[axis];
    int64_t *offsets = NEW_ARRAY(arena, int64_t, total);
    for (int axis = rank - 1; axis >= 0 && total; count *= shape[axis--])
        for (int64_t i = 1; i < shape[axis]; i++)
            for (int64_t j = 0; j < count; j++)
                offsets[i * count + j] = offsets[j] + i * strides[axis];
    return offsets;
}

static void widen(const Tensor *tensor, Value *value) {
    for (int64_t i = 0; i < value->count; i++)
        value->data[i] = scalar_load(tensor->dtype, tensor->data, i);
}

static Tensor narrow(Arena *arena, const Value *value) {
    Tensor tensor = tensor_create(arena, value->dtype, value->rank, value->shape);
    for (int64_t i = 0; i < value->count; i++)
        scalar_store(value->dtype, tensor.data, i, value->data[i]);
    return tensor;
}

static void copy_value(const Value *from, Value *to) {
    memcpy(to->data, from->data, (size_t)to->count * sizeof(Scalar));
}

static void interpret_elementwise(const Step *step) {
    int count = step->node->input_count;
    for (int64_t i = 0; i < step->result->count; i++) {
        Scalar operands[3];
        for (int j = 0; j < count; j++)
            operands[j] = step->inputs[j].data[i];
        if (!evaluate_element(step->node->op, step->inputs[count - 1].dtype, step->result->dtype,
                              operands, &step->result->data[i]))
            reject("integer division by zero");
    }
}

static void interpret_weight(const Step *step) {
    Tensor tensor = weight_read(step->scratch, step->at->weight);
    widen(&tensor, step->result);
}

static void interpret_iota(const Step *step) {
    for (int64_t i = 0; i < step->result->count; i++)
        step->result->data[i].integer = i;
}

static void interpret_count(const Interpreter *interpreter, const Step *step) {
    const Graph *graph = step->node->graph;
    copy_value(&step->inputs[0], step->result);
    signature_settle(graph, symbol_of_count(step->node), step->result->data[0].integer,
                     interpreter->sizes);
    FOR_EACH (guard, graph->guards)
        signature_check(step->scratch, graph, guard, interpreter->sizes);
}

static void interpret_step(const Interpreter *interpreter, const Step *step) {
    const Value *inputs = step->inputs;
    Value *result = step->result;
    switch (step->node->op) {
    case OP_input: widen(&interpreter->inputs[step->at->input.index], result); break;
    case OP_weight: interpret_weight(step); break;
    case OP_constant: result->data[0] = step->at->constant.value; break;
    case OP_extent: result->data[0].integer = expr_evaluate(step->at->extent, step->sizes); break;
    case OP_iota: interpret_iota(step); break;
    /* clang-format off */
    case OP_cast: case OP_where: case OP_maximum: case OP_minimum: case OP_eq: case OP_ne:
    case OP_lt: case OP_le: case OP_neg: case OP_abs: case OP_add: case OP_sub: case OP_mul:
    case OP_div: case OP_fmod: case OP_pow: case OP_bit_not: case OP_bit_and: case OP_bit_or:
    case OP_bit_xor: case OP_shift_left: case OP_shift_right: case OP_sqrt: case OP_floor:
    case OP_ceil: case OP_trunc: case OP_rint: case OP_exp: case OP_exp2: case OP_expm1:
    case OP_log: case OP_log2: case OP_log10: case OP_log1p: case OP_sin: case OP_cos:
    case OP_tan: case OP_asin: case OP_acos: case OP_atan: case OP_sinh: case OP_cosh:
    case OP_tanh: case OP_asinh: case OP_acosh: case OP_atanh: case OP_erf: case OP_erfc:
    case OP_lgamma: case OP_atan2: case OP_hypot: case OP_copysign: case OP_relu: case OP_sigmoid:
    case OP_silu: case OP_gelu: case OP_gelu_tanh: case OP_hardsigmoid: case OP_hardswish:
    case OP_fma: case OP_round_within:
        /* clang-format on */
        interpret_elementwise(step);
        break;
    case OP_detach:
    case OP_surrogate:
    case OP_reshape:
    case OP_arrange: copy_value(&inputs[0], result); break;
    case OP_dropout:
        ensure(!step->at->dropout.training);
        copy_value(&inputs[0], result);
        break;
    case OP_broadcast:
    case OP_permute:
    case OP_slice:
    case OP_unfold: interpret_view(step); break;
    case OP_pad: interpret_pad(step); break;
    case OP_concat: interpret_concat(step); break;
    case OP_gather: interpret_gather(step); break;
    case OP_scatter: interpret_scatter(step); break;
    case OP_choose: copy_value(&inputs[inputs[0].data[0].integer ? 1 : 2], result); break;
    case OP_count: interpret_count(interpreter, step); break;
    case OP_carry: refuse_escape(step->node);
    case OP_while: break;
    case OP_final: copy_value(&inputs[1], result); break;
    case OP_sum:
    case OP_product:
    case OP_mean:
    case OP_max:
    case OP_min: interpret_reduction(step); break;
    case OP_argmax:
    case OP_argmin: interpret_argmax(step); break;
    case OP_scan: interpret_scan(step); break;
    case OP_argsort: interpret_argsort(step); break;
    case OP_nms: interpret_nms(step); break;
    case OP_quantize:
    case OP_dequantize:
    case OP_fake_quantize: interpret_quantization(step); break;
    case OP_matmul: interpret_matmul(step); break;
    case OP_conv: interpret_conv(step); break;
    case OP_conv_transpose: interpret_conv_transpose(step); break;
    case OP_max_pool:
    case OP_avg_pool: interpret_pool(step); break;
    case OP_batch_norm: interpret_batch_norm(step); break;
    case OP_normalize: interpret_normalize(step); break;
    case OP_softmax:
    case OP_log_softmax: interpret_softmax(step); break;
    case OP_attention: interpret_attention(step); break;
    case OP_attention_adjoint: interpret_attention_adjoint(step); break;
    case OP_rnn: interpret_rnn(step); break;
    case OP_ctc_loss: interpret_ctc_loss(step); break;
    case OP_trellis: interpret_trellis(step); break;
    case OP_correlate: interpret_correlate(step); break;
    case OP_rnn_adjoint: interpret_rnn_adjoint(step); break;
    case OP_pack: interpret_pack(step); break;
    case OP_contract: interpret_contract(step); break;
    case OP_random:
    case OP_exchange:
    case OP_await:
    case OP_stack:
    case OP_contract_groups:
    case OP_suppress:
    case OP_attend:
    case OP_reserve:
    case OP_repeat: unsupported("the interpreter cannot run %s", op_info[step->node->op].name);
    }
}

static void compute(Interpreter *interpreter, const Node *node) {
    enum { MOST_OPTIONAL_INPUTS = 8 };
    Blame blame;
    blame_push(&blame, "layer", node->layer);
    Slot *slot = &interpreter->slots[node->id];
    Tensor type = {dtype_of(node), .rank = rank_of(node)};
    type_settle(&node->type, interpreter->sizes, &type);
    Value *result = &slot->value;
    *result = (Value){.dtype = type.dtype, .rank = type.rank, .count = tensor_count(&type)};
    memcpy(result->shape, type.shape, sizeof type.shape);
    slot->home = arena_create(interpreter->arena);
    result->data = NEW_ARRAY(slot->home, Scalar, result->count);

    Arena *scratch = arena_create(interpreter->arena);
    Value *inputs = NEW_ARRAY(scratch, Value, node->input_count + MOST_OPTIONAL_INPUTS);
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i])
            inputs[i] = interpreter->slots[node->inputs[i]->id].value;
    if (result->count)
        interpret_step(interpreter,
                       &(Step){node, node->at, inputs, result, interpreter->sizes, scratch});
    OpClass class = op_info[node->op].class;
    if (class != CLASS_LEAF && class != CLASS_VIEW && !is_elementwise(node->op))
        for (int64_t i = 0; i < result->count; i++)
            result->data[i] = scalar_convert(result->data[i], type.dtype, type.dtype);
    arena_free(scratch);
    blame_pop(&blame);
}

static void release_inputs_later(Interpreter *interpreter, const Node *node) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i])
            PUSH(interpreter->arena, interpreter->released, node->inputs[i]);
    for (const Node *count = NULL; (count = next_count_read(node, count));)
        PUSH(interpreter->arena, interpreter->released, count);
}

/* A node that loses its last use uncomputed lay in a branch not taken, and gives up its own. */
static void release_inputs(Interpreter *interpreter, const Node *user) {
    release_inputs_later(interpreter, user);
    while (interpreter->released.count) {
        const Node *node = interpreter->released.items[--interpreter->released.count];
        Slot *slot = &interpreter->slots[node->id];
        if (--slot->uses)
            continue;
        if (!slot->home)
            release_inputs_later(interpreter, node);
        arena_free(slot->home);
        *slot = (Slot){0};
    }
}

static const Node *first_missing_input(const Interpreter *interpreter, const Node *node) {
    const Slot *slots = interpreter->slots;
    if (node->op == OP_while)
        return NULL;
    for (const Node *count = NULL; (count = next_count_read(node, count));)
        if (!slots[count->id].home)
            return count;
    if (node->op == OP_choose) {
        const Slot *condition = &slots[node->inputs[0]->id];
        const Node *next = node->inputs[!condition->home                   ? 0
                                        : condition->value.data[0].integer ? 1
                                                                           : 2];
        return slots[next->id].home ? NULL : next;
    }
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && !slots[node->inputs[i]->id].home)
            return node->inputs[i];
    }
    return NULL;
}

static void run_loop(Interpreter *interpreter, const Node *loop);

static const Value *value_of(Interpreter *interpreter, const Node *goal) {
    NodeStack *wanted = &interpreter->wanted;
    int waiting = wanted->count;
    if (!interpreter->slots[goal->id].home)
        PUSH(interpreter->arena, *wanted, goal);
    while (wanted->count > waiting) {
        const Node *node = wanted->items[wanted->count - 1];
        const Node *missing = first_missing_input(interpreter, node);
        if (missing) {
            PUSH(interpreter->arena, *wanted, missing);
            continue;
        }
        wanted->count--;
        if (node->op == OP_while)
            run_loop(interpreter, node);
        compute(interpreter, node);
        if (!interpreter->open_loops)
            release_inputs(interpreter, node);
    }
    return &interpreter->slots[goal->id].value;
}

/* The nodes that depend on the loop's carries, and those. */
static NodeStack find_body(Arena *arena, const Node *loop) {
    const Node *head = loop->inputs[0];
    bool *varies = NEW_ARRAY(arena, bool, loop->id - head->id);
    NodeStack body = {0};
    for (int id = head->id; id < loop->id; id++) {
        const Node *node = loop->graph->nodes.items[id];
        bool *own = &varies[id - head->id];
        *own = node == head;
        for (int i = 0; i < node->input_count; i++) {
            int input = node->inputs[i] ? node->inputs[i]->id : -1;
            *own |= input >= head->id && varies[input - head->id];
        }
        for (const Node *count = NULL; (count = next_count_read(node, count));)
            *own |= count->id >= head->id && varies[count->id - head->id];
        if (*own)
            PUSH(arena, body, node);
    }
    return body;
}

static Slot copy_of(Interpreter *interpreter, const Node *node) {
    Slot copy = {.value = *value_of(interpreter, node), .home = arena_create(interpreter->arena)};
    copy.value.data =
        arena_copy(copy.home, copy.value.data, (size_t)copy.value.count, sizeof(Scalar));
    return copy;
}

static void replace(Slot *slot, Slot fresh) {
    arena_free(slot->home);
    *slot = (Slot){fresh.home, fresh.value, slot->uses};
}

/* Leaves the last values in the carries' slots. */
static void run_loop(Interpreter *interpreter, const Node *loop) {
    Arena *scratch = arena_create(interpreter->arena);
    NodeStack body = find_body(scratch, loop);
    Slot *next = NEW_ARRAY(scratch, Slot, loop->input_count), *slots = interpreter->slots;
    interpreter->open_loops++;
    for (int turns = 0; !turns || slots[loop->inputs[0]->id].value.data[0].integer; turns++) {
        if (turns > MAX_TURNS)
            reject_endless_loop(loop->layer);
        for (int i = 0; i < loop->input_count; i += 2)
            next[i] =
                copy_of(interpreter, turns ? loop->inputs[i + 1] : loop->inputs[i]->inputs[0]);
        FOR_EACH (node, body) {
            replace(&slots[(*node)->id], (Slot){0});
            if ((*node)->op == OP_count)
                interpreter->sizes[symbol_of_count(*node)] = UNSETTLED;
        }
        for (int i = 0; i < loop->input_count; i += 2)
            replace(&slots[loop->inputs[i]->id], next[i]);
    }
    interpreter->open_loops--;
    arena_free(scratch);
}

static Tensor demand(Interpreter *interpreter, Arena *arena, const Node *goal) {
    return narrow(arena, value_of(interpreter, goal));
}

void interpret(Arena *arena, const Graph *graph, const Tensor *inputs, Tensor *outputs) {
    Arena *scratch = arena_create(arena);
    Interpreter interpreter = {.arena = scratch,
                               .inputs = inputs,
                               .sizes = NEW_ARRAY(scratch, int64_t, graph->symbols.count),
                               .slots = NEW_ARRAY(scratch, Slot, graph->nodes.count)};
    signature_match(scratch, graph, graph->inputs.count, inputs, interpreter.sizes);
    const int *uses = graph_count_uses(scratch, graph, NULL);
    for (int id = 0; id < graph->nodes.count; id++)
        interpreter.slots[id].uses = uses[id];
    FOR_EACH (guard, graph->guards) {
        FOR_EACH_COUNT (id, guard->waiver)
            demand(&interpreter, scratch, graph->symbols.items[id].node);
    }
    FOR_EACH (assertion, graph->assertions) {
        Blame blame;
        blame_push(&blame, "layer", assertion->layer);
        if (*(const bool *)demand(&interpreter, scratch, assertion->violated).data)
            reject("an assertion failed: %s", assertion->message);
        blame_pop(&blame);
    }
    FOR_EACH (output, graph->outputs)
        *outputs++ = demand(&interpreter, arena, output->node);
    FOR_EACH (update, graph->updates)
        *outputs++ = demand(&interpreter, arena, update->value);
    arena_free(scratch);
}
