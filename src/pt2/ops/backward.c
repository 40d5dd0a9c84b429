/* Gradients that a model may compute in its forward pass. Each takes the output's gradient first.
 */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

static Node *softmax_backward(Call *call) {
    Node *gradient = operand_at(call, 0), *y = operand_at(call, 1);
    arg_ignore(call, "input_dtype");
    Axes axes = arg_axes(call, "dim", rank_of(y));
    if (call->variant == OP_log_softmax)
        return op_sub(gradient, op_mul(op_unary(OP_exp, y), op_reduce(OP_sum, gradient, axes)));
    return op_mul(y, op_sub(gradient, op_reduce(OP_sum, op_mul(gradient, y), axes)));
}

static Node *dropout_backward(Call *call) {
    return op_mul(op_mul(operand_at(call, 0), operand_at(call, 1)), operand_at(call, 2));
}

static Node *embedding_backward(Call *call) {
    Node *gradient = with_an_axis(arg_self(call)), *index = flattened(arg_as(call, "indices", I64));
    Node *rows = join_axes(gradient, 0, rank_of(gradient) - 1);
    Expr count = arg_size(call, "num_weights", fixed(0));
    Node *zeros = filled(call->graph, dtype_of(rows), SHAPE(count, extent_of(rows, 1)), 0);
    Node *y = op_scatter(zeros, rows, 1, &index, false, COMBINE_ADD);
    if (arg_bool(call, "scale_grad_by_freq", false))
        y = op_div(y, at_least(op_scatter(zeros, op_like(y, 1), 1, &index, false, COMBINE_ADD), 1));
    return zero_unless(op_binary(OP_ne, positions_along(y, 0), arg_as(call, "padding_idx", I64)),
                       y);
}

/* The variant is the number of spatial axes. */
static Node *max_pool_backward(Call *call) {
    Node *gradient = arg_self(call), *x = arg_tensor(call, "self");
    arg_ignore(call, "kernel_size|stride|padding|dilation|ceil_mode");
    Axes spatial = last_axes(call->variant, rank_of(x));
    Shape rows = SHAPE(count_along_axes(x, ~spatial), count_along_axes(gradient, spatial));
    Node *index = op_reshape(arg_as(call, "indices", I64), rows);
    Node *zeros =
        filled(call->graph, dtype_of(x), SHAPE(rows.dim[0], count_along_axes(x, spatial)), 0);
    Node *sums = op_scatter(zeros, op_reshape(gradient, rows), 2,
                            (Node *[]){positions_along(index, 0), index}, false, COMBINE_ADD);
    return op_reshape(sums, x->type.shape);
}

/* The transpose of the convolution `at`, with the spatial extents of `like`. */
static Node *spread(Call *call, Node *gradient, Node *weight, Attributes at, const Node *like) {
    Window *window = &at.conv.window;
    for (int i = 0; i < rank_of(like) - 2; i++) {
        Expr full =
            expr_add(expr_times(expr_plus(extent_of(gradient, 2 + i), -1), window->stride[i]),
                     expr_times(expr_plus(extent_of(weight, 2 + i), -1), window->dilation[i]));
        Expr spare = expr_sub(expr_plus(full, 1), extent_of(like, 2 + i));
        window->after[i] = pin_size(call, expr_sub(spare, fixed(window->before[i])));
    }
    return op_make(OP_conv_transpose, at, gradient, weight, NULL);
}

/* [..., height, width] as [planes, 1, height, width]. */
static Node *as_planes(Node *x) {
    return op_unsqueeze(join_axes(x, 0, rank_of(x) - 2), 1);
}

