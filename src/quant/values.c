#include "quant/values.h"

#include "graph/build.h"
#include "graph/interpret.h"
#include "passes/norm_paths.h"
#include "quant/groups.h"
#include "quant/products.h"
#include "quant/sets.h"

bool extremes_add(Extremes *extremes, const float *values, int64_t count) {
    enum { LANES = 8 }; /* independent ones, which compilers make a vector of */
    float low[LANES], high[LANES], spoiled[LANES] = {0};
    for (int j = 0; j < LANES; j++) {
        low[j] = extremes->low;
        high[j] = extremes->high;
    }
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        for (int j = 0; j < LANES; j++) {
            float value = values[i + j];
            low[j] = value < low[j] ? value : low[j];
            high[j] = value > high[j] ? value : high[j];
            spoiled[j] += value * 0;
        }
    }
    bool is_finite = true;
    for (int j = 0; j < LANES; j++) {
        bool has_more = i + j < count;
        is_finite &= spoiled[j] == 0 && (!has_more || isfinite(values[i + j]));
        extremes->low = fminf(extremes->low, has_more ? fminf(low[j], values[i + j]) : low[j]);
        extremes->high = fmaxf(extremes->high, has_more ? fmaxf(high[j], values[i + j]) : high[j]);
    }
    return is_finite;
}

Tensor frozen_value(Arena *arena, const Node *node) {
    if (node->op == OP_weight && !is_half(dtype_of(node)))
        return weight_read(arena, node->at->weight);
    Arena *scratch = arena_create(arena);
    Graph alone = *node->graph;
    alone.inputs.count = alone.guards.count = alone.notes.count = alone.tracked.count = 0;
    int64_t *sizes = NEW_ARRAY(scratch, int64_t, alone.symbols.count);
    Graph *copy = graph_copy(scratch, &alone, sizes, node);
    copy->outputs.items->node = widened(copy->outputs.items->node);
    Tensor value;
    interpret(arena, copy, NULL, &value);
    arena_free(scratch);
    return value;
}

Node *tensor_node(Graph *graph, const char *name, const Tensor *tensor) {
    return op_weight(graph, weight_of_tensor(graph->arena, name, tensor));
}

static Node *inverse_deviation(Graph *graph, const Node *norm) {
    Node *variance = norm_parameter(graph, norm, 4);
    variance = op_add(variance, op_like(variance, norm->at->batch_norm.epsilon));
    return op_div(op_like(variance, 1), op_unary(OP_sqrt, variance));
}

/* How many elements lie between one index along the axis and the next. */
static int64_t stride_of(const Tensor *tensor, int axis) {
    int64_t stride = 1;
    while (++axis < tensor->rank)
        stride *= tensor->shape[axis];
    return stride;
}

/* The factors vary only along the weight's first two axes. */
static void multiply_weight(Tensor *values, const Node *formula) {
    Arena *scratch = arena_create(formula->graph->arena);
    Tensor factors = frozen_value(scratch, formula);
    int64_t taps = stride_of(values, 1);
    float *next = values->data;
    for (int64_t row = 0; row < values->shape[0]; row++) {
        const float *own = (float *)factors.data + row % factors.shape[0] * factors.shape[1];
        for (int64_t column = 0; column < values->shape[1]; column++)
            for (int64_t tap = 0; tap < taps; tap++)
                *next++ *= own[factors.shape[1] > 1 ? column : 0];
    }
    arena_free(scratch);
}

Node *norm_factors(Graph *formula, const Quantizer *quantizer, const Graph *graph, int id) {
    const Node *norm = graph->tracked.items[quantizer->annotations[id].norm];
    return op_mul(norm_parameter(formula, norm, 1), inverse_deviation(formula, norm));
}

static void fold(Arena *arena, const Quantizer *quantizer, const Graph *graph, int id,
                 Tensor *values) {
    const Annotation *annotation = &quantizer->annotations[id];
    if (annotation->norm == NO_NODE)
        return;
    Arena *scratch = arena_create(arena);
    Node *factors = norm_factors(graph_create(scratch), quantizer, graph, id);
    multiply_weight(values,
                    along_weight(graph->tracked.items[id], factors, annotation->is_transposed));
    arena_free(scratch);
}

