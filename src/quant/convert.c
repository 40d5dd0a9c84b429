/* The numbers that are deployed: integer weights, scales, and folded biases. */
#include "quant/conversion.h"

#include "graph/build.h"
#include "passes/norm_paths.h"
#include "passes/passes.h"
#include "quant/codes.h"

#include <string.h>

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

static Tensor in_dtype(Arena *arena, Tensor values, DType dtype) {
    if (values.dtype == dtype)
        return values;
    Tensor result = tensor_create(arena, dtype, values.rank, values.shape);
    for (int64_t i = 0, count = tensor_count(&values); i < count; i++)
        tensor_set(&result, i, tensor_get(&values, i));
    return result;
}

/* A layer that divides its result by the next one's balance does so in its scales and its bias. */
static Tensor for_next_layer(Arena *arena, const QParams *qparams, const Tensor *values) {
    Tensor result = *values;
    result.data = arena_copy(arena, values->data, (size_t)tensor_bytes(values), 1);
    for (int64_t i = 0; qparams && qparams->output && i < tensor_count(values); i++)
        ((float *)result.data)[i] /= ((const float *)qparams->output->balance.data)[i];
    return result;
}

static void describe_range(Coding *coding, const Tensor *ends) {
    coding->low = extreme_of(&ends[0], fmin);
    coding->high = extreme_of(&ends[1], fmax);
}

static void round_to_nearest(Conversion *conversion, const Graph *graph, const QParams *qparams) {
    Arena *arena = conversion->arena, *scratch = arena_create(arena);
    Converted *converted = &conversion->converted[qparams->index];
    Tensor weight = weight_to_round(scratch, conversion->quantizer, graph, qparams);
    Tensor own[] = {tensor_create(scratch, F32, qparams->ends->rank, qparams->ends->shape),
                    tensor_create(scratch, F32, qparams->ends->rank, qparams->ends->shape)};
    measure_weight(qparams, &weight, own);
    const Tensor *ends =
        isinf(tensor_get(qparams->ends, 0)) ? own : qparams->ends; /* if it was trained */
    describe_range(&converted->coding, ends);
    converted->scales = scales_for(arena, qparams, ends, &converted->coding.zero_point);
    if (conversion->is_sketch) {
        converted->codes = codes_like(conversion->quantizer, qparams);
    } else {
        Tensor codes =
            weight_codes(scratch, qparams, &weight, &converted->scales, &converted->fidelity);
        converted->codes = codes_create(arena, conversion->quantizer, qparams);
        codes_store(scratch, qparams, &codes, &converted->codes);
    }
    arena_free(scratch);
}

typedef struct {
    const Conversion *conversion;
    const Graph *graph;
    const QParams *qparams;
} Sketched;

static void read_sketched(const Storage *storage, void *destination) {
    const Sketched *sketched = storage->source;
    const QParams *qparams = sketched->qparams;
    const Converted *converted = &sketched->conversion->converted[qparams->index];
    Arena *scratch = arena_create(sketched->conversion->arena);
    Tensor weight =
        weight_to_round(scratch, sketched->conversion->quantizer, sketched->graph, qparams);
    Tensor codes = weight_codes(scratch, qparams, &weight, &converted->scales, &(Fidelity){0});
    StoredCodes stored = converted->codes;
    stored.bytes.data = destination;
    codes_store(scratch, qparams, &codes, &stored);
    arena_free(scratch);
}

static const Weight *store_codes(Conversion *conversion, const Graph *graph,
                                 const QParams *qparams) {
    Arena *arena = conversion->arena;
    const char *name = string_format(arena, "%s_codes", qparams->name);
    const Tensor *bytes = &conversion->converted[qparams->index].codes.bytes;
    if (qparams->rounded || !conversion->is_sketch)
        return store(conversion, name, *bytes);
    Weight *weight = weight_of_tensor(arena, unique_name(arena, &conversion->names, name), bytes);
    Storage storage = {
        tensor_bytes(bytes), read_sketched,
        .source = arena_copy(arena, &(Sketched){conversion, graph, qparams}, 1, sizeof(Sketched))};
    weight->storage = arena_copy(arena, &storage, 1, sizeof storage);
    return weight;
}

