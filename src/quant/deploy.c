/* The graph that is deployed: integer weights, float biases, and no batch norm or observer. */
#include "quant/conversion.h"

#include "graph/build.h"
#include "passes/caches.h"
#include "passes/norm_paths.h"
#include "passes/passes.h"
#include "quant/codes.h"
#include "quant/groups.h"

/* A real value is `scaled`, times its qparams' balance, times any peaks of its tokens. Layers read
 * the parts, and leave the products unused. */
typedef struct {
    Node *scaled, *peaks;
} Parts;

static const Converted *converted_of(const Applier *applier, const QParams *qparams) {
    return &((const Converter *)applier)->conversion->converted[qparams->index];
}

static Parts *parts_of(Applier *applier, const Node *real) {
    return map_find(&((Converter *)applier)->parts, &real, sizeof(Node *));
}

static Node *times_channels(Node *x, const QParams *qparams, const Weight *factors) {
    return op_mul(x, op_along(op_weight(x->graph, factors), qparams->channel_axis, rank_of(x)));
}

static Node *real_value(Applier *applier, const QParams *qparams, Parts parts) {
    const Weight *balance = converted_of(applier, qparams)->balance;
    if (!balance && !parts.peaks)
        return parts.scaled;
    Node *real = widened(parts.scaled);
    real = balance ? times_channels(real, qparams, balance) : real;
    real = op_cast(parts.peaks ? op_mul(real, parts.peaks) : real, dtype_of(parts.scaled));
    *map_slot(&((Converter *)applier)->parts, &real, sizeof(Node *)) =
        arena_copy(real->graph->arena, &parts, 1, sizeof parts);
    return real;
}

static Quantization quantization_for(const Applier *applier, const QParams *qparams) {
    const Converted *converted = converted_of(applier, qparams);
    Graph *graph = applier->rewrite->to;
    Quantization quantization = codes_of(qparams);
    quantization.scale = converted->stored_scales
                             ? widened(op_weight(graph, converted->stored_scales))
                             : op_real(graph, F32, converted->coding.scale);
    quantization.zero_point = op_integer(graph, I32, converted->coding.zero_point);
    return quantization;
}

static Node *round_by_groups(const QParams *qparams, Node *x) {
    Node *groups = as_groups(qparams, widened(x)), *peaks = op_squeeze(token_peaks(groups), 1);
    Quantization quantization = codes_of(qparams);
    quantization.scale = op_mul(peaks, op_like(peaks, 1.0 / INT8_MAX));
    quantization.zero_point = op_integer(x->graph, I32, 0);
    groups = op_dequantize(op_quantize(groups, &quantization), &quantization, dtype_of(x));
    return from_groups(qparams, groups, x->type.shape);
}

Node *real_round(Applier *applier, Point point, Node *x) {
    const QParams *qparams = point.qparams;
    if (qparams->group)
        return round_by_groups(qparams, x);
    const Parts *written = qparams->writer == NO_NODE ? NULL : parts_of(applier, x);
    const Weight *inverse = converted_of(applier, qparams)->inverse;
    Node *scaled = written   ? widened(written->scaled)
                   : inverse ? times_channels(widened(x), qparams, inverse)
                             : widened(x);
    Node *peaks = qparams->per_token ? token_peaks(scaled) : NULL;
    if (peaks)
        scaled = op_mul(scaled, op_div(op_like(peaks, 1), peaks));
    Quantization quantization = quantization_for(applier, qparams);
    scaled = op_dequantize(op_quantize(scaled, &quantization), &quantization, dtype_of(x));
    return real_value(applier, qparams, (Parts){scaled, peaks});
}

Node *real_weight(Applier *applier, const QParams *qparams, int id, const Node *layer,
                  Node *weight) {
    (void)id, (void)layer;
    const Converted *converted = converted_of(applier, qparams);
    Node *codes = op_weight(weight->graph, converted->stored_codes);
    Quantization quantization = quantization_for(applier, qparams);
    codes = codes_unpacked(&converted->codes, codes);
    return from_groups(qparams, op_dequantize(codes, &quantization, dtype_of(weight)),
                       weight->type.shape);
}

