/* Finds the layers that have weights, and the batch norms that fold into them. */
#include "quant/annotation.h"

#include "graph/build.h"
#include "passes/norm_paths.h"
#include "quant/groups.h"

static bool is_plain(const Annotator *annotator) {
    return annotator->quantizer->options.method == METHOD_PLAIN;
}

static Annotation *annotation_of(const Annotator *annotator, const Node *node) {
    return &annotator->quantizer->annotations[node->id];
}

static bool takes_dtype(const Annotator *annotator, const Node *node) {
    return dtype_of(node) == F32 || (is_half(dtype_of(node)) && !is_plain(annotator));
}

/* The matrix behind a matmul's second operand, or NULL. */
static const Node *linear_weight(const Node *matmul, bool *is_transposed) {
    const Node *node = before_broadcast(matmul->inputs[1]);
    if (node->op == OP_reshape && rank_of(node) > 2)
        node = node->inputs[0];
    if (rank_of(node) != 2 || !expr_same(extent_of(node, 0), extent_of(matmul->inputs[1], -2)) ||
        !expr_same(extent_of(node, 1), extent_of(matmul, -1)))
        return NULL;
    *is_transposed = node->op == OP_permute;
    return *is_transposed ? node->inputs[0] : node;
}

static void find_weight(const Annotator *annotator, const Node *node) {
    Annotation *annotation = annotation_of(annotator, node);
    const Node *weight = NULL;
    if (node->op == OP_conv || node->op == OP_conv_transpose)
        weight = node->inputs[1];
    else if (node->op == OP_matmul)
        weight = linear_weight(node, &annotation->is_transposed);
    if (weight && annotator->frozen[weight->id])
        annotation->weight = weight->id;
}

static const char *fold_obstacle(const Annotator *annotator, const Node *norm,
                                 const NormPath *path) {
    if (path->obstacle)
        return path->obstacle;
    if (annotation_of(annotator, path->layer)->weight == NO_NODE ||
        (path->layer->op == OP_matmul && path->axis != rank_of(path->layer) - 1))
        return "the layer before it does not multiply by one matrix from the right";
    Scalar value;
    for (int i = 0; i < 5; i++) {
        const Node *operand = norm->inputs[i];
        if (!takes_dtype(annotator, operand))
            return "it is not in float32";
        if (i && operand->op != OP_weight && !node_is_constant(operand, &value))
            return "its parameters are computed from others";
    }
    return NULL;
}

static void annotate_norm(Annotator *annotator, const Node *norm) {
    NormPath path = norm_path(norm, annotator->frozen, annotator->uses);
    const char *obstacle = fold_obstacle(annotator, norm, &path);
    if (obstacle) {
        add_record(annotator, norm, "batch_norm")->reason = obstacle;
        return;
    }
    annotation_of(annotator, path.layer)->norm = norm->id;
    annotation_of(annotator, path.layer)->has_own_bias = true;
    annotation_of(annotator, norm)->is_folded = true;
    for (const PathStep *step = path.steps; step < path.steps + path.count; step++) {
        annotation_of(annotator, step->node)->is_folded = step->node->op == OP_add;
        annotation_of(annotator, step->node)->onward = step->onward;
    }
}

/* That of the first stored weight that it is computed from. */
static const char *weight_name(const Node *node) {
    while (node->input_count)
        node = node->inputs[0];
    return node->op == OP_weight ? node->at->weight->name : "weight";
}

/* The axis that runs over the outputs. A transposed convolution's second has those of one group,
 * and its first has the groups if each has one input. */
static int channel_axis(const Annotation *annotation, const Node *layer) {
    if (layer->op == OP_matmul)
        return !annotation->is_transposed;
    if (layer->op != OP_conv_transpose)
        return 0;
    int64_t groups = layer->at->conv.groups;
    const Node *weight = layer->inputs[1];
    return !(expr_is(extent_of(weight, 0), groups) && groups > extent_of(weight, 1).constant);
}

