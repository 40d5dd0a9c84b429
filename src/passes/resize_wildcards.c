/* A file has only numbers, so x.view(1, -1) and x.view(len(x), -1) are one file at a batch of 1.
 * At another batch, the first gives its -1 the rows. So each -1's axis is followed forward, to a
 * layer that needs its exact extent, as a linear layer does of its features. */
#include "passes/resize_axes.h"

enum { USED_UP = -1 }; /* as an axis: reduced or cut, so that nothing later can tell */

typedef struct {
    const AxisNote *source; /* NULL if there is no doubt */
    Place place;
    int64_t size;
} Doubt;

static bool is_repeated(const Node *node, int axis) {
    return expr_is(extent_of(node, axis), 1) ||
           (node->op == OP_broadcast && expr_is(extent_of(node->inputs[0], axis), 1));
}

static bool is_certain(const Node *operand, const Doubt *doubts) {
    return operand && !doubts[operand->id].source;
}

static bool needs_extent(const Node *node, int operand, int axis, const Doubt *doubts) {
    switch (node->op) {
    case OP_matmul:
        return axis == rank_of(node) - 1 - operand && is_certain(node->inputs[!operand], doubts);
    case OP_conv:
    case OP_conv_transpose:
    case OP_batch_norm: return operand == 0 && axis == 1;
    case OP_rnn: return operand == 0 && axis == 2;
    default: break;
    }
    for (int i = 0; is_elementwise(node->op) && i < node->input_count; i++)
        if (is_certain(node->inputs[i], doubts) && !is_repeated(node->inputs[i], axis))
            return true;
    return false;
}

static Doubt follow(const Node *node, int operand, const Doubt *doubts) {
    const Node *input = node->inputs[operand];
    Doubt doubt = doubts[input->id];
    int axis = doubt.place.axis;
    if (!doubt.source || axis == USED_UP)
        return doubt;
    if (node->op == OP_reshape)
        return place_reshape(&input->type.shape, &node->type.shape, doubt.size, &doubt.place)
                   ? doubt
                   : (Doubt){0};
    if (needs_extent(node, operand, axis, doubts))
        return (Doubt){0};
    if (node->op == OP_concat && node->at->axis == axis) /* as when a class token joins patches */
        return (Doubt){doubt.source, {axis, fixed(1)}, expr_hint(extent_of(node, axis))};
    for (int i = 0; node->op == OP_permute && i < rank_of(node); i++)
        if (node->at->order[i] == axis)
            doubt.place.axis = i;
    if (rank_of(node) != rank_of(input) ||
        !expr_same(extent_of(node, doubt.place.axis), extent_of(input, axis)))
        doubt.place.axis = USED_UP;
    return doubt;
}

const AxisNote *find_open_wildcard(Arena *arena, const Graph *graph, const int *axes) {
    Doubt *doubts = NEW_ARRAY(arena, Doubt, graph->nodes.count);
    FOR_EACH (note, graph->axis_notes) {
        if (!note->inferred)
            continue;
        int id = note->to->id, axis = __builtin_ctzll(note->inferred);
        int64_t extent = expr_hint(extent_of(note->to, axis));
        if (axes[id] >= 0 && axes[id] != axis && extent > 0)
            doubts[id] = (Doubt){note, {axis, fixed(1)}, extent};
    }
    FOR_EACH (node, graph->nodes)
        for (int i = 0; i < (*node)->input_count && !doubts[(*node)->id].source; i++)
            if ((*node)->inputs[i])
                doubts[(*node)->id] = follow(*node, i, doubts);
    FOR_EACH (output, graph->outputs)
        if (doubts[output->node->id].source)
            return doubts[output->node->id].source;
    return NULL;
}
