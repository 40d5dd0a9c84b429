#include "support/random_graphs.h"

#include "base/integer.h"
#include "support/graph_verify.h"

#include <limits.h>
#include <math.h>

enum { MOST_ELEMENTS = 8000, MOST_RANK = 7 };

static Node *as_number(Node *x) {
    return dtype_of(x) == BOOL ? op_cast(x, I32) : x;
}

static Node *as_real(GraphDraft *draft, Node *x) {
    return converted(draft, x, is_float(dtype_of(x)) ? dtype_of(x) : F32);
}

static Node *draw_like(GraphDraft *draft, Node *x) {
    return draw_operand(draft, dtype_of(x), x->type.shape);
}

/* No order is promised between the two zeros, and no sign for a NaN. */
static Node *plainly_signed(Node *x) {
    return op_add(op_where(op_binary(OP_eq, x, x), x, op_like(x, 1)), op_like(x, 0));
}

static Op draw_op(GraphDraft *draft, Op first, Op last) {
    return (Op)(first + draw(draft, (int)(last - first + 1)));
}

/* These take rough operands, since they magnify no error much. */
static Node *make_smooth(GraphDraft *draft) {
    static const Op ops[] = {OP_add, OP_add,     OP_add, OP_sub,  OP_mul,  OP_mul, OP_maximum,
                             OP_neg, OP_minimum, OP_abs, OP_relu, OP_tanh, OP_erf, OP_sigmoid};
    Node *x = as_number(draw_node(draft));
    Op op = ops[draw(draft, COUNT_OF(ops) - (is_float(dtype_of(x)) ? 0 : 4))];
    op = op == OP_sigmoid ? draw_op(draft, OP_sigmoid, OP_hardswish) : op;
    if (op_info[op].least_inputs == 1)
        return op_unary(op, x);
    Node *other = one_in(draft, 6) ? op_like(x, draw(draft, 5) - 1) : draw_like(draft, x);
    return one_in(draft, 2) ? op_binary(op, x, other) : op_binary(op, other, x);
}

static Node *make_function(GraphDraft *draft) {
    Node *x = exact(draft, as_real(draft, draw_node(draft)));
    Op op =
        one_in(draft, 4) ? draw_op(draft, OP_div, OP_pow) : draw_op(draft, OP_sqrt, OP_copysign);
    if (op_info[op].least_inputs == 1)
        return op_clamp(op_unary(op, op == OP_lgamma ? plainly_signed(x) : x), -8, 8);
    Node *other = one_in(draft, 3) ? op_like(x, (draw(draft, 12) - 5) / 2.0)
                                   : plainly_signed(exact(draft, draw_like(draft, x)));
    return op_clamp(op_binary(op, plainly_signed(x), other), -8, 8);
}

static Node *make_integer_op(GraphDraft *draft) {
    Node *x = draw_node(draft);
    x = is_float(dtype_of(x)) ? converted(draft, x, (DType)draw(draft, F16)) : x;
    Op op = draw_op(draft, OP_div, OP_shift_right);
    x = op >= OP_bit_not && op <= OP_bit_xor ? x : as_number(x);
    if (op == OP_bit_not)
        return op_unary(op, x);
    Node *other = draw_like(draft, x);
    return op_binary(op, x, op <= OP_fmod ? op_binary(OP_bit_or, other, op_like(x, 1)) : other);
}

static Node *compare(GraphDraft *draft, Node *x) {
    x = exact(draft, x);
    Node *other = exact(draft, draw_like(draft, x));
    return op_binary(draw_op(draft, OP_eq, OP_le), x, other);
}

static Node *make_selection(GraphDraft *draft) {
    Node *x = draw_node(draft);
    if (is_float(dtype_of(x)) && one_in(draft, 3)) /* a leaky ReLU, which has no step */
        return op_where(op_binary(OP_lt, x, op_like(x, 0)), op_mul(x, op_like(x, 0.25)), x);
    if (one_in(draft, 4))
        return compare(draft, x);
    Node *condition = one_in(draft, 2) ? compare(draft, draw_like(draft, x))
                                       : draw_operand(draft, BOOL, x->type.shape);
    return op_where(condition, x, draw_like(draft, x));
}

