#include "lower/int8/integers.h"

#include "base/integer.h"
#include "graph/rewrite.h"
#include "graph/windows.h"
#include "lower/int8/codes.h"
#include "lower/int8/integers_internal.h"
#include "lower/int8/short_sums.h"

/* So many products of 255 and -128 still fit in 32 bits, and in a float's 24. */
enum { LONGEST_INTEGER_SUM = 65793, LONGEST_FLOAT_SUM = 514 };

bool views_frozen(Integers *pass, const Node *x) {
    while (is_view(x->op))
        x = x->inputs[0];
    return traits_of(pass->analysis, x)->frozen;
}

Node *stored_scale(Integers *pass, Node *scale) {
    if (scale->op != OP_constant)
        return scale;
    Node **known = (Node **)map_slot(&pass->scales, &scale, sizeof(Node *));
    if (!*known) {
        Arena *arena = scale->graph->arena;
        Tensor *tensor = NEW(arena, Tensor);
        *tensor = tensor_create(arena, dtype_of(scale), 0, NULL);
        tensor_set(tensor, 0, scale->at->constant.value.real);
        *known = op_weight(scale->graph, weight_of_tensor(arena, "scale", tensor));
    }
    return *known;
}

bool is_all_zero(Integers *pass, const Node *zero_point) {
    Scalar value;
    if (node_is_constant(zero_point, &value))
        return !value.integer;
    while (zero_point->op == OP_cast || is_view(zero_point->op))
        zero_point = zero_point->inputs[0];
    if (zero_point->op != OP_weight || is_state(pass->analysis, zero_point))
        return false;
    Arena *scratch = arena_create(zero_point->graph->arena);
    Tensor values = weight_read(scratch, zero_point->at->weight);
    bool zeros = true;
    for (int64_t i = 0, count = tensor_count(&values); i < count; i++)
        zeros &= tensor_get(&values, i) == 0;
    arena_free(scratch);
    return zeros;
}

static bool has_fixed_zero(const Quantization *q, Scalar *zero) {
    return node_is_constant(q->zero_point, zero) &&
           zero->integer >= scalar_lowest(q->dtype).integer &&
           zero->integer <= scalar_highest(q->dtype).integer;
}

/* Gives an activation's codes the dtype that the device wants, and returns what that adds to each.
 * In 16 bits there is room to take the zero point off, which spares every layer that work. */
static int64_t move_to_device(const Integers *pass, Quantization *q, const Node *x) {
    if (q->dtype == pass->codes || dtype_info[q->dtype].bytes > 1 || !is_per_tensor(q) ||
        traits_of(pass->analysis, x)->frozen)
        return 0;
    Scalar zero;
    int64_t shift = pass->codes != I16         ? (pass->codes == U8 ? 128 : -128)
                    : has_fixed_zero(q, &zero) ? -zero.integer
                                               : 0;
    q->dtype = pass->codes;
    q->zero_point = op_add(op_cast(q->zero_point, I32), op_integer(x->graph, I32, shift));
    q->least += shift;
    q->most += shift;
    return shift;
}

static Node *shifted(Node *codes, int64_t shift, DType dtype) {
    if (dtype_of(codes) == dtype)
        return codes;
    return op_cast(op_add(op_cast(codes, I32), op_integer(codes->graph, I32, shift)), dtype);
}

static Node **origin_of(Integers *pass, const Node *codes, int64_t shift) {
    const int64_t key[] = {codes->id, shift};
    return (Node **)map_slot(&pass->origins, key, sizeof key);
}

static Node *canonical_dequantize(Integers *pass, const Node *old, Node **inputs) {
    Quantization q = quantization_of(old, inputs);
    Node *codes = inputs[0];
    if (is_all_zero(pass, q.zero_point))
        q.zero_point = op_integer(codes->graph, I32, 0);
    if (q.dtype == I16 && pass->codes == I16) /* a model's own must not pass for 8-bit codes */
        q.dtype = I32;
    int64_t shift = move_to_device(pass, &q, codes);
    Node *origin = *origin_of(pass, codes, shift);
    return op_dequantize(origin ? origin : shifted(codes, shift, q.dtype), &q, dtype_of(old));
}

