/* Grid sampling, and pictures as patches. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

enum { LINEAR, NEAREST, CUBIC };
enum { ZEROS, BORDER, REFLECTION };
enum { MAX_TAPS = 4 };

typedef struct {
    int64_t interpolation, padding;
    bool aligns_corners;
    bool is_volume; /* PyTorch's kernel for these rounds each step */
} Sampling;

/* What one spatial axis contributes to each output position. */
typedef struct {
    int count;
    Node *index[MAX_TAPS], *is_inside[MAX_TAPS], *weight[MAX_TAPS];
} Taps;

/* Brings a position into the picture, unless the padding is zeros. NaN comes to 0. */
static Node *confined(const Sampling *sampling, Node *position, Node *size) {
    Node *last = plus(size, -1);
    if (sampling->padding == ZEROS)
        return position;
    if (sampling->padding == REFLECTION) {
        double margin = sampling->aligns_corners ? 0 : 0.5;
        Node *period = times(sampling->aligns_corners ? last : size, 2);
        Node *phase = op_binary(OP_fmod, op_unary(OP_abs, plus(position, margin)), period);
        position = plus(lesser_of(phase, op_sub(period, phase)), -margin);
    }
    position = zero_unless(is_less(op_like(size, 0), position), position);
    return op_where(is_less(position, last), position, last);
}

static Node *position_of(const Sampling *sampling, Node *coordinate, Node *size) {
    Node *shifted = plus(coordinate, 1);
    if (sampling->aligns_corners)
        return op_mul(shifted, times(plus(size, -1), 0.5));
    return sampling->is_volume ? plus(op_mul(shifted, times(size, 0.5)), -0.5)
                               : scaled_less_half(shifted, times(size, 0.5));
}

static Taps taps_at(const Sampling *sampling, Node *coordinate, Expr extent) {
    Node *size = size_as(coordinate->graph, extent, dtype_of(coordinate));
    Node *position = position_of(sampling, coordinate, size);
    bool is_cubic = sampling->interpolation == CUBIC,
         is_nearest = sampling->interpolation == NEAREST;
    position = is_cubic ? position : confined(sampling, position, size);
    Node *whole = op_unary(is_nearest ? OP_rint : OP_floor, position);
    Node *fraction = op_sub(position, whole);
    Taps taps = {.count = is_cubic ? 4 : is_nearest ? 1 : 2};
    for (int i = 0; i < taps.count; i++) {
        int offset = i - is_cubic;
        Node *place =
            is_cubic ? confined(sampling, plus(whole, offset), size) : plus(whole, offset);
        /* Not through abs, whose slope is 0 on a pixel's centre, where an identity grid lies. */
        Node *distance =
            offset > 0 ? op_sub(op_like(size, offset), fraction) : plus(fraction, -offset);
        taps.is_inside[i] = both(op_binary(OP_le, op_like(size, 0), place), is_less(place, size));
        taps.index[i] = op_cast(zero_unless(taps.is_inside[i], place), I64);
        taps.weight[i] = is_cubic     ? cubic_weight(distance, -0.75)
                         : is_nearest ? op_like(size, 1)
                                      : one_minus(distance);
    }
    return taps;
}

static Node *grid_sample(Call *call) {
    Node *x = arg_self(call), *grid = require_rank(arg_as(call, "grid", dtype_of(x)), rank_of(x));
    int rank = rank_of(x) - 2, corners = 1;
    if (rank < 2 || rank > MAX_SPATIAL)
        reject("its input has %d dimensions", rank_of(x));
    Sampling sampling = {arg_int(call, "interpolation_mode", LINEAR),
                         arg_int(call, "padding_mode", ZEROS),
                         arg_bool(call, "align_corners", false), rank == 3};
    Taps taps[MAX_SPATIAL];
    for (int i = 0; i < rank; i++) { /* the grid lists the width first */
        taps[i] =
            taps_at(&sampling, op_select(grid, rank + 1, fixed(rank - 1 - i)), extent_of(x, 2 + i));
        corners *= taps[i].count;
    }
    Node *pixels = op_move_axis(x, 1, rank + 1), *sum = NULL;
    for (int corner = 0; corner < corners; corner++) {
        Node *indices[1 + MAX_SPATIAL] = {op_squeeze(positions_along(grid, 0), rank + 1)};
        Node *weight = op_like(x, 1), *is_inside = op_integer(call->graph, BOOL, 1);
        for (int i = rank - 1, rest = corner; i >= 0; rest /= taps[i--].count) {
            int tap = rest % taps[i].count;
            indices[1 + i] = taps[i].index[tap];
            weight = op_mul(weight, taps[i].weight[tap]);
            is_inside = both(is_inside, taps[i].is_inside[tap]);
        }
        Node *pixel = op_move_axis(op_gather(pixels, 1 + rank, indices, false), rank + 1, 1);
        pixel = zero_unless(op_unsqueeze(is_inside, 1), pixel);
        pixel = sampling.interpolation == NEAREST ? pixel : op_mul(pixel, op_unsqueeze(weight, 1));
        sum = sum ? op_add(sum, pixel) : pixel;
    }
    return sum;
}

