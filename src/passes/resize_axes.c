#include "passes/resize_axes.h"

static bool divide_exactly(Expr a, Expr b, Expr *quotient) {
    if (expr_hint(b) <= 0)
        return false;
    *quotient = expr_div(a, b);
    return expr_same(expr_mul(*quotient, b), a);
}

/* Whether the axis holds a size that lies `stride` elements apart. */
static bool holds(const Shape *shape, int axis, int64_t size, Expr stride, Place *place) {
    Expr outer;
    place->axis = axis;
    return divide_exactly(stride, shape_count_after(shape, axis), &place->inner) &&
           divide_exactly(shape->dim[axis], expr_times(place->inner, size), &outer);
}

/* A size of 1 lies between two axes, and fits either of them and any unit axes in between. A view's
 * sizes are numbers in the file, so the choice is by custom: a unit axis of its own, as in
 * [B, 1, 1, L]; else the front of the next axis, as in [L, B * heads, width]; but not of the last,
 * which holds features, as in [L * B, width]. Rows stay apart whichever is chosen. */
static int rank_choice(const Shape *shape, Place place, int units_ahead) {
    if (expr_is(shape->dim[place.axis], 1))
        return units_ahead ? 3 : 4;
    if (expr_is(place.inner, 1))
        return 1;
    return place.axis < shape->rank - 1 ? 2 : 0;
}

bool place_reshape(const Shape *from, const Shape *to, int64_t size, Place *place) {
    Expr stride = expr_mul(place->inner, shape_count_after(from, place->axis));
    int units_ahead = 0, best = -1;
    for (int axis = place->axis - 1; axis >= 0 && expr_is(from->dim[axis], 1); axis--)
        units_ahead++;
    for (int axis = 0; axis < to->rank; axis++) {
        Place candidate;
        if (!holds(to, axis, size, stride, &candidate))
            continue;
        int rank = rank_choice(to, candidate, units_ahead);
        units_ahead -= expr_is(to->dim[axis], 1);
        if (rank > best) {
            best = rank;
            *place = candidate;
        }
    }
    return best >= 0;
}

bool place_follow(const AxisNote *note, Place *place) {
    if (note->dropped & AXIS(place->axis))
        return false;
    int kept_ahead = __builtin_popcountll(~note->dropped & (AXIS(place->axis) - 1));
    for (place->axis = 0; (note->added & AXIS(place->axis)) || kept_ahead--;)
        place->axis++;
    return true;
}

/* Whether each element is its own index along the axis. */
static bool is_position(const Node *node, int axis) {
    bool unit = expr_is(extent_of(node, axis), 1);
    for (; node->op == OP_reshape || node->op == OP_broadcast || node->op == OP_permute;
         node = node->inputs[0]) {
        if (unit)
            continue;
        const Shape *from = &node->inputs[0]->type.shape, *to = &node->type.shape;
        int source = node->op == OP_permute ? (int)node->at->order[axis] : axis;
        for (int i = 0; node->op == OP_reshape && i < from->rank; i++)
            if (expr_same(from->dim[i], to->dim[axis]) &&
                expr_same(shape_count_after(from, i), shape_count_after(to, axis)))
                source = i;
        if (source >= from->rank || !expr_same(from->dim[source], to->dim[axis]) ||
            (node->op == OP_reshape &&
             !expr_same(shape_count_after(from, source), shape_count_after(to, axis))))
            return false;
        axis = source;
    }
    return node->op == OP_iota && (!unit || expr_is(extent_of(node, 0), 1));
}

/* Links the indices, from operand `first` on, along their `axis`; and the indexed tensor too, if
 * one of them only repeats the position. All unit axes have the same positions, so there it takes
 * `first_axis` to tell. */
static void link_indices(const Node *node, int first, int axis, int first_axis, int *links) {
    links[0] = LINK_NONE;
    for (int i = first; i < node->input_count; i++) {
        Expr extent = extent_of(node->inputs[i], axis);
        bool repeats = links[0] == LINK_NONE && (!expr_is(extent, 1) || i - first == first_axis) &&
                       expr_same(extent, extent_of(node->inputs[0], i - first)) &&
                       is_position(node->inputs[i], axis);
        links[i] = repeats ? LINK_POSITION : axis;
        if (repeats)
            links[0] = i - first;
    }
}

