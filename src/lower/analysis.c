#include "lower/analysis.h"

#include "base/integer.h"

#include <stdlib.h>
#include <string.h>

struct Analysis {
    Arena *arena;
    const Graph *graph;
    Map state; /* by weight */
    LIST(Traits *) known;
};

Analysis *analysis_create(Arena *arena, const Graph *graph, const Graph *updated) {
    Analysis *analysis = NEW(arena, Analysis);
    *analysis = (Analysis){.arena = arena, .graph = graph, .state = map_start(arena)};
    FOR_EACH (update, updated->updates)
        *map_slot(&analysis->state, &update->target->at->weight, sizeof(Weight *)) = analysis;
    return analysis;
}

bool is_state(const Analysis *analysis, const Node *node) {
    return node->op == OP_weight &&
           (node->at->weight->live || node->at->weight->is_written ||
            map_find(&analysis->state, &node->at->weight, sizeof(Weight *)));
}

void order_by_strides(int rank, const int64_t *strides, int *order) {
    for (int axis = 0; axis < rank; axis++) {
        int at = axis;
        for (; at > 0 && strides[order[at - 1]] < strides[axis]; at--)
            order[at] = order[at - 1];
        order[at] = axis;
    }
}

int innermost_axis(const Shape *shape, const int64_t *strides) {
    int best = -1;
    for (int axis = 0; axis < shape->rank; axis++)
        if (!expr_is(shape->dim[axis], 1) && strides[axis] &&
            (best < 0 || strides[axis] <= strides[best]))
            best = axis;
    return best;
}

void contraction_order(const Node *contraction, int *order) {
    int last = rank_of(contraction) - 1;
    int moved =
        contraction->at->contract.batch_inside ? (int)contraction->at->contract.batch_axes : 0;
    for (int i = 0; i < last; i++)
        order[i] = (i + moved) % last;
    order[last] = last;
}

/* A dynamic extent counts as 2 at least, so that its axis keeps its place in the order. */
static int64_t nominal_extent(const Node *node, int axis) {
    Expr extent = extent_of(node, axis);
    return max_int(expr_hint(extent), expr_is_fixed(extent) ? 1 : 2);
}

