/* Convolutions and pools. Each pads its input and then reads it through a view of its windows. */
#include "lower/decompose/decomposer.h"

#include "base/integer.h"
#include "graph/norms.h"
#include "graph/windows.h"

/* With fewer channels than this, a row of taps makes a better inner loop than the channels do. */
enum { FEWEST_INNER_CHANNELS = 8 };

Node *channels_last(Decomposer *d, Node *x) {
    const Traits *traits = traits_of(d->analysis, x);
    if (!traits->needs_division &&
        (innermost_axis(&x->type.shape, traits->strides) == 1 || expr_is(extent_of(x, 1), 1)))
        return x;
    int order[MAX_RANK] = {0};
    for (int i = 1; i < rank_of(x); i++)
        order[i] = i + 1 < rank_of(x) ? i + 1 : 1;
    return arranged(x, order);
}

static Node *split_groups(Node *x, int axis, int64_t groups) {
    return split_axis(x, axis, fixed(groups));
}

/* [N, C, pixels..., taps...] */
static Node *conv_windows(Decomposer *d, Node *x, const Node *w, const Window *window,
                          int64_t groups) {
    if (groups > 1 || expr_hint(extent_of(w, 1)) >= FEWEST_INNER_CHANNELS ||
        traits_of(d->analysis, x)->needs_division)
        x = channels_last(d, x);
    x = pad_spatial(x, window->before, window->after, (Scalar){0});
    for (int i = 0; i < rank_of(w) - 2; i++)
        x = op_unfold(x, 2 + i, extent_of(w, 2 + i), window->stride[i], window->dilation[i]);
    return x;
}

/* The channels (0) and the taps (1 and up), in the order in which the input stores them. */
static void order_depth(Decomposer *d, const Node *windows, int spatial, int *depth) {
    int64_t strides[1 + MAX_SPATIAL];
    for (int i = 0; i <= spatial; i++)
        strides[i] = traits_of(d->analysis, windows)->strides[i ? 1 + spatial + i : 1];
    order_by_strides(1 + spatial, strides, depth);
}

/* Whether a vector holds several whole groups' outputs, and no fewer groups' inputs. */
static bool has_narrow_groups(const Decomposer *d, const Node *w, int64_t groups) {
    if (groups == 1 || !d->target.device->prepacks || dtype_of(w) != F32 ||
        !shape_is_fixed(&w->type.shape))
        return false;
    int64_t all = extent_of(w, 0).constant, outputs = all / groups, lanes = d->target.device->lanes;
    return outputs > 1 && outputs < lanes && lanes % outputs == 0 &&
           extent_of(w, 1).constant <= outputs && all >= lanes;
}

/* Where a group's outputs are one vector, each input that is loaded serves just one multiplication,
 * unless a row of taps goes innermost: neighbouring pixels then share theirs. */
static void put_taps_innermost(const Decomposer *d, const Node *w, const Attributes *at,
                               int *depth) {
    int spatial = rank_of(w) - 2, lanes = d->target.device->lanes;
    Expr taps = extent_of(w, -1);
    if (!d->target.device->prepacks || narrow_dtype(w) != F32 || at->conv.groups == 1 ||
        !expr_is(extent_of(w, 0), at->conv.groups * lanes) || !expr_is_fixed(taps) ||
        taps.constant <= at->conv.window.stride[spatial - 1] ||
        at->conv.window.dilation[spatial - 1] > 1 || depth[spatial] ||
        depth[spatial - 1] != spatial)
        return;
    depth[spatial - 1] = 0;
    depth[spatial] = spatial;
}

/* [N, G, C, ...] with each group repeated, so that every output is a group of its own. The lanes
 * then run across the groups, and get their inputs by a shuffle. */
static Node *repeat_groups(Node *x, Expr outputs) {
    Shape repeated = shape_with(&x->type.shape, 2, expr_div(outputs, extent_of(x, 1))),
          joined = x->type.shape;
    joined.dim[1] = outputs;
    return op_reshape(op_broadcast(op_unsqueeze(x, 2), repeated), joined);
}

/* Adds zeros to the axis of x's windows that will be the innermost of the depth, and to w, until it
 * holds whole groups of codes. */
