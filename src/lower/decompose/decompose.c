/* The pass itself: widening, activations, softmax and sorting. */
#include "lower/decompose/decompose.h"

#include "graph/loops.h"
#include "graph/quantize.h"
#include "graph/rewrite.h"
#include "lower/decompose/decomposer.h"
#include "lower/keys.h"
#include "passes/passes.h"

#include <math.h>

/* Under any broadcast, so that a converted bias is not stored at its user's full size. */
static Node *convert(Node *x, DType dtype) {
    if (x->op == OP_broadcast && dtype_of(x) != dtype)
        return op_broadcast(op_cast(x->inputs[0], dtype), x->type.shape);
    return op_cast(x, dtype);
}

/* A CPU's prelude has these for float32, in fewer steps than their parts would take. */
static bool has_activations(const Decomposer *d, const Node *x) {
    return d->target.device->dialect == DIALECT_C && dtype_of(x) == F32;
}

static Node *sigmoid_times(Node *factor, Node *x) {
    return op_div(factor, op_add(op_unary(OP_exp, op_unary(OP_neg, x)), op_like(x, 1)));
}

static Node *ramp(Node *x) {
    return op_clamp(op_add(x, op_like(x, 3)), 0, 6);
}

Node *decompose_activation(const Decomposer *d, Op op, Node *x) {
    if (has_activations(d, x) && (op == OP_sigmoid || op == OP_silu || op == OP_gelu))
        return op_unary(op, x);
    switch (op) {
    case OP_relu: return op_binary(OP_maximum, x, op_like(x, 0));
    case OP_sigmoid: return sigmoid_times(op_like(x, 1), x);
    case OP_silu: return sigmoid_times(x, x);
    case OP_gelu: {
        Node *erf = op_unary(OP_erf, op_mul(x, op_like(x, M_SQRT1_2)));
        return op_mul(op_mul(x, op_like(x, 0.5)), op_add(erf, op_like(x, 1)));
    }
    case OP_gelu_tanh: { /* (1 + tanh(u)) / 2 is sigmoid(2u) */
        double scale = M_2_SQRTPI * M_SQRT2;
        Node *cubic = op_add(op_mul(op_mul(x, x), op_like(x, 0.044715 * scale)), op_like(x, scale));
        return has_activations(d, x) ? op_mul(x, op_unary(OP_sigmoid, op_mul(x, cubic)))
                                     : sigmoid_times(x, op_mul(x, cubic));
    }
    case OP_hardsigmoid: return op_div(ramp(x), op_like(x, 6));
    case OP_hardswish:
        return op_mul(x, has_activations(d, x) ? op_mul(ramp(x), op_like(x, 1. / 6))
                                               : op_div(ramp(x), op_like(x, 6)));
    default: unreachable();
    }
}

static Node *decompose_power(Node *x, Node *exponent) {
    Scalar known;
    if (is_float(dtype_of(x)) && node_is_constant(exponent, &known)) {
        if (known.real == 2 || known.real == 3)
            return known.real == 2 ? op_mul(x, x) : op_mul(op_mul(x, x), x);
        if (known.real == -1 || known.real == -2)
            return op_div(op_like(x, 1), known.real == -1 ? x : op_mul(x, x));
    }
    return op_binary(OP_pow, x, exponent);
}

static Node *decompose_softmax(Decomposer *d, const Node *old, Node *x) {
    Axes axes = AXIS(old->at->axis);
    Node *shifted = op_sub(x, op_reduce(OP_max, x, axes));
    Node *powers = op_unary(OP_exp, shifted), *total = decompose_sum(d, powers, axes);
    return old->op == OP_softmax ? op_mul(powers, op_div(op_like(x, 1), total))
                                 : op_sub(shifted, op_unary(OP_log, total));
}

