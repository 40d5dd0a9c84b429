#include "passes/norm_paths.h"

#include "graph/build.h"
#include "graph/counts.h"

static const char *const no_layer = "it does not follow a convolution or a linear layer";
static const char *const not_frozen = "the weights of the layer before it are not constant";

bool *find_frozen(Arena *arena, const Graph *graph) {
    bool *frozen = NEW_ARRAY(arena, bool, graph->nodes.count);
    bool *written = NEW_ARRAY(arena, bool, graph->nodes.count);
    FOR_EACH (update, graph->updates)
        written[update->target->id] = true;
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        written[id] |= node->op == OP_weight && node->at->weight->is_written;
        frozen[id] = !written[id] && node->op != OP_input && node->op != OP_extent &&
                     node->op != OP_dropout && node->op != OP_random && node->op != OP_carry &&
                     shape_is_fixed(&node->type.shape) && !next_count_read(node, NULL);
        for (int i = 0; i < node->input_count; i++)
            frozen[id] &= !node->inputs[i] || frozen[node->inputs[i]->id];
    }
    return frozen;
}

bool *find_tables(Arena *arena, const Graph *graph) {
    bool *is_table = NEW_ARRAY(arena, bool, graph->nodes.count);
    bool *has_data = NEW_ARRAY(arena, bool, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        bool has_positions = node->op == OP_iota;
        has_data[id] = node->op == OP_input || node->op == OP_weight;
        for (int i = 0; i < node->input_count; i++) {
            has_data[id] |= node->inputs[i] && has_data[node->inputs[i]->id];
            has_positions |= node->inputs[i] && is_table[node->inputs[i]->id];
        }
        is_table[id] = has_positions && !has_data[id];
    }
    return is_table;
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

static bool is_bias(const bool *frozen, const Node *node, int axis) {
    node = before_broadcast(node);
    return frozen[node->id] && expr_same(shape_count(&node->type.shape), extent_of(node, axis));
}

/* Whether the path goes on through this node. If so, the axis becomes its operand's. */
static bool step_back(NormPath *path, const bool *frozen, const Node *node) {
    int onward = 0, axis = path->axis;
    if (node->op == OP_permute)
        axis = (int)node->at->order[axis];
    else if (node->op == OP_reshape)
        axis = axis_before_reshape(node, axis);
    else if (node->op == OP_add)
        onward = !is_bias(frozen, node->inputs[1], axis);
    else
        return false;
    if (axis < 0 || (onward && !is_bias(frozen, node->inputs[0], axis)))
        return false;
    path->axis = axis;
    path->steps[path->count++] = (PathStep){node, onward};
    path->layer = node->inputs[onward];
    return true;
}

/* A matmul's channels are its second operand's columns or its first one's rows. */
static const char *layer_obstacle(const Node *layer, int axis, const bool *frozen) {
    if ((layer->op == OP_conv || layer->op == OP_conv_transpose) && axis == 1) {
        const Node *bias = input_of(layer, 2);
        return frozen[layer->inputs[1]->id] && (!bias || frozen[bias->id]) ? NULL : not_frozen;
    }
    if (layer->op != OP_matmul)
        return no_layer;
    bool is_weight[] = {frozen[before_broadcast(layer->inputs[0])->id],
                        frozen[before_broadcast(layer->inputs[1])->id]};
    if (axis >= rank_of(layer) - 2 && is_weight[axis == rank_of(layer) - 1])
        return NULL;
    return is_weight[0] || is_weight[1] ? "its channels are not the features of the layer before it"
                                        : not_frozen;
}

NormPath norm_path(const Node *norm, const bool *frozen, const int *uses) {
    for (int i = 1; i < 5; i++)
        if (!frozen[norm->inputs[i]->id])
            return (NormPath){.obstacle = "its parameters or statistics are not constant"};
    NormPath path = {.layer = norm->inputs[0], .axis = 1};
    bool is_shared = uses[path.layer->id] > 1;
    while (path.count < LONGEST_PATH && step_back(&path, frozen, path.layer))
        is_shared |= uses[path.layer->id] > 1;
    path.obstacle = layer_obstacle(path.layer, path.axis, frozen);
    if (!path.obstacle && is_shared)
        path.obstacle = "the output of the layer before it is also used elsewhere";
    return path;
}

/* A transposed weight is [C, O / groups, ...], and group g's rows make outputs from
 * g * O / groups on. */
Node *along_filters(const Node *conv, Node *vector) {
    const Node *weight = conv->inputs[1];
    if (conv->op == OP_conv)
        return op_along(vector, 0, rank_of(weight));
    Expr groups = fixed(conv->at->conv.groups);
    Expr rows = extent_of(weight, 0), outputs = extent_of(weight, 1);
    Node *by_group = op_reshape(vector, SHAPE(groups, fixed(1), outputs));
    Node *by_row = op_broadcast(by_group, SHAPE(groups, expr_div(rows, groups), outputs));
    Shape shape = SHAPE(rows, outputs);
    while (shape.rank < rank_of(weight))
        shape_push(&shape, fixed(1));
    return op_reshape(by_row, shape);
}
