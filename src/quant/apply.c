/* Walks a graph, and has the actions fill in what its annotations ask for. */
#include "quant/annotation.h"

#include "graph/build.h"
#include "passes/norm_paths.h"

Node *as_operand(const Node *layer, Node *weight, bool is_transposed) {
    if (layer->op != OP_matmul)
        return weight;
    return op_broadcast(is_transposed ? op_transpose(weight, 0, 1) : weight,
                        layer->inputs[1]->type.shape);
}

Node *along_weight(const Node *layer, Node *vector, bool is_transposed) {
    return layer->op == OP_matmul ? op_along(vector, !is_transposed, 2)
                                  : along_filters(layer, vector);
}

Node *along_inputs(const Node *layer, Node *vector, bool is_transposed) {
    if (layer->op == OP_matmul)
        return op_along(vector, is_transposed, 2);
    Shape shape = layer->inputs[1]->type.shape;
    Expr groups = fixed(layer->at->conv.groups);
    if (expr_is(groups, 1))
        return op_along(vector, 1, shape.rank);
    vector = op_broadcast(op_reshape(vector, SHAPE(groups, fixed(1), shape.dim[1])),
                          SHAPE(groups, expr_div(shape.dim[0], groups), shape.dim[1]));
    for (int axis = 2; axis < shape.rank; axis++)
        shape.dim[axis] = fixed(1);
    return op_reshape(vector, shape);
}

Node *token_peaks(Node *x) {
    Node *peaks = op_reduce(OP_max, op_unary(OP_abs, x), AXIS(rank_of(x) - 1));
    return op_binary(OP_maximum, peaks, op_like(x, LEAST_WEIGHT_SCALE));
}

Node *norm_parameter(Graph *graph, const Node *norm, int operand) {
    const Node *node = norm->inputs[operand];
    node = node->op == OP_cast ? node->inputs[0] : node; /* of training's float32 copy */
    Scalar value;
    return node_is_constant(node, &value)
               ? op_broadcast(op_constant(graph, F32, value), node->type.shape)
               : widened(op_weight(graph, node->at->weight));
}

static Node **done_with(Applier *applier, const QParams *qparams, const Node *x, int owner) {
    intptr_t key[] = {(intptr_t)qparams, (intptr_t)x, applier->keeps_layers_apart ? owner : 0};
    return (Node **)map_slot(&applier->done, key, sizeof key);
}

static Node *round_activation(Applier *applier, Point point, Node *x) {
    if (!applier->actions->round)
        return x;
    Node *inner = x->op == OP_broadcast ? x->inputs[0] : x;
    Node **rounded = done_with(applier, point.qparams, inner, point.owner);
    if (!*rounded) {
        *rounded = applier->actions->round(applier, point, inner);
        *done_with(applier, point.qparams, *rounded, point.owner) = *rounded;
    }
    return op_broadcast(*rounded, x->type.shape);
}

static Node *round_weight(Applier *applier, const QParams *qparams, int id, const Node *old) {
    const Rewrite *rewrite = applier->rewrite;
    Node **rounded = done_with(applier, qparams, NULL, 0);
    if (!*rounded)
        *rounded = applier->actions->weigh(
            applier, qparams, id, old,
            rewrite->mapped[rewrite->from->tracked.items[qparams->source]->id]);
    return as_operand(old, *rounded, applier->quantizer->annotations[id].is_transposed);
}

static Node *apply_to_node(Rewrite *rewrite, const Node *old, Node **inputs) {
    Applier *applier = rewrite->context;
    const Actions *actions = applier->actions;
    int id = applier->ids[old->id];
    if (id == NO_NODE)
        return NULL;
    applier->rewrite = rewrite;
    const Annotation *annotation = &applier->quantizer->annotations[id];
    for (int i = 0; annotation->operands && i < old->input_count; i++) {
        Point point = annotation->operands[i];
        if (point.qparams && !is_for_weight(point.qparams))
            inputs[i] = round_activation(applier, point, inputs[i]);
        else if (point.qparams && actions->weigh)
            inputs[i] = round_weight(applier, point.qparams, id, old);
    }
    Node *node = actions->rebuild ? actions->rebuild(applier, id, old, inputs) : NULL;
    if (!node)
        node = graph_make(rewrite->to, old->op, old->input_count, inputs, old->at);
    return annotation->result.qparams ? round_activation(applier, annotation->result, node) : node;
}

Graph *apply_annotations(Applier *applier, const Graph *graph) {
    ensure(graph->tracked.count == applier->quantizer->own->nodes.count);
    Arena *scratch = arena_create(graph->arena);
    applier->done = map_start(scratch);
    applier->ids = NEW_ARRAY(scratch, int, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++)
        applier->ids[id] = NO_NODE;
    for (int id = graph->tracked.count - 1; id >= 0; id--)
        if (graph->tracked.items[id])
            applier->ids[graph->tracked.items[id]->id] = id;
    Graph *result = graph_rewrite(graph, apply_to_node, applier);
    arena_free(scratch);
    return result;
}