static void convert_weight(Conversion *conversion, const Graph *graph, const QParams *qparams) {
    Arena *arena = conversion->arena;
    Converted *converted = &conversion->converted[qparams->index];
    const RoundedWeight *given = qparams->rounded;
    if (given)
        *converted = (Converted){{.low = given->low, .high = given->high},
                                 given->codes,
                                 given->scales,
                                 .fidelity = given->fidelity};
    else
        round_to_nearest(conversion, graph, qparams);
    converted->coding.bits = qparams->bits;
    converted->coding.group = qparams->group;
    converted->stored_codes = store_codes(conversion, graph, qparams);
    if (converted->scales.rank)
        converted->stored_scales =
            store(conversion, string_format(arena, "%s_scales", qparams->name),
                  qparams->group ? in_dtype(arena, converted->scales, F16)
                                 : for_next_layer(arena, qparams, &converted->scales));
}

static void convert_activation(Conversion *conversion, const QParams *qparams,
                               bool takes_histogram) {
    Arena *arena = conversion->arena;
    Converted *converted = &conversion->converted[qparams->index];
    Tensor ends[] = {qparams->ends[0], qparams->ends[1]};
    if (qparams->histogram && takes_histogram) {
        for (int end = 0; end < 2; end++)
            ends[end] = tensor_create(arena, F32, 0, NULL);
        histogram_choose(qparams->histogram, qparams->most - qparams->least + 1, ends[0].data,
                         ends[1].data);
    }
    Coding *coding = &converted->coding;
    *coding = (Coding){8, .group = qparams->group, .is_balanced = qparams->balance.data,
                       .per_token = qparams->per_token};
    describe_range(coding, ends);
    converted->scales = scales_for(arena, qparams, ends, &coding->zero_point);
    if (!qparams->balance.data)
        return;
    Tensor balance = for_next_layer(arena, NULL, &qparams->balance);
    Tensor inverse = for_next_layer(arena, NULL, &qparams->balance);
    for (int64_t i = 0; i < tensor_count(&inverse); i++)
        tensor_set(&inverse, i, 1 / tensor_get(&inverse, i));
    converted->balance =
        store(conversion, string_format(arena, "%s_balance", qparams->name), balance);
    converted->inverse =
        store(conversion, string_format(arena, "%s_factors", qparams->name), inverse);
}

static void convert_qparams(Conversion *conversion, const Graph *graph, const QParams *qparams,
                            bool takes_histogram) {
    Converted *converted = &conversion->converted[qparams->index];
    if (is_for_weight(qparams))
        convert_weight(conversion, graph, qparams);
    else
        convert_activation(conversion, qparams, takes_histogram);
    converted->coding.dtype = qparams->dtype;
    converted->coding.scale =
        fmax(extreme_of(&converted->scales, fmax), -extreme_of(&converted->scales, fmin));
    converted->coding.channels = tensor_count(&converted->scales);
    if (!isfinite(converted->coding.scale))
        reject("layer '%.300s' has values too large for a %s scale", qparams->layer,
               qparams->group ? "float16" : "float32");
}

static const char *name_in(Arena *arena, const char *layer, const char *name) {
    return string_format(arena, "%s%s%s", layer, layer[0] ? "." : "", name);
}

/* The parameter whose name a corrected bias keeps, or NULL. */
static const Weight *own_bias(const Quantizer *quantizer, int id) {
    const Annotation *annotation = &quantizer->annotations[id];
    const Node *bias = input_of(own_node(quantizer, id), 2);
    if (annotation->bias != NO_NODE)
        bias = own_node(quantizer, annotation->bias)
                   ->inputs[!quantizer->annotations[annotation->bias].onward];
    while (bias && is_view(bias->op))
        bias = bias->inputs[0];
    return annotation->norm == NO_NODE && bias && bias->op == OP_weight ? bias->at->weight : NULL;
}

