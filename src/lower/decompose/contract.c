/* Contractions: when and how to prepack an operand, and matmul. */
#include "lower/decompose/decomposer.h"

#include "base/integer.h"
#include "lower/int8/integers.h"
#include "lower/int8/short_sums.h"
#include "lower/register_tile.h"

Node *arranged(Node *x, const int *order) {
    Attributes attributes = {.order = {0}};
    for (int i = 0; i < rank_of(x); i++)
        attributes.order[i] = order ? order[i] : i;
    return op_make(OP_arrange, attributes, x);
}

Node *split_axis(Node *x, int axis, Expr outer) {
    Shape shape = x->type.shape;
    shape.dim[axis] = expr_div(shape.dim[axis], outer);
    return op_reshape(x, shape_with(&shape, axis, outer));
}

/* Unless they crowd into a part of the cache, or each comes from a page of its own. */
static bool steps_are_near(int64_t stride) {
    enum { CROWDING_STRIDE = 256, LONGEST_STRIDE = 1024 };
    return stride % CROWDING_STRIDE && stride < LONGEST_STRIDE;
}

/* Such whole panels are read as quickly where they lie as after a copy. */
static bool lies_as_panels(Decomposer *d, const Node *b, int64_t width) {
    const Traits *traits = traits_of(d->analysis, b);
    return !traits->frozen && !traits->needs_division && rank_of(b) < MAX_RANK &&
           traits->strides[rank_of(b) - 1] == 1 &&
           steps_are_near(traits->strides[rank_of(b) - 2]) &&
           expr_is(expr_mod(extent_of(b, -1), fixed(width)), 0);
}

/* The greater the power of two in x's stride along the depth, the fewer of the cache's sets a pass
 * uses, and a long one overflows them. */
static bool overflows_its_sets(Decomposer *d, const Node *x, int depth_axis) {
    int64_t stride = traits_of(d->analysis, x)->strides[depth_axis];
    return stride > 1 && expr_hint(extent_of(x, depth_axis)) > d->target.device->l2_bytes / 2 /
                                                                   (stride & -stride) /
                                                                   (int64_t)sizeof(float);
}

/* [..., k, ...] as [..., k / group, group, ...], with zeros to fill the last group. */
static Node *split_into_groups(Node *x, int axis, int group) {
    Expr groups = expr_ceil_div(extent_of(x, axis), fixed(group)), none[MAX_RANK] = {0},
         after[MAX_RANK] = {0};
    after[axis] = expr_sub(expr_times(groups, group), extent_of(x, axis));
    return split_axis(op_pad(x, none, after, (Scalar){0}), axis, groups);
}

/* Floats are not padded, which would cost a copy of `a` for a small gain. */
static int fitting_group(Decomposer *d, const Node *b, int depth_axes, int short_steps) {
    int group = short_steps ? STEP_CODES : depth_group(d, b);
    Expr depth = depth_axes ? extent_of(b, -2) : fixed(0);
    bool fits = expr_is_fixed(depth) && depth.constant && rank_of(b) < MAX_RANK - 3 &&
                (!is_float(dtype_of(b)) || depth.constant % group == 0);
    if (fits && group > 1 && dtype_of(b) == I32 && d->target.device->has_row_pairs &&
        depth.constant % ROW_PAIR_GROUP == 0)
        return ROW_PAIR_GROUP;
    return fits ? group : 1;
}

/* A transposing copy goes by squares only if the panels are whole, which repays padding first. */
static Node *packed_singly(Decomposer *d, Attributes attributes, Node *b) {
    const Traits *traits = traits_of(d->analysis, b);
    int last = rank_of(b) - 1;
    Expr columns = extent_of(b, last), width = fixed(attributes.contract.width);
    if (!traits->frozen && last && expr_is_fixed(columns) && traits->strides[last] > 1 &&
        traits->strides[last - 1] == 1 && columns.constant > width.constant) {
        Expr none[MAX_RANK] = {0}, after[MAX_RANK] = {0};
        attributes.contract.columns = expr_mul(expr_ceil_div(columns, width), width);
        after[last] = expr_sub(attributes.contract.columns, columns);
        b = op_pad(b, none, after, (Scalar){0});
    }
    return op_make(OP_pack, attributes, b);
}

Node *with_groups_in_lanes(Node *panels) {
    int order[MAX_RANK];
    for (int i = 0, rank = rank_of(panels); i < rank; i++)
        order[i] = i < rank - 2 ? i : 2 * rank - 3 - i;
    return arranged(panels, order);
}

