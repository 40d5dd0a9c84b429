#include "quant/annotation.h"

#include "graph/counts.h"
#include "graph/loops.h"
#include "passes/norm_paths.h"
#include "passes/passes.h"
#include "quant/groups.h"
#include "quant/statistics.h"

#include <math.h>
#include <string.h>

const char *const preset_names[2] = {[PRESET_X86] = "x86", [PRESET_XNNPACK] = "xnnpack"};
const char *const method_names[2] = {[METHOD_BEST] = "best", [METHOD_PLAIN] = "plain"};
const char *const observer_names[3] = {[OBSERVER_HISTOGRAM] = "histogram",
                                       [OBSERVER_MIN_MAX] = "min-max",
                                       [OBSERVER_MOVING_AVERAGE] = "moving-average"};

QuantOptions default_quant_options(QuantMethod method, bool trains) {
    bool averages = trains && method == METHOD_PLAIN;
    return (QuantOptions){.preset = PRESET_X86,
                          .method = method,
                          .observer = averages ? OBSERVER_MOVING_AVERAGE : OBSERVER_HISTOGRAM,
                          .weight_bits = 8,
                          .group_size = -1,
                          .freeze_norms_after = FREEZE_BY_DEFAULT,
                          .freeze_observers_after = FREEZE_BY_DEFAULT,
                          .checks = true,
                          .widens = true,
                          .max_drop = -1,
                          .min_snr = -1};
}

const char *unique_name(Arena *arena, Map *names, const char *wanted) {
    int **last = (int **)map_slot(names, wanted, strlen(wanted));
    if (!*last) {
        *last = NEW(names->arena, int);
        return string_copy(arena, wanted);
    }
    return unique_name(arena, names, string_format(arena, "%s_%d", wanted, ++**last));
}

QParams *add_qparams(Quantizer *quantizer, const char *name, const char *layer) {
    Arena *arena = quantizer->arena;
    bool is_signed = quantizer->options.preset == PRESET_XNNPACK;
    bool is_plain = quantizer->options.method == METHOD_PLAIN;
    QParams *qparams = NEW(arena, QParams);
    *qparams = (QParams){.name = unique_name(arena, &quantizer->names, name),
                         .layer = layer,
                         .dtype = is_signed ? I8 : U8,
                         .least = is_signed ? INT8_MIN : 0,
                         .most = is_signed ? INT8_MAX : UINT8_MAX,
                         .least_scale = is_signed || is_plain ? TORCHAO_LEAST_SCALE : LEAST_SCALE,
                         .axis = PER_TENSOR,
                         .tensor = NO_NODE,
                         .writer = NO_NODE,
                         .source = NO_NODE};
    PUSH(arena, quantizer->qparams, qparams);
    return qparams;
}

Quantization codes_of(const QParams *qparams) {
    return (Quantization){.axis = qparams->axis == PER_TENSOR ? 0 : qparams->axis,
                          .dtype = qparams->dtype,
                          .least = qparams->least,
                          .most = qparams->most};
}

Point *operand_point(Annotator *annotator, const Node *node, int operand) {
    Annotation *annotation = &annotator->quantizer->annotations[node->id];
    if (!annotation->operands)
        annotation->operands = NEW_ARRAY(annotator->quantizer->arena, Point, node->input_count);
    return &annotation->operands[operand];
}

LayerRecord *add_record(Annotator *annotator, const Node *node, const char *kind) {
    Annotation *annotation = &annotator->quantizer->annotations[node->id];
    annotation->record = NEW(annotator->quantizer->arena, LayerRecord);
    *annotation->record =
        (LayerRecord){node->layer, kind, .fused = "", .weight_snr = NAN, .result_snr = NAN};
    annotation->record->widened = choice_of(annotator->quantizer, node->id).why;
    annotation->last = node->id;
    return annotation->record;
}

const char *skip_reason(Annotator *annotator, const char *name) {
    const Quantizer *quantizer = annotator->quantizer;
    const char *reason = NULL;
    for (int i = quantizer->options.skip_count - 1; i >= 0; i--) {
        const char *pattern = quantizer->options.skip[i];
        if (!name_matches(quantizer->arena, pattern, name))
            continue;
        annotator->skip_matched[i] = true;
        reason =
            string_format(quantizer->arena, "it matches the pattern '%.200s' to skip", pattern);
    }
    return reason;
}

const char *branch_reason(const Annotator *annotator, const Node *node) {
    return annotator->quantizer->annotations[node->id].is_conditional
               ? "it lies in a branch that assumes something of a size from data"
               : NULL;
}

/* The model is shared between threads, and even a question about extents may add to its pool. */
static void mark_graph(Quantizer *quantizer, const Graph *original) {
    Arena *arena = quantizer->arena;
    Graph *tracking = arena_copy(arena, original, 1, sizeof *original);
    tracking->tracked.items = original->nodes.items;
    tracking->tracked.count = original->nodes.count;
    const Graph *own = quantizer->own = graph_copy(arena, tracking, NULL, NULL);
    tracking->tracked.items = NEW_ARRAY(arena, Node *, own->nodes.count);
    tracking->tracked.count = own->nodes.count;
    for (int i = 0; i < original->nodes.count; i++)
        if (own->tracked.items[i])
            tracking->tracked.items[own->tracked.items[i]->id] = original->nodes.items[i];
    quantizer->graph = tracking;
}