static Node *canonical_quantize(Integers *pass, const Node *old, Node **inputs) {
    Quantization q = quantization_of(old, inputs);
    int64_t shift = move_to_device(pass, &q, inputs[0]);
    Node *origin = requantize(pass, inputs[0], q), *codes = shifted(origin, -shift, dtype_of(old));
    if (codes != origin)
        *origin_of(pass, codes, shift) = origin;
    return codes;
}

/* The scale of each of the result's channels; or NULL if it varies within one's sum. */
static Node *channel_scales(const Node *old, const Node *w, const Quantization *q) {
    Node *scale = q->scale;
    int rank = rank_of(old);
    if (!rank_of(scale))
        return scale;
    if (old->op == OP_matmul)
        return q->axis == rank - 2 ? NULL : op_along(scale, q->axis, rank);
    if (old->op == OP_conv)
        return q->axis == 0 ? op_along(scale, 1, rank) : NULL;
    Expr groups = fixed(old->at->conv.groups);
    if (q->axis > 1 || (q->axis == 0 && !expr_same(extent_of(w, 0), groups)))
        return NULL;
    scale = op_broadcast(op_along(scale, q->axis, 2), SHAPE(groups, extent_of(w, 1)));
    return op_along(op_reshape(scale, SHAPE(extent_of(old, 1))), 1, rank);
}

static int64_t longest_sum(const Node *old, const Node *w) {
    if (old->op == OP_matmul)
        return expr_high(extent_of(w, -2));
    Expr outputs = extent_of(old, 1);
    return expr_high(expr_div(shape_count(&w->type.shape), outputs));
}

static bool has_padding(const Node *conv) {
    for (int i = 0; i < MAX_SPATIAL; i++)
        if (conv->at->conv.window.before[i] || conv->at->conv.window.after[i])
            return true;
    return false;
}

static const char *why_not_integer(const Integers *pass, const Node *old, const Node *x,
                                   const Node *w) {
    Quantization from = quantization_of(x, x->inputs), by = quantization_of(w, w->inputs);
    Scalar zero;
    if (dtype_of(old) == F64)
        return "it works in float64";
    bool is_frozen_u8 = from.dtype == U8 && pass->codes == I16; /* which was not moved */
    if ((from.dtype != pass->codes && !is_frozen_u8) || !is_per_tensor(&from))
        return "its input is not 8-bit with one scale";
    /* One that was among the codes has been taken off those of 16 bits. */
    if (node_is_constant(from.zero_point, &zero) &&
        (from.dtype == I16 ? zero.integer != 0 : !has_fixed_zero(&from, &zero)))
        return "its input's zero point is not one of its codes";
    bool is_activation = is_per_tensor(&by) && !traits_of(pass->analysis, w)->frozen;
    if (by.dtype != I8 || is_activation || !node_is_constant(by.zero_point, &zero) || zero.integer)
        return "its second operand is not a weight of signed 8-bit codes with zero points of 0";
    if (!channel_scales(old, w, &by))
        return "its weight has a scale for each input channel, not each output channel";
    if (longest_sum(old, w) > LONGEST_INTEGER_SUM)
        return "its sums could overflow 32 bits";
    if (old->op == OP_conv && has_padding(old) && !node_is_constant(from.zero_point, &zero))
        return "it pads an input whose zero point is not a fixed code";
    return NULL;
}

/* The layer without its bias, on operands of any one dtype. */
static Node *contraction_like(const Node *old, Node *x, Node *w) {
    return graph_make(x->graph, old->op, 2, (Node *[]){x, w}, old->at);
}

/* In i32, and under any broadcast, where decompose_matmul looks for one. */
static Node *widened_codes(Node *codes, DType dtype) {
    if (codes->op == OP_broadcast)
        return op_broadcast(op_cast(codes->inputs[0], dtype), codes->type.shape);
    return op_cast(codes, dtype);
}

/* With one output for each group there are no pairs to multiply at once. Floats then take half the
 * instructions, and are as exact. */
static bool sums_floats(const Node *conv, const Node *w) {
    return expr_is(extent_of(w, 0), conv->at->conv.groups) &&
           longest_sum(conv, w) <= LONGEST_FLOAT_SUM;
}

