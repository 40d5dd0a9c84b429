/* Linear layers, convolutions, pools, norms and attention. */
#include "pt2/export/spell.h"

#include "base/integer.h"

#include <string.h>

/* If the node is `op` of something and of a tensor of this shape, repeated over the leading axes,
 * returns the first and sets *parameter. Otherwise returns the node. */
static Node *without_parameter(Node *node, Op op, int rank, Node **parameter) {
    if (node->op != op || rank > rank_of(node))
        return node;
    Node *second = left_to_broadcast(node->inputs[1]);
    Shape wanted = shape_part(&node->type.shape, rank_of(node) - rank, rank_of(node));
    if (!shape_same(&second->type.shape, &wanted))
        return node;
    *parameter = second;
    return node->inputs[0];
}

/* Import makes one tall matrix of a linear layer's input, and splits the rows again after it. */
static Item *spell_linear(Listing *listing, Node *node) {
    Node *matrix = node->op == OP_reshape ? node->inputs[0] : node, *bias = NULL;
    Node *product = without_parameter(matrix, OP_add, 1, &bias);
    if (product->op != OP_matmul || rank_of(product) != 2 || product->inputs[1]->op != OP_permute)
        return NULL;
    Node *x = product->inputs[0];
    if (node != matrix) {
        if (x->op != OP_reshape || !rank_of(node))
            return NULL;
        Shape shape = node->type.shape;
        shape.dim[shape.rank - 1] = extent_of(x, 1);
        if (!shape_same(&shape, &x->inputs[0]->type.shape) ||
            !expr_same(extent_of(node, -1), extent_of(matrix, 1)))
            return NULL;
        x = x->inputs[0];
    }
    listing->graph->keeps_dtypes = product->keeps_dtype;
    return CALL(node->type, "aten.linear.default", NODE("input", x),
                NODE("weight", product->inputs[1]->inputs[0]), NODE("bias", bias));
}

/* How many axes the norm has, if they are the last ones; otherwise 0. */
static int trailing_axes(const Node *norm) {
    Axes axes = norm->at->normalize.axes;
    int count = __builtin_popcountll((unsigned long long)axes);
    return axes == AXIS(rank_of(norm)) - AXIS(rank_of(norm) - count) ? count : 0;
}

static Item *spell_layer_norm(Listing *listing, Node *node) {
    Node *norm = node, *weight = NULL, *bias = NULL;
    for (int i = 0; i < 2 && (norm->op == OP_add || norm->op == OP_mul); i++)
        norm = norm->inputs[0];
    int count = norm->op == OP_normalize ? trailing_axes(norm) : 0;
    if (!count)
        return NULL;
    bool centered = norm->at->normalize.centered;
    Node *scaled = centered ? without_parameter(node, OP_add, count, &bias) : node;
    if (without_parameter(scaled, OP_mul, count, &weight) != norm)
        return NULL;
    Given input = NODE("input", norm->inputs[0]), eps = REAL("eps", norm->at->normalize.epsilon);
    Given shape = SIZES("normalized_shape", count, norm->type.shape.dim + rank_of(norm) - count);
    if (centered)
        return CALL(node->type, "aten.layer_norm.default", input, shape, NODE("weight", weight),
                    NODE("bias", bias), eps);
    return CALL(node->type, "aten.rms_norm.default", input, shape, NODE("weight", weight), eps);
}

Item *spell_whole_layer(Listing *listing, Node *node) {
    Item *linear = spell_linear(listing, node);
    return linear ? linear : spell_layer_norm(listing, node);
}

/* For a norm whose axes are not the last ones, which are moved there and back. */
Item *spell_normalize(Listing *listing, Node *node) {
    Attributes at = {.normalize = node->at->normalize};
    Node *x = node->inputs[0];
    int rank = rank_of(x), order[MAX_RANK] = {0}, back[MAX_RANK] = {0}, placed = 0, kept = 0;
    if (!at.normalize.axes) {
        at.normalize.axes = AXIS(rank);
        return spelled(listing, op_squeeze(op_make(OP_normalize, at, op_unsqueeze(x, rank)), rank));
    }
    for (int normalized = 0; normalized < 2; normalized++) {
        kept = placed;
        for (int axis = 0; axis < rank; axis++) {
            if ((at.normalize.axes >> axis & 1) == normalized) {
                back[axis] = placed;
                order[placed++] = axis;
            }
        }
    }
    at.normalize.axes = AXIS(rank) - AXIS(kept);
    return spelled(listing, op_permute(op_make(OP_normalize, at, op_permute(x, order)), back));
}

Item *spell_batch_norm(Listing *listing, Node *node, bool as_instance_norm) {
    Node *const *in = node->inputs;
    return CALL(node->type,
                as_instance_norm ? "aten.instance_norm.default" : "aten.batch_norm.default",
                NODE("input", in[0]), NODE("weight", in[1]), NODE("bias", in[2]),
                NODE("running_mean", in[3]), NODE("running_var", in[4]),
                FLAG(as_instance_norm ? "use_input_stats" : "training", false),
                REAL("momentum", node->at->batch_norm.momentum),
                REAL("eps", node->at->batch_norm.epsilon), FLAG("cudnn_enabled", false));
}

static bool pads_evenly(const Window *window) {
    return memcmp(window->before, window->after, sizeof window->before) == 0;
}