static Node *packed(Decomposer *d, Multiplier *result, Node *b) {
    if (result->group == 1)
        return packed_singly(d, result->attributes, b);
    result->attributes.contract.depth_axes++;
    return with_groups_in_lanes(
        op_make(OP_pack, result->attributes, split_into_groups(b, rank_of(b) - 2, result->group)));
}

Node *with_depth_innermost(Decomposer *d, Node *b, int batch_axes) {
    const Traits *traits = traits_of(d->analysis, b);
    int last = rank_of(b) - 1, depth = last - 1, order[MAX_RANK];
    while (depth >= batch_axes && expr_is(extent_of(b, depth), 1))
        depth--;
    if (!traits->needs_division && (depth < batch_axes || traits->strides[depth] == 1))
        return b;
    for (int i = 0; i <= last; i++)
        order[i] = i < batch_axes ? i : i == batch_axes ? last : i - 1;
    return arranged(b, order);
}

/* Methods that share a weight hold it once only if they pack it alike, whatever their own rows. */
static int64_t rows_to_pack_for(Decomposer *d, const Node *b, Expr rows) {
    enum { ROWS_FOR_SHARED_WEIGHTS = 128 };
    bool is_frozen = traits_of(d->analysis, b)->frozen;
    while (is_frozen && b->input_count)
        b = b->inputs[0];
    return is_frozen && b->op == OP_weight && b->at->weight->is_shared
               ? ROWS_FOR_SHARED_WEIGHTS
               : max_int(expr_hint(rows), 1);
}

static Multiplier multiplier_of(Decomposer *d, Node *b, int batch_axes, Expr rows, int siblings,
                                int short_steps) {
    int depth_axes = rank_of(b) - 1 - batch_axes, last = rank_of(b) - 1;
    Expr columns = extent_of(b, -1);
    Multiplier result = {
        second_operand_of(d, b, false),
        {.contract = {.batch_axes = batch_axes, .depth_axes = depth_axes, .columns = columns}},
        .group = 1};
    if (!d->target.device->prepacks) {
        const Traits *traits = traits_of(d->analysis, result.node);
        if (traits->frozen || traits->needs_division)
            result.node = with_depth_innermost(d, result.node, batch_axes);
        result.attributes.contract.siblings = siblings;
        return result;
    }
    bool few_rows = expr_high(rows) < FEWEST_ROWS_TO_PACK_FOR && !traits_of(d->analysis, b)->frozen;
    if (few_rows || expr_high(columns) < FEWEST_PACKED_COLUMNS)
        return result;
    result.group = fitting_group(d, b, depth_axes, short_steps);
    result.attributes.contract.short_steps = result.group > 1 ? short_steps : 0;
    Shape depth = shape_part(&b->type.shape, batch_axes, last);
    Product product = {dtype_of(b), rows_to_pack_for(d, b, rows), max_int(expr_hint(columns), 1),
                       expr_hint(shape_count(&depth)) / result.group, siblings + 1};
    int lanes = d->target.device->lanes, vectors = tile_width(d->target.device, &product) / lanes;
    if (!siblings)
        vectors = setting_take(d->wanted, &d->used, KNOB_PANEL_VECTORS, vectors);
    int64_t width = result.attributes.contract.width = (int64_t)vectors * lanes;
    b = second_operand_of(d, b, true);
    if (lies_as_panels(d, b, width))
        result.node =
            op_move_axis(split_axis(b, last, expr_div(columns, fixed(width))), last, batch_axes);
    else
        result.node = packed(d, &result, b);
    result.attributes.contract.siblings = siblings;
    return result;
}

Multiplier multiplier_create(Decomposer *d, Node *b, int batch_axes, Expr rows, int siblings) {
    return multiplier_of(d, b, batch_axes, rows, siblings, 0);
}

Multiplier multiplier_of_steps(Decomposer *d, Node *b, int batch_axes, Expr rows, int short_steps) {
    return multiplier_of(d, b, batch_axes, rows, 0, short_steps);
}

Node *contraction(Decomposer *d, Node *a, const Multiplier *b) {
    a = first_operand_of(d, a, b);
    int last = rank_of(a) - 1;
    if (b->group > 1 && dtype_of(a) != F32 && !expr_is(extent_of(a, last), 1) &&
        traits_of(d->analysis, a)->strides[last] != 1)
        a = arranged(a, NULL); /* a group is loaded as one word */
    return op_make(OP_contract, b->attributes,
                   b->group > 1 ? split_into_groups(a, last, b->group) : a, b->node);
}

Node *multiply(Decomposer *d, Node *a, const Multiplier *b) {
    int order[MAX_RANK];
    order_by_strides(rank_of(a), traits_of(d->analysis, a)->strides, order);
    Node *product =
        contraction(d, traits_of(d->analysis, a)->needs_division ? arranged(a, order) : a, b);
    return b->scales ? op_mul(product, b->scales) : product;
}