/* The first position that holds the extreme. If there is a NaN, nothing equals the extreme. */
static Node *decompose_argmax(const Node *old, Node *x) {
    int axis = (int)old->at->axis;
    Node *extreme = op_reduce(old->op == OP_argmax ? OP_max : OP_min, x, AXIS(axis));
    Node *hit = op_binary(OP_eq, x, extreme);
    if (is_float(dtype_of(x)))
        hit = op_binary(OP_bit_or, hit, op_binary(OP_ne, x, x));
    DType dtype = expr_high(extent_of(x, axis)) < INT32_MAX ? I32 : I64;
    Node *position = op_cast(op_position(x->graph, x->type.shape, axis), dtype);
    Node *never = op_constant(x->graph, dtype, scalar_highest(dtype));
    return op_reduce(OP_min, op_where(hit, position, never), AXIS(axis));
}

/* The sort kernel takes rows of f64 or i64 keys. */
static Node *decompose_argsort(const Node *old, Node *x) {
    int axis = (int)old->at->sort.axis, last = rank_of(x) - 1;
    Node *keys = op_cast(op_move_axis(x, axis, last), is_float(dtype_of(x)) ? F64 : I64);
    Attributes attributes = {.sort = {last, old->at->sort.descending}};
    return op_move_axis(op_make(OP_argsort, attributes, keys), last, axis);
}

/* Whether it takes each pixel of a picture several times, and the channels do not adjoin. */
static bool gathers_scattered_channels(Decomposer *d, const Node *gather, const Node *x) {
    enum { FEWEST_CHANNELS = 8, FEWEST_READS = 4 };
    int last = rank_of(x) - 1;
    return last >= 2 && gather->input_count - 1 == last &&
           expr_hint(extent_of(x, last)) >= FEWEST_CHANNELS &&
           traits_of(d->analysis, x)->strides[last] > 1 &&
           expr_hint(shape_count(&gather->type.shape)) / FEWEST_READS >=
               expr_hint(shape_count(&x->type.shape));
}

static Node *decompose_widened(Decomposer *d, const Node *old, Node **in) {
    Node *x = in[0];
    ensure(x);
    switch (old->op) {
    case OP_pow: return decompose_power(x, in[1]);
    case OP_sub: return decompose_difference(x, in[1]);
    case OP_sum: return decompose_sum(d, x, old->at->axes);
    case OP_mean: return decompose_mean(d, x, old->at->axes);
    case OP_argmax:
    case OP_argmin: return decompose_argmax(old, x);
    case OP_argsort: return decompose_argsort(old, x);
    case OP_nms: return decompose_nms(old, x);
    case OP_scan: /* PyTorch keeps the running value in double too */
        x = dtype_of(x) == F32 ? op_cast(x, F64) : x;
        return graph_make(x->graph, OP_scan, 1, &x, old->at);
    case OP_matmul: return decompose_matmul(d, x, in[1]);
    case OP_conv: return decompose_conv(d, old, in);
    case OP_conv_transpose: return decompose_conv_transpose(d, old, in);
    case OP_correlate: return decompose_correlate(d, old, in);
    case OP_max_pool:
    case OP_avg_pool: return decompose_pool(old, x);
    case OP_softmax:
    case OP_log_softmax: return decompose_softmax(d, old, x);
    case OP_attention: return decompose_attention(d, old, in);
    case OP_attention_adjoint: return decompose_attention_adjoint(d, old, in);
    case OP_rnn: return decompose_rnn(d, old, in);
    case OP_trellis: return decompose_trellis(x, in[1]);
    case OP_rnn_adjoint: return decompose_rnn_adjoint(d, old, in);
    default:
        if (op_info[old->op].class == CLASS_ACTIVATION)
            return decompose_activation(d, old->op, x);
        return graph_make(x->graph, old->op, old->input_count, in, old->at);
    }
}

