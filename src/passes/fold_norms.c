/* In eval mode a batch norm is y * scale + shift along its channels. If y = x * w + bias, that is
 * x * (w * scale) + (bias * scale + shift). The new weights are nodes, which lowering computes
 * once, so no value is read here, and a layer applied twice gets one set. */
#include "passes/passes.h"

#include "graph/build.h"
#include "graph/rewrite.h"

/* Far more views and biases than an importer puts between a layer and its norm. */
enum { LONGEST_PATH = 16 };

typedef struct {
    Rewrite *rewrite;
    const bool *frozen; /* by old id */
    DType wide;
    Node *scale, *shift; /* wide vectors in the new graph */
    const char *obstacle;
} Fold;

static const char *const no_layer = "it does not follow a convolution or a linear layer";
static const char *const not_frozen = "the weights of the layer before it are not constant";

static bool *find_frozen(Arena *arena, const Graph *graph) {
    bool *frozen = NEW_ARRAY(arena, bool, graph->nodes.count);
    bool *written = NEW_ARRAY(arena, bool, graph->nodes.count);
    FOR_EACH (update, graph->updates)
        written[update->target->id] = true;
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        frozen[id] = !written[id] && node->op != OP_input && node->op != OP_extent &&
                     node->op != OP_dropout && shape_is_fixed(&node->type.shape);
        for (int i = 0; i < node->input_count; i++)
            frozen[id] &= !node->inputs[i] || frozen[node->inputs[i]->id];
    }
    return frozen;
}

static Node *give_up(Fold *fold, const char *obstacle) {
    fold->obstacle = obstacle;
    return NULL;
}

static Node *mapped(const Fold *fold, const Node *old) {
    return fold->rewrite->mapped[old->id];
}

static const Node *before_broadcast(const Node *node) {
    return node->op == OP_broadcast ? node->inputs[0] : node;
}

/* Takes a weight from before autocast rounded it, so that it is rounded only once. */
static Node *widen(Node *weight, DType wide, int depth) {
    if (weight->op == OP_cast && is_half(dtype_of(weight)) && dtype_of(weight->inputs[0]) == wide)
        return weight->inputs[0];
    if (dtype_of(weight) != wide && is_view(weight->op) && depth < LONGEST_PATH) {
        Node *input = widen(weight->inputs[0], wide, depth + 1);
        return op_make_from(weight->op, weight->at, 1, &input);
    }
    return op_cast(weight, wide);
}

static Node *scale_weight(const Fold *fold, Node *weight, Node *scale) {
    return op_cast(op_mul(widen(weight, fold->wide, 0), scale), dtype_of(weight));
}

static void absorb_bias(Fold *fold, Node *bias) {
    Node *vector = op_along(widen(bias, fold->wide, 0), 0, 1);
    fold->shift = op_add(op_mul(vector, fold->scale), fold->shift);
}

/* The weight is [C, O / groups, ...], and group g's rows make outputs from g * O / groups on. */
static Node *transposed_scale(const Fold *fold, const Node *weight, int64_t groups) {
    Expr rows = extent_of(weight, 0), outputs = extent_of(weight, 1);
    Node *by_group = op_reshape(fold->scale, SHAPE(fixed(groups), fixed(1), outputs));
    Node *by_row =
        op_broadcast(by_group, SHAPE(fixed(groups), expr_div(rows, fixed(groups)), outputs));
    Shape shape = SHAPE(rows, outputs);
    while (shape.rank < rank_of(weight))
        shape_push(&shape, fixed(1));
    return op_reshape(by_row, shape);
}

static Node *fold_into_conv(Fold *fold, const Node *conv) {
    const Node *bias = input_of(conv, 2);
    if (!fold->frozen[conv->inputs[1]->id] || (bias && !fold->frozen[bias->id]))
        return give_up(fold, not_frozen);
    if (bias)
        absorb_bias(fold, mapped(fold, bias));
    Node *weight = mapped(fold, conv->inputs[1]);
    Node *scale = conv->op == OP_conv ? op_along(fold->scale, 0, rank_of(weight))
                                      : transposed_scale(fold, weight, conv->at->conv.groups);
    return op_make(conv->op, *conv->at, mapped(fold, conv->inputs[0]),
                   scale_weight(fold, weight, scale), op_cast(fold->shift, dtype_of(conv)));
}