/* Layers that read one weight, with one norm if any, share its codes. */
static QParams *weight_qparams(Annotator *annotator, Map *known, const Node *layer,
                               const Node *weight) {
    Quantizer *quantizer = annotator->quantizer;
    const QuantOptions *options = &quantizer->options;
    const Annotation *annotation = annotation_of(annotator, layer);
    int bits = choice_of(quantizer, layer->id).weight_bits;
    bits = bits ? bits : options->weight_bits;
    struct {
        int64_t weight, axis, gamma, variance, op, groups, group;
        double epsilon;
    } key = {weight->id, options->per_tensor ? PER_TENSOR : channel_axis(annotation, layer),
             .gamma = NO_NODE};
    key.group = weight_group(options, layer, weight, channel_axis(annotation, layer), bits);
    if (annotation->norm != NO_NODE) {
        const Node *norm = annotator->graph->nodes.items[annotation->norm];
        key.gamma = norm->inputs[1]->id;
        key.variance = norm->inputs[4]->id;
        key.epsilon = norm->at->batch_norm.epsilon;
        key.op = layer->op;
        key.groups = layer->op == OP_matmul ? annotation->is_transposed : layer->at->conv.groups;
    }
    QParams **qparams = (QParams **)map_slot(known, &key, sizeof key);
    if (*qparams) {
        (*qparams)->reader_count++;
        if (layer->op != OP_gather)
            (*qparams)->product = (*qparams)->only_looked_up &&
                                          (*qparams)->output_axis == channel_axis(annotation, layer)
                                      ? layer->id
                                      : NO_NODE;
        (*qparams)->only_looked_up &= layer->op == OP_gather;
        return *qparams;
    }
    *qparams = add_qparams(quantizer, weight_name(weight), annotation->record->name);
    (*qparams)->dtype = I8;
    (*qparams)->bits = bits;
    (*qparams)->short_steps = choice_of(quantizer, layer->id).short_steps;
    (*qparams)->most = (1 << (bits - 1)) - 1;
    if (options->preset == PRESET_X86 && !options->like_torchao)
        (*qparams)->least_scale = LEAST_WEIGHT_SCALE;
    (*qparams)->output_axis = channel_axis(annotation, layer);
    (*qparams)->reader_count = 1;
    (*qparams)->least = -(*qparams)->most - (options->preset == PRESET_X86);
    (*qparams)->group = key.group;
    (*qparams)->axis = key.group ? 0 : (int)key.axis;
    if (key.group)
        (*qparams)->least_scale = LEAST_GROUP_SCALE;
    (*qparams)->only_looked_up = layer->op == OP_gather;
    (*qparams)->product = annotation->weight == NO_NODE ? NO_NODE : layer->id;
    (*qparams)->source = weight->id;
    (*qparams)->reader = layer->id;
    return *qparams;
}

typedef struct {
    const char *kind;
    int count, operands[3];
    const Node *weights[3];
    const char *reason;
} Candidate;

static void add_weight(Candidate *candidate, int operand, const Node *weight) {
    candidate->operands[candidate->count] = operand;
    candidate->weights[candidate->count++] = weight;
}

static Candidate product_candidate(const Annotator *annotator, const Node *node) {
    int weight = annotation_of(annotator, node)->weight;
    Candidate candidate = {.kind = op_info[node->op].name};
    if (weight != NO_NODE)
        add_weight(&candidate, 1, annotator->graph->nodes.items[weight]);
    else if (node->op != OP_matmul)
        candidate.reason = "its weight is not constant";
    else if (annotator->varies[node->inputs[0]->id] && annotator->varies[node->inputs[1]->id])
        candidate.reason = "it multiplies two activations";
    else
        candidate.reason = "it does not multiply by one constant matrix from the right";
    if (node->op == OP_matmul && candidate.count)
        candidate.kind = "linear";
    return candidate;
}

static bool is_embedding(const Annotator *annotator, const Node *node) {
    const Node *table = node->inputs[0];
    return node->input_count == 2 && table->op == OP_weight && annotator->frozen[table->id] &&
           table->at->weight->role == WEIGHT_PARAMETER && rank_of(table) == 2 &&
           is_float(dtype_of(table));
}