/* A pool of ones, over the same pool that only sums, gives one over each window's divisor. */
static Node *avg_pool_backward(Call *call) {
    Node *x = arg_tensor(call, "self"), *planes = as_planes(x);
    Attributes at = {.pool = {.window.dilation = {1, 1},
                              .ceil_mode = arg_bool(call, "ceil_mode", false),
                              .counts_padding = arg_bool(call, "count_include_pad", true),
                              .divisor = arg_int(call, "divisor_override", 0)}};
    Window *window = &at.pool.window;
    arg_ints(call, "kernel_size", 2, 1, at.pool.size);
    arg_ints(call, arg_shape(call, "stride").rank ? "stride" : "kernel_size", 2, 1, window->stride);
    arg_ints(call, "padding", 2, 0, window->before);
    arg_ints(call, "padding", 2, 0, window->after);
    Shape one = SHAPE(fixed(1), fixed(1));
    Node *ones =
        filled(call->graph, dtype_of(x), shape_join(one, shape_part(&planes->type.shape, 2, 4)), 1);
    Node *average = op_make(OP_avg_pool, at, ones);
    at.pool.divisor = 1;
    Node *shares =
        op_mul(as_planes(arg_self(call)), op_div(average, op_make(OP_avg_pool, at, ones)));
    Node *taps = filled(call->graph, dtype_of(x), shape_join(one, shape_fixed(2, at.pool.size)), 1);
    return op_reshape(spread(call, shares, taps, (Attributes){.conv = {*window, 1}}, planes),
                      x->type.shape);
}

/* Window i holds position j if i * in < (j + 1) * out and j * out < (i + 1) * in. */
static Node *adaptive_avg_pool_backward(Call *call) {
    Graph *graph = call->graph;
    Node *x = arg_tensor(call, "self"), *y = require_rank(arg_self(call), rank_of(x));
    int rank = rank_of(x);
    last_axes(call->variant, rank);
    for (int axis = rank - call->variant; axis < rank; axis++) {
        Node *in = op_extent(graph, extent_of(x, axis)),
             *out = op_extent(graph, extent_of(y, axis));
        Node *window = op_mul(op_unsqueeze(op_iota(graph, extent_of(y, axis)), 1), in);
        Node *position = op_mul(op_iota(graph, extent_of(x, axis)), out);
        Node *holds =
            both(is_less(window, op_add(position, out)), is_less(position, op_add(window, in)));
        Node *size = op_reduce(OP_sum, op_cast(holds, dtype_of(y)), AXIS(1));
        Node *shares = op_div(op_unsqueeze(op_move_axis(y, axis, rank - 1), rank), size);
        y = op_move_axis(sum_along(zero_unless(holds, shares), AXIS(rank - 1)), rank - 1, axis);
    }
    return y;
}

static Node *cropped_to(Node *x, const Node *like) {
    for (int i = 2; i < rank_of(x); i++)
        x = op_slice(x, i, fixed(0), extent_of(like, i), 1);
    return x;
}

/* A convolution too: the batch takes the place of the channels, and the stride of the dilation. */
static Node *weight_gradient(Node *x, Node *gradient, Attributes at, const Node *weight) {
    Window window = at.conv.window;
    for (int i = 0; i < MAX_SPATIAL; i++) {
        at.conv.window.stride[i] = window.dilation[i];
        at.conv.window.dilation[i] = window.stride[i];
    }
    Shape split = SHAPE(extent_of(x, 0), fixed(at.conv.groups), extent_of(weight, 1));
    x = op_reshape(x, shape_join(split, shape_part(&x->type.shape, 2, rank_of(x))));
    x = join_axes(op_transpose(x, 0, 2), 1, 3);
    Node *y = op_make(OP_conv, at, x, op_transpose(gradient, 0, 1), NULL);
    return cropped_to(op_transpose(y, 0, 1), weight);
}

static Node *convolution_backward(Call *call) {
    Node *weight = arg_tensor(call, "weight");
    int rank = rank_of(weight) - 2;
    if (rank < 1 || rank > MAX_SPATIAL)
        reject("its weight has %d dimensions", rank_of(weight));
    Node *gradient = require_rank(arg_self(call), rank + 2);
    Node *x = require_rank(arg_tensor(call, "input"), rank + 2);
    arg_ignore(call, "bias_sizes|output_padding|output_mask");
    Attributes at = {.conv = {.groups = arg_int(call, "groups", 1)}};
    arg_ints(call, "stride", rank, 1, at.conv.window.stride);
    arg_ints(call, "dilation", rank, 1, at.conv.window.dilation);
    arg_ints(call, "padding", rank, 0, at.conv.window.before);
    arg_ints(call, "padding", rank, 0, at.conv.window.after);
    if (arg_bool(call, "transposed", false)) {
        give(call, cropped_to(op_make(OP_conv, at, gradient, weight, NULL), x));
        give(call, weight_gradient(gradient, x, at, weight));
    } else {
        give(call, spread(call, gradient, weight, at, x));
        give(call, weight_gradient(x, gradient, at, weight));
    }
    return sum_along(gradient, all_axes(rank + 2) & ~AXIS(1));
}