/* Into how many parts to cut the depth. Few very long rows fit in the cache together, so weights
 * that no cache holds would pass once for each few. The parts' sums cost much less than that. */
static int64_t depth_parts(Decomposer *d, const Node *a, const Node *b) {
    enum { FEWEST_ROWS = 32, LEAST_DEPTH = 8192, PART_DEPTH = 1024, FEWEST_COLUMNS = 256 };
    Expr depth = extent_of(a, -1);
    if (!d->target.device->prepacks || rank_of(b) != 2 || !traits_of(d->analysis, b)->frozen ||
        narrow_dtype(b) != F32 || !expr_is_fixed(depth) || depth.constant < LEAST_DEPTH ||
        expr_hint(extent_of(a, 0)) < FEWEST_ROWS || expr_hint(extent_of(b, 1)) < FEWEST_COLUMNS)
        return 1;
    while (b->input_count)
        b = b->inputs[0];
    int64_t parts = least_divisor_from(depth.constant, depth.constant / PART_DEPTH);
    bool is_plain = b->op == OP_weight && dtype_of(b) == F32 && !b->at->weight->is_shared;
    return is_plain && depth.constant / parts >= PART_DEPTH / 2 ? parts : 1;
}

/* `a` is read once for each panel. That takes up to three times as long if each step along the
 * depth is to a far cache line, as in a weight's gradient, or if a tile's rows are of different
 * samples and compete for one set of the cache. */
Node *gathered_for_panels(Decomposer *d, Node *a, const Multiplier *b) {
    enum { LEAST_DEPTH = 256, FEWEST_PANELS = 8, COMPETING_STRIDE = 1024 };
    const Traits *traits = traits_of(d->analysis, a);
    const int64_t *strides = traits->strides;
    int last = rank_of(a) - 1, row_axes = last - (int)b->attributes.contract.batch_axes;
    bool steps_far = strides[last] && expr_hint(extent_of(a, last)) >= LEAST_DEPTH &&
                     (!steps_are_near(strides[last]) || overflows_its_sets(d, a, last));
    bool rows_compete =
        row_axes > 1 && strides[last - 2] && strides[last - 1] > strides[last - 2] &&
        strides[last - 1] % COMPETING_STRIDE == 0 && expr_hint(extent_of(a, last - 1)) > 1 &&
        expr_hint(extent_of(a, last - 2)) > 1;
    int64_t width = b->attributes.contract.width;
    bool pays = (steps_far || rows_compete) && width && !traits->needs_division &&
                narrow_dtype(a) == F32 &&
                expr_hint(b->attributes.contract.columns) >= FEWEST_PANELS * width;
    return pays ? arranged(a, NULL) : a;
}

/* Batch axes along which b only repeats become more rows, so that b is packed once. */
Node *decompose_matmul(Decomposer *d, Node *a, Node *b) {
    Expr parts = fixed(depth_parts(d, a, b));
    if (parts.constant > 1) {
        Node *sums = decompose_matmul(d, op_transpose(split_axis(a, 1, parts), 0, 1),
                                      split_axis(b, 0, parts));
        return op_squeeze(op_reduce(OP_sum, sums, AXIS(0)), 0);
    }
    int rank = rank_of(a), order[MAX_RANK], back[MAX_RANK], placed = 0;
    Node *source = b->op == OP_broadcast ? b->inputs[0] : b;
    Axes repeated = 0;
    Expr rows = extent_of(a, -2);
    for (int axis = 0; axis < rank - 2; axis++) {
        if (expr_is(extent_of(source, axis), 1))
            repeated |= AXIS(axis);
        else
            order[placed++] = axis;
    }
    int batch_axes = placed;
    for (int axis = 0; axis < rank; axis++)
        if (axis >= rank - 2 || (repeated & AXIS(axis)))
            order[placed++] = axis;
    for (int axis = 0; axis < rank; axis++) {
        back[order[axis]] = axis;
        rows = repeated & AXIS(axis) ? expr_mul(rows, extent_of(a, axis)) : rows;
    }
    source = op_drop_axes(source, repeated);
    Shape batch = shape_part(&source->type.shape, 0, batch_axes);
    source = op_broadcast(source, shape_join(batch, SHAPE(extent_of(b, -2), extent_of(b, -1))));
    int short_steps = short_steps_of(d, a, source, batch_axes);
    a = short_steps ? a : without_short_sums(d, a, source);
    Multiplier multiplier = multiplier_of_steps(d, source, batch_axes, rows, short_steps);
    a = gathered_for_panels(d, op_permute(a, order), &multiplier);
    return op_permute(multiply(d, a, &multiplier), back);
}