static void fill_groups(Decomposer *d, Node **x, Node **w, Window *window, int64_t groups) {
    int group = depth_group(d, *w), last = rank_of(*w) - 1;
    if (is_float(dtype_of(*w)) || group == 1 || !shape_is_fixed(&(*w)->type.shape) ||
        extent_of(*w, 0).constant / groups < FEWEST_PACKED_COLUMNS)
        return;
    const Traits *traits = traits_of(d->analysis, *x);
    bool by_taps = groups == 1 && extent_of(*w, 1).constant < FEWEST_INNER_CHANNELS &&
                   !traits->needs_division &&
                   innermost_axis(&(*x)->type.shape, traits->strides) == last &&
                   window->dilation[last - 2] == 1;
    Expr none[MAX_RANK] = {0}, after[MAX_RANK] = {0}, grouped[MAX_RANK] = {0};
    int axis = by_taps ? last : 1;
    after[axis] = grouped[2] = fixed(floor_mod(-extent_of(*w, axis).constant, group));
    *w = op_pad(*w, none, after, (Scalar){0});
    if (by_taps) {
        window->after[last - 2] += after[axis].constant;
        return;
    }
    Shape shape = (*x)->type.shape;
    shape.dim[1] = expr_times(extent_of(*w, 1), groups);
    *x = op_reshape(op_pad(split_groups(*x, 1, groups), none, grouped, (Scalar){0}), shape);
    *x = channels_last(d, *x);
}

Node *convolve(Decomposer *d, Node *x, Node *w, const Attributes *at) {
    int short_steps = short_steps_of(d, x, w, 1);
    Node *shortcut = winograd_convolve(d, x, w, at, short_steps);
    if (shortcut)
        return shortcut;
    x = short_steps ? x : without_short_sums(d, x, w);
    Window filled = at->conv.window, *window = &filled;
    int64_t groups = at->conv.groups;
    fill_groups(d, &x, &w, window, groups);
    int spatial = rank_of(x) - 2;
    x = conv_windows(d, x, w, window, groups);
    Shape shape = SHAPE(extent_of(x, 0), extent_of(w, 0));
    Expr rows = extent_of(x, 0);
    for (int i = 0; i < spatial; i++) {
        shape_push(&shape, extent_of(x, 2 + i));
        rows = expr_mul(rows, extent_of(x, 2 + i));
    }
    int depth[1 + MAX_SPATIAL];
    order_depth(d, x, spatial, depth);
    put_taps_innermost(d, w, at, depth);
    for (int i = 0; short_steps && i <= spatial; i++) /* whose sets run along the channels */
        depth[i] = (i + 1) % (1 + spatial);
    x = split_groups(x, 1, groups); /* [N, G, C, pixels..., taps...] */
    bool narrow = has_narrow_groups(d, w, groups);
    x = narrow ? repeat_groups(x, shape.dim[1]) : x;
    w = split_axis(w, 0, extent_of(x, 1)); /* [G, O, C, taps...] */
    int a_order[MAX_RANK] = {1, 0}, b_order[MAX_RANK] = {0}, back[MAX_RANK] = {1, 0, 2 + spatial};
    for (int i = 0; i < spatial; i++) {
        a_order[2 + i] = 3 + i;
        back[3 + i] = 2 + i;
    }
    for (int i = 0; i <= spatial; i++) {
        a_order[2 + spatial + i] = depth[i] ? 2 + spatial + depth[i] : 2;
        b_order[1 + i] = 2 + depth[i];
    }
    b_order[2 + spatial] = 1;
    Multiplier b = multiplier_of_steps(d, op_permute(w, b_order), 1, rows, short_steps);
    b.attributes.contract.batch_inside = true;
    if (!d->target.device->prepacks && !expr_is(extent_of(w, 1), 1)) {
        b.node = with_depth_innermost(d, b.node, 1);
    } else if (!b.attributes.contract
                    .width) { /* lanes will run over the groups, or along the depth */
        int order[MAX_RANK] = {2 + spatial};
        for (int i = 1; i <= 2 + spatial; i++)
            order[i] = i % (2 + spatial);
        b.node = arranged(b.node, order);
    }
    x = op_permute(x, a_order);
    /* Only f32 can be shuffled. */
    Node *y = narrow ? op_make(OP_contract, b.attributes, x, b.node) : contraction(d, x, &b);
    return op_reshape(op_permute(y, back), shape);
}

Node *add_bias(Node *y, Node *bias) {
    return bias ? op_add(y, op_along(bias, 1, rank_of(y))) : y;
}

Node *decompose_conv(Decomposer *d, const Node *old, Node **inputs) {
    return add_bias(convolve(d, inputs[0], inputs[1], old->at), inputs[2]);
}