/* It has no kind if the node is no layer. */
static Candidate candidate_of(const Annotator *annotator, const Node *node) {
    static const int recurrent_weights[] = {3, 4, 7};
    Candidate candidate = {0};
    if (node->op == OP_conv || node->op == OP_conv_transpose || node->op == OP_matmul)
        return annotator->frozen[node->id] ? candidate : product_candidate(annotator, node);
    if (node->op == OP_attention)
        return (Candidate){"attention", .reason = "it multiplies activations with each other"};
    if (node->op == OP_gather && is_embedding(annotator, node)) {
        candidate.kind = "embedding";
        add_weight(&candidate, 0, node->inputs[0]);
    }
    for (int i = 0; node->op == OP_rnn && i < COUNT_OF(recurrent_weights); i++) {
        const Node *weight = input_of(node, recurrent_weights[i]);
        candidate.kind = "rnn";
        if (weight)
            add_weight(&candidate, recurrent_weights[i], weight);
        if (weight && !annotator->frozen[weight->id])
            candidate.reason = "its weights are not constant";
    }
    const QuantOptions *options = &annotator->quantizer->options;
    if (!options->weights_only && (is_plain(annotator) || options->preset == PRESET_XNNPACK))
        candidate.reason = "such a layer is quantized only with weights alone";
    return candidate;
}

static void take_over_bias(const Annotator *annotator, const Node *layer) {
    Annotation *annotation = annotation_of(annotator, layer);
    const Node *bias = input_of(layer, 2), *add = annotator->sole_user[layer->id];
    annotation->has_own_bias |= layer->op == OP_conv && (!bias || annotator->frozen[bias->id]);
    if (annotation->has_own_bias || layer->op != OP_matmul || !add || add->op != OP_add)
        return;
    int onward = add->inputs[1] == layer;
    bias = before_broadcast(add->inputs[!onward]);
    if (!annotator->frozen[bias->id] || !rank_of(bias) ||
        !expr_same(extent_of(bias, -1), extent_of(layer, -1)) ||
        !expr_same(shape_count(&bias->type.shape), extent_of(layer, -1)))
        return;
    annotation->has_own_bias = annotation_of(annotator, add)->is_folded = true;
    annotation->bias = add->id;
    annotation_of(annotator, add)->onward = onward;
}

static void annotate_layer(Annotator *annotator, Map *known, const bool *is_table,
                           const Node *node) {
    Candidate candidate = candidate_of(annotator, node);
    if (!candidate.kind)
        return;
    if (node->op == OP_matmul &&
        (is_table[node->inputs[1]->id] || (is_table[node->inputs[0]->id] && !candidate.count)))
        candidate = (Candidate){op_info[node->op].name,
                                .reason = "a formula gives its matrix, as in a Fourier transform"};
    LayerRecord *record = add_record(annotator, node, candidate.kind);
    if (!record->name[0] && candidate.count) /* a function in the model's own forward() */
        record->name = weight_name(candidate.weights[0]);
    const char *skipped = skip_reason(annotator, record->name);
    record->reason = skipped            ? skipped
                     : candidate.reason ? candidate.reason
                                        : branch_reason(annotator, node);
    if (choice_of(annotator->quantizer, node->id).weight_bits == FLOAT_BITS)
        record->reason = record->widened;
    if (annotation_of(annotator, node)->is_in_loop)
        record->reason = "it is inside a loop";
    for (int i = 0; !record->reason && i < candidate.count; i++) {
        const Node *weight = candidate.weights[i];
        if (!takes_dtype(annotator, weight))
            record->reason = string_format(annotator->quantizer->arena, "it is in %s, not float32",
                                           dtype_info[dtype_of(weight)].name);
        else if (expr_is(shape_count(&weight->type.shape), 0))
            record->reason = "its weight is empty";
    }
    for (int i = 0; !record->reason && i < candidate.count; i++)
        operand_point(annotator, node, candidate.operands[i])->qparams =
            weight_qparams(annotator, known, node, candidate.weights[i]);
}

void annotate_layers(Annotator *annotator) {
    FOR_EACH (node, annotator->graph->nodes) {
        if (!annotator->uses[(*node)->id])
            continue;
        find_weight(annotator, *node);
        if ((*node)->op == OP_batch_norm)
            annotate_norm(annotator, *node);
    }
    Arena *scratch = arena_create(annotator->quantizer->arena);
    Map known = map_start(scratch);
    const bool *is_table = find_tables(scratch, annotator->graph);
    FOR_EACH (node, annotator->graph->nodes)
        if (annotator->uses[(*node)->id])
            annotate_layer(annotator, &known, is_table, *node);
    FOR_EACH (node, annotator->graph->nodes)
        if (!is_plain(annotator) && is_product_layer(annotator->quantizer, *node) &&
            weight_qparams_of(annotator->quantizer, (*node)->id)->reader_count == 1)
            take_over_bias(annotator, *node);
    arena_free(scratch);
}
