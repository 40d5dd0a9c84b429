/* The graph that is deployed: integer weights, float biases, and no batch norm or observer. */
#include "quant/values.h"

#include "graph/build.h"
#include "passes/norm_paths.h"
#include "passes/passes.h"

#include <string.h>

typedef struct {
    Coding coding;
    const Weight *codes, *scales; /* of a weight; scales only if it has several */
    Fidelity fidelity;
} Rounded;

/* A norm that is not folded has them too, as its factor and its shift. */
typedef struct {
    const Weight *weight, *bias;
} Folded;

struct Conversion {
    Arena *arena;
    const Quantizer *quantizer;
    Rounded *rounded; /* by grid */
    Folded *folded;   /* by annotation */
    Map names, stored;
    bool takes_histograms; /* where there are any, in place of the grids' ranges */
};

/* Under a name that the converted graph has for nothing else. Equal floats are stored once, as
 * those of a layer that is called twice. */
static const Weight *store(Conversion *conversion, const char *name, Tensor values) {
    Arena *arena = conversion->arena;
    const Weight **known = (const Weight **)map_slot(&conversion->stored, name, strlen(name));
    if (*known && (*known)->dtype == values.dtype && (*known)->rank == values.rank &&
        memcmp((*known)->shape, values.shape, (size_t)values.rank * sizeof(int64_t)) == 0 &&
        memcmp((*known)->storage->source, values.data, (size_t)tensor_bytes(&values)) == 0)
        return *known;
    Weight *weight = weight_of_tensor(arena, unique_name(arena, &conversion->names, name), &values);
    weight->role = WEIGHT_BUFFER;
    return *known = weight;
}

static double extreme_of(const Tensor *tensor, double (*pick)(double, double)) {
    double value = tensor_get(tensor, 0);
    for (int64_t i = 1; i < tensor_count(tensor); i++)
        value = pick(value, tensor_get(tensor, i));
    return value;
}

static void convert_grid(Conversion *conversion, const Graph *graph, const Grid *grid) {
    Arena *arena = conversion->arena, *scratch = arena_create(arena);
    Rounded *rounded = &conversion->rounded[grid->index];
    Tensor weight, ends[] = {grid->ends[0], grid->ends[1]};
    if (is_weight_grid(grid)) {
        weight = folded_weight(scratch, conversion->quantizer, graph, grid->reader, grid->source);
        Tensor own[] = {tensor_create(scratch, F32, ends[0].rank, ends[0].shape),
                        tensor_create(scratch, F32, ends[0].rank, ends[0].shape)};
        measure_weight(grid, &weight, own);
        if (isinf(tensor_get(&ends[0], 0))) /* it was not trained with a range */
            memcpy(ends, own, sizeof ends);
    }
    if (grid->histogram && conversion->takes_histograms) {
        for (int end = 0; end < 2; end++)
            ends[end] = tensor_create(scratch, F32, 0, NULL);
        histogram_choose(grid->histogram, grid->most - grid->least + 1, ends[0].data, ends[1].data);
    }
    Coding *coding = &rounded->coding;
    Tensor scales = scales_for(arena, grid, ends, &coding->zero_point);
    coding->bits = is_weight_grid(grid) ? conversion->quantizer->options.weight_bits : 8;
    coding->dtype = grid->dtype;
    coding->low = extreme_of(&ends[0], fmin);
    coding->high = extreme_of(&ends[1], fmax);
    coding->scale = extreme_of(&scales, fmax);
    coding->channels = tensor_count(&scales);
    if (!isfinite(coding->scale))
        reject("layer '%.300s' has values too large for a float32 scale", grid->layer);
    if (is_weight_grid(grid))
        rounded->codes = store(conversion, string_format(arena, "%s_codes", grid->name),
                               weight_codes(arena, grid, &weight, &scales, &rounded->fidelity));
    if (scales.rank)
        rounded->scales = store(conversion, string_format(arena, "%s_scales", grid->name), scales);
    arena_free(scratch);
}

static const char *name_in(Arena *arena, const char *layer, const char *name) {
    return string_format(arena, "%s%s%s", layer, layer[0] ? "." : "", name);
}

static void fold_layer(Conversion *conversion, const Graph *graph, int id) {
    Arena *arena = conversion->arena;
    const Quantizer *quantizer = conversion->quantizer;
    const Annotation *annotation = &quantizer->annotations[id];
    const char *layer = graph->marks.items[id]->layer;
    Folded *folded = &conversion->folded[id];
    folded->bias = store(conversion, name_in(arena, layer, "folded_bias"),
                         folded_bias(arena, quantizer, graph, id));
    if (!annotation->operands)
        folded->weight = store(conversion, name_in(arena, layer, "folded_weight"),
                               folded_weight(arena, quantizer, graph, id, annotation->weight));
}

