/* Convolutions and pools. Each pads its input and then reads it through a view of its windows. */
#include "lower/decomposer.h"

#include "base/integer.h"

/* With fewer channels than this, a row of taps makes a better inner loop than the channels do. */
enum { FEWEST_INNER_CHANNELS = 8 };

static Node *channels_last(Decomposer *d, Node *x) {
    const Fact *fact = fact_of(d->facts, x);
    if (!fact->tangled &&
        (innermost_axis(&x->type.shape, fact->strides) == 1 || expr_is(extent_of(x, 1), 1)))
        return x;
    int order[MAX_RANK] = {0};
    for (int i = 1; i < rank_of(x); i++)
        order[i] = i + 1 < rank_of(x) ? i + 1 : 1;
    return arranged(x, order);
}

static Node *pad_spatial(Node *x, const int64_t *before, const int64_t *after, Scalar value) {
    Expr front[MAX_RANK] = {0}, back[MAX_RANK] = {0};
    for (int i = 2; i < rank_of(x); i++) {
        front[i] = fixed(before[i - 2]);
        back[i] = fixed(after[i - 2]);
    }
    return op_pad(x, front, back, value);
}

/* Splits `axis` into groups and what is left. */
static Node *split_groups(Node *x, int axis, int64_t groups) {
    Shape shape = x->type.shape;
    shape.dim[axis] = expr_div(shape.dim[axis], fixed(groups));
    return op_reshape(x, shape_with(&shape, axis, fixed(groups)));
}

static Node *convolve(Decomposer *d, Node *x, Node *w, const Window *window, int64_t groups) {
    int spatial = rank_of(x) - 2;
    if (groups > 1 || expr_hint(extent_of(w, 1)) >= FEWEST_INNER_CHANNELS ||
        fact_of(d->facts, x)->tangled)
        x = channels_last(d, x);
    x = pad_spatial(x, window->before, window->after, (Scalar){0});
    Shape shape = SHAPE(extent_of(x, 0), extent_of(w, 0));
    Expr rows = extent_of(x, 0);
    for (int i = 0; i < spatial; i++) {
        x = op_unfold(x, 2 + i, extent_of(w, 2 + i), window->stride[i], window->dilation[i]);
        shape_push(&shape, extent_of(x, 2 + i));
        rows = expr_mul(rows, extent_of(x, 2 + i));
    }
    /* The depth axes, channels and then taps, go in the order in which the input stores them. */
    int64_t strides[1 + MAX_SPATIAL];
    int depth[1 + MAX_SPATIAL];
    for (int i = 0; i <= spatial; i++)
        strides[i] = fact_of(d->facts, x)->strides[i ? 1 + spatial + i : 1];
    order_by_strides(1 + spatial, strides, depth);

    x = split_groups(x, 1, groups); /* [N, G, C, pixels..., taps...] */
    w = split_groups(w, 0, groups); /* [G, O, C, taps...] */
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
    Multiplier b = multiplier_create(d, op_permute(w, b_order), 1, rows, 0);
    b.attributes.contract.batch_inside = true;
    if (!b.attributes.contract.width) { /* lanes will run over the groups, or along the depth */
        int order[MAX_RANK] = {2 + spatial};
        for (int i = 1; i <= 2 + spatial; i++)
            order[i] = i % (2 + spatial);
        b.node = arranged(b.node, order);
    }
    return op_reshape(op_permute(multiply(d, op_permute(x, a_order), &b), back), shape);
}

static Node *add_bias(Node *y, Node *bias) {
    return bias ? op_add(y, op_along(bias, 1, rank_of(y))) : y;
}

Node *decompose_conv(Decomposer *d, const Node *old, Node **inputs) {
    return add_bias(convolve(d, inputs[0], inputs[1], &old->at->conv.window, old->at->conv.groups),
                    inputs[2]);
}

/* A transposed convolution's output q * stride + p is an ordinary convolution at q with the taps
 * p, p + stride, and so on. Phases p with equally many taps are more output channels of one. */
typedef struct {
    Node *x, *w;
    int64_t groups;
    Window window;
    int64_t first[MAX_SPATIAL], count[MAX_SPATIAL]; /* the phases in hand */
} Phases;