static bool pads_to_same_size(const Node *conv) {
    const Window *window = &conv->at->conv.window;
    for (int i = 0; i < rank_of(conv) - 2; i++) {
        int64_t total = window->before[i] + window->after[i];
        if (window->stride[i] != 1 || window->before[i] != total / 2 ||
            !expr_same(extent_of(conv, 2 + i), extent_of(conv->inputs[0], 2 + i)))
            return false;
    }
    return true;
}

/* The same convolution, with what its two sides do not share padded or cropped apart from it. */
static Node *with_even_padding(const Node *conv) {
    Attributes at = {.conv = conv->at->conv};
    Window *window = &at.conv.window;
    bool transposed = conv->op == OP_conv_transpose;
    Expr before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int i = 0; i < rank_of(conv) - 2; i++) {
        int64_t shared = min_int(window->before[i], window->after[i]);
        if (transposed && window->before[i] >= window->after[i])
            continue;
        before[2 + i] = fixed(window->before[i] - shared);
        after[2 + i] = fixed((window->after[i] - shared) * (transposed ? -1 : 1));
        window->before[i] = window->after[i] = shared;
    }
    Node *x = transposed ? conv->inputs[0] : op_pad(conv->inputs[0], before, after, (Scalar){0});
    Node *y = op_make(conv->op, at, x, conv->inputs[1], input_of(conv, 2));
    return transposed ? op_pad(y, before, after, (Scalar){0}) : y;
}

Item *spell_conv(Listing *listing, Node *node) {
    const Window *window = &node->at->conv.window;
    int rank = rank_of(node) - 2;
    bool transposed = node->op == OP_conv_transpose, is_even = pads_evenly(window), crops = false;
    int64_t extra[MAX_SPATIAL];
    for (int i = 0; i < rank; i++) {
        extra[i] = window->before[i] - window->after[i];
        crops |= extra[i] < 0;
    }
    if (transposed ? crops : !is_even && !pads_to_same_size(node))
        return spelled(listing, with_even_padding(node));
    Given input = NODE("input", node->inputs[0]), weight = NODE("weight", node->inputs[1]);
    Given bias = NODE("bias", input_of(node, 2)), groups = INT("groups", node->at->conv.groups);
    Given stride = INTS("stride", rank, window->stride);
    Given padding = INTS("padding", rank, window->before);
    Given dilation = INTS("dilation", rank, window->dilation);
    if (transposed)
        return CALL(node->type,
                    string_format(listing->arena, "aten.conv_transpose%dd.%s", rank,
                                  rank == 1 ? "default" : "input"),
                    input, weight, bias, stride, padding, INTS("output_padding", rank, extra),
                    groups, dilation);
    return CALL(
        node->type,
        string_format(listing->arena, "aten.conv%dd.%s", rank, is_even ? "default" : "padding"),
        input, weight, bias, stride, is_even ? padding : WORD("padding", "same"), dilation, groups);
}

Item *spell_pool(Listing *listing, Node *node) {
    const Window *window = &node->at->pool.window;
    int rank = rank_of(node) - 2;
    int64_t divisor = node->at->pool.divisor;
    bool averages = node->op == OP_avg_pool, is_dilated = false;
    for (int i = 0; i < rank; i++)
        is_dilated |= window->dilation[i] != 1;
    if (!pads_evenly(window) || (averages && (is_dilated || (divisor && rank == 1))))
        return listing_refusal(listing, node->type, "its pool has no spelling in PyTorch");
    const char *target =
        string_format(listing->arena, "aten.%s%dd.default", op_info[node->op].name, rank);
    Given self = NODE("self", node->inputs[0]), ceil = FLAG("ceil_mode", node->at->pool.ceil_mode);
    Given size = INTS("kernel_size", rank, node->at->pool.size);
    Given stride = INTS("stride", rank, window->stride);
    Given padding = INTS("padding", rank, window->before);
    if (!averages)
        return CALL(node->type, target, self, size, stride, padding,
                    INTS("dilation", rank, window->dilation), ceil);
    Given counts = FLAG("count_include_pad", node->at->pool.counts_padding);
    if (!divisor)
        return CALL(node->type, target, self, size, stride, padding, ceil, counts);
    return CALL(node->type, target, self, size, stride, padding, ceil, counts,
                INT("divisor_override", divisor));
}

/* PyTorch takes a mask or is causal, and not both. */
static Node *with_causal_mask(Node *mask) {
    Shape scores = SHAPE(extent_of(mask, 2), extent_of(mask, 3));
    Node *sees =
        op_binary(OP_le, op_position(mask->graph, scores, 1), op_position(mask->graph, scores, 0));
    Scalar hidden = scalar_lowest(dtype_of(mask));
    return op_where(sees, mask, op_constant(mask->graph, dtype_of(mask), hidden));
}

Item *spell_attention(Listing *listing, Node *node) {
    Node *const *in = node->inputs;
    Node *mask = input_of(node, 3);
    bool causal = node->at->attention.causal;
    if (mask && causal)
        mask = with_causal_mask(mask);
    else if (mask && mask->op == OP_broadcast)
        mask = mask->inputs[0];
    return CALL(node->type, "aten.scaled_dot_product_attention.default", NODE("query", in[0]),
                NODE("key", in[1]), NODE("value", in[2]), NODE("attn_mask", mask),
                REAL("dropout_p", 0), FLAG("is_causal", causal && !mask),
                REAL("*scale", node->at->attention.scale),
                FLAG("*enable_gqa", !expr_same(extent_of(in[0], 1), extent_of(in[1], 1))));
}
