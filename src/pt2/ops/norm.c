/* Batch, instance, group, layer and RMS norm. */
#include "pt2/importer.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

#include <float.h>

static Node *normalize(Node *x, Axes axes, bool centered, double epsilon) {
    return op_make(OP_normalize, ((Attributes){.normalize = {axes, centered, epsilon}}), x);
}

/* The weight and bias lie along axis 1 if `by_channel`, and otherwise along the last axes. */
static Node *affine(Call *call, Node *x, bool by_channel) {
    for (int i = 0; i < 2; i++) {
        Node *factor = arg_optional_tensor(call, i ? "bias" : "weight");
        if (!factor)
            continue;
        factor = op_cast(by_channel ? op_along(factor, 1, rank_of(x)) : factor, dtype_of(x));
        x = op_binary(i ? OP_add : OP_mul, x, factor);
    }
    return x;
}

/* The mean and the reciprocal standard deviation, which PyTorch returns for its gradients. Only a
 * group norm's have gradients themselves. */
static void give_statistics(Call *call, Node *x, Axes axes, double epsilon, Axes dropped) {
    Node *variance = op_add(variance_of(x, axes, 0), op_like(x, epsilon));
    give(call, op_drop_axes(op_reduce(OP_mean, x, axes), dropped));
    give(call, op_drop_axes(op_div(op_like(x, 1), op_unary(OP_sqrt, variance)), dropped));
}

static Expr channels_of(const Node *x) {
    if (rank_of(x) < 2)
        reject("its input has no channels");
    return extent_of(x, 1);
}

static Node *parameter_or(Call *call, const char *name, const Node *like, double otherwise) {
    Node *given = arg_optional_tensor(call, name);
    return given ? given : filled(call->graph, dtype_of(like), like->type.shape, otherwise);
}

/* The graph's op stands for the update of its running statistics too, so they are not written. */
static Node *with_running_statistics(Call *call, Attributes at, Node *x, Node *mean,
                                     Node *variance) {
    Node *affine[] = {parameter_or(call, "weight", mean, 1), parameter_or(call, "bias", mean, 0)};
    for (int i = 0; i < COUNT_OF(affine); i++) /* decomposition has tiled an instance norm's */
        if (at.batch_norm.per_sample && rank_of(affine[i]) == 1 && rank_of(mean) == 1)
            affine[i] = op_slice(affine[i], 0, fixed(0), extent_of(mean, 0), 1);
    at.batch_norm.source_mode = call->source.mode;
    return op_make(OP_batch_norm, at, x, affine[0], affine[1], mean, variance);
}

/* Training must not update a buffer through a copy of it. A functional norm's statistics may be an
 * earlier one's results, which stand for the buffers. */
static Node *statistic(Call *call, const char *name) {
    Node *node = arg_tensor(call, name);
    bool is_copy = call_is(call, "batch_norm instance_norm") &&
                   arg_bool(call, "training|use_input_stats", false) &&
                   !alias_is_of_weight(arg(call, name)->alias);
    return is_copy ? op_detach(node) : node;
}

static Node *untiled(Node *x) {
    while (is_view(x->op))
        x = x->inputs[0];
    return x;
}

/* Decomposition makes a batch norm of an instance norm: one sample, with every sample's channels.
 */
static Node *batch_or_instance_norm(Call *call, Attributes at, Node *x) {
    Node *mean = statistic(call, "running_mean"), *variance = statistic(call, "running_var");
    if (!record_was_instance_norm(call->record) || rank_of(untiled(mean)) != 1)
        return with_running_statistics(call, at, x, mean, variance);
    Shape shape = x->type.shape;
    shape.dim[1] = extent_of(untiled(mean), 0);
    shape.dim[0] = expr_div(extent_of(x, 1), shape.dim[1]);
    at.batch_norm.per_sample = true;
    Node *y =
        with_running_statistics(call, at, op_reshape(x, shape), untiled(mean), untiled(variance));
    return op_reshape(y, x->type.shape);
}

enum { TRAINS = 1, HAS_RESERVE = 2 };