static Node *without_norm(Graph *graph, const Folded *folded, const Node *norm, Node **inputs) {
    Node *factor, *shift;
    affine_form(norm, inputs, &factor, &shift);
    if (folded->weight) {
        factor = op_weight(graph, folded->weight);
        shift = op_weight(graph, folded->bias);
    }
    Node *y = op_mul(op_cast(inputs[0], dtype_of(factor)), op_along(factor, 1, rank_of(norm)));
    return op_cast(op_add(y, op_along(shift, 1, rank_of(norm))), dtype_of(norm));
}

Node *rebuild_folded(Applier *applier, int id, const Node *old, Node **inputs, Node *bias) {
    const Annotation *annotation = &applier->quantizer->annotations[id];
    const Folded *folded = &((Converter *)applier)->conversion->folded[id];
    Graph *graph = applier->rewrite->to;
    if (annotation->is_folded)
        return inputs[annotation->onward];
    if (old->op == OP_batch_norm)
        return without_norm(graph, folded, old, inputs);
    if (!bias)
        return graph_make(graph, old->op, old->input_count, inputs, old->at);
    Node *weight = inputs[1];
    if (folded->weight)
        weight = as_operand(old, op_weight(graph, folded->weight), annotation->is_transposed);
    return old->op == OP_matmul
               ? op_add(op_matmul(inputs[0], weight), bias)
               : op_make_from(old->op, old->at, 3, (Node *[]){inputs[0], weight, bias});
}

Node *deploy_node(Applier *applier, int id, const Node *old, Node **inputs) {
    const Converter *converter = (Converter *)applier;
    const Quantizer *quantizer = applier->quantizer;
    const Annotation *annotation = &quantizer->annotations[id];
    bool reads_codes =
        is_product_layer(quantizer, own_node(quantizer, id)) && annotation->operands[0].qparams;
    const Parts *parts = reads_codes ? parts_of(applier, before_broadcast(inputs[0])) : NULL;
    if (parts)
        inputs[0] = op_broadcast(parts->scaled, inputs[0]->type.shape);
    const Weight *stored = converter->conversion->folded[id].bias;
    Node *bias = annotation->has_own_bias ? op_weight(applier->rewrite->to, stored) : NULL, *node;
    if (parts && parts->peaks) {
        node =
            op_cast(op_mul(widened(op_matmul(inputs[0], inputs[1])), parts->peaks), dtype_of(old));
        node = bias ? op_add(node, bias) : node;
    } else {
        node = rebuild_folded(applier, id, old, inputs, bias);
    }
    const QParams *written = converter->written[id];
    return written ? real_value(applier, written, (Parts){node, NULL}) : node;
}

Graph *run_converter(Converter *converter, const Graph *graph) {
    const Quantizer *quantizer = converter->applier.quantizer;
    converter->parts = map_start(graph->arena);
    converter->written = NEW_ARRAY(graph->arena, const QParams *, quantizer->own->nodes.count);
    FOR_EACH (qparams, quantizer->qparams)
        if ((*qparams)->writer != NO_NODE)
            converter->written[(*qparams)->tensor] = *qparams;
    Graph rest = without_norm_updates(graph->arena, graph);
    Graph *result = pass_eval_mode(apply_annotations(&converter->applier, &rest));
    bool was_training = false;
    const bool *live = graph_live_nodes(graph->arena, graph);
    FOR_EACH (node, graph->nodes)
        was_training |= live[(*node)->id] && node_is_training(*node);
    if (was_training)
        graph_note(result, "the model was exported for training, and is quantized in eval mode");
    return graph_rewrite(result, NULL, NULL);
}

Graph *with_deployed_caches(const Quantizer *quantizer, Graph *graph) {
    const QuantOptions *options = &quantizer->options;
    bool is_conventional = options->method == METHOD_PLAIN || options->preset == PRESET_XNNPACK;
    return pass_narrow_caches(graph, options->cache_bits ? options->cache_bits
                                     : is_conventional   ? FLOAT_BITS
                                                         : 16);
}

Graph *conversion_apply(const Conversion *conversion, const Graph *graph) {
    const Quantizer *quantizer = conversion->quantizer;
    Actions actions = {real_round, real_weight, deploy_node};
    Converter converter = {{quantizer, .actions = &actions}, .conversion = conversion};
    return with_deployed_caches(quantizer, run_converter(&converter, graph));
}
