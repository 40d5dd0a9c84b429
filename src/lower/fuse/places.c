/* Buffers, and the places of nodes in them. */
#include "lower/fuse/fuser.h"

#include "graph/counts.h"

#include <stdlib.h>

Buffer *buffer_create(Fuser *fuser, BufferKind kind, const Type *type) {
    Buffer *buffer = NEW(fuser->arena, Buffer);
    *buffer = (Buffer){fuser->lowered->buffers.count, kind, type->dtype, shape_count(&type->shape),
                       .last = -1};
    PUSH(fuser->arena, fuser->lowered->buffers, buffer);
    return buffer;
}

Place place_whole(Fuser *fuser, Buffer *buffer, const Shape *shape, const int *order) {
    Shape index = index_of_all(fuser->graph->pool, shape);
    Expr offset = fixed(0);
    for (int i = 0; i < shape->rank; i++) {
        int axis = order ? order[i] : i;
        offset = expr_add(expr_mul(offset, shape->dim[axis]), index.dim[axis]);
    }
    return (Place){buffer, offset, false};
}

/* Winograd's transforms go along many layers of a tensor at once. If those lay a power of two apart
 * they would push each other's half-used lines out of the cache, so each starts a line later. */
static void skew_layers(Fuser *fuser, const Node *node, Place *place) {
    enum { CACHE_WAYS = 8, CROWDING_BYTES = 1024 };
    int64_t bytes = dtype_info[dtype_of(node)].bytes;
    Expr layers = extent_of(node, 0);
    /* They store a stack, and ask a contraction for one element of each layer. */
    bool many = node->op == OP_stack ||
                (node->op == OP_contract && expr_is(layers, entry_of(fuser, node)->requests.count));
    if (!many || layers.constant <= CACHE_WAYS ||
        !expr_is(expr_mod(expr_div(place->buffer->count, layers), fixed(CROWDING_BYTES / bytes)),
                 0))
        return;
    Expr at = expr_variable(fuser->graph->pool, 0, layers);
    place->offset = expr_add(place->offset, expr_times(at, CACHE_LINE_BYTES / bytes));
    place->buffer->count =
        expr_add(place->buffer->count, expr_times(layers, CACHE_LINE_BYTES / bytes));
}

Place place_ensure(Fuser *fuser, const Node *node) {
    Entry *entry = entry_of(fuser, node);
    if (!entry->place.buffer) {
        BufferKind kind = entry->region == fuser->prepare ? BUFFER_FROZEN
                          : entry->region->parallel       ? BUFFER_LOCAL
                                                          : BUFFER_WORKING;
        int order[MAX_RANK];
        order_by_strides(rank_of(node), traits_of(fuser->analysis, node)->strides, order);
        entry->place =
            place_whole(fuser, buffer_create(fuser, kind, &node->type), &node->type.shape, order);
        if (fuser->splits_lines && rank_of(node) && !order[0])
            skew_layers(fuser, node, &entry->place);
    }
    return entry->place;
}

Expr place_offset(Place place, const Shape *index) {
    return expr_rejoin(expr_substitute(place.offset, VARIABLE(index->rank) - 1, index->dim));
}

/* The distance between the first two elements along each axis, for the example's sizes. */
static void first_strides(Place place, int rank, int64_t *strides) {
    for (int axis = 0; axis < rank; axis++) {
        Shape step = {.rank = rank};
        step.dim[axis] = fixed(1);
        strides[axis] = llabs(expr_hint(place_offset(place, &step)) - expr_hint(place.offset));
    }
}

Request fill_place(Fuser *fuser, const Node *subject, const Shape *shape, Place place,
                   Region *region, int position) {
    Kernel *kernel = kernel_create(fuser, subject, region, position);
    int64_t strides[MAX_RANK];
    int order[MAX_RANK];
    first_strides(place, shape->rank, strides);
    order_by_strides(shape->rank, strides, order);
    Shape index = {.rank = shape->rank};
    for (int i = 0; i < shape->rank; i++)
        index.dim[order[i]] =
            kernel_add_variable(fuser, kernel, shape->dim[order[i]], &kernel->axes);
    return (Request){kernel_add_store(fuser, kernel, place, &index), kernel, index,
                     .loops = index_variables(&index)};
}

static bool can_live_at(Fuser *fuser, const Node *node, Place place, const Region *region) {
    const Entry *entry = entry_of(fuser, node);
    ensure(place.buffer);
    if (entry->place.buffer || entry->region != region || !node->input_count ||
        node->op == OP_repeat || is_repair(node) || node->op == OP_argsort ||
        node->op == OP_await || !is_settled_before(place.offset, node) ||
        !is_settled_before(place.buffer->count, node))
        return false;
    if (entry->uses == 1 || place.overwritten)
        return entry->uses == 1;
    /* Its other users must not be slowed by a layout that they did not expect. */
    int64_t strides[MAX_RANK];
    first_strides(place, rank_of(node), strides);
    return innermost_axis(&node->type.shape, strides) ==
           innermost_axis(&node->type.shape, traits_of(fuser->analysis, node)->strides);
}

void deliver(Fuser *fuser, const Node *node, Place place, Region *region, int position) {
    Entry *entry = entry_of(fuser, node);
    if (expr_is(shape_count(&node->type.shape), 0) ||
        (entry->place.buffer == place.buffer && expr_same(entry->place.offset, place.offset)))
        return;
    if (can_live_at(fuser, node, place, region))
        entry->place = place;
    else
        request(fuser, node, fill_place(fuser, node, &node->type.shape, place, region, position));
}

bool scatters_in_place(const Fuser *fuser, const Node *target, const Node *value,
                       const Region *region) {
    const Node *node = value;
    Shape all = index_of_all(fuser->graph->pool, &node->type.shape), index = all;
    bool scattered = false;
    for (; node->op == OP_permute || node->op == OP_scatter; node = node->inputs[0]) {
        if ((scattered && entry_of(fuser, node)->uses > 1) ||
            entry_of(fuser, node)->region != region)
            return false;
        scattered |= node->op == OP_scatter;
        index = node->op == OP_permute ? index_in_input(node, &index) : index;
    }
    return scattered && node == target && entry_of(fuser, node)->uses == 2 &&
           shape_same(&index, &all) && !entry_of(fuser, value)->place.buffer;
}