static int64_t saturating_mul(int64_t a, int64_t b) {
    int64_t product;
    return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

static void store_in_order(const Node *node, const int *order, Traits *traits) {
    int64_t stride = 1;
    for (int i = rank_of(node) - 1; i >= 0; i--) {
        int axis = order ? order[i] : i;
        traits->strides[axis] = stride;
        stride = saturating_mul(stride, nominal_extent(node, axis));
    }
}

static void store_like(const Node *node, const int64_t *strides, Traits *traits) {
    int order[MAX_RANK] = {0};
    order_by_strides(rank_of(node), strides, order);
    store_in_order(node, order, traits);
}

/* For the example's sizes, less those that are repeats. */
static int64_t distinct_elements(const Node *node, const Traits *traits) {
    int64_t count = 1;
    for (int axis = 0; axis < rank_of(node); axis++)
        count = saturating_mul(count, traits->strides[axis] ? nominal_extent(node, axis) : 1);
    return count;
}

/* Like the largest of the first `count` inputs, and of equal ones state, or else the latest that is
 * not frozen. An axis along which it repeats stays just inside the one before. */
static void store_like_inputs(const Analysis *analysis, const Node *node, int count,
                              Traits *traits) {
    int64_t strides[MAX_RANK] = {0}, best_size = 0;
    int best_age = 0;
    for (int i = 0; i < count; i++) {
        const Node *input = node->inputs[i];
        const Traits *known = analysis->known.items[input->id];
        int64_t size = distinct_elements(input, known);
        int age = known->frozen ? 0 : is_state(analysis, input) ? INT32_MAX : input->id + 1;
        if (rank_of(input) != rank_of(node) || size < best_size ||
            (size == best_size && age <= best_age))
            continue;
        best_size = size;
        best_age = age;
        for (int axis = 0; axis < rank_of(node); axis++)
            strides[axis] = known->strides[axis] ? known->strides[axis]
                            : axis               ? strides[axis - 1]
                                                 : INT64_MAX;
    }
    store_like(node, strides, traits);
}

/* Matches runs of axes of equal size, from the innermost outward. */
static void reshape_strides(const Node *node, const Traits *from, Traits *traits) {
    const Node *x = node->inputs[0];
    int source = rank_of(x), target = rank_of(node);
    int64_t stride = 1;
    while (target > 0) {
        int end = target;
        int64_t made = max_int(expr_hint(extent_of(node, --target)), 1), taken = 1, next = -1;
        while (taken != made && (taken < made ? source : target) > 0) {
            if (taken > made) {
                made *= max_int(expr_hint(extent_of(node, --target)), 1);
                continue;
            }
            int64_t extent = max_int(expr_hint(extent_of(x, --source)), 1);
            if (extent == 1)
                continue;
            int64_t own = from->strides[source];
            traits->needs_division |= next >= 0 && own != next;
            stride = next < 0 || (own && (own < stride || !stride)) ? own : stride;
            next = saturating_mul(own, extent);
            taken *= extent;
        }
        for (int axis = end - 1; axis >= target; axis--) {
            traits->strides[axis] = stride;
            stride = saturating_mul(stride, nominal_extent(node, axis));
        }
        stride = max_int(stride, 1);
    }
}

static void view_strides(const Node *node, const Traits *from, Traits *traits) {
    const Attributes *at = node->at;
    const Node *x = node->inputs[0];
    traits->needs_division = from->needs_division;
    if (node->op == OP_reshape) {
        reshape_strides(node, from, traits);
        return;
    }
    for (int axis = 0; axis < rank_of(x); axis++) {
        traits->strides[axis] = from->strides[node->op == OP_permute ? at->order[axis] : axis];
        if (node->op == OP_broadcast && expr_is(extent_of(x, axis), 1) &&
            !expr_is(extent_of(node, axis), 1))
            traits->strides[axis] = 0;
    }
    if (node->op == OP_slice) {
        int64_t *stride = &traits->strides[at->slice.axis];
        *stride = saturating_mul(*stride, llabs(max_int(at->slice.step, -INT64_MAX)));
    } else if (node->op == OP_unfold) {
        int64_t *stride = &traits->strides[at->unfold.axis];
        traits->strides[rank_of(x)] = saturating_mul(*stride, at->unfold.dilation);
        *stride = saturating_mul(*stride, at->unfold.stride);
    }
}

/* The picked axes go where the innermost of the indexed ones was. */
static void gather_strides(const Node *node, const Traits *from, Traits *traits) {
    int indexed = node->input_count - 1, picked = rank_of(node->inputs[1]);
    int64_t strides[MAX_RANK], least = INT64_MAX;
    for (int axis = 0; axis < indexed; axis++)
        least = from->strides[axis] ? min_int(least, from->strides[axis]) : least;
    for (int axis = 0; axis < rank_of(node); axis++)
        strides[axis] = axis < picked ? least : from->strides[axis - picked + indexed];
    store_like(node, strides, traits);
}

static void find_layout(const Analysis *analysis, const Node *node, Traits *traits) {
    const Traits *first = node->input_count ? analysis->known.items[node->inputs[0]->id] : NULL;
    int order[MAX_RANK] = {0};
    if (!first || node->op == OP_pack || node->op == OP_stack || node->op == OP_reserve ||
        node->op == OP_argsort) {
        store_in_order(node, NULL, traits);
    } else if (is_view(node->op)) {
        view_strides(node, first, traits);
    } else if (node->op == OP_gather) {
        gather_strides(node, first, traits);
    } else if (is_contraction(node->op)) {
        contraction_order(node, order);
        store_in_order(node, order, traits);
    } else if (node->op == OP_arrange) {
        for (int i = 0; i < rank_of(node); i++)
            order[i] = (int)node->at->order[i];
        store_in_order(node, order, traits);
    } else {
        bool all = is_elementwise(node->op) || node->op == OP_concat || node->op == OP_choose ||
                   node->op == OP_final;
        store_like_inputs(analysis, node, all ? node->input_count : 1, traits);
    }
}

static Expr note_if_varies(void *varies, Expr e) {
    *(bool *)varies |= !expr_is_fixed(e);
    return e;
}

static bool is_frozen(const Analysis *analysis, const Node *node) {
    bool varies = node->op == OP_input || node->op == OP_reserve || node->op == OP_choose ||
                  node->op == OP_carry || node->op == OP_exchange || is_state(analysis, node);
    for (int i = 0; i < node->input_count; i++)
        varies |= node->inputs[i] && !analysis->known.items[node->inputs[i]->id]->frozen;
    if (!varies && node->at) {
        AttributeKind kind = op_info[node->op].attributes;
        Attributes attributes;
        memcpy(&attributes, node->at, attribute_bytes(kind));
        attributes_map(kind, &attributes, note_if_varies, &varies);
    }
    return !varies;
}

const Traits *traits_of(Analysis *analysis, const Node *node) {
    ensure(node->graph == analysis->graph);
    while (analysis->known.count <= node->id) {
        const Node *next = analysis->graph->nodes.items[analysis->known.count];
        Traits *traits = NEW(analysis->arena, Traits);
        traits->frozen = is_frozen(analysis, next);
        find_layout(analysis, next, traits);
        PUSH(analysis->arena, analysis->known, traits);
    }
    return analysis->known.items[node->id];
}
