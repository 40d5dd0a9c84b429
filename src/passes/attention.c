/* Turns matmul, scale, mask, softmax, matmul into one attention op. The walk goes backward from the
 * second matmul. Reshapes on the way keep the scores in row-major order, so each mask is simply
 * reshaped to the op's [B, H, L, S]. */
#include "passes/passes.h"

#include "graph/build.h"
#include "graph/rewrite.h"
#include "passes/repeats.h"

#include <math.h>

/* Far more nodes than any model puts between a softmax and a matmul. */
enum { SEARCH_STEPS = 64 };
/* A fill this low gets no weight beside any real score. Nearer zero, scores might compete. */
static const double highest_fill = -1e9;

typedef struct {
    Rewrite *rewrite;
    const Node *product, *softmax, *mixing; /* old nodes: q k, and then weights times v */
    Shape shape;                            /* [B, H, L, S] */
    double scale;
    bool zero_empty;
    /* New nodes that broadcast to `shape`, or NULL. */
    Node *row_scale, *bias, *keep;
    double fill; /* the score where `keep` is false */
    const char *obstacle;
} Match;

static const Node *give_up(Match *match, const char *obstacle) {
    match->obstacle = obstacle;
    return NULL;
}

static const Node *give_up_at(Match *match, const Node *node) {
    return give_up(match, string_format(match->rewrite->to->arena, "its scores pass through %s",
                                        op_info[node->op].name));
}

static bool changes_count(const Node *view) {
    return !expr_same(shape_count(&view->type.shape), shape_count(&view->inputs[0]->type.shape));
}

/* The nearest `op` from which views and elementwise nodes alone lead to this node. */
static const Node *find_source(const Node *start, Op op) {
    const Node *queue[SEARCH_STEPS] = {start};
    for (int next = 0, count = 1; next < count; next++) {
        const Node *node = queue[next];
        if (node->op == op)
            return node;
        if (node->op == OP_broadcast ? changes_count(node)
                                     : !is_elementwise(node->op) && !is_view(node->op))
            continue;
        for (int i = node->op == OP_where; i < node->input_count && count < SEARCH_STEPS; i++)
            queue[count++] = node->inputs[i];
    }
    return NULL;
}

static bool keeps_order(const Node *node) {
    if (node->op != OP_permute)
        return node->op == OP_reshape || (node->op == OP_broadcast && !changes_count(node));
    int64_t last = -1;
    for (int i = 0; i < rank_of(node); i++) {
        if (expr_is(extent_of(node, i), 1))
            continue;
        if (node->at->order[i] < last)
            return false;
        last = node->at->order[i];
    }
    return true;
}

static bool is_real(const Node *node, double number) {
    Scalar value;
    return is_float(dtype_of(node)) && node_is_constant(node, &value) && value.real == number;
}

static const Node *skip_negations(const Node *node, bool *negated) {
    for (; node->op == OP_bit_not || node->op == OP_broadcast; node = node->inputs[0])
        *negated ^= node->op == OP_bit_not;
    return node;
}

/* Whether `test` is true just in the rows of `scores` that are all -inf. */
static bool tests_empty_rows(const Node *test, const Node *scores) {
    bool outer = false, inner = false;
    const Node *reduction = skip_negations(test, &outer);
    if (reduction->op != (outer ? OP_max : OP_min) ||
        reduction->at->axes != AXIS(rank_of(scores) - 1))
        return false;
    const Node *comparison = skip_negations(reduction->inputs[0], &inner);
    return comparison->op == (inner == outer ? OP_eq : OP_ne) && comparison->inputs[0] == scores &&
           is_real(comparison->inputs[1], -INFINITY);
}

/* One step from the weights toward the softmax. */
static const Node *step_to_softmax(Match *match, const Node *node) {
    if (keeps_order(node))
        return node->inputs[0];
    if (node->op != OP_where || node->inputs[2] != match->softmax || !is_real(node->inputs[1], 0) ||
        !tests_empty_rows(node->inputs[0], match->softmax->inputs[0]))
        return give_up_at(match, node);
    match->zero_empty = true;
    return match->softmax;
}

/* An operand that has as many elements as the scores, in the new graph and at its smallest. */
static Node *beside_scores(const Match *match, const Node *old) {
    return without_repeats(op_reshape(match->rewrite->mapped[old->id], match->shape));
}

/* Beyond this range a factor is not a scale, and moving it might overflow. */
static bool is_scale(const Node *node, Scalar *value) {
    return node_is_constant(node, value) && value->real > 0x1p-20 && value->real < 0x1p20;
}

