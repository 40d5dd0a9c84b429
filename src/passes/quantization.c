/* Finds quantize and dequantize in the arithmetic that decomposition makes of them:
 *
 *     codes = cast(clamp(rint(x * (1 / scale)) + zero point, least, most))
 *     value = (cast(codes) - zero point) * scale
 *
 * with a scale and a zero point that are broadcast over blocks. No value changes, but that a NaN
 * gets the least code. A product is taken only if its codes are a weight or were just made so,
 * since a picture's bytes times a number are not meant for the integer kernels. */
#include "graph/blocks.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

#include <math.h>

enum { LEAST_4_BIT = -8, MOST_4_BIT = 7 };

static bool is_byte(DType dtype) {
    return dtype == I8 || dtype == U8;
}

static Node *before(Op op, Node *x) {
    return x->op == op ? x->inputs[0] : x;
}

static bool is_real(const Node *x, double *value) {
    Scalar known;
    if (!is_float(dtype_of(x)) || !node_is_constant(x, &known))
        return false;
    *value = known.real;
    return true;
}

/* What x bounds by a constant, in either spelling; or NULL. */
static Node *before_bound(Op extreme, const Node *x, double *bound) {
    if (x->op == extreme)
        return is_real(x->inputs[1], bound) ? x->inputs[0] : NULL;
    if (x->op != OP_where || x->inputs[0]->op != OP_lt || !is_real(x->inputs[1], bound))
        return NULL;
    Node *const *compared = x->inputs[0]->inputs;
    int side = extreme == OP_maximum;
    return compared[side] == x->inputs[1] && compared[!side] == x->inputs[2] ? x->inputs[2] : NULL;
}

static bool is_code(double value) {
    return value >= INT8_MIN && value <= UINT8_MAX && value == rint(value);
}

/* What x clamps to a range of 8-bit codes, which goes in `q`; or NULL. */
static Node *before_clamp(const Node *x, Quantization *q) {
    double least, most;
    Node *inner = before_bound(OP_minimum, x, &most);
    inner = inner ? before_bound(OP_maximum, inner, &least) : NULL;
    if (!inner || !is_code(least) || !is_code(most) || least >= most)
        return NULL;
    q->least = (int64_t)least;
    q->most = (int64_t)most;
    return inner;
}

/* The weight that x views, if its values stay as they are; or NULL. */
static const Weight *frozen_weight(const Rewrite *rewrite, const Node *x) {
    while (is_view(x->op))
        x = x->inputs[0];
    if (x->op != OP_weight || x->at->weight->live)
        return NULL;
    FOR_EACH (update, rewrite->from->updates)
        if (update->target->at->weight == x->at->weight)
            return NULL;
    return x->at->weight;
}

static bool all_lie_within(Arena *arena, const Weight *weight, int least, int most) {
    Arena *scratch = arena_create(arena);
    Tensor values = weight_read(scratch, weight);
    bool within = true;
    for (int64_t i = 0, count = tensor_count(&values); within && i < count; i++) {
        double value = values.dtype == I8 ? ((int8_t *)values.data)[i] : tensor_get(&values, i);
        within = value >= least && value <= most && value == (int)value;
    }
    arena_free(scratch);
    return within;
}

/* Such as a number less a rounded quotient. */
static bool is_whole(Node *x) {
    double number;
    x = before(OP_cast, x);
    if (x->op == OP_sub && is_real(x->inputs[0], &number) && number == rint(number))
        x = before(OP_cast, x->inputs[1]);
    return x->op == OP_rint;
}

/* Whether a zero point is sure to be a whole number of 8 bits, whatever its dtype. */
static bool holds_codes(const Rewrite *rewrite, Node *x) {
    double number;
    while (!is_byte(dtype_of(x)) && (is_view(x->op) || (x->op == OP_cast && dtype_of(x) != BOOL)))
        x = x->inputs[0];
    if (is_byte(dtype_of(x)))
        return true;
    if (is_real(x, &number))
        return is_code(number);
    const Weight *weight = frozen_weight(rewrite, x);
    if (weight)
        return all_lie_within(x->graph->arena, weight, INT8_MIN, UINT8_MAX);
    Node *inner = before_clamp(x, &(Quantization){0});
    return inner && is_whole(inner);
}

/* Without the casts that change no code. */
static Node *zero_point_in(Node *x) {
    x = before(OP_broadcast, x);
    return x->op == OP_cast && is_byte(dtype_of(x->inputs[0])) ? x->inputs[0] : x;
}

/* Sets the parameters, and gives the axes along a block of `shape`; or none if they do not fit. */
static Axes take_parameters(const Rewrite *rewrite, const Shape *shape, Node *scale, Node *zero,
                            Quantization *q) {
    q->scale = scale;
    q->zero_point = zero ? zero_point_in(zero) : NULL;
    if (rank_of(scale) != shape->rank)
        return 0;
    if (zero && !node_is_constant(zero, &(Scalar){0}) &&
        !shape_same(&q->zero_point->type.shape, &scale->type.shape))
        return 0;
    Axes within = 0;
    for (int i = 0; i < shape->rank; i++)
        if (expr_is(extent_of(scale, i), 1) && (within || !expr_is(shape->dim[i], 1)))
            within |= AXIS(i);
    return within && (!zero || holds_codes(rewrite, zero)) ? within : 0;
}