Tensor folded_weight(Arena *arena, const Quantizer *quantizer, const Graph *graph, int id,
                     int weight) {
    Tensor values = frozen_value(arena, graph->tracked.items[weight]);
    fold(arena, quantizer, graph, id, &values);
    return values;
}

void fold_and_balance(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                      const QParams *qparams, Tensor *values) {
    fold(arena, quantizer, graph, qparams->reader, values);
    if (!qparams->input)
        return;
    Arena *scratch = arena_create(arena);
    Node *balance = tensor_node(graph_create(scratch), "balance", &qparams->input->balance);
    multiply_weight(values, along_inputs(graph->tracked.items[qparams->reader], balance,
                                         quantizer->annotations[qparams->reader].is_transposed));
    arena_free(scratch);
}

Tensor weight_to_round(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                       const QParams *qparams) {
    Tensor values = frozen_value(arena, graph->tracked.items[qparams->source]);
    if (qparams->offset.data)
        add_scaled(values.data, 1, qparams->offset.data, tensor_count(&values));
    fold_and_balance(arena, quantizer, graph, qparams, &values);
    return values;
}

static Node *plus_bias(Node *sum, const Node *bias) {
    Tensor values = frozen_value(sum->graph->arena, before_broadcast(bias));
    return op_add(sum, op_along(tensor_node(sum->graph, "", &values), 0, 1));
}

Tensor folded_bias(Arena *arena, const Quantizer *quantizer, const Graph *graph, int id) {
    Arena *scratch = arena_create(arena);
    Graph *formula = graph_create(scratch);
    const Annotation *annotations = quantizer->annotations;
    const Node *layer = own_node(quantizer, id);
    const Node *norm =
        annotations[id].norm == NO_NODE ? NULL : own_node(quantizer, annotations[id].norm);
    Expr channels = extent_of(layer, layer->op == OP_matmul ? -1 : 1);
    Node *bias = op_broadcast(op_real(formula, F32, 0), SHAPE(fixed(channels.constant)));
    if (input_of(layer, 2))
        bias = plus_bias(bias, graph->tracked.items[layer->inputs[2]->id]);
    const Node *step = norm                              ? norm->inputs[0]
                       : annotations[id].bias != NO_NODE ? own_node(quantizer, annotations[id].bias)
                                                         : layer;
    for (; step != layer; step = step->inputs[annotations[step->id].onward]) {
        int side = !annotations[step->id].onward;
        if (step->op == OP_add)
            bias = plus_bias(bias, graph->tracked.items[before_broadcast(step->inputs[side])->id]);
    }
    const QParams *qparams = weight_qparams_of(quantizer, id);
    if (qparams && qparams->shift.data)
        bias = op_add(bias, tensor_node(formula, "shift", &qparams->shift));
    if (norm) {
        norm = graph->tracked.items[norm->id];
        bias = op_mul(op_sub(bias, norm_parameter(formula, norm, 3)),
                      inverse_deviation(formula, norm));
        bias = op_add(op_mul(bias, norm_parameter(formula, norm, 1)),
                      norm_parameter(formula, norm, 2));
    }
    Tensor values = frozen_value(arena, bias);
    arena_free(scratch);
    return values;
}

int64_t run_length(const QParams *qparams, const Tensor *weight) {
    if (qparams->group)
        return qparams->output_axis ? 1 : qparams->group;
    return qparams->axis == PER_TENSOR ? tensor_count(weight) : stride_of(weight, qparams->axis);
}

int64_t scale_of_run(const QParams *qparams, const Tensor *weight, int64_t run, int64_t count) {
    if (!qparams->group || !qparams->output_axis)
        return run % count;
    int64_t outputs = weight->shape[1];
    return run % outputs * (count / outputs) + run / outputs / qparams->group;
}