/* What only training computes, such as a spectral norm's iteration, is no layer of the result. */
static int *count_deployed_uses(Arena *arena, const Graph *graph) {
    Graph tracking = *graph;
    tracking.tracked.items = graph->nodes.items;
    tracking.tracked.count = graph->nodes.count;
    const Graph *eval = pass_eval_mode(graph_copy(arena, &tracking, NULL, NULL));
    const bool *live = graph_live_nodes(arena, eval);
    int *uses = graph_count_uses(arena, graph, NULL);
    for (int id = 0; id < graph->nodes.count; id++)
        if (!eval->tracked.items[id] || !live[eval->tracked.items[id]->id])
            uses[id] = 0;
    return uses;
}

static void mark_conditional(Arena *scratch, const Annotator *annotator) {
    const Graph *graph = annotator->graph;
    bool *is_certain = NEW_ARRAY(scratch, bool, graph->nodes.count);
    FOR_EACH (output, graph->outputs)
        is_certain[output->node->id] = true;
    FOR_EACH (update, graph->updates)
        is_certain[update->value->id] = true;
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        annotator->quantizer->annotations[id].is_conditional =
            annotator->selected[id] && !is_certain[id];
        if (is_certain[id] && node->op != OP_choose)
            mark_reads(node, is_certain);
        else if (is_certain[id])
            is_certain[node->inputs[0]->id] = true;
    }
}

static Annotator start_annotator(Quantizer *quantizer, Arena *scratch) {
    const Graph *own = quantizer->own;
    Graph rest = without_norm_updates(scratch, own);
    bool *varies = NEW_ARRAY(scratch, bool, own->nodes.count),
         *selected = NEW_ARRAY(scratch, bool, own->nodes.count);
    Annotator annotator = {quantizer,
                           own,
                           count_deployed_uses(scratch, &rest),
                           find_frozen(scratch, &rest),
                           varies,
                           selected,
                           NEW_ARRAY(scratch, const Node *, own->nodes.count),
                           NEW_ARRAY(scratch, bool, quantizer->options.skip_count)};
    FOR_EACH (update, rest.updates)
        varies[update->target->id] = true;
    const bool *in_loops = nodes_in_loops(scratch, own);
    FOR_EACH (each, own->nodes) {
        const Node *node = *each;
        bool is_codes = node->op == OP_weight && dtype_of(node) == I8 &&
                        node->at->weight->role == WEIGHT_PARAMETER;
        if (is_quantization(node->op) || is_codes)
            reject("the model is quantized already, or prepared for it; start from the float one");
        quantizer->annotations[node->id] = (Annotation){
            .weight = NO_NODE, .norm = NO_NODE, .bias = NO_NODE, .is_in_loop = in_loops[node->id]};
        varies[node->id] |= node->op == OP_input || node->op == OP_carry;
        selected[node->id] = node->op == OP_count || reads_any(node, selected);
        for (int i = 0; annotator.uses[node->id] && i < node->input_count; i++) {
            const Node *input = node->inputs[i];
            varies[node->id] |= input && varies[input->id]; /* not a bias that a count repeats */
            if (input && annotator.uses[input->id] == 1)
                annotator.sole_user[input->id] = node;
        }
    }
    if (graph_waives_guards(own))
        mark_conditional(scratch, &annotator);
    return annotator;
}

static void require_work(const Annotator *annotator) {
    const Quantizer *quantizer = annotator->quantizer;
    const LayerRecord *first = quantizer_records(quantizer->arena, quantizer).items;
    if (!first)
        reject("there is nothing to quantize: the model has no convolution, linear, embedding or "
               "recurrent layer");
    if (!quantizer->qparams.count)
        reject("there is nothing to quantize: every layer stays in float, as the first, '%.300s', "
               "does since %s",
               first->name, first->reason);
    for (int i = 0; i < quantizer->options.skip_count; i++)
        if (!annotator->skip_matched[i])
            reject("no layer's name matches the pattern '%.200s' to skip; the first is named "
                   "'%.200s'",
                   quantizer->options.skip[i], first->name);
}

static void resolve(Point *point) {
    while (point->qparams && point->qparams->joined)
        point->qparams = point->qparams->joined;
}