static Node *make_cast(GraphDraft *draft) {
    Node *x = draw_node(draft);
    if (one_in(draft, 8))
        return x->id % 2 ? op_unary(OP_detach, x) : op_surrogate(x, op_like(x, 1));
    return converted(draft, x, one_in(draft, 2) ? draft->dtype : (DType)draw(draft, DTYPE_COUNT));
}

static Node *split_axis(GraphDraft *draft, Node *x, int axis) {
    Shape shape = x->type.shape;
    int64_t factor = 2 + draw(draft, 15);
    while (factor > 1 && !expr_is(expr_mod(shape.dim[axis], fixed(factor)), 0))
        factor--;
    shape.dim[axis] = expr_div(shape.dim[axis], fixed(factor));
    return op_reshape(x, shape_with(&shape, axis + draw(draft, 2), fixed(factor)));
}

static Node *make_reshape(GraphDraft *draft) {
    Node *x = draw_array(draft);
    int axis = draw(draft, rank_of(x));
    Shape shape = x->type.shape;
    if (axis + 1 == shape.rank || one_in(draft, 3))
        return split_axis(draft, x, axis);
    if (one_in(draft, 3)) { /* the same extents in another order */
        shape.dim[axis] = extent_of(x, -1);
        shape.dim[shape.rank - 1] = extent_of(x, axis);
        return op_reshape(x, shape);
    }
    shape.dim[axis] = expr_mul(shape.dim[axis], shape.dim[axis + 1]);
    return op_reshape(x, shape_without(&shape, axis + 1));
}

static Node *make_permute(GraphDraft *draft) {
    return shuffle_axes(draft, draw_array(draft));
}

static Node *make_slice(GraphDraft *draft) {
    Node *x = draw_array(draft);
    int axis = draw(draft, rank_of(x)), kind = draw(draft, 6);
    Expr extent = extent_of(x, axis), last = expr_plus(extent, -1);
    if (kind == 0)
        return op_select(x, axis, one_in(draft, 2) ? last : expr_div(last, fixed(2)));
    int64_t step = kind < 4 ? 1 : 2 + draw(draft, 2);
    Expr skipped = expr_min(fixed(draw(draft, 3)), extent);
    Expr count = expr_ceil_div(expr_sub(extent, skipped), fixed(step));
    count = kind == 1 ? expr_div(count, fixed(2)) : count;
    return one_in(draft, 3) ? op_slice(x, axis, expr_sub(last, skipped), count, -step)
                            : op_slice(x, axis, skipped, count, step);
}

static Node *make_repeating_view(GraphDraft *draft) {
    Node *x = draw_array(draft);
    int axis = draw(draft, rank_of(x));
    if (one_in(draft, 2)) {
        int64_t size = draw_size(draft, 4), stride = draw_size(draft, 3);
        return op_unfold(x, axis, fixed(size), stride, 1 + one_in(draft, 4));
    }
    axis += draw(draft, 2);
    return op_broadcast(op_unsqueeze(x, axis),
                        shape_with(&x->type.shape, axis, draw_extent(draft, 18)));
}

static Node *make_pad(GraphDraft *draft) {
    Node *x = draw_array(draft);
    Expr before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int i = 0, count = 1 + draw(draft, 2); i < count; i++) {
        int axis = draw(draft, rank_of(x));
        before[axis] = one_in(draft, 6) ? draw_extent(draft, 4) : fixed(draw(draft, 4) - 1);
        after[axis] = one_in(draft, 2) ? before[axis] : fixed(draw(draft, 3));
    }
    Scalar value = {.real = draft->has_specials && one_in(draft, 3) ? -INFINITY : draw(draft, 3)};
    return op_pad(x, before, after, scalar_convert(value, F64, dtype_of(x)));
}

