#include "quant/groups.h"

#include "base/integer.h"
#include "graph/build.h"
#include "passes/caches.h"

enum { USUAL_GROUP = 32 };

static bool allows_groups(const QuantOptions *options) {
    return options->group_size && options->method != METHOD_PLAIN &&
           options->preset == PRESET_X86 && !options->per_tensor;
}

int64_t weight_group(const QuantOptions *options, const Node *layer, const Node *weight,
                     int output_axis, int bits) {
    int64_t group = options->group_size > 0 ? options->group_size : bits < 8 ? USUAL_GROUP : 0;
    if (!group || !allows_groups(options) || (layer->op != OP_matmul && layer->op != OP_gather))
        return 0;
    int64_t depth = extent_of(weight, !output_axis).constant;
    return depth > group && depth % group == 0 ? group : 0;
}

bool is_language_model(Arena *arena, const Graph *graph) {
    const Node *input = graph->inputs.count ? graph->inputs.items->node : NULL;
    const Node *output = graph->outputs.count ? graph->outputs.items->node : NULL;
    return graph_has_cache(arena, graph) ||
           (input && output && !is_float(dtype_of(input)) && rank_of(output) > 1 &&
            expr_low(extent_of(output, -1)) >= LEAST_VOCABULARY);
}

int64_t input_group(Arena *arena, const QuantOptions *options, const Graph *graph) {
    if (!allows_groups(options))
        return 0;
    if (options->group_size > 0)
        return gcd(options->group_size, USUAL_GROUP);
    /* A few channels of a language model are far larger than the rest, and differ by token. */
    return options->weight_bits < 8 || is_language_model(arena, graph) ? USUAL_GROUP : 0;
}

void set_input_group(QParams *qparams, int64_t group) {
    qparams->per_token = true;
    qparams->group = group;
    qparams->dtype = I8;
    qparams->least = -INT8_MAX;
    qparams->most = INT8_MAX;
    for (int end = 0; end < 2; end++)
        tensor_set(&qparams->ends[end], 0, end ? 1 : -1);
}

static bool runs_down_columns(const QParams *qparams) {
    return is_for_weight(qparams) && qparams->output_axis;
}

Node *as_groups(const QParams *qparams, Node *x) {
    if (!qparams->group)
        return x;
    Expr group = fixed(qparams->group);
    return op_reshape(runs_down_columns(qparams) ? op_transpose(x, 0, 1) : x,
                      SHAPE(expr_div(shape_count(&x->type.shape), group), group));
}

Node *from_groups(const QParams *qparams, Node *groups, Shape shape) {
    if (!qparams->group || !runs_down_columns(qparams))
        return op_reshape(groups, shape);
    return op_transpose(op_reshape(groups, SHAPE(shape.dim[1], shape.dim[0])), 0, 1);
}

Node *group_scales(const QParams *qparams, Node *scales, Node *stretch) {
    if (!qparams->group || !is_for_weight(qparams))
        return scales;
    scales = op_round_to(scales, F16);
    return stretch ? op_binary(OP_copysign, scales, op_detach(stretch)) : scales;
}

float stored_group_scale(double scale) {
    Scalar size = {.real = fmax(fabs(scale), LEAST_GROUP_SCALE)};
    return (float)copysign(scalar_convert(size, F64, F16).real, scale);
}