static int64_t taps_of_phase(const Phases *phases, int axis, int64_t phase) {
    return ceil_div(extent_of(phases->w, 2 + axis).constant - phase, phases->window.stride[axis]);
}

/* [G * phases * O, C, taps...], as a convolution takes it. */
static Node *phase_weights(const Phases *phases) {
    Node *w = phases->w;
    int spatial = rank_of(w) - 2, order[MAX_RANK] = {0};
    Shape shape = SHAPE(expr_times(extent_of(w, 1), phases->groups),
                        expr_div(extent_of(w, 0), fixed(phases->groups)));
    for (int i = 0; i < spatial; i++) {
        int64_t taps = taps_of_phase(phases, i, phases->first[i]);
        int64_t stride = phases->window.stride[i], count = phases->count[i];
        w = op_slice(w, 2 + i, fixed(phases->first[i]), fixed((taps - 1) * stride + count), 1);
        w = op_flip(op_unfold(w, 2 + i, fixed(count), stride, 1), 2 + i);
        shape.dim[0] = expr_times(shape.dim[0], count);
        shape_push(&shape, fixed(taps));
        order[1 + i] = 3 + spatial + i;
        order[3 + spatial + i] = 3 + i;
    }
    order[1 + spatial] = 2;
    order[2 + spatial] = 1;
    return op_reshape(op_permute(split_groups(w, 0, phases->groups), order), shape);
}

/* [N, G, O, q, p, q, p, ...] for the phases in hand. */
static Node *convolve_phases(Decomposer *d, const Phases *phases) {
    Node *x = phases->x;
    int spatial = rank_of(x) - 2, order[MAX_RANK] = {0, 1, 2 + spatial};
    Window window = {0};
    Shape front = SHAPE(extent_of(x, 0), fixed(phases->groups));
    Shape back = SHAPE(extent_of(phases->w, 1));
    bool has_taps = true;
    for (int i = 0; i < spatial; i++) {
        int64_t taps = taps_of_phase(phases, i, phases->first[i]);
        has_taps &= taps > 0;
        window.stride[i] = 1;
        window.dilation[i] = phases->window.dilation[i];
        window.before[i] = (taps - 1) * window.dilation[i];
        window.after[i] = (taps_of_phase(phases, i, 0) - 1) * window.dilation[i];
        shape_push(&front, fixed(phases->count[i]));
        shape_push(&back, expr_plus(extent_of(x, 2 + i), window.after[i]));
        order[3 + 2 * i] = 3 + spatial + i;
        order[4 + 2 * i] = 2 + i;
    }
    Shape shape = shape_join(front, back);
    Node *y =
        has_taps ? op_reshape(convolve(d, x, phase_weights(phases), &window, phases->groups), shape)
                 : op_broadcast(op_like(x, 0), shape);
    return op_permute(y, order);
}

static Node *convolve_all_phases(Decomposer *d, Phases phases, int axis) {
    if (axis == rank_of(phases.x) - 2)
        return convolve_phases(d, &phases);
    int64_t stride = phases.window.stride[axis];
    int64_t bounds[] = {0, extent_of(phases.w, 2 + axis).constant % stride, stride};
    Node *pieces[2];
    int count = 0;
    for (int i = !bounds[1]; i < 2; i++) {
        phases.first[axis] = bounds[i];
        phases.count[axis] = bounds[i + 1] - bounds[i];
        pieces[count++] = convolve_all_phases(d, phases, axis + 1);
    }
    return op_concat(count, pieces, 4 + 2 * axis);
}

/* Puts stride - 1 zeros after each element along the axis. */
static Node *spread(Node *x, int axis, int64_t stride) {
    Expr before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    after[axis + 1] = fixed(stride - 1);
    Shape shape = x->type.shape;
    shape.dim[axis] = expr_times(shape.dim[axis], stride);
    return op_reshape(op_pad(op_unsqueeze(x, axis + 1), before, after, (Scalar){0}), shape);
}