/* x has had its zero point taken off. */
static Node *convolve_wide_codes(const Node *old, Node *x, Node *w) {
    Attributes at = {.conv = old->at->conv};
    at.conv.on_codes = true;
    DType dtype = sums_floats(old, w) ? F32 : I32;
    return op_make(OP_conv, at, op_cast(x, dtype), op_cast(w, dtype));
}

/* The sums of (x - zero) * w. The zero point's share is frozen, and is taken off afterwards. */
static Node *integer_sums(const Integers *pass, const Node *old, Node *x, Node *zero, Node *w) {
    Scalar known = {0};
    w = widened_codes(w, I32);
    bool is_known = node_is_constant(zero, &known), widens = pass->widens && old->op == OP_conv;
    if (is_known && !known.integer)
        return widens ? convolve_wide_codes(old, x, w)
                      : contraction_like(old, widened_codes(x, I32), w);
    if (is_known && widens && sums_floats(old, w))
        return convolve_wide_codes(old, op_sub(op_cast(x, I32), zero), w);
    Node *sums, *share;
    if (old->op == OP_conv) {
        Attributes unpadded = {.conv = old->at->conv};
        unpadded.conv.on_codes = widens && dtype_of(x) == U8;
        Window *window = &unpadded.conv.window;
        x = pad_spatial(x, window->before, window->after, known);
        for (int i = 0; i < MAX_SPATIAL; i++)
            window->before[i] = window->after[i] = 0;
        sums = op_make(OP_conv, unpadded, op_cast(x, I32), w);
        share = op_reduce(OP_sum, w, AXIS(rank_of(w)) - 2);
        share = op_along(op_reshape(share, SHAPE(extent_of(w, 0))), 1, rank_of(w));
    } else if (old->op == OP_matmul) {
        sums = contraction_like(old, widened_codes(x, I32), w);
        bool repeats =
            w->op == OP_broadcast && expr_same(extent_of(w->inputs[0], -2), extent_of(w, -2));
        share = op_reduce(OP_sum, repeats ? w->inputs[0] : w, AXIS(rank_of(w) - 2));
    } else { /* fewer taps meet at a transposed convolution's edges */
        sums = contraction_like(old, op_cast(x, I32), w);
        Shape sample = x->type.shape;
        sample.dim[0] = fixed(1);
        share = contraction_like(old, op_broadcast(op_integer(x->graph, I32, 1), sample), w);
    }
    return op_sub(sums, op_mul(share, zero));
}

static Node *integer_layer(Integers *pass, const Node *old, Node **inputs) {
    Node *x = inputs[0], *w = inputs[1];
    const char *reason = why_not_integer(pass, old, x, w);
    if (reason) {
        graph_note(x->graph, "this quantized layer runs in float, because %s", reason);
        return NULL;
    }
    Quantization from = quantization_of(x, x->inputs), by = quantization_of(w, w->inputs);
    by.scale = op_cast(op_mul(op_cast(stored_scale(pass, by.scale), F64),
                              op_cast(stored_scale(pass, from.scale), F64)),
                       F32);
    Node *sums = integer_sums(pass, old, x->inputs[0], from.zero_point, w->inputs[0]);
    Node *y = op_mul(op_cast(sums, F32), channel_scales(old, w, &by));
    if (inputs[2])
        y = op_add(y, op_along(op_cast(inputs[2], F32), 1, rank_of(y)));
    return op_cast(y, dtype_of(old));
}

static const char *why_not_weight_only(const Node *old, const Node *w, const Quantization *q) {
    Scalar zero;
    if (old->op != OP_matmul)
        return "a convolution takes codes only with an 8-bit input";
    if (dtype_of(old) != F32)
        return "it does not work in float32";
    if (q->dtype != I8 || !node_is_constant(q->zero_point, &zero) || zero.integer)
        return "they are not signed 8-bit codes with zero points of 0";
    if (!channel_scales(old, w, q))
        return "they have a scale for each input channel, not each output channel";
    return NULL;
}

