/* Transposed convolutions. */
#include "lower/decompose/decomposer.h"

#include "base/integer.h"

/* A transposed convolution's output q * stride + p is an ordinary convolution at q with the taps
 * p, p + stride, and so on. Phases p with equally many taps are more output channels of one. */
typedef struct {
    Node *x, *w;
    int64_t groups;
    Window window;
    int64_t skipped[MAX_SPATIAL],
        extra[MAX_SPATIAL]; /* q runs from `skipped` to the input's extent + `extra` */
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
    return op_reshape(op_permute(split_axis(w, 0, fixed(phases->groups)), order), shape);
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
        window.before[i] = (taps - 1) * window.dilation[i] - phases->skipped[i];
        window.after[i] = phases->extra[i];
        shape_push(&front, fixed(phases->count[i]));
        shape_push(&back, expr_plus(extent_of(x, 2 + i), phases->extra[i] - phases->skipped[i]));
        order[3 + 2 * i] = 3 + spatial + i;
        order[4 + 2 * i] = 2 + i;
    }
    Shape shape = shape_join(front, back);
    Attributes at = {.conv = {window, phases->groups}};
    Node *y = has_taps ? op_reshape(convolve(d, x, phase_weights(phases), &at), shape)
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
            phases.window.after[i] += phases.window.stride[i] - 1;
            phases.window.stride[i] = 1;
        }
        int64_t span = (extent_of(phases.w, 2 + i).constant - 1) * phases.window.dilation[i] + 1;
        phases.skipped[i] = phases.window.before[i] / phases.window.stride[i];
        phases.extra[i] = ceil_div(span - phases.window.after[i], phases.window.stride[i]) - 1;
    }
    Node *y = convolve_all_phases(d, phases, 0);
    Shape shape = shape_part(&old->type.shape, 0, 2);
    Expr before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int i = 0; i < spatial; i++) {
        shape_push(&shape, expr_mul(extent_of(y, 3 + 2 * i), extent_of(y, 4 + 2 * i)));
        before[2 + i] = fixed(-(phases.window.before[i] % phases.window.stride[i]));
        after[2 + i] = expr_sub(extent_of(old, 2 + i), expr_add(shape.dim[2 + i], before[2 + i]));
    }
    for (int i = 1; i < rank_of(y); i++)
        order[i] = i <= 2 * spatial ? i + 2 : i - 2 * spatial;
    y = op_pad(op_reshape(arranged(y, order), shape), before, after, (Scalar){0});
    return add_bias(y, inputs[2]);
}