/* Leaves only the qparams that stand for themselves, with empty ranges. */
static void finish_qparams(Quantizer *quantizer) {
    FOR_EACH (node, quantizer->own->nodes) {
        Annotation *annotation = &quantizer->annotations[(*node)->id];
        resolve(&annotation->result);
        for (int i = 0; annotation->operands && i < (*node)->input_count; i++)
            resolve(&annotation->operands[i]);
    }
    int count = 0;
    FOR_EACH (each, quantizer->qparams) {
        QParams *qparams = *each;
        if (qparams->joined)
            continue;
        quantizer->qparams.items[qparams->index = count++] = qparams;
        int rank = qparams->axis != PER_TENSOR;
        int64_t channels =
            rank ? extent_of(quantizer->own->nodes.items[qparams->source], qparams->axis).constant
                 : 1;
        if (qparams->group)
            channels = shape_count(&own_node(quantizer, qparams->source)->type.shape).constant /
                       qparams->group;
        for (int end = 0; end < 2; end++) {
            qparams->ends[end] = tensor_create(quantizer->arena, F32, rank, &channels);
            for (int64_t c = 0; c < channels; c++)
                ((float *)qparams->ends[end].data)[c] = end ? -INFINITY : INFINITY;
        }
    }
    quantizer->qparams.count = count;
}

static void annotate(Quantizer *quantizer) {
    quantizer->annotations = NEW_ARRAY(quantizer->arena, Annotation, quantizer->own->nodes.count);
    Arena *scratch = arena_create(quantizer->arena);
    Annotator annotator = start_annotator(quantizer, scratch);
    quantizer->input_group = input_group(scratch, &quantizer->options, quantizer->own);
    annotate_layers(&annotator);
    annotate_activations(&annotator);
    if (!quantizer->plan)
        require_work(&annotator);
    finish_qparams(quantizer);
    arena_free(scratch);
}

Quantizer *quantizer_with_plan(Arena *arena, const Quantizer *observer, const Choice *plan) {
    Quantizer *quantizer = NEW(arena, Quantizer);
    *quantizer =
        (Quantizer){arena,
                    observer->options,
                    observer->graph,
                    observer->own,
                    arena_copy(arena, plan, (size_t)observer->own->nodes.count, sizeof *plan),
                    observer,
                    .names = map_start(arena),
                    .is_given = true};
    annotate(quantizer);
    return quantizer;
}

Quantizer *quantizer_made_plain(Arena *arena, const Quantizer *observer) {
    Quantizer *quantizer = NEW(arena, Quantizer);
    *quantizer = (Quantizer){arena,         observer->options,         observer->graph,
                             observer->own, .names = map_start(arena), .is_given = true};
    quantizer->options.method = METHOD_PLAIN;
    annotate(quantizer);
    return quantizer;
}

Quantizer *quantizer_create(Arena *arena, const Model *model, const QuantOptions *options) {
    model_require_complete(arena, model);
    if (options->weight_bits != 8 && options->weight_bits != 4)
        reject("weights take 8 bits or 4, and not %d", options->weight_bits);
    Quantizer *quantizer = NEW(arena, Quantizer);
    *quantizer = (Quantizer){arena, *options, .names = map_start(arena)};
    const char **skip = NEW_ARRAY(arena, const char *, options->skip_count);
    for (int i = 0; i < options->skip_count; i++)
        skip[i] = string_copy(arena, options->skip[i]);
    quantizer->options.skip = skip;
    mark_graph(quantizer, model->graph);
    annotate(quantizer);
    if (options->method != METHOD_PLAIN)
        quantizer->statistics = statistics_create(quantizer);
    return quantizer;
}

QParams *weight_qparams_of(const Quantizer *quantizer, int id) {
    const Point *operands = quantizer->annotations[id].operands;
    for (int i = 0; operands && i < own_node(quantizer, id)->input_count; i++)
        if (operands[i].qparams && is_for_weight(operands[i].qparams))
            return operands[i].qparams;
    return NULL;
}

bool is_product_layer(const Quantizer *quantizer, const Node *node) {
    return node && quantizer->annotations[node->id].weight != NO_NODE &&
           weight_qparams_of(quantizer, node->id);
}

void visit_points(const Quantizer *quantizer,
                  void (*visit)(void *context, const Point *point, const Node *reader),
                  void *context) {
    FOR_EACH (node, quantizer->own->nodes) {
        const Annotation *annotation = &quantizer->annotations[(*node)->id];
        for (int i = 0; annotation->operands && i < (*node)->input_count; i++)
            if (annotation->operands[i].qparams && !is_for_weight(annotation->operands[i].qparams))
                visit(context, &annotation->operands[i], *node);
        if (annotation->result.qparams)
            visit(context, &annotation->result, NULL);
    }
}

const QuantOptions *quantizer_options(const Quantizer *quantizer) {
    return &quantizer->options;
}

const Graph *quantizer_graph(const Quantizer *quantizer) {
    return quantizer->graph;
}

LayerRecords quantizer_records(Arena *arena, const Quantizer *quantizer) {
    LayerRecords records = {0};
    for (int id = 0; id < quantizer->own->nodes.count; id++)
        if (quantizer->annotations[id].record)
            PUSH(arena, records, *quantizer->annotations[id].record);
    return records;
}

bool quantizer_uses_data(const Quantizer *quantizer, bool trains) {
    return (!quantizer->options.weights_only && !(trains && quantizer->options.like_torchao)) ||
           (quantizer->statistics && quantizer->statistics->moments.count);
}