/* Weight-only quantization: a float input times a weight that stays codes in memory. */
static Node *weight_only_matmul(Integers *pass, const Node *old, Node *x, const Node *w) {
    Quantization q = quantization_of(w, w->inputs);
    const char *reason = why_not_weight_only(old, w, &q);
    if (reason) {
        graph_note(x->graph, "this layer's quantized weights are floats in memory, because %s",
                   reason);
        return NULL;
    }
    q.scale = op_cast(stored_scale(pass, q.scale), F32);
    return op_mul(contraction_like(old, x, widened_codes(w->inputs[0], F32)),
                  channel_scales(old, w, &q));
}

/* Just before its user, so that the arithmetic joins the user's kernel and the codes are stored. */
static void spell_out(Integers *pass, Node **input) {
    Node *x = *input;
    if (!x || x->op != OP_dequantize)
        return;
    Quantization q = quantization_of(x, x->inputs);
    q.scale = stored_scale(pass, q.scale);
    *input = dequantized(x->inputs[0], &q, dtype_of(x));
}

static Node *lower_node(Rewrite *rewrite, const Node *old, Node **inputs) {
    Integers *pass = rewrite->context;
    if (!pass->analysis)
        pass->analysis = analysis_create(rewrite->to->arena, rewrite->to, rewrite->from);
    if (!old->input_count || expr_is(shape_count(&old->type.shape), 0))
        return NULL;
    for (int i = 0; i < old->input_count; i++)
        if (inputs[i] && rewrite->uses[old->inputs[i]->id] > 1)
            *map_slot(&pass->shared, &inputs[i], sizeof(Node *)) = pass;
    if (old->op == OP_dequantize)
        return canonical_dequantize(pass, old, inputs);
    if (old->op == OP_quantize)
        return canonical_quantize(pass, old, inputs);
    Node *result = move_codes(old, inputs);
    bool contracts = old->op == OP_conv || old->op == OP_conv_transpose || old->op == OP_matmul;
    if (contracts && inputs[1]->op == OP_dequantize) {
        if (inputs[0]->op == OP_dequantize)
            result = integer_layer(pass, old, inputs);
        else if (views_frozen(pass, inputs[1]->inputs[0]))
            result = weight_only_matmul(pass, old, inputs[0], inputs[1]);
    }
    for (int i = 0; !result && i < old->input_count; i++)
        spell_out(pass, &inputs[i]);
    return result;
}

/* Of the layer's weight. */
static int depth_axis(const Node *layer) {
    return layer->op == OP_conv ? 1 : rank_of(layer) - 2;
}

static bool is_dequantized(const Node *x) {
    while (is_view(x->op))
        x = x->inputs[0];
    return x->op == OP_dequantize;
}

/* Whether activations had best stay bytes, which the layers without short sums must then widen. A
 * few layers tell, since to read any of a weight is to check all of it. */
static bool suits_short_sums(const Graph *graph) {
    enum { SAMPLED_LAYERS = 6 };
    LIST(const Node *) layers = {0};
    FOR_EACH (node, graph->nodes)
        if (((*node)->op == OP_conv || (*node)->op == OP_matmul) &&
            is_dequantized((*node)->inputs[0]) && is_dequantized((*node)->inputs[1]) &&
            most_short_steps(expr_hint(extent_of((*node)->inputs[1], depth_axis(*node)))))
            PUSH(graph->arena, layers, *node);
    int count = (int)min_int(layers.count, SAMPLED_LAYERS), suited = 0;
    for (int i = 0; i < count; i++) {
        const Node *layer = layers.items[(int64_t)i * layers.count / count];
        suited += likely_short_steps(layer->inputs[1], depth_axis(layer)) > 0;
    }
    return 3 * suited > count;
}

Graph *lower_integers(const Graph *graph, const Device *device) {
    graph = pack_groups(graph, device);
    Integers pass = {device->has_short_sums && suits_short_sums(graph) ? U8
                                                                       : activation_codes(device),
                     NULL,
                     map_start(graph->arena),
                     map_start(graph->arena),
                     map_start(graph->arena),
                     activation_codes(device) == I16};
    return graph_rewrite(graph, lower_node, &pass);
}