void measure_weight(const QParams *qparams, const Tensor *weight, Tensor *ends) {
    int64_t channels = tensor_count(&ends[0]), run = run_length(qparams, weight);
    int64_t runs = tensor_count(weight) / run;
    float *low = ends[0].data, *high = ends[1].data;
    for (int64_t c = 0; c < channels; c++) {
        low[c] = INFINITY;
        high[c] = -INFINITY;
    }
    for (int64_t i = 0; i < runs; i++) {
        int64_t c = scale_of_run(qparams, weight, i, channels);
        Extremes seen = {low[c], high[c]};
        if (!extremes_add(&seen, (float *)weight->data + i * run, run))
            reject("layer '%.300s' has a NaN or an infinity in its weight or its batch norm",
                   qparams->layer);
        low[c] = seen.low;
        high[c] = seen.high;
    }
}

Node *size_of_stretch(const QParams *qparams, Node *stretch) {
    return qparams->group ? op_unary(OP_abs, stretch) : stretch;
}

void fit_stretched(Quantization *quantization, const QParams *qparams, ValueRange range,
                   Node *stretch) {
    static const double LEAST_STRETCH = 0.05;
    if (stretch) {
        Node *size = op_binary(OP_maximum, op_detach(size_of_stretch(qparams, stretch)),
                               op_like(stretch, LEAST_STRETCH));
        range = (ValueRange){op_mul(range.low, size), op_mul(range.high, size)};
    }
    fit_codes(quantization, range, is_for_weight(qparams), qparams->least_scale);
    quantization->scale = group_scales(qparams, quantization->scale, stretch);
}

Tensor scales_for(Arena *arena, const QParams *qparams, const Tensor *ends, int64_t *zero_point) {
    Arena *scratch = arena_create(arena);
    Graph *formula = graph_create(scratch);
    Quantization quantization = codes_of(qparams);
    ValueRange range = {tensor_node(formula, "low", &ends[0]),
                        tensor_node(formula, "high", &ends[1])};
    Node *stretch =
        qparams->stretch.data ? tensor_node(formula, "stretch", &qparams->stretch) : NULL;
    fit_stretched(&quantization, qparams, range, stretch);
    Tensor zero = frozen_value(scratch, quantization.zero_point);
    *zero_point = (int64_t)tensor_get(&zero, 0);
    Tensor scales = frozen_value(arena, quantization.scale);
    arena_free(scratch);
    return scales;
}

Tensor weight_codes(Arena *arena, const QParams *qparams, const Tensor *weight,
                    const Tensor *scales, Fidelity *fidelity) {
    Tensor codes = tensor_create(arena, I8, weight->rank, weight->shape);
    int64_t channels = tensor_count(scales), run = run_length(qparams, weight);
    int64_t runs = tensor_count(weight) / run;
    float least = (float)qparams->least, most = (float)qparams->most;
    const float *value = weight->data;
    int8_t *first = codes.data, *code = first;
    const int8_t *held = qparams->held.data;
    for (int64_t i = 0; i < runs; i++) {
        float scale = ((const float *)scales->data)[scale_of_run(qparams, weight, i, channels)],
              inverse = 1 / scale;
        for (const float *end = value + run; value < end; value++) {
            float steps = rintf(*value * inverse);
            if (held && fabsf(*value * inverse - (float)held[code - first]) < HYSTERESIS)
                steps = held[code - first];
            steps = steps > most ? most : steps >= least ? steps : least;
            *code++ = (int8_t)steps;
        }
    }
    if (qparams->short_steps)
        fit_sets(sets_of(qparams, weight), first, tensor_count(weight));
    double signal = 0, noise = 0;
    value = weight->data;
    code = first;
    for (int64_t i = 0; i < runs; i++) {
        float scale = ((const float *)scales->data)[scale_of_run(qparams, weight, i, channels)];
        for (const float *end = value + run; value < end; value++) {
            double error = (double)*code++ * scale - *value;
            signal += (double)*value * *value;
            noise += error * error;
        }
    }
    *fidelity = (Fidelity){signal, noise};
    return codes;
}
