/* Interpolation, one spatial axis at a time. Positions are computed in the precision that PyTorch
 * uses, since which element is nearest depends on the rounding. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

enum { NEAREST, NEAREST_EXACT, LINEAR, CUBIC, SMOOTH_LINEAR, SMOOTH_CUBIC };

typedef struct {
    int axis;
    Expr in, out;
    Expr all_out;  /* the sum of the result's spatial extents */
    double factor; /* as the user gave it, or 0 */
    bool aligns_corners;
} Resize;

static Resize read_resize(Call *call, const Node *x, int axis) {
    static const char *const scale_names[] = {"scales|scales_w", "scales_h", "scales_d"};
    Resize resize = {.axis = axis,
                     .in = extent_of(x, axis),
                     .factor = arg_real(call, scale_names[rank_of(x) - 1 - axis], 0),
                     .aligns_corners = arg_bool(call, "align_corners", false)};
    Shape sizes = arg_shape(call, "output_size");
    const Value *factors = arg(call, "scale_factors");
    if (factors->count == rank_of(x) - 2)
        resize.factor = value_real(call, &factors->items[axis - 2]);
    resize.out =
        sizes.rank == rank_of(x) - 2 ? sizes.dim[axis - 2] : expr_scale(resize.in, resize.factor);
    return resize;
}

/* How far the input moves for each step of the output. */
static Node *step_of(Graph *graph, const Resize *resize, DType dtype) {
    if (resize->aligns_corners)
        return op_div(size_as(graph, expr_plus(resize->in, -1), dtype),
                      size_as(graph, expr_max(expr_plus(resize->out, -1), fixed(1)), dtype));
    if (resize->factor > 0)
        return op_real(graph, dtype, 1 / resize->factor);
    return op_div(size_as(graph, resize->in, dtype), size_as(graph, resize->out, dtype));
}

static Node *grows_by(Graph *graph, const Resize *resize, int times) {
    return is_equal(op_extent(graph, expr_times(resize->in, times)), op_extent(graph, resize->out));
}

/* An axis whose size stays is copied, even if the factor is a little over 1. */
static Node *step_unless_kept(Graph *graph, const Resize *resize, DType dtype) {
    Node *step = step_of(graph, resize, dtype);
    bool may_stay = resize->factor > 1 && resize->factor < 2;
    return may_stay ? op_where(grows_by(graph, resize, 1), op_like(step, 1), step) : step;
}

static Node *take_clamped(Node *x, const Resize *resize, Node *index, int offset) {
    index = op_add(op_cast(index, I64), op_integer(x->graph, I64, offset));
    index = op_binary(OP_maximum, index, op_like(index, 0));
    index = op_binary(OP_minimum, index, op_extent(x->graph, expr_plus(resize->in, -1)));
    return op_take(x, resize->axis, index, false);
}

/* A view in place of a gather, for the usual doubling; NULL if rounding could tell them apart. */
static Node *repeat_elements(Node *x, const Resize *resize) {
    for (int times = 1; times <= 32; times *= 2) {
        if (!expr_same(expr_times(resize->in, times), resize->out) ||
            (resize->factor > 0 && resize->factor != times))
            continue;
        Shape shape = x->type.shape;
        x = op_broadcast(op_unsqueeze(x, resize->axis + 1),
                         shape_with(&shape, resize->axis + 1, fixed(times)));
        return join_axes(x, resize->axis, resize->axis + 2);
    }
    return NULL;
}

/* For a small picture or volume, PyTorch's kernel goes by the sizes if they stay or double. */
static Node *nearest_step(const Node *x, const Resize *resize) {
    enum { SMALL = 128 };
    Graph *graph = x->graph;
    Node *step = step_of(graph, resize, F32);
    int times = (int)resize->factor;
    if (rank_of(x) == 3 || times < 1 || times > 2 || times == resize->factor)
        return step;
    Node *is_small =
        op_binary(OP_le, op_extent(graph, resize->all_out), op_integer(graph, I64, SMALL));
    return op_where(both(is_small, grows_by(graph, resize, times)), op_like(step, 1.0 / times),
                    step);
}

static Node *nearest(Node *x, const Resize *resize, bool exact) {
    Node *repeated = repeat_elements(x, resize);
    if (repeated)
        return repeated;
    Node *position = op_cast(op_iota(x->graph, resize->out), F32);
    position = exact ? op_mul(plus(position, 0.5), step_of(x->graph, resize, F32))
                     : op_mul(position, nearest_step(x, resize));
    return take_clamped(x, resize, position, 0);
}

static Node *source_positions(Node *x, const Resize *resize, Node *step) {
    Node *position = op_cast(op_iota(x->graph, resize->out), dtype_of(x));
    return resize->aligns_corners ? op_mul(position, step)
                                  : scaled_less_half(plus(position, 0.5), step);
}