static bool link_scatter(const Node *node, int axis, int *links) {
    int indexed = node->input_count - 2, index_rank = rank_of(node->inputs[2]);
    if (axis >= indexed) {
        links[1] = index_rank + axis - indexed;
        return true;
    }
    for (links[1] = 0; links[1] < index_rank; links[1]++) {
        link_indices(node, 2, links[1], axis, links);
        if (links[0] == axis)
            return true;
    }
    return false;
}

static bool link_all(const Node *node, int first, int axis, int *links) {
    for (int i = first; i < node->input_count; i++)
        links[i] = axis;
    return true;
}

static bool link_movement(const Node *node, int axis, int first_axis, int *links) {
    const Attributes *at = node->at;
    switch (node->op) {
    case OP_broadcast:
        if (!expr_same(extent_of(node->inputs[0], axis), extent_of(node, axis)))
            links[0] = LINK_NONE;
        return true;
    case OP_permute: links[0] = (int)at->order[axis]; return true;
    case OP_slice: return axis != at->slice.axis;
    case OP_unfold: return axis != at->unfold.axis && axis < rank_of(node->inputs[0]);
    case OP_pad: return expr_is(at->pad.before[axis], 0) && expr_is(at->pad.after[axis], 0);
    case OP_concat: return axis != at->axis && link_all(node, 0, axis, links);
    case OP_choose: links[0] = LINK_NONE; return link_all(node, 1, axis, links);
    case OP_scatter: return link_scatter(node, axis, links);
    case OP_gather:
        if (axis < rank_of(node->inputs[1]))
            link_indices(node, 1, axis, first_axis, links);
        else
            links[0] = axis - rank_of(node->inputs[1]) + node->input_count - 1;
        return true;
    default: return false; /* and so for any op that is added later, until it is given a rule */
    }
}

bool axes_link(const Node *node, int axis, int first_axis, int *links) {
    const Attributes *at = node->at;
    if (op_info[node->op].class == CLASS_LEAF)
        return false;
    if (is_elementwise(node->op))
        return link_all(node, 0, axis, links);
    link_all(node, 1, LINK_NONE, links);
    links[0] = axis;
    if (op_info[node->op].class == CLASS_REDUCTION)
        return !(at->axes & AXIS(axis));
    switch (node->op) {
    case OP_argmax:
    case OP_argmin:
    case OP_softmax:
    case OP_log_softmax: return axis != at->axis;
    case OP_scan: return axis != at->scan.axis;
    case OP_argsort: return axis != at->sort.axis;
    case OP_normalize: return !(at->normalize.axes & AXIS(axis));
    case OP_dropout:
    case OP_random: return true;
    case OP_ctc_loss:
        link_all(node, 1, 0, links);
        links[0] = 1;
        return true;
    case OP_quantize:
    case OP_dequantize:
    case OP_fake_quantize:
        for (int i = 1; i < 3; i++)
            links[i] = axis == at->codes.axis && rank_of(node->inputs[i]) ? 0 : LINK_NONE;
        return true;
    case OP_batch_norm: return axis != 1; /* in eval mode */
    case OP_conv:
    case OP_conv_transpose: return axis == 0;
    case OP_max_pool:
    case OP_avg_pool: return axis < 2;
    case OP_matmul:
        links[0] = axis == rank_of(node) - 1 ? LINK_NONE : axis;
        links[1] = axis == rank_of(node) - 2 ? LINK_NONE : axis;
        return true;
    case OP_attention:
        link_all(node, 0, axis, links);
        return axis == 0 ||
               (axis == 1 && expr_same(extent_of(node, 1), extent_of(node->inputs[1], 1)));
    case OP_rnn:
        if (axis == 1)
            links[1] = links[2] = 0;
        return axis < 2;
    default: return link_movement(node, axis, first_axis, links);
    }
}