static Node *affine_grid(Call *call) {
    Node *theta = require_rank(arg_self(call), 3);
    Shape size = arg_shape(call, "size");
    int rank = size.rank - 2;
    last_axes(2, size.rank);
    for (int i = 0; i < rank; i++)
        theta = op_unsqueeze(theta, 1);
    Node *grid = op_select(theta, rank + 2, fixed(rank));
    for (int i = 0; i < rank; i++) {
        Expr extent = size.dim[size.rank - 1 - i], last = expr_plus(extent, -1);
        Expr span = arg_bool(call, "align_corners", false) ? expr_max(last, fixed(1)) : extent;
        Node *doubled =
            op_sub(times(op_iota(call->graph, extent), 2), op_extent(call->graph, last));
        Node *coordinate =
            op_div(op_cast(doubled, dtype_of(theta)), size_as(call->graph, span, dtype_of(theta)));
        grid = op_add(grid, op_mul(op_select(theta, rank + 2, fixed(i)),
                                   op_along(coordinate, rank - i, rank + 2)));
    }
    return grid;
}

/* [..., height, width], with `filler` around it, as [..., taps, windows]. */
static Node *patches_of(Call *call, Node *x, double filler) {
    int64_t size[2], dilation[2], padding[2], stride[2];
    arg_ints(call, "kernel_size", 2, 1, size);
    arg_ints(call, "dilation", 2, 1, dilation);
    arg_ints(call, "padding", 2, 0, padding);
    arg_ints(call, "stride", 2, 1, stride);
    last_axes(2, rank_of(x));
    int first = rank_of(x) - 2;
    for (int i = 0; i < 2; i++)
        x = padded_along(x, first + i, fixed(padding[i]), fixed(padding[i]), filler);
    for (int i = 0; i < 2; i++)
        x = op_unfold(x, first + i, fixed(size[i]), stride[i], dilation[i]);
    x = join_axes(join_axes(x, first + 2, first + 4), first, first + 2);
    return op_transpose(x, first, first + 1);
}

static Node *im2col(Call *call) {
    Node *patches = patches_of(call, arg_self(call), 0);
    return join_axes(patches, rank_of(patches) - 3, rank_of(patches) - 1);
}

/* What falls in the padding goes to one more pixel at the end. */
static Node *col2im(Call *call) {
    Node *x = arg_self(call);
    last_axes(2, rank_of(x));
    Shape size = arg_shape(call, "output_size");
    size = size.rank == 1 ? SHAPE(size.dim[0], size.dim[0]) : size;
    Expr count = shape_count(&size);
    Node *places = patches_of(call, op_reshape(op_iota(call->graph, count), size), -1);
    Shape planes = shape_part(&x->type.shape, 0, rank_of(x) - 2);
    shape_push(&planes, expr_div(extent_of(x, -2), extent_of(require_rank(places, 2), 0)));
    Node *values = op_reshape(x, shape_with(&places->type.shape, 0, shape_count(&planes)));
    Node *zeros =
        filled(call->graph, dtype_of(x), SHAPE(extent_of(values, 0), expr_plus(count, 1)), 0);
    Node *sums = op_scatter(zeros, values, 2, (Node *[]){positions_along(values, 0), places}, true,
                            dtype_of(x) == BOOL ? COMBINE_MAX : COMBINE_ADD);
    return op_reshape(op_slice(sums, 1, fixed(0), count, 1), shape_join(planes, size));
}

const Operator sampling_operators[] = {
    {"grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample, 0, IN_FLOAT},
    {"affine_grid_generator", affine_grid, 0, IN_FLOAT},
    {"im2col", im2col, 0, 0},
    {"col2im", col2im, 0, IN_FLOAT},
    {0},
};