static Node *make_concat(GraphDraft *draft) {
    Node *x = draw_array(draft), *pieces[6];
    int axis = draw(draft, rank_of(x)), count = 2 + draw(draft, 2), own = draw(draft, count);
    if (x->op == OP_concat && x->input_count < COUNT_OF(pieces) && one_in(draft, 2)) {
        axis = (int)x->at->axis; /* a longer one of the same pieces, as in a dense block */
        for (count = 0; count < x->input_count; count++)
            pieces[count] = x->inputs[count];
        pieces[count] = op_binary(OP_maximum, x, op_like(x, 0));
        return op_concat(count + 1, pieces, axis);
    }
    for (int i = 0; i < count; i++) {
        Shape shape = x->type.shape;
        shape.dim[axis] = one_in(draft, 2) ? shape.dim[axis] : draw_extent(draft, 18);
        pieces[i] = i == own ? x : draw_operand(draft, dtype_of(x), shape);
    }
    return op_concat(count, pieces, axis);
}

typedef struct {
    int count;
    bool wraps;
    Node *nodes[MAX_RANK];
    Shape picked; /* the shape of what they pick */
} Indices;

static Indices draw_indices(GraphDraft *draft, Node *x) {
    Indices indices = {.count = 1 + (one_in(draft, 3) ? draw(draft, rank_of(x)) : 0)};
    indices.wraps = one_in(draft, 2);
    Shape shape = {0};
    for (int i = 0, rank = draw(draft, 3); i < rank; i++)
        shape_push(&shape, draw_extent(draft, rank == 1 && one_in(draft, 2) ? 35 : 5));
    for (int i = 0; i < indices.count; i++) {
        Expr extent = extent_of(x, i);
        if (!graph_assume_le(draft->graph, fixed(1), extent))
            reject("there is nothing to pick");
        if (expr_is_fixed(extent) && one_in(draft, 2)) {
            const char *name = string_format(draft->graph->arena, "below %d", (int)extent.constant);
            indices.nodes[i] = add_named_input(draft, name, I64, shape);
            continue;
        }
        Node *index =
            op_binary(OP_fmod, draw_operand(draft, I64, shape), op_extent(draft->graph, extent));
        indices.nodes[i] = indices.wraps ? index : op_unary(OP_abs, index);
    }
    indices.picked = shape_join(shape, shape_part(&x->type.shape, indices.count, rank_of(x)));
    return indices;
}

static Node *make_gather(GraphDraft *draft) {
    Node *x = draw_array(draft);
    x = one_in(draft, 3) ? shuffle_axes(draft, x) : x;
    Indices indices = draw_indices(draft, x);
    return op_gather(x, indices.count, indices.nodes, indices.wraps);
}

/* The order of a long product of floats decides whether it overflows on the way. */
static Combine draw_combine(GraphDraft *draft, Node **x, Combine least) {
    Combine combine = least + (one_in(draft, 3) ? 0 : draw(draft, COMBINE_MIN + 1 - (int)least));
    if (dtype_of(*x) == BOOL && (combine == COMBINE_ADD || combine == COMBINE_MUL))
        return combine == COMBINE_ADD ? COMBINE_MAX : COMBINE_MIN;
    if (combine == COMBINE_MUL && is_float(dtype_of(*x)))
        *x = op_mul(finite_only(*x), op_like(*x, 0.25));
    return combine;
}

static Node *scatter_into(GraphDraft *draft, Node *x) {
    Indices indices = draw_indices(draft, x);
    Node *updates = draw_operand(draft, dtype_of(x), indices.picked);
    Combine combine = draw_combine(draft, &updates, COMBINE_REPLACE);
    x = combine == COMBINE_MUL ? finite_only(x) : x;
    return op_scatter(x, updates, indices.count, indices.nodes, indices.wraps, combine);
}