static Node *decompose_with_knobs(Decomposer *d, const Node *old, Node **inputs) {
    ensure(inputs[0]);
    Graph *graph = inputs[0]->graph;
    if (op_info[old->op].policy != POLICY_NARROW) /* only contractions have any */
        return decompose_widened(d, old, inputs);
    bool is_frozen = traits_of(d->analysis, inputs[1])->frozen;
    LayerSpan span = {layer_key(graph->arena, old, narrow_dtype(inputs[1]), is_frozen),
                      .first = graph->nodes.count};
    d->wanted = d->target.settings ? map_get(d->target.settings, span.key) : NULL;
    d->used = (Setting){0};
    Node *result = decompose_widened(d, old, inputs);
    span.knobs = d->used;
    span.end = graph->nodes.count;
    if (span.knobs.given)
        PUSH(graph->arena, *d->spans, span);
    return result;
}

static bool only_moves(const Node *node) {
    Op op = node->op;
    OpClass class = op_info[op].class;
    return class == CLASS_LEAF || class == CLASS_VIEW || op == OP_where || op == OP_pad ||
           op == OP_concat || op == OP_gather || op == OP_choose || op == OP_count ||
           op == OP_exchange || op == OP_await ||
           (op == OP_scatter && node->at->indexing.combine == COMBINE_REPLACE) ||
           (class == CLASS_BITWISE && dtype_of(node) == BOOL);
}

static Node *decompose_node(Rewrite *rewrite, const Node *old, Node **inputs) {
    Decomposer *d = rewrite->context;
    if (!d->analysis) {
        d->analysis = analysis_create(rewrite->to->arena, rewrite->to, rewrite->from);
        d->model_bytes = graph_weight_bytes(rewrite->to->arena, rewrite->from);
        d->recurrent_products = map_start(rewrite->to->arena);
    }
    if (old->op == OP_contract_groups || old->op == OP_arrange) /* as lower_integers left them */
        return NULL;
    if (is_loop_op(old->op))
        return NULL;
    if (op_info[old->op].class == CLASS_LOWERED && !is_elementwise(old->op))
        unsupported("%s is made by the compiler and cannot be compiled", op_info[old->op].name);
    if (old->op != OP_weight && expr_is(shape_count(&old->type.shape), 0))
        return op_broadcast(op_integer(rewrite->to, dtype_of(old), 0), old->type.shape);
    if (old->op == OP_cast)
        return convert(inputs[0], dtype_of(old));
    if (old->op == OP_dropout) {
        ensure(!old->at->dropout.training);
        return inputs[0];
    }
    if (is_quantization(old->op))
        return decompose_quantization(old, inputs);
    if (old->op == OP_detach || old->op == OP_surrogate)
        return inputs[0];
    if (old->op == OP_mean && variance_operand(old))
        return decompose_variance(d, rewrite->mapped[variance_operand(old)->id], old->at->axes);
    if (old->op == OP_gather && gathers_scattered_channels(d, old, inputs[0])) {
        inputs[0] = arranged(inputs[0], NULL);
        return op_make_from(OP_gather, old->at, old->input_count, inputs);
    }
    if (kept_recurrent_products(d, old))
        return kept_recurrent_products(d, old);
    if (only_moves(old))
        return NULL;
    for (int i = 0; i < old->input_count; i++)
        if (inputs[i] &&
            !(op_info[old->op].attributes == ATTRIBUTES_ATTENTION && dtype_of(inputs[i]) == BOOL))
            inputs[i] = convert(inputs[i], register_dtype(dtype_of(inputs[i])));
    Node *result = decompose_with_knobs(d, old, inputs);
    bool extreme = old->op == OP_max || old->op == OP_min || old->op == OP_max_pool;
    if (extreme && !is_float(dtype_of(old)) && dtype_of(result) != dtype_of(old)) {
        /* The extreme of nothing is the narrow dtype's own limit, not the wide one's wrapped. */
        result = op_clamp(result, (double)scalar_lowest(dtype_of(old)).integer,
                          (double)scalar_highest(dtype_of(old)).integer);
    }
    return op_reshape(op_cast(result, dtype_of(old)), old->type.shape);
}

Graph *decompose(const Graph *graph, Target target, LayerSpans *spans) {
    return graph_rewrite(pass_expand_norms(with_trellises(graph)), decompose_node,
                         &(Decomposer){target, .spans = spans});
}