/* (q k) f = (q f) k, if f is the same for every key. */
static const Node *absorb_factor(Match *match, const Node *node, int side) {
    Scalar value;
    if (is_scale(node->inputs[!side], &value)) {
        match->scale = node->op == OP_mul ? match->scale * value.real : match->scale / value.real;
        return node->inputs[side];
    }
    Node *factor = beside_scores(match, node->inputs[!side]);
    if (!expr_is(extent_of(factor, 3), 1))
        return give_up(match, "its scores are scaled differently for each key");
    match->row_scale =
        op_binary(node->op, match->row_scale ? match->row_scale : op_like(factor, 1), factor);
    return node->inputs[side];
}

static const Node *absorb_bias(Match *match, const Node *node, int side) {
    Node *bias = beside_scores(match, node->inputs[!side]);
    bias = op_mul(bias, op_like(bias, node->op == OP_sub ? -match->scale : match->scale));
    match->bias = match->bias ? op_add(bias, match->bias) : bias;
    return node->inputs[side];
}

static const Node *absorb_fill(Match *match, const Node *node, int side) {
    Scalar fill;
    if (!node_is_constant(node->inputs[3 - side], &fill) || !(fill.real <= highest_fill))
        return give_up(match, "its mask's fill is not a constant of -1e9 or less");
    fill.real *= match->scale;
    fill = scalar_convert(fill, F64, dtype_of(node));
    if (match->keep && fill.real != match->fill)
        return give_up(match, "its masks have different fills");
    Node *keep = beside_scores(match, node->inputs[0]);
    keep = side == 1 ? keep : op_unary(OP_bit_not, keep);
    match->keep = match->keep ? op_binary(OP_bit_and, keep, match->keep) : keep;
    match->fill = fill.real;
    return node->inputs[side];
}

/* One step from the softmax's input toward the product. */
static const Node *step_to_product(Match *match, const Node *node) {
    if (keeps_order(node))
        return node->inputs[0];
    int side = node->op == OP_where;
    while (side < node->input_count && find_source(node->inputs[side], OP_matmul) != match->product)
        side++;
    bool scales = node->op == OP_mul || (node->op == OP_div && side == 0);
    bool adds = node->op == OP_add || (node->op == OP_sub && side == 0);
    if (side == node->input_count || !(scales || adds || node->op == OP_where))
        return give_up_at(match, node);
    if (scales)
        return absorb_factor(match, node, side);
    if (match->row_scale)
        return give_up(match, "its scores are scaled by a tensor after they are masked");
    return adds ? absorb_bias(match, node, side) : absorb_fill(match, node, side);
}

static bool same_matrices(const Node *a, const Node *b) {
    return rank_of(a) >= 2 && expr_same(extent_of(a, -1), extent_of(b, -1)) &&
           expr_same(extent_of(a, -2), extent_of(b, -2));
}

/* The softmax usually has the heads on an axis of their own, where a batched matmul has not. */
static Shape shape_of_scores(const Match *match) {
    const Node *weights = match->mixing->inputs[0];
    const Node *node = same_matrices(match->softmax, weights) ? match->softmax : weights;
    int rank = rank_of(node);
    Shape batch = shape_part(&node->type.shape, 0, rank < 3 ? 0 : rank - 3);
    return SHAPE(shape_count(&batch), rank < 3 ? fixed(1) : extent_of(node, -3),
                 extent_of(node, -2), extent_of(node, -1));
}

static const Node *walk(Match *match) {
    const Node *softmax = match->softmax, *node = match->mixing->inputs[0];
    const int *uses = match->rewrite->uses;
    if (is_half(dtype_of(match->product)) || is_half(dtype_of(node)))
        return give_up(match, "its scores are rounded to half precision");
    if (softmax->at->axis != rank_of(softmax) - 1 || !same_matrices(node, match->product) ||
        !expr_same(extent_of(softmax, -1), extent_of(node, -1)))
        return give_up(match, "its softmax and matmuls do not share one axis of keys");
    match->shape = shape_of_scores(match);
    while (node) {
        /* The test for empty rows reads the scores too. */
        if (uses[node->id] != 1 + (match->zero_empty && node == softmax->inputs[0]))
            return give_up(match, "its scores or weights are also used elsewhere");
        if (node == match->product)
            break;
        node = node == softmax          ? node->inputs[0]
               : node->id > softmax->id ? step_to_softmax(match, node)
                                        : step_to_product(match, node);
    }
    /* A fill hides a NaN score, and the one added mask that could hold both would not. */
    if (node && match->keep && match->bias)
        return give_up(match, "it has both a filled and an added mask");
    return node;
}