/* `x` is being cast to codes of this dtype. */
static Node *as_quantize(const Rewrite *rewrite, Node *x, DType dtype) {
    Quantization q = {.dtype = dtype};
    Node *sum = before_clamp(before(OP_reshape, x), &q);
    if (!sum || sum->op != OP_add || q.least < scalar_lowest(dtype).integer ||
        q.most > scalar_highest(dtype).integer)
        return NULL;
    Node *steps = sum->inputs[0];
    if (steps->op != OP_rint || steps->inputs[0]->op != OP_mul)
        return NULL;
    Node *product = steps->inputs[0], *inverse = before(OP_broadcast, product->inputs[1]);
    double one;
    if (inverse->op != OP_div || !is_real(inverse->inputs[0], &one) || one != 1)
        return NULL;
    Axes within =
        take_parameters(rewrite, &sum->type.shape, inverse->inputs[1], sum->inputs[1], &q);
    if (!within)
        return NULL;
    if (!is_half(dtype_of(product)))
        return op_reshape(quantize_blocks(product->inputs[0], within, q), x->type.shape);
    /* The product is rounded to 16 bits, and so must stay. */
    q.scale = op_broadcast(op_real(x->graph, F32, 1), q.scale->type.shape);
    return op_reshape(quantize_blocks(widened(product), within, q), x->type.shape);
}

/* The file does not say how many bits a weight's codes have, but they do. */
static bool find_range(const Rewrite *rewrite, Node *codes, Quantization *q) {
    const Node *source = before(OP_reshape, before(OP_permute, codes));
    if (source->op == OP_quantize) {
        q->least = source->at->codes.least;
        q->most = source->at->codes.most;
        return true;
    }
    const Weight *weight = frozen_weight(rewrite, codes);
    if (!weight)
        return false;
    bool is_narrow =
        q->dtype == I8 && all_lie_within(codes->graph->arena, weight, LEAST_4_BIT, MOST_4_BIT);
    q->least = is_narrow ? LEAST_4_BIT : scalar_lowest(q->dtype).integer;
    q->most = is_narrow ? MOST_4_BIT : scalar_highest(q->dtype).integer;
    return true;
}

static Node *as_dequantize(const Rewrite *rewrite, Node *steps, Node *scale) {
    DType real = dtype_of(steps);
    if (steps->op == OP_cast && is_half(dtype_of(steps->inputs[0])))
        steps = steps->inputs[0];
    Node *zero = steps->op == OP_sub ? steps->inputs[1] : NULL, *cast = before(OP_sub, steps);
    if (!is_float(real) || cast->op != OP_cast || !is_byte(dtype_of(cast->inputs[0])))
        return NULL;
    Node *codes = cast->inputs[0];
    Quantization q = {.dtype = dtype_of(codes)};
    Axes within =
        take_parameters(rewrite, &codes->type.shape, before(OP_broadcast, scale), zero, &q);
    if (!within || !find_range(rewrite, codes, &q))
        return NULL;
    return dequantize_blocks(codes, within, q, real);
}

/* A 16-bit product sums in float32 anyway, and only that keeps codes narrow in memory. */
static Node *as_float32_product(const Rewrite *rewrite, Node *x, Node *w) {
    if (!is_half(dtype_of(w)) || w->op != OP_cast || dtype_of(w->inputs[0]) != I8 ||
        !frozen_weight(rewrite, w->inputs[0]))
        return NULL;
    return op_cast(op_matmul(widened(x), op_cast(w->inputs[0], F32)), dtype_of(w));
}

static Node *recognize(Rewrite *rewrite, const Node *old, Node **inputs) {
    if (old->op == OP_cast && is_byte(dtype_of(old)))
        return as_quantize(rewrite, inputs[0], dtype_of(old));
    if (old->op == OP_mul)
        return as_dequantize(rewrite, inputs[0], inputs[1]);
    if (old->op == OP_matmul)
        return as_float32_product(rewrite, inputs[0], inputs[1]);
    /* A no_grad region leaves these all through the arithmetic. */
    if (old->op == OP_detach || old->op == OP_surrogate)
        return inputs[0];
    /* The new operators' reshapes merge with the file's. */
    return old->op == OP_reshape ? op_reshape(inputs[0], old->type.shape) : NULL;
}

Graph *pass_recognize_quantization(Graph *graph) {
    FOR_EACH (node, graph->nodes)
        if (is_byte(dtype_of(*node)) && ((*node)->op == OP_weight || (*node)->op == OP_cast))
            return graph_rewrite(graph, recognize, NULL);
    return graph;
}
