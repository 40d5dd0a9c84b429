/* What fusion does only where a launch costs more than some repeated work, as on a GPU. */
#include "lower/fuse/fuser.h"

#include "graph/build.h"

#include <math.h>

enum { MOST_STEPS_TO_ROWS = 8, MOST_STEPS_TO_IOTA = 8 };

/* Whether it is made, within so many steps, of a reduction along each of its rows. */
static bool follows_rows(const Node *node, Expr count, int steps) {
    if (op_info[node->op].class == CLASS_REDUCTION)
        return node->at->axes == AXIS(rank_of(node) - 1) &&
               expr_same(shape_count(&node->inputs[0]->type.shape), count);
    for (int i = 0; i < node->input_count && (is_elementwise(node->op) || is_view(node->op)); i++)
        if (steps && follows_rows(node->inputs[i], count, steps - 1))
            return true;
    return false;
}

/* A norm that several kernels finish needs one more, for its statistics. */
bool saves_a_launch_if_stored(const Fuser *fuser, const Node *node) {
    return fuser->device->has_slow_launches && is_float(dtype_of(node)) &&
           follows_rows(node, shape_count(&node->type.shape), MOST_STEPS_TO_ROWS);
}

double most_repeats(const Fuser *fuser, const Node *node) {
    bool is_slow = fuser->device->has_slow_launches;
    return is_slow && node->op == OP_gather      ? INFINITY
           : is_slow && is_cheap_to_repeat(node) ? 2.5
                                                 : 1.5;
}

/* ---- A norm, its groups' scales and their codes ---- */

static bool visits_each_once(const Fuser *fuser, const Node *node, const Request *wanted) {
    const Kernel *kernel = wanted->kernel;
    Variables used = used_variables(wanted);
    Expr asked = fixed(0), counted = fixed(0);
    for (int axis = 0; axis < rank_of(node); axis++)
        asked = expr_add(expr_mul(asked, extent_of(node, axis)), wanted->index.dim[axis]);
    for (int id = 0; id < kernel->variable_count; id++)
        if (used & VARIABLE(id))
            counted = expr_add(expr_mul(counted, kernel->extents[id]),
                               expr_variable(fuser->graph->pool, id, kernel->extents[id]));
    return expr_same(expr_rejoin(asked), counted) &&
           expr_same(kernel_count(kernel, used), shape_count(&node->type.shape));
}

const Request *request_of_each_row(const Fuser *fuser, const Node *node) {
    const Entry *entry = entry_of(fuser, node);
    if (!fuser->device->has_slow_launches || entry->place.buffer || !is_elementwise(node->op))
        return NULL;
    const Request *first = entry->requests.items;
    FOR_EACH (wanted, entry->requests)
        first = wanted->kernel->position < first->kernel->position ? wanted : first;
    const Kernel *kernel = first->kernel;
    FOR_EACH (wanted, entry->requests)
        if (wanted->kernel != kernel ? wanted->kernel->position == kernel->position
                                     : !shape_same(&wanted->index, &first->index) ||
                                           !can_compute_inside(fuser, node, wanted))
            return NULL;
    Variables used = used_variables(first), along = kernel->axes & ~used;
    bool has_rows = kernel->kind == KERNEL_MAP && !is_contraction(kernel->subject->op) &&
                    !kernel->copies_update && used && along && are_leading_axes(kernel, used) &&
                    expr_low(kernel_count(kernel, along)) > 0;
    return has_rows && visits_each_once(fuser, node, first) &&
                   follows_rows(node, kernel_count(kernel, kernel->axes), MOST_STEPS_TO_ROWS)
               ? first
               : NULL;
}

bool tells_rows_apart(const Fuser *fuser, const Node *reshape) {
    const Node *x = reshape->inputs[0];
    const Entry *entry = entry_of(fuser, x);
    return fuser->device->has_slow_launches && entry_of(fuser, reshape)->place.buffer &&
           rank_of(reshape) > rank_of(x) && rank_of(x) && is_elementwise(x->op) &&
           entry->uses == 1 && !entry->chain && !entry->place.buffer &&
           expr_same(extent_of(x, -1), extent_of(reshape, -1)) && is_short_row(extent_of(x, -1)) &&
           follows_rows(x, shape_count(&x->type.shape), 2 * MOST_STEPS_TO_ROWS);
}

bool can_lengthen_rows(const Fuser *fuser, const Kernel *kernel, Variables rows) {
    if (!fuser->device->has_slow_launches || (rows & ~kernel->row_axes))
        return false;
    Variables along = kernel->axes & ~kernel->row_axes;
    Expr length = kernel_count(kernel, along);
    FOR_EACH (formula, kernel->formulas)
        if (is_reduction(*formula) && !expr_same(kernel_count(kernel, (*formula)->over), length))
            return false;
    return !(along & (along - 1)) && is_short_row(length);
}

/* ---- Rotary embeddings ---- */

static bool is_made_of_a_slice(const Node *x) {
    while (is_cheap_to_repeat(x) && x->input_count == 1)
        x = x->inputs[0];
    return x->op == OP_slice;
}

bool is_choice_of_slices(const Fuser *fuser, const Node *node) {
    if (!fuser->device->has_slow_launches || node->op != OP_concat || node->input_count != 2 ||
        entry_of(fuser, node)->region == fuser->prepare)
        return false;
    const Node *first = node->inputs[0], *second = node->inputs[1];
    Expr half = extent_of(first, (int)node->at->axis);
    return expr_is_fixed(half) && half.constant &&
           shape_same(&first->type.shape, &second->type.shape) && is_made_of_a_slice(first) &&
           is_made_of_a_slice(second);
}

/* ---- KV caches ---- */

/* What all its elements are, if they come from one; or NULL. */
static const Node *only_element(const Node *x) {
    while (x->op == OP_broadcast || x->op == OP_reshape)
        x = x->inputs[0];
    return expr_is(shape_count(&x->type.shape), 1) ? x : NULL;
}

/* Whether each element is one more than the last. */
static bool counts_up(const Node *x, int steps) {
    if (!steps || x->op == OP_iota)
        return steps;
    if (x->op == OP_reshape)
        return counts_up(x->inputs[0], steps - 1);
    for (int i = 0; i < 2 && x->op == OP_add; i++)
        if (only_element(x->inputs[i]) && counts_up(x->inputs[1 - i], steps - 1))
            return true;
    return false;
}

/* Looks past what a full cache does: it moves all places to its end, where nothing is written. */
static const Node *places_with_room(const Node *x, Expr room) {
    while (x->op == OP_reshape)
        x = x->inputs[0];
    const Node *instead =
        x->op == OP_where && only_element(x->inputs[0]) ? only_element(x->inputs[1]) : NULL;
    Scalar value;
    return instead && node_is_constant(instead, &value) && expr_is(room, value.integer)
               ? x->inputs[2]
               : x;
}

/* Counted from the end, more places than there are could still meet. */
bool scatters_apart(const Fuser *fuser, const Node *scatter) {
    const Node *places = scatter->inputs[2];
    Expr room = extent_of(scatter, 0);
    return fuser->device->has_slow_launches && scatter->input_count == 3 &&
           dtype_of(places) == I64 &&
           counts_up(places_with_room(places, room), MOST_STEPS_TO_IOTA) &&
           (!scatter->at->indexing.wraps || expr_proves_le(shape_count(&places->type.shape), room));
}