/* A norm as x * factor + shift. */
static void affine_form(const Node *norm, Node *const *inputs, Node **factor, Node **shift) {
    DType wide = dtype_of(norm) == F64 ? F64 : F32;
    Node *variance = op_cast(inputs[4], wide);
    variance = op_add(variance, op_like(variance, norm->at->batch_norm.epsilon));
    *factor = op_div(op_cast(inputs[1], wide), op_unary(OP_sqrt, variance));
    *shift = op_sub(op_cast(inputs[2], wide), op_mul(op_cast(inputs[3], wide), *factor));
}

static void flatten_norm(Conversion *conversion, const Node *norm, const bool *frozen, int id) {
    Arena *arena = conversion->arena;
    for (int i = 1; i < 5; i++)
        if (!frozen[norm->inputs[i]->id])
            return;
    Node *factor, *shift;
    affine_form(norm, norm->inputs, &factor, &shift);
    conversion->folded[id] = (Folded){
        store(conversion, name_in(arena, norm->layer, "factor"), frozen_value(arena, factor)),
        store(conversion, name_in(arena, norm->layer, "shift"), frozen_value(arena, shift))};
}

static Conversion *convert(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                           bool takes_histograms) {
    Conversion *conversion = NEW(arena, Conversion);
    *conversion = (Conversion){arena,
                               quantizer,
                               NEW_ARRAY(arena, Rounded, quantizer->grids.count),
                               NEW_ARRAY(arena, Folded, graph->marks.count),
                               map_start(arena),
                               map_start(arena),
                               takes_histograms};
    FOR_EACH (node, graph->nodes)
        if ((*node)->op == OP_weight)
            unique_name(arena, &conversion->names, (*node)->at->weight->name);
    FOR_EACH (grid, quantizer->grids)
        convert_grid(conversion, graph, *grid);
    Graph rest = without_norm_updates(arena, graph);
    const bool *frozen = find_frozen(arena, &rest);
    for (int id = 0; id < graph->marks.count; id++) {
        const Annotation *annotation = &quantizer->annotations[id];
        if (annotation->norm != NO_NODE)
            fold_layer(conversion, graph, id);
        else if (annotation->record && graph->marks.items[id]->op == OP_batch_norm)
            flatten_norm(conversion, graph->marks.items[id], frozen, id);
    }
    return conversion;
}

Conversion *conversion_create(Arena *arena, const Quantizer *quantizer, const Graph *graph) {
    return convert(arena, quantizer, graph, false);
}

Conversion *conversion_of_calibration(Arena *arena, const Quantizer *quantizer,
                                      const Graph *graph) {
    return convert(arena, quantizer, graph, true);
}

typedef struct {
    Applier applier;
    const Conversion *conversion;
    Map switches; /* inputs of the old graph, by layer */
} Converter;

static Quantization quantization_for(const Applier *applier, const Grid *grid) {
    const Rounded *rounded = &((const Converter *)applier)->conversion->rounded[grid->index];
    Graph *graph = applier->rewrite->to;
    Quantization quantization = codes_of(grid);
    quantization.scale = rounded->scales ? op_weight(graph, rounded->scales)
                                         : op_real(graph, F32, rounded->coding.scale);
    quantization.zero_point = op_integer(graph, I32, rounded->coding.zero_point);
    return quantization;
}

static Node *real_round(Applier *applier, Point point, Node *x) {
    Quantization quantization = quantization_for(applier, point.grid);
    return op_dequantize(op_quantize(x, &quantization), &quantization, F32);
}