static Node *make_scatter(GraphDraft *draft) {
    return scatter_into(draft, draw_array(draft));
}

/* A buffer that is only scattered into, as a decoder's keys are. */
static Node *make_cache(GraphDraft *draft) {
    Shape shape = SHAPE(fixed(draw_size(draft, 3)));
    shape_push(&shape, fixed(draw_size(draft, 9)));
    shape_push(&shape, fixed(draw_size(draft, 18)));
    Node *state = draw_buffer(draft, draw_dtype(draft), shape);
    int axis = draw(draft, 3);
    Node *value = scatter_into(draft, op_move_axis(state, axis, 0));
    value = op_move_axis(one_in(draft, 4) ? scatter_into(draft, value) : value, 0, axis);
    graph_add_update(draft->graph, state, value);
    if (one_in(draft, 4))
        PUSH(draft->graph->arena, draft->made, state);
    return value;
}

static Node *make_reduction(GraphDraft *draft) {
    static const Op ops[] = {[COMBINE_ADD] = OP_sum,
                             [COMBINE_MUL] = OP_product,
                             [COMBINE_MAX] = OP_max,
                             [COMBINE_MIN] = OP_min};
    Node *x = draw_array(draft);
    Axes axes = one_in(draft, 2) ? AXIS(rank_of(x) - 1) : draw(draft, (int)AXIS(rank_of(x)));
    Op op = ops[draw_combine(draft, &x, COMBINE_ADD)];
    Node *y = op_reduce(op == OP_sum && is_float(dtype_of(x)) && one_in(draft, 3) ? OP_mean : op, x,
                        axes);
    if (one_in(draft, 3) && dtype_of(x) != BOOL)
        return op_sub(x, y);
    return one_in(draft, 2) ? op_drop_axes(y, axes) : y;
}

static Node *make_row_op(GraphDraft *draft) {
    Node *x = draw_array(draft);
    int axis = draw(draft, rank_of(x)), kind = draw(draft, 5);
    if (kind < 2) {
        Combine combine = draw_combine(draft, &x, COMBINE_ADD);
        return op_make(OP_scan, ((Attributes){.scan = {axis, combine}}), x);
    }
    x = exact(draft, x);
    if (kind < 4)
        return op_on_axis(kind == 2 ? OP_argmax : OP_argmin, x, axis);
    return op_make(OP_argsort, ((Attributes){.sort = {axis, one_in(draft, 2)}}), x);
}

static Node *draw_condition(GraphDraft *draft) {
    FOR_EACH (node, draft->made)
        if ((*node)->op == OP_choose && one_in(draft, 3))
            return (*node)->inputs[0];
    return one_in(draft, 2) ? draw_operand(draft, BOOL, (Shape){0})
                            : compare(draft, draw_operand(draft, draft->dtype, (Shape){0}));
}

static void grow(GraphDraft *draft, Maker *maker);

/* The condition comes first or last, and the branches often have nodes of their own. */
static Node *make_choose(GraphDraft *draft) {
    Node *condition = one_in(draft, 4) ? NULL : draw_condition(draft);
    for (int i = draw(draft, 3); i > 0; i--)
        grow(draft, NULL);
    Node *operands[3] = {0};
    int first = 1 + draw(draft, 2);
    operands[first] = draw_node(draft);
    operands[3 - first] = draw_like(draft, operands[first]);
    operands[0] = condition ? condition : draw_condition(draft);
    return graph_make(draft->graph, OP_choose, 3, operands, NULL);
}