Node *decompose_conv_transpose(Decomposer *d, const Node *old, Node **inputs) {
    Phases phases = {inputs[0], inputs[1], old->at->conv.groups, .window = old->at->conv.window};
    int spatial = rank_of(old) - 2, order[MAX_RANK] = {0};
    if (!shape_is_fixed(&phases.w->type.shape))
        unsupported("a transposed convolution's weight must not have a dynamic shape");
    for (int i = 0; i < spatial; i++) {
        if (phases.window.stride[i] > 1 && phases.window.dilation[i] > 1) {
            phases.x = spread(phases.x, 2 + i, phases.window.stride[i]);
            phases.window.stride[i] = 1;
        }
    }
    Node *y = convolve_all_phases(d, phases, 0);
    Shape shape = shape_part(&old->type.shape, 0, 2);
    Expr before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int i = 0; i < spatial; i++) {
        shape_push(&shape, expr_mul(extent_of(y, 3 + 2 * i), extent_of(y, 4 + 2 * i)));
        before[2 + i] = fixed(-phases.window.before[i]);
        after[2 + i] = expr_sub(extent_of(old, 2 + i), expr_add(shape.dim[2 + i], before[2 + i]));
    }
    for (int i = 1; i < rank_of(y); i++)
        order[i] = i <= 2 * spatial ? i + 2 : i - 2 * spatial;
    y = op_pad(op_reshape(arranged(y, order), shape), before, after, (Scalar){0});
    return add_bias(y, inputs[2]);
}

/* How far the last window may reach beyond the declared padding. */
static int64_t pool_overhang(const Node *old, int axis) {
    const Window *window = &old->at->pool.window;
    Expr last = expr_times(expr_plus(extent_of(old, 2 + axis), -1), window->stride[axis]);
    Expr reach = expr_plus(expr_sub(last, extent_of(old->inputs[0], 2 + axis)),
                           (old->at->pool.size[axis] - 1) * window->dilation[axis] + 1 -
                               window->before[axis] - window->after[axis]);
    return old->at->pool.ceil_mode ? max_int(min_int(expr_high(reach), window->stride[axis]), 0)
                                   : 0;
}

static Node *reduce_windows(const Node *old, Op op, Node *padded) {
    const Window *window = &old->at->pool.window;
    Axes taps = 0;
    for (int i = 0; i < rank_of(old) - 2; i++) {
        taps |= AXIS(rank_of(padded));
        padded = op_unfold(padded, 2 + i, fixed(old->at->pool.size[i]), window->stride[i],
                           window->dilation[i]);
        padded = op_slice(padded, 2 + i, fixed(0), extent_of(old, 2 + i), 1);
    }
    return op_drop_axes(op_reduce(op, padded, taps), taps);
}

Node *decompose_pool(const Node *old, Node *x) {
    const Window *window = &old->at->pool.window;
    int64_t none[MAX_SPATIAL] = {0}, overhang[MAX_SPATIAL] = {0}, after[MAX_SPATIAL] = {0};
    double taps = 1;
    bool counts_all = true;
    for (int i = 0; i < rank_of(x) - 2; i++) {
        overhang[i] = pool_overhang(old, i);
        after[i] = window->after[i] + overhang[i];
        taps *= (double)old->at->pool.size[i];
        counts_all &= !overhang[i] &&
                      (old->at->pool.counts_padding || (!window->before[i] && !window->after[i]));
    }
    if (old->op == OP_max_pool)
        return reduce_windows(old, OP_max,
                              pad_spatial(x, window->before, after, scalar_lowest(dtype_of(x))));
    Node *sums = reduce_windows(old, OP_sum, pad_spatial(x, window->before, after, (Scalar){0}));
    if (old->at->pool.divisor || counts_all)
        return op_div(sums,
                      op_like(x, old->at->pool.divisor ? (double)old->at->pool.divisor : taps));
    Shape plane = x->type.shape;
    plane.dim[0] = plane.dim[1] = fixed(1);
    Node *counted = pad_spatial(op_broadcast(op_like(x, 1), plane), window->before, window->after,
                                (Scalar){.real = old->at->pool.counts_padding ? 1 : 0});
    Node *counts = reduce_windows(old, OP_sum, pad_spatial(counted, none, overhang, (Scalar){0}));
    return op_div(sums, op_binary(OP_maximum, counts, op_like(x, 1)));
}