/* Gives the gradients of x, the weight and the bias. The statistics were taken along `rows`, and
 * the weight and bias, of shape `parameters`, repeat along `shared`. */
static Node *give_norm_gradients(Call *call, Shape shape, Axes rows, Axes shared,
                                 Shape parameters) {
    arg_ignore(call, "bias|output_mask");
    Shape statistics = shape, affine = shape;
    for (int i = 0; i < shape.rank; i++) {
        statistics.dim[i] = rows & AXIS(i) ? fixed(1) : shape.dim[i];
        affine.dim[i] = shared & AXIS(i) ? fixed(1) : shape.dim[i];
    }
    Node *gradient = op_reshape(arg_self(call), shape), *x = arg_tensor(call, "input");
    Node *scale = op_reshape(arg_tensor(call, "rstd"), statistics);
    Node *normal = op_mul(
        op_sub(op_reshape(x, shape), op_reshape(arg_tensor(call, "mean"), statistics)), scale);
    Node *weight = arg_optional_tensor(call, "weight");
    Node *inner = weight ? op_mul(gradient, op_reshape(weight, affine)) : gradient;
    Node *along = op_mul(normal, op_reduce(OP_mean, op_mul(inner, normal), rows));
    Node *centered = op_sub(inner, op_reduce(OP_mean, inner, rows));
    give(call, op_reshape(op_mul(op_sub(centered, along), scale), x->type.shape));
    give(call, op_reshape(sum_along(op_mul(gradient, normal), shared), parameters));
    return op_reshape(sum_along(gradient, shared), parameters);
}

static Node *layer_norm_backward(Call *call) {
    Shape shape = arg_self(call)->type.shape, parameters = arg_shape(call, "normalized_shape");
    Axes rows = last_axes(parameters.rank, shape.rank);
    return give_norm_gradients(call, shape, rows, all_axes(shape.rank) & ~rows, parameters);
}

static Node *group_norm_backward(Call *call) {
    Expr channels = arg_size(call, "C", fixed(1)), groups = fixed(arg_int(call, "group", 1));
    Shape shape = SHAPE(arg_size(call, "N", fixed(1)), groups, expr_div(channels, groups),
                        arg_size(call, "HxW", fixed(1)));
    return give_norm_gradients(call, shape, AXIS(2) | AXIS(3), AXIS(0) | AXIS(3), SHAPE(channels));
}

const Operator backward_operators[] = {
    {"_softmax_backward_data", softmax_backward, OP_softmax, IN_FLOAT},
    {"_log_softmax_backward_data", softmax_backward, OP_log_softmax, IN_FLOAT},
    {"native_dropout_backward", dropout_backward, 0, IN_FLOAT},
    {"embedding_dense_backward", embedding_backward, 0, IN_FLOAT},
    {"max_pool2d_with_indices_backward", max_pool_backward, 2, IN_FLOAT},
    {"max_pool3d_with_indices_backward", max_pool_backward, 3, IN_FLOAT},
    {"avg_pool2d_backward", avg_pool_backward, 0, IN_FLOAT},
    {"_adaptive_avg_pool2d_backward", adaptive_avg_pool_backward, 2, IN_FLOAT},
    {"_adaptive_avg_pool3d_backward", adaptive_avg_pool_backward, 3, IN_FLOAT},
    {"convolution_backward", convolution_backward, 0, 0},
    {"native_layer_norm_backward", layer_norm_backward, 0, IN_FLOAT},
    {"native_group_norm_backward", group_norm_backward, 0, IN_FLOAT},
    {0},
};