static Node *real_weight(Applier *applier, const Grid *grid, int id, const Node *layer,
                         Node *weight) {
    (void)id, (void)layer;
    const Weight *codes = ((Converter *)applier)->conversion->rounded[grid->index].codes;
    Quantization quantization = quantization_for(applier, grid);
    return op_dequantize(op_weight(weight->graph, codes), &quantization, F32);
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

static Node *fold_norms_away(Applier *applier, int id, const Node *old, Node **inputs) {
    const Annotation *annotation = &applier->quantizer->annotations[id];
    const Folded *folded = &((Converter *)applier)->conversion->folded[id];
    Graph *graph = applier->rewrite->to;
    if (annotation->is_folded)
        return inputs[annotation->onward];
    if (old->op == OP_batch_norm)
        return without_norm(graph, folded, old, inputs);
    if (annotation->norm == NO_NODE)
        return NULL;
    Node *bias = op_weight(graph, folded->bias), *weight = inputs[1];
    if (folded->weight)
        weight = as_operand(old, op_weight(graph, folded->weight), annotation->is_transposed);
    return old->op == OP_matmul
               ? op_add(op_matmul(inputs[0], weight), bias)
               : op_make_from(old->op, old->at, 3, (Node *[]){inputs[0], weight, bias});
}

static Graph *run_converter(Converter *converter, const Graph *graph) {
    Graph rest = without_norm_updates(graph->arena, graph);
    Graph *result = pass_eval_mode(apply_annotations(&converter->applier, &rest));
    bool was_training = false;
    FOR_EACH (node, graph->nodes)
        was_training |= node_is_training(*node);
    if (was_training)
        graph_note(result, "the model was exported for training, and is quantized in eval mode");
    return graph_rewrite(result, NULL, NULL);
}

Graph *conversion_apply(const Conversion *conversion, const Graph *graph) {
    Actions actions = {real_round, real_weight, fold_norms_away};
    return run_converter(
        &(Converter){{conversion->quantizer, .actions = &actions}, .conversion = conversion},
        graph);
}

static Node *switched(Applier *applier, Node *rounded, Node *exact) {
    const Node *input = map_get(&((Converter *)applier)->switches, applier->layer);
    return op_where(applier->rewrite->mapped[input->id], rounded, exact);
}

static Node *switched_round(Applier *applier, Point point, Node *x) {
    return switched(applier, real_round(applier, point, x), x);
}

static Node *switched_weight(Applier *applier, const Grid *grid, int id, const Node *layer,
                             Node *weight) {
    Node *rounded = real_weight(applier, grid, id, layer, weight);
    if (applier->quantizer->annotations[id].norm != NO_NODE) {
        Arena *arena = weight->graph->arena;
        Tensor folded =
            folded_weight(arena, applier->quantizer, applier->rewrite->from, id, grid->source);
        weight = op_weight(weight->graph, weight_of_tensor(arena, grid->name, &folded));
    }
    return switched(applier, rounded, weight);
}

Graph *conversion_with_switches(const Conversion *conversion, Graph *graph, LayerNames *layers) {
    const Quantizer *quantizer = conversion->quantizer;
    Actions actions = {switched_round, switched_weight, fold_norms_away};
    Converter converter = {{quantizer, .actions = &actions, .keeps_layers_apart = true},
                           conversion,
                           map_start(graph->arena)};
    for (int id = 0; id < quantizer->own->nodes.count; id++) {
        const LayerRecord *record = quantizer->annotations[id].record;
        const char *layer = record ? name_to_skip(record) : NULL;
        if (!layer || map_get(&converter.switches, layer))
            continue;
        map_put(&converter.switches, layer,
                graph_add_input(graph, "switch", (Type){.dtype = BOOL}));
        PUSH(graph->arena, *layers, layer);
    }
    return run_converter(&converter, graph);
}

static void describe_operands(const Conversion *conversion, int id, LayerRecord *record) {
    const Point *operands = conversion->quantizer->annotations[id].operands;
    Fidelity fidelity = {0};
    for (int i = 0; operands && i < conversion->quantizer->own->nodes.items[id]->input_count; i++) {
        const Grid *grid = operands[i].grid;
        if (!grid)
            continue;
        const Rounded *rounded = &conversion->rounded[grid->index];
        Coding *coding = is_weight_grid(grid) ? &record->weight : &record->input;
        fidelity.signal += rounded->fidelity.signal;
        fidelity.noise += rounded->fidelity.noise;
        if (!coding->bits) {
            *coding = rounded->coding;
        } else if (is_weight_grid(grid)) {
            coding->low = fmin(coding->low, rounded->coding.low);
            coding->high = fmax(coding->high, rounded->coding.high);
            coding->scale = fmax(coding->scale, rounded->coding.scale);
            coding->channels += rounded->coding.channels;
        }
    }
    record->weight_snr = decibels(fidelity);
}

LayerRecords conversion_records(Arena *arena, const Conversion *conversion) {
    const Quantizer *quantizer = conversion->quantizer;
    LayerRecords records = quantizer_records(arena, quantizer);
    for (int id = 0, next = 0; id < quantizer->own->nodes.count; id++)
        if (quantizer->annotations[id].record)
            describe_operands(conversion, id, &records.items[next++]);
    return records;
}

void quantizer_expose_results(const Quantizer *quantizer, Graph *graph) {
    graph->outputs.count = 1;
    for (int id = 0; id < quantizer->own->nodes.count; id++) {
        const Annotation *annotation = &quantizer->annotations[id];
        if (annotation->record)
            graph_add_output(graph, annotation->record->name, graph->marks.items[annotation->last]);
    }
}