static const struct {
    Maker *maker;
    int odds;
} makers[] = {
    {make_smooth, 22},        {make_function, 3},    {make_integer_op, 3},  {make_selection, 4},
    {make_cast, 3},           {make_reshape, 8},     {make_permute, 7},     {make_slice, 6},
    {make_repeating_view, 4}, {make_pad, 4},         {make_concat, 7},      {make_gather, 5},
    {make_scatter, 4},        {make_cache, 2},       {make_reduction, 9},   {make_row_op, 4},
    {make_choose, 5},         {make_matmul, 9},      {make_conv, 3},        {make_pool, 1},
    {make_conv_transpose, 1}, {make_norm, 3},        {make_rnn, 1},         {make_attention, 1},
    {make_correlate, 1},      {make_rnn_adjoint, 1}, {make_quantization, 3}};

/* Most graphs keep to a few kinds of operator, which then meet each other far more often. */
static void draw_odds(GraphDraft *draft) {
    _Static_assert(COUNT_OF(makers) <= COUNT_OF(draft->odds), "each maker has its odds");
    int rarity = 1 + draw(draft, 5);
    for (int i = 0; i < COUNT_OF(makers); i++)
        draft->odds[i] = one_in(draft, rarity) ? makers[i].odds : 0;
    draft->odds[0] = 1 + draw(draft, makers[0].odds);
}

static Maker *draw_maker(GraphDraft *draft) {
    int total = 0, at = 0;
    for (int i = 0; i < COUNT_OF(makers); i++)
        total += draft->odds[i];
    for (int left = draw(draft, total); left >= draft->odds[at]; at++)
        left -= draft->odds[at];
    return makers[at].maker;
}

typedef struct {
    GraphDraft *draft;
    Maker *maker;
} Growth;

static void make_one(void *argument) {
    const Growth *growth = argument;
    GraphDraft *draft = growth->draft;
    Node *node = growth->maker(draft);
    int64_t most = (int64_t)MOST_ELEMENTS * draft->scale * draft->scale;
    if (rank_of(node) > MOST_RANK || expr_at_most(shape_count(&node->type.shape), NULL) > most)
        reject("it is too large");
    PUSH(draft->graph->arena, draft->made, node);
}

/* With no maker, any will do. */
static void grow(GraphDraft *draft, Maker *maker) {
    Error error;
    for (int tries = 0;
         !attempt(make_one, &(Growth){draft, maker ? maker : draw_maker(draft)}, &error); tries++) {
        if (error.kind == ERROR_INTERNAL)
            fail_again(&error);
        if (tries % 8 == 7)
            draft->made.count = 0;
    }
}

static Graph *verified(Graph *graph) {
    graph_verify(graph->arena, graph);
    return graph;
}

Graph *random_graph(Arena *arena, uint64_t seed, bool tiny) {
    GraphDraft draft = draft_start(arena, seed, 1, tiny ? 5 : INT_MAX);
    draw_odds(&draft);
    int most = !tiny ? 10 : one_in(&draft, 20) ? 120 : 20;
    for (int steps = 2 + draw(&draft, most); steps > 0; steps--)
        grow(&draft, NULL);
    return verified(draft_finish(&draft));
}

Graph *random_graph_with_counts(Arena *arena, uint64_t seed, bool tiny) {
    GraphDraft draft = draft_start(arena, seed, 1, tiny ? 5 : INT_MAX);
    draw_odds(&draft);
    for (int steps = 2 + draw(&draft, tiny ? 14 : 8); steps > 0; steps--)
        grow(&draft, one_in(&draft, draft.graph->has_counts ? 5 : 2) ? make_counted : NULL);
    Graph *graph = draft_finish(&draft);
    if (!can_meet_guards(graph))
        return random_graph_with_counts(arena, draft.random, tiny);
    settle_guarded_counts(graph);
    return verified(graph);
}

Graph *random_layer(Arena *arena, uint64_t seed, Maker *maker) {
    GraphDraft draft = draft_start(arena, seed, 4, INT_MAX);
    grow(&draft, maker);
    for (int steps = draw(&draft, 4) - 1; steps > 0; steps--)
        grow(&draft, make_smooth);
    return verified(draft_finish(&draft));
}