/* Into how many parts to cut an axis, if each of its elements brings `terms` terms to a sum. */
static Expr count_parts(const Decomposer *d, Expr extent, int64_t terms) {
    if (d->target.device->splits_sums)
        return fixed(1);
    int64_t enough =
        d->target.device->l2_bytes / 2048; /* a widest panel then takes an eighth of it */
    if (!expr_is_fixed(extent))
        return terms >= enough ? extent : fixed(1);
    int64_t length = least_divisor_from(extent.constant, ceil_div(enough, max_int(terms, 1)));
    return fixed(max_int(extent.constant / length, 1));
}

/* [N, C, rows, ...] as [parts of N, the rest of N, G, C, parts of rows, the rest of rows, ...]. */
static Node *split_for_sums(Node *x, Expr batch_parts, int64_t groups, Expr row_parts) {
    return split_axis(split_groups(split_axis(x, 2, row_parts), 1, groups), 0, batch_parts);
}

/* The sum over every pixel of the batch goes in parts that fit in cache, which are then added. */
Node *correlate(Decomposer *d, const Node *old, Node *x, Node *dy, const Window *window) {
    int spatial = rank_of(old) - 2, depth[1 + MAX_SPATIAL];
    int64_t groups = old->at->conv.groups;
    x = conv_windows(d, x, old, window, groups);
    dy = channels_last(d, dy);
    order_depth(d, x, spatial, depth);
    int64_t row = expr_hint(count_along_axes(dy, AXIS(2 + spatial) - AXIS(3)));
    Expr batch_parts = count_parts(d, extent_of(dy, 0), row * expr_hint(extent_of(dy, 2)));
    Expr row_parts =
        expr_is_fixed(extent_of(dy, 2)) ? count_parts(d, extent_of(dy, 2), row) : fixed(1);
    x = split_for_sums(x, batch_parts, groups, row_parts);
    dy = split_for_sums(dy, batch_parts, groups, row_parts);

    /* [parts, parts, G, channels and taps..., pixels...] by [parts, parts, G, pixels..., O] */
    int a_order[MAX_RANK] = {0, 4, 2}, b_order[MAX_RANK] = {0, 4, 2},
        back[MAX_RANK] = {0, 1, 2, 4 + spatial};
    for (int i = 0; i <= spatial; i++) {
        a_order[3 + i] = depth[i] ? 4 + spatial + depth[i] : 3;
        a_order[4 + spatial + i] = b_order[3 + i] = i ? 4 + i : 1;
        back[4 + depth[i]] = 3 + i;
    }
    b_order[4 + spatial] = 3;
    Expr rows = count_along_axes(old, AXIS(2 + spatial) - AXIS(1));
    Multiplier b = multiplier_create(d, op_permute(dy, b_order), 3, rows, 0);
    Node *parts = op_permute(multiply(d, op_permute(x, a_order), &b), back);
    if (!d->target.device->prepacks)
        return op_reshape(arranged(parts, NULL), old->type.shape);
    /* [parts, parts, G, O, C, taps...], stored with the lanes' axis last and the rest as the
     * weight. */
    int inner = b.attributes.contract.width ? 3 : 2, stored[MAX_RANK];
    for (int i = 0; i < rank_of(parts); i++)
        stored[i] = i + 1 == rank_of(parts) ? inner : i + (i >= inner);
    Node *total = arranged(op_reduce(OP_sum, arranged(parts, stored), AXIS(0) | AXIS(1)), stored);
    return op_reshape(total, old->type.shape);
}

Node *decompose_correlate(Decomposer *d, const Node *old, Node **inputs) {
    Node *shortcut = winograd_correlate(d, old, inputs);
    return shortcut ? shortcut : correlate(d, old, inputs[0], inputs[2], &old->at->conv.window);
}

Node *decompose_pool(const Node *old, Node *x) {
    bool averages = old->op == OP_avg_pool;
    Node *stored = dtype_of(old) == narrow_dtype(x) ? narrowed(x) : x;
    Node *windows =
        op_cast(pool_windows(old, stored, averages ? (Scalar){0} : scalar_lowest(dtype_of(old))),
                dtype_of(x));
    Node *y = op_drop_axes(op_reduce(averages ? OP_sum : OP_max, windows, pool_taps(old)),
                           pool_taps(old));
    return averages ? op_div(y, pool_divisor(old, x)) : y;
}
