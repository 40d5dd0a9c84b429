/* In eval mode a batch norm is y * scale + shift along its channels. If y = x * w + bias, that is
 * x * (w * scale) + (bias * scale + shift). The new weights are nodes, which lowering computes
 * once, so no value is read here, and a layer applied twice gets one set. */
#include "passes/passes.h"

#include "graph/build.h"
#include "graph/rewrite.h"
#include "passes/norm_paths.h"

typedef struct {
    Rewrite *rewrite;
    DType wide;
    Node *scale, *shift; /* wide vectors in the new graph */
} Fold;

static Node *mapped(const Fold *fold, const Node *old) {
    return fold->rewrite->mapped[old->id];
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

static Node *fold_into_conv(Fold *fold, const Node *conv) {
    const Node *bias = input_of(conv, 2);
    if (bias)
        absorb_bias(fold, mapped(fold, bias));
    Node *weight = mapped(fold, conv->inputs[1]);
    Node *scale = along_filters(conv, fold->scale);
    return op_make(conv->op, *conv->at, mapped(fold, conv->inputs[0]),
                   scale_weight(fold, weight, scale), op_cast(fold->shift, dtype_of(conv)));
}

/* The channels are the second operand's columns or the first one's rows. */
static Node *fold_into_matmul(Fold *fold, const Node *matmul, int axis) {
    int rank = rank_of(matmul), side = axis == rank - 1;
    const Node *weight = before_broadcast(matmul->inputs[side]);
    Node *operands[] = {mapped(fold, matmul->inputs[0]), mapped(fold, matmul->inputs[1])};
    Node *scaled = scale_weight(fold, mapped(fold, weight), op_along(fold->scale, axis, rank));
    operands[side] = op_broadcast(scaled, operands[side]->type.shape);
    return op_add(op_matmul(operands[0], operands[1]),
                  op_along(op_cast(fold->shift, dtype_of(matmul)), axis, rank));
}

static Node *fold_along(Fold *fold, const NormPath *path) {
    Graph *graph = fold->rewrite->to;
    for (const PathStep *step = path->steps; step < path->steps + path->count; step++) {
        graph_stand_at(graph, step->node);
        if (step->node->op == OP_add)
            absorb_bias(fold, mapped(fold, before_broadcast(step->node->inputs[!step->onward])));
    }
    graph_stand_at(graph, path->layer);
    Node *node = path->layer->op == OP_matmul ? fold_into_matmul(fold, path->layer, path->axis)
                                              : fold_into_conv(fold, path->layer);
    for (int i = path->count - 1; i >= 0; i--) {
        const Node *view = path->steps[i].node;
        node = view->op == OP_add ? node : op_make_from(view->op, view->at, 1, &node);
    }
    return node;
}

static Node *fold_or_explain(Rewrite *rewrite, const Node *old, Node **inputs) {
    if (old->op != OP_batch_norm)
        return NULL;
    NormPath path = norm_path(old, rewrite->context, rewrite->uses);
    const char *obstacle = old->at->batch_norm.training ? "it is in training mode" : path.obstacle;
    if (obstacle) {
        graph_note(rewrite->to, "batch norm runs as a multiply and add, since %s", obstacle);
        return NULL;
    }
    Fold fold = {.rewrite = rewrite, .wide = dtype_of(old) == F64 ? F64 : F32};
    Node *wide[5] = {0};
    for (int i = 1; i < 5; i++)
        wide[i] = op_cast(inputs[i], fold.wide);
    Node *gamma = wide[1], *beta = wide[2], *mean = wide[3], *variance = wide[4];
    Node *epsilon = op_like(variance, old->at->batch_norm.epsilon);
    fold.scale = op_div(gamma, op_unary(OP_sqrt, op_add(variance, epsilon)));
    fold.shift = op_sub(beta, op_mul(mean, fold.scale));
    return fold_along(&fold, &path);
}

Graph *pass_fold_norms(const Graph *graph) {
    Arena *scratch = arena_create(graph->arena);
    Graph *result = graph_rewrite(graph, fold_or_explain, find_frozen(scratch, graph));
    arena_free(scratch);
    return result;
}