static Node *batch_norm(Call *call) {
    Node *x = arg_self(call);
    bool training = arg_bool(call, "training", call->variant & TRAINS);
    double momentum = arg_real(call, "momentum|exponential_average_factor", 0.1);
    double epsilon = arg_real(call, "eps|epsilon", 1e-5);
    arg_ignore(call, "cudnn_enabled");
    if (rank_of(x) == 1 && expr_is(extent_of(x, 0), 0)) { /* PyTorch lets it pass */
        arg_ignore(call, "weight|bias|running_mean|running_var");
        return x;
    }
    channels_of(x);
    Axes axes = all_axes(rank_of(x)) & ~AXIS(1);
    if (arg_is_given(call, "running_mean"))
        give(call, batch_or_instance_norm(
                       call, (Attributes){.batch_norm = {training, momentum, epsilon}}, x));
    else
        give(call,
             op_cast(affine(call, normalize(widened(x), axes, true, epsilon), true), dtype_of(x)));
    if (training) {
        give_statistics(call, op_detach(widened(x)), axes, epsilon, axes);
        for (int i = 1; i < 3 && i < call->result_count && arg_is_given(call, "running_mean"); i++)
            PUSH(call->scratch, call->importer->saved_statistics, call->results.items[i].node);
    } else {
        give(call, filled(call->graph, dtype_of(x), SHAPE(fixed(0)), 0));
        give(call, filled(call->graph, dtype_of(x), SHAPE(fixed(0)), 0));
    }
    if (call->variant & HAS_RESERVE)
        give(call, filled(call->graph, U8, SHAPE(fixed(0)), 0));
    give(call, arg_optional_tensor(call, "running_mean"));
    return arg_optional_tensor(call, "running_var");
}

static Node *instance_norm(Call *call) {
    Node *x = arg_self(call);
    double momentum = arg_real(call, "momentum", 0.1), epsilon = arg_real(call, "eps", 1e-5);
    arg_ignore(call, "cudnn_enabled");
    channels_of(x);
    bool training = arg_bool(call, "use_input_stats", true);
    if (!training || arg_is_given(call, "running_mean")) {
        Attributes at = {.batch_norm = {training, momentum, epsilon, .per_sample = true}};
        return with_running_statistics(call, at, x, statistic(call, "running_mean"),
                                       statistic(call, "running_var"));
    }
    Axes axes = last_axes(rank_of(x) - 2, rank_of(x));
    return op_cast(affine(call, normalize(widened(x), axes, true, epsilon), true), dtype_of(x));
}

static Node *group_norm(Call *call) {
    Node *x = arg_self(call);
    Expr channels = channels_of(x), groups = arg_size(call, "num_groups|group", fixed(1));
    double epsilon = arg_real(call, "eps", 1e-5);
    arg_ignore(call, "cudnn_enabled|N|C|HxW");
    Shape split = SHAPE(extent_of(x, 0), groups, expr_div(channels, groups));
    Node *grouped = op_reshape(x, shape_join(split, shape_part(&x->type.shape, 2, rank_of(x))));
    Axes axes = last_axes(rank_of(grouped) - 2, rank_of(grouped));
    give(call,
         affine(call, op_reshape(normalize(grouped, axes, true, epsilon), x->type.shape), true));
    give_statistics(call, grouped, axes, epsilon, axes);
    return NULL;
}

static Node *layer_norm(Call *call) {
    Node *x = arg_self(call);
    Axes axes = last_axes(arg_shape(call, "normalized_shape").rank, rank_of(x));
    double epsilon = arg_real(call, "eps", 1e-5);
    arg_ignore(call, "cudnn_enable");
    give(call, affine(call, normalize(x, axes, true, epsilon), false));
    give_statistics(call, op_detach(x), axes, epsilon, 0);
    return NULL;
}

static Node *rms_norm(Call *call) {
    Node *x = arg_self(call);
    Axes axes = last_axes(arg_shape(call, "normalized_shape").rank, rank_of(x));
    double epsilon = arg_real(call, "eps", dtype_of(x) == F64 ? DBL_EPSILON : FLT_EPSILON);
    return affine(call, normalize(x, axes, false, epsilon), false);
}

const Operator norm_operators[] = {
    {"batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional "
     "_native_batch_norm_legit_no_training miopen_batch_norm",
     batch_norm, 0, 0},
    {"cudnn_batch_norm _batch_norm_no_update _batch_norm_impl_index", batch_norm, HAS_RESERVE, 0},
    {"_batch_norm_with_update _batch_norm_with_update_functional", batch_norm, TRAINS | HAS_RESERVE,
     0},
    {"instance_norm", instance_norm, 0, 0},
    {"group_norm native_group_norm", group_norm, 0, IN_FLOAT},
    {"layer_norm native_layer_norm", layer_norm, 0, IN_FLOAT},
    {"rms_norm _fused_rms_norm", rms_norm, 0, IN_FLOAT},
    {0},
};