static void fold_layer(Conversion *conversion, const Graph *graph, int id) {
    Arena *arena = conversion->arena;
    const Quantizer *quantizer = conversion->quantizer;
    const Annotation *annotation = &quantizer->annotations[id];
    const Node *node = graph->tracked.items[id];
    const QParams *qparams = weight_qparams_of(quantizer, id);
    Folded *folded = &conversion->folded[id];
    Tensor bias = folded_bias(arena, quantizer, graph, id);
    const float *shift = qparams && qparams->rounded ? qparams->rounded->shift.data : NULL;
    for (int64_t i = 0; shift && i < tensor_count(&bias); i++)
        ((float *)bias.data)[i] += shift[i];
    bias = in_dtype(arena, for_next_layer(arena, qparams, &bias), dtype_of(node));
    const Weight *own = own_bias(quantizer, id);
    folded->bias = own ? weight_of_tensor(arena, own->name, &bias)
                       : store(conversion, name_in(arena, node->layer, "folded_bias"), bias);
    if (!qparams)
        folded->weight =
            store(conversion, name_in(arena, node->layer, "folded_weight"),
                  in_dtype(arena, folded_weight(arena, quantizer, graph, id, annotation->weight),
                           dtype_of(node)));
}

void affine_form(const Node *norm, Node *const *inputs, Node **factor, Node **shift) {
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
                           bool takes_histograms, bool is_sketch) {
    Conversion *conversion = NEW(arena, Conversion);
    *conversion = (Conversion){arena,
                               quantizer,
                               NEW_ARRAY(arena, Converted, quantizer->qparams.count),
                               NEW_ARRAY(arena, Folded, graph->tracked.count),
                               map_start(arena),
                               map_start(arena),
                               is_sketch};
    FOR_EACH (node, graph->nodes)
        if ((*node)->op == OP_weight)
            unique_name(arena, &conversion->names, (*node)->at->weight->name);
    FOR_EACH (qparams, quantizer->qparams)
        convert_qparams(conversion, graph, *qparams, takes_histograms);
    Graph rest = without_norm_updates(arena, graph);
    const bool *frozen = find_frozen(arena, &rest);
    for (int id = 0; id < graph->tracked.count; id++) {
        const Annotation *annotation = &quantizer->annotations[id];
        if (annotation->has_own_bias)
            fold_layer(conversion, graph, id);
        else if (annotation->record && graph->tracked.items[id]->op == OP_batch_norm)
            flatten_norm(conversion, graph->tracked.items[id], frozen, id);
    }
    return conversion;
}

Conversion *conversion_create(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                              bool takes_histograms) {
    return convert(arena, quantizer, graph, takes_histograms, false);
}

Conversion *conversion_sketch(Arena *arena, const Quantizer *quantizer, const Graph *graph) {
    return convert(arena, quantizer, graph, false, true);
}

const Quantizer *conversion_quantizer(const Conversion *conversion) {
    return conversion->quantizer;
}

static void describe_operands(const Conversion *conversion, int id, LayerRecord *record) {
    const Point *operands = conversion->quantizer->annotations[id].operands;
    Fidelity fidelity = {0};
    for (int i = 0; operands && i < conversion->quantizer->own->nodes.items[id]->input_count; i++) {
        const QParams *qparams = operands[i].qparams;
        if (!qparams)
            continue;
        const Converted *rounded = &conversion->converted[qparams->index];
        Coding *coding = is_for_weight(qparams) ? &record->weight : &record->input;
        fidelity.signal += rounded->fidelity.signal;
        fidelity.noise += rounded->fidelity.noise;
        if (!coding->bits) {
            *coding = rounded->coding;
        } else if (is_for_weight(qparams)) {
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
        if (annotation->record) /* one in a loop or a branch may have no one result */
            graph_add_output(graph, annotation->record->name,
                             annotation->is_in_loop ||
                                     quantizer->annotations[annotation->last].is_conditional
                                 ? op_broadcast(op_real(graph, F32, 0), SHAPE(fixed(0)))
                                 : graph->tracked.items[annotation->last]);
    }
}