static Node *weighted_tap(Node *x, const Resize *resize, Node *index, int offset, Node *weight) {
    return op_mul(take_clamped(x, resize, index, offset),
                  op_along(weight, resize->axis, rank_of(x)));
}

static Node *linear(Node *x, const Resize *resize) {
    if (expr_same(resize->in, resize->out))
        return x;
    Node *step = step_unless_kept(x->graph, resize, dtype_of(x));
    Node *position = at_least(source_positions(x, resize, step), 0);
    Node *index = op_unary(OP_floor, position), *fraction = op_sub(position, index);
    Node *left = weighted_tap(x, resize, index, 0, op_sub(op_like(x, 1), fraction));
    return op_add(left, weighted_tap(x, resize, index, 1, fraction));
}

static Node *cubic(Node *x, const Resize *resize) {
    Node *position = source_positions(x, resize, step_of(x->graph, resize, dtype_of(x)));
    Node *index = op_unary(OP_floor, position);
    Node *sum = NULL;
    for (int offset = -1; offset <= 2; offset++) {
        Node *distance = op_unary(OP_abs, op_sub(op_sub(position, index), op_like(x, offset)));
        Node *tap = weighted_tap(x, resize, index, offset, cubic_weight(distance, -0.75));
        sum = sum ? op_add(sum, tap) : tap;
    }
    return sum;
}

/* Antialiasing: a shrinking axis stretches the filter, whose weights are then made to sum to 1. */
static Node *smooth(Node *x, const Resize *resize, bool is_cubic) {
    if (expr_same(resize->in, resize->out))
        return x;
    Graph *graph = x->graph;
    int reach = is_cubic ? 2 : 1, axis = resize->axis;
    Expr outputs = expr_max(expr_plus(resize->out, -resize->aligns_corners), fixed(1));
    Expr taps = expr_plus(expr_times(expr_ceil_div(resize->in, outputs), 2 * reach), 2);
    Node *step = step_unless_kept(graph, resize, dtype_of(x)), *stretch = at_least(step, 1);
    Node *center = op_mul(plus(op_cast(op_iota(graph, resize->out), dtype_of(x)), 0.5), step);
    center = op_unsqueeze(center, 1);
    Node *first = op_unary(OP_floor, at_least(plus(op_sub(center, times(stretch, reach)), 0.5), 0));
    Node *place = op_add(first, op_cast(op_iota(graph, taps), dtype_of(x)));
    Node *distance = op_div(op_unary(OP_abs, plus(op_sub(place, center), 0.5)), stretch);
    Node *counts = both(is_less(distance, op_like(x, reach)),
                        is_less(place, size_as(graph, resize->in, dtype_of(x))));
    Node *weight =
        zero_unless(counts, is_cubic ? cubic_weight(distance, -0.5) : one_minus(distance));
    weight = op_div(weight, op_reduce(OP_sum, weight, AXIS(1)));
    Node *values = take_clamped(x, resize, place, 0);
    for (int i = axis + 1; i < rank_of(x); i++) {
        weight = op_unsqueeze(weight, 2);
        counts = op_unsqueeze(counts, 2);
    }
    return sum_along(zero_unless(counts, op_mul(values, weight)), AXIS(axis + 1));
}

static Node *interpolate(Call *call) {
    Node *x = arg_self(call);
    if (rank_of(x) < 3 || rank_of(x) > 2 + MAX_SPATIAL)
        reject("its input has %d dimensions", rank_of(x));
    if (call->variant >= LINEAR && !is_float(dtype_of(x)))
        unsupported("interpolation of integers is not supported");
    Expr all_out = fixed(0);
    for (int axis = 2; axis < rank_of(x); axis++)
        all_out = expr_add(all_out, read_resize(call, x, axis).out);
    for (int axis = rank_of(x) - 1; axis >= 2; axis--) {
        Resize resize = read_resize(call, x, axis);
        resize.all_out = all_out;
        x = call->variant > CUBIC     ? smooth(x, &resize, call->variant == SMOOTH_CUBIC)
            : call->variant == LINEAR ? linear(x, &resize)
            : call->variant == CUBIC  ? cubic(x, &resize)
                                      : nearest(x, &resize, call->variant == NEAREST_EXACT);
    }
    return x;
}

const Operator resize_operators[] = {
    {"upsample_nearest1d upsample_nearest2d upsample_nearest3d", interpolate, NEAREST, 0},
    {"_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", interpolate,
     NEAREST_EXACT, 0},
    {"upsample_linear1d upsample_bilinear2d upsample_trilinear3d", interpolate, LINEAR, IN_FLOAT},
    {"upsample_bicubic2d", interpolate, CUBIC, IN_FLOAT},
    {"_upsample_bilinear2d_aa", interpolate, SMOOTH_LINEAR, IN_FLOAT},
    {"_upsample_bicubic2d_aa", interpolate, SMOOTH_CUBIC, IN_FLOAT},
    {0},
};