/* Moves a constant factor of q or k into the scale, from under the views that follow it. */
static Node *peel_scale(Match *match, Node *node, int depth) {
    Scalar value;
    if (is_view(node->op) && depth < SEARCH_STEPS) {
        Node *input = peel_scale(match, node->inputs[0], depth + 1);
        return op_make_from(node->op, node->at, 1, &input);
    }
    int side = node->op == OP_mul && is_scale(node->inputs[0], &value);
    if ((node->op != OP_mul && node->op != OP_div) || !is_scale(node->inputs[!side], &value))
        return node;
    match->scale = node->op == OP_mul ? match->scale * value.real : match->scale / value.real;
    return node->inputs[side];
}

static Node *by_head(const Match *match, Node *node) {
    return op_reshape(node, SHAPE(match->shape.dim[0], match->shape.dim[1], extent_of(node, -2),
                                  extent_of(node, -1)));
}

/* Takes one of each run of heads that repeat in both the keys and the values. */
static void share_heads(Node **keys, Node **values) {
    enum { MOST_HEADS = 1024 };
    Expr heads = extent_of(*keys, 1);
    if (!expr_is_fixed(heads) || heads.constant > MOST_HEADS)
        return;
    for (int64_t run = heads.constant; run > 1; run--) {
        if (heads.constant % run || !repeats_along(*keys, 1, fixed(run)) ||
            !repeats_along(*values, 1, fixed(run)))
            continue;
        *keys = op_slice(*keys, 1, fixed(0), fixed(heads.constant / run), run);
        *values = op_slice(*values, 1, fixed(0), fixed(heads.constant / run), run);
        return;
    }
}

/* Under a finite fill, a row that keeps no key weighs all the values alike. */
static Node *mend_empty_rows(const Match *match, Node *result, Node *values) {
    Graph *graph = result->graph;
    Node *count = op_extent(graph, expr_max(match->shape.dim[3], fixed(1)));
    Node *mean = op_div(op_reduce(OP_sum, values, AXIS(2)), op_cast(count, dtype_of(values)));
    return op_where(op_reduce(OP_max, match->keep, AXIS(3)), result, mean);
}

static Node *build(Match *match, Node *values) {
    Node **mapped = match->rewrite->mapped;
    Node *q = by_head(match, peel_scale(match, mapped[match->product->inputs[0]->id], 0));
    Node *k = by_head(match, peel_scale(match, mapped[match->product->inputs[1]->id], 0));
    Node *v = values = by_head(match, values), *mask = match->keep ? match->keep : match->bias;
    k = op_transpose(k, 2, 3);
    share_heads(&k, &v);
    Attributes at = {.attention = {.scale = match->scale, .zero_empty = match->zero_empty}};
    Node *result = op_make(OP_attention, at, match->row_scale ? op_mul(q, match->row_scale) : q, k,
                           v, mask ? op_broadcast(mask, match->shape) : NULL);
    if (match->keep && isfinite(match->fill))
        result = mend_empty_rows(match, result, values);
    return op_reshape(result, match->mixing->type.shape);
}

static bool is_weight(const Node *node) {
    while (is_view(node->op) || node->op == OP_cast)
        node = node->inputs[0];
    return node->op == OP_weight;
}

static Node *recognize(Rewrite *rewrite, const Node *old, Node **inputs) {
    Match match = {.rewrite = rewrite, .mixing = old, .scale = 1};
    if (old->op == OP_attention && expr_same(extent_of(old, 1), extent_of(inputs[1], 1)))
        share_heads(&inputs[1], &inputs[2]);
    if (old->op == OP_matmul)
        match.softmax = find_source(old->inputs[0], OP_softmax);
    if (match.softmax)
        match.product = find_source(match.softmax->inputs[0], OP_matmul);
    /* A softmax of a linear layer is a gate, whose weight is better packed once. */
    if (!match.product || is_weight(match.product->inputs[1]))
        return NULL;
    if (walk(&match))
        return build(&match, inputs[1]);
    graph_note(rewrite->to, "attention is not fused, since %s", match.obstacle);
    return NULL;
}

Graph *pass_recognize_attention(const Graph *graph) {
    return graph_rewrite(graph, recognize, NULL);
}