/* The channels are the second operand's columns or the first one's rows. */
static Node *fold_into_matmul(Fold *fold, const Node *matmul, int axis) {
    int rank = rank_of(matmul), side = axis == rank - 1;
    const Node *weight = before_broadcast(matmul->inputs[side]);
    if (axis < rank - 2 || !fold->frozen[weight->id]) {
        bool has_weight = fold->frozen[before_broadcast(matmul->inputs[0])->id] ||
                          fold->frozen[before_broadcast(matmul->inputs[1])->id];
        return give_up(fold, has_weight ? "its channels are not the features of the layer before it"
                                        : not_frozen);
    }
    Node *operands[] = {mapped(fold, matmul->inputs[0]), mapped(fold, matmul->inputs[1])};
    Node *scaled = scale_weight(fold, mapped(fold, weight), op_along(fold->scale, axis, rank));
    operands[side] = op_broadcast(scaled, operands[side]->type.shape);
    return op_add(op_matmul(operands[0], operands[1]),
                  op_along(op_cast(fold->shift, dtype_of(matmul)), axis, rank));
}

/* The input's axis that a reshape carries whole to `axis`, or -1. */
static int axis_before_reshape(const Node *reshape, int axis) {
    const Node *input = reshape->inputs[0];
    Shape front = shape_part(&reshape->type.shape, 0, axis);
    for (int i = rank_of(input) - 1; i >= 0; i--) {
        Shape input_front = shape_part(&input->type.shape, 0, i);
        if (expr_same(extent_of(input, i), extent_of(reshape, axis)) &&
            expr_same(shape_count(&input_front), shape_count(&front)))
            return i;
    }
    return -1;
}

static bool is_bias(const Fold *fold, const Node *node, int axis) {
    node = before_broadcast(node);
    return fold->frozen[node->id] &&
           expr_same(shape_count(&node->type.shape), extent_of(node, axis));
}

static Node *fold_into(Fold *fold, const Node *old, int axis, int depth);

static Node *fold_through_view(Fold *fold, const Node *view, int axis, int depth) {
    axis = view->op == OP_permute ? (int)view->at->order[axis] : axis_before_reshape(view, axis);
    Node *input = axis < 0 ? NULL : fold_into(fold, view->inputs[0], axis, depth + 1);
    return input ? op_make_from(view->op, view->at, 1, &input) : NULL;
}

static Node *fold_through_bias(Fold *fold, const Node *add, int axis, int depth) {
    int side = is_bias(fold, add->inputs[1], axis);
    if (!is_bias(fold, add->inputs[side], axis))
        return NULL;
    absorb_bias(fold, mapped(fold, before_broadcast(add->inputs[side])));
    return fold_into(fold, add->inputs[!side], axis, depth + 1);
}

/* old * scale + shift with the channels along `axis`, or NULL. */
static Node *fold_into(Fold *fold, const Node *old, int axis, int depth) {
    if (depth == LONGEST_PATH)
        return NULL;
    fold->rewrite->to->layer = old->layer;
    Node *node = NULL;
    if ((old->op == OP_conv || old->op == OP_conv_transpose) && axis == 1)
        node = fold_into_conv(fold, old);
    else if (old->op == OP_matmul)
        node = fold_into_matmul(fold, old, axis);
    else if (old->op == OP_permute || old->op == OP_reshape)
        node = fold_through_view(fold, old, axis, depth);
    else if (old->op == OP_add)
        node = fold_through_bias(fold, old, axis, depth);
    if (node && fold->rewrite->uses[old->id] > 1)
        return give_up(fold, "the output of the layer before it is also used elsewhere");
    return node;
}

static Node *fold_norm(Fold *fold, const Node *norm, Node **inputs) {
    if (norm->at->batch_norm.training)
        return give_up(fold, "it is in training mode");
    fold->wide = dtype_of(norm) == F64 ? F64 : F32;
    Node *wide[5] = {0};
    for (int i = 1; i < 5; i++) {
        if (!fold->frozen[norm->inputs[i]->id])
            return give_up(fold, "its parameters or statistics are not constant");
        wide[i] = op_cast(inputs[i], fold->wide);
    }
    Node *gamma = wide[1], *beta = wide[2], *mean = wide[3], *variance = wide[4];
    Node *epsilon = op_like(variance, norm->at->batch_norm.epsilon);
    fold->scale = op_div(gamma, op_unary(OP_sqrt, op_add(variance, epsilon)));
    fold->shift = op_sub(beta, op_mul(mean, fold->scale));
    return fold_into(fold, norm->inputs[0], 1, 0);
}

static Node *fold_or_explain(Rewrite *rewrite, const Node *old, Node **inputs) {
    if (old->op != OP_batch_norm)
        return NULL;
    Fold fold = {.rewrite = rewrite, .frozen = rewrite->context, .obstacle = no_layer};
    Node *folded = fold_norm(&fold, old, inputs);
    rewrite->to->layer = old->layer;
    if (!folded)
        graph_note(rewrite->to, "batch norm runs as a multiply and add, since %s", fold.obstacle);
    return folded;
}

Graph *pass_fold_norms(const Graph *graph) {
    Arena *scratch = arena_create(graph->arena);
    Graph *result = graph_rewrite(graph, fold_or_explain, find_frozen(scratch, graph));
    arena_free(scratch);
    return result;
}
