/* Decides where activations are quantized, and which places share qparams.
 *
 * For x86 a tensor is quantized for those who read it as codes. Nothing is rounded between a layer
 * and its norm, residual add and activation, which make one kernel, and the model's outputs stay
 * in float. For XNNPACK every quantized operator also rounds its result, after a ReLU or a clamp.
 */
#include "quant/annotation.h"

#include "graph/build.h"
#include "graph/counts.h"
#include "passes/norm_paths.h"

typedef enum { FROM_FLOAT, FROM_LINEAR, FROM_CONV } Lineage;

/* What is known of one tensor. */
typedef struct {
    const Node *base;  /* the tensor that this is an elementwise function of, or itself */
    const Node *maker; /* the layer whose kernel could compute it too, or NULL */
    Lineage lineage;   /* of the nearest quantized layer before it */
    bool feeds;        /* some quantized layer after it */
    bool locates;      /* it becomes indices, with no layer between */
    QParams *qparams;  /* with which it is quantized for its readers */
    bool is_rounded;   /* its values are rounded with those */
} Flow;

typedef struct {
    Annotator *annotator;
    Annotation *annotations;
    Flow *flows;
    bool rounds_results, shares_averages;
} Placer;

static Flow *flow_of(const Placer *placer, const Node *node) {
    return &placer->flows[node->id];
}

static bool varies(const Placer *placer, const Node *node) {
    return node && placer->annotator->varies[node->id];
}

static bool is_product(const Node *node) {
    return node->op == OP_conv || node->op == OP_conv_transpose || node->op == OP_matmul;
}

static bool is_integer_layer(const Placer *placer, const Node *node) {
    return is_product(node) && placer->annotations[node->id].operands &&
           !placer->annotator->quantizer->options.weights_only &&
           !choice_of(placer->annotator->quantizer, node->id).float_input;
}

static QParams *activation_qparams(Placer *placer, const Node *reader, const char *role) {
    Quantizer *quantizer = placer->annotator->quantizer;
    const LayerRecord *record = placer->annotations[reader->id].record;
    return add_qparams(quantizer, string_format(quantizer->arena, "%s.%s", record->name, role),
                       name_to_skip(record));
}

static QParams *quantize_operand(Placer *placer, const Node *node, int operand) {
    const Node *x = before_broadcast(node->inputs[operand]);
    const Node *owner = placer->annotations[node->id].record ? node : flow_of(placer, node)->maker;
    Flow *flow = flow_of(placer, x);
    if (!flow->qparams)
        flow->qparams = activation_qparams(placer, owner, "input");
    *operand_point(placer->annotator, node, operand) =
        (Point){flow->qparams, flow->is_rounded, x->id, owner->id};
    return flow->qparams;
}

static void round_result(Placer *placer, const Node *owner, const Node *node, QParams *qparams,
                         bool is_rounded) {
    placer->annotations[node->id].result = (Point){qparams, is_rounded, node->id, owner->id};
    flow_of(placer, node)->qparams = qparams;
    flow_of(placer, node)->is_rounded = true;
}

static bool is_clamp(const Node *node) {
    Scalar bound;
    return (node->op == OP_maximum || node->op == OP_minimum) &&
           node_is_constant(node->inputs[1], &bound);
}

/* XNNPACK's operators take in a bias and a ReLU or a clamp. */
static void round_after_activation(Placer *placer, const Node *node) {
    const Node *const *next = placer->annotator->sole_user, *end = node;
    int norm = placer->annotations[node->id].norm;
    if (norm != NO_NODE)
        end = placer->annotator->graph->nodes.items[norm];
    if (end->op == OP_matmul && next[end->id] && next[end->id]->op == OP_add &&
        !varies(placer, next[end->id]->inputs[next[end->id]->inputs[0] == end]))
        end = next[end->id];
    if (node->op == OP_matmul && next[end->id] && next[end->id]->op == OP_reshape)
        end = next[end->id];
    QParams *qparams = activation_qparams(placer, node, "output");
    if (placer->annotator->quantizer->options.like_torchao && next[end->id] &&
        is_clamp(next[end->id]))
        round_result(placer, node, end, qparams, false);
    while (next[end->id] && (next[end->id]->op == OP_relu || is_clamp(next[end->id])))
        end = next[end->id];
    round_result(placer, node, end, qparams, false);
}

static void start_kernel(Placer *placer, const Node *node, Lineage lineage) {
    flow_of(placer, node)->maker = node;
    flow_of(placer, node)->lineage = lineage;
    if (placer->rounds_results && lineage != FROM_FLOAT)
        round_after_activation(placer, node);
}

/* Adds the node to what its maker's record lists as fused, if nothing else reads its operand. */
static void extend_kernel(Placer *placer, const Node *node, const Node *operand) {
    const Node *maker = flow_of(placer, node)->maker = flow_of(placer, operand)->maker;
    flow_of(placer, node)->lineage = flow_of(placer, operand)->lineage;
    Annotation *annotation = maker ? &placer->annotations[maker->id] : NULL;
    if (!annotation || annotation->last != operand->id || node->op == OP_broadcast ||
        placer->annotator->sole_user[operand->id] != node ||
        (placer->annotations[operand->id].result.qparams && !is_clamp(node)))
        return;
    annotation->last = node->id;
    bool is_residual = node->op == OP_add && flow_of(placer, node)->base == node;
    const char *name = op_info[node->op].name, *fused = annotation->record->fused;
    if (is_clamp(node) && !is_clamp(operand))
        name = "clamp";
    else if (!is_residual && node->op != OP_batch_norm &&
             op_info[node->op].class != CLASS_ACTIVATION)
        return;
    annotation->record->fused = string_format(placer->annotator->quantizer->arena, "%s%s%s", fused,
                                              fused[0] ? "+" : "", name);
}

/* The operand whose layer's kernel can do this addition, or -1. Of two, the later one's can. */
static int fusable_operand(const Placer *placer, const Node *add) {
    int best = -1;
    for (int i = 0; i < 2; i++) {
        const Node *maker = flow_of(placer, add->inputs[i])->maker;
        if (maker && is_product(maker) && placer->annotator->uses[add->inputs[i]->id] == 1 &&
            add->inputs[i]->op != OP_broadcast &&
            (best < 0 || maker->id > flow_of(placer, add->inputs[best])->maker->id))
            best = i;
    }
    return best;
}

/* As what is done to a detector's boxes. */
static bool follows_selection(const Placer *placer, const Node *node) {
    return is_sized_by_data(node) ||
           (placer->annotator->selected[node->id] && !flow_of(placer, node)->feeds);
}

/* For an operator without weights. Says whether it is to be quantized, and else records why not. */
static bool decide(Placer *placer, const Node *node, const char *kind) {
    Lineage lineage = FROM_FLOAT;
    bool all_vary = true;
    for (int i = 0; i < node->input_count; i++) {
        Lineage own = flow_of(placer, node->inputs[i])->lineage;
        lineage = own > lineage ? own : lineage;
        all_vary &= varies(placer, node->inputs[i]);
    }
    const char *reason = skip_reason(placer->annotator, node->layer);
    if (!reason && !node->layer[0]) /* in the model's own forward(), where it goes by its kind */
        reason = skip_reason(placer->annotator, kind);
    reason = reason ? reason : branch_reason(placer->annotator, node);
    Choice choice = choice_of(placer->annotator->quantizer, node->id);
    if (!reason && choice.float_input)
        reason = choice.why;
    else if (!reason && flow_of(placer, node)->locates)
        reason = "its result becomes coordinates or indices";
    else if (!reason && follows_selection(placer, node))
        reason = "it follows a selection, and has no weights";
    else if (!reason && !all_vary)
        reason = "one of its operands is constant";
    else if (!reason && lineage == FROM_FLOAT)
        reason = "it reads no quantized layer's result";
    else if (!reason && !placer->rounds_results && lineage != FROM_CONV)
        reason = "it follows a linear layer, whose result stays in float";
    else if (!reason && !placer->rounds_results && !flow_of(placer, node)->feeds)
        reason = "no quantized layer follows it";
    add_record(placer->annotator, node, kind)->reason = reason;
    flow_of(placer, node)->lineage = reason ? FROM_FLOAT : lineage;
    return !reason;
}

static void place_arithmetic(Placer *placer, const Node *node) {
    int fused = node->op == OP_add && !placer->rounds_results &&
                        !placer->annotations[node->id].is_conditional
                    ? fusable_operand(placer, node)
                    : -1;
    if (fused >= 0) {
        extend_kernel(placer, node, node->inputs[fused]);
        /* A transformer's residual stream has outliers, which 8 bits do not hold. */
        Flow *residual = flow_of(placer, before_broadcast(node->inputs[!fused]));
        if (flow_of(placer, node)->lineage != FROM_CONV || !flow_of(placer, node)->feeds)
            return;
        if (!residual->qparams)
            residual->qparams =
                activation_qparams(placer, flow_of(placer, node)->maker, "residual");
        quantize_operand(placer, node, !fused);
    } else if (decide(placer, node, op_info[node->op].name)) {
        quantize_operand(placer, node, 0);
        quantize_operand(placer, node, 1);
        start_kernel(placer, node, flow_of(placer, node)->lineage);
    }
}

static QParams *standing_for(QParams *qparams) {
    while (qparams->joined)
        qparams = qparams->joined;
    return qparams;
}

/* Its result holds only values of its operands, so it can work on their codes. */
static void place_selection(Placer *placer, const Node *node, const char *kind) {
    if (!decide(placer, node, kind))
        return;
    QParams *qparams = standing_for(quantize_operand(placer, node, 0));
    for (int i = 1; i < node->input_count; i++) {
        QParams *other = standing_for(quantize_operand(placer, node, i));
        other->joined = other == qparams ? NULL : qparams;
    }
    flow_of(placer, node)->qparams = qparams;
    flow_of(placer, node)->is_rounded = true;
    if (placer->shares_averages)
        round_result(placer, node, node, qparams, true);
}

/* An average has a narrower range than its input, and so is better off with its own qparams. */
static void place_average(Placer *placer, const Node *node) {
    const Node *x = node->inputs[0];
    if (!decide(placer, node, "avg_pool"))
        return;
    if (placer->shares_averages) {
        round_result(placer, node, node, quantize_operand(placer, node, 0), false);
    } else if (node->op == OP_avg_pool || placer->annotator->uses[x->id] > 1 ||
               flow_of(placer, x)->is_rounded) {
        quantize_operand(placer, node, 0);
    } else {
        placer->annotations[node->id].record->reason =
            "nothing else reads its input, so rounding that would only add noise";
    }
}

static bool is_global_pool(const Node *node, Op op) {
    return node->op == op && rank_of(node) > 2 && node->at->axes == AXIS(rank_of(node)) - AXIS(2);
}

/* If all the operands that vary are functions of one tensor, the last of them. Thus the product in
 * x * sigmoid(x) counts as a part of an activation. */
static const Node *only_source(const Placer *placer, const Node *node) {
    const Node *found = NULL;
    for (int i = 0; i < node->input_count; i++) {
        if (!varies(placer, node->inputs[i]))
            continue;
        if (found && flow_of(placer, found)->base != flow_of(placer, node->inputs[i])->base)
            return NULL;
        found = node->inputs[i];
    }
    return found;
}

static void pass_through(Placer *placer, const Node *node) {
    const Node *source = only_source(placer, node);
    Flow *flow = flow_of(placer, node);
    if (!source)
        return;
    if (is_elementwise(node->op))
        flow->base = flow_of(placer, source)->base;
    if (placer->annotations[node->id].record) /* a norm that is not folded */
        flow->lineage = flow_of(placer, source)->lineage;
    else
        extend_kernel(placer, node, source);
    bool keeps_values = is_view(node->op) || node->op == OP_dropout || node->op == OP_detach;
    if (keeps_values && flow_of(placer, source)->is_rounded && !flow->qparams) {
        flow->qparams = flow_of(placer, source)->qparams;
        flow->is_rounded = true;
    }
}

static void place(Placer *placer, const Node *node) {
    bool places = !placer->annotator->quantizer->options.weights_only && dtype_of(node) == F32;
    if (is_integer_layer(placer, node)) {
        quantize_operand(placer, node, 0);
        start_kernel(placer, node, node->op == OP_matmul ? FROM_LINEAR : FROM_CONV);
    } else if (is_product(node) && placer->annotations[node->id].record) {
        start_kernel(placer, node, FROM_FLOAT);
    } else if (places && (node->op == OP_add || node->op == OP_mul) && varies(placer, node) &&
               !only_source(placer, node)) {
        place_arithmetic(placer, node);
    } else if (places && varies(placer, node) && node->op == OP_concat) {
        place_selection(placer, node, "cat");
    } else if (places && (node->op == OP_max_pool || is_global_pool(node, OP_max))) {
        place_selection(placer, node, "max_pool");
    } else if (places && varies(placer, node) &&
               (node->op == OP_avg_pool || is_global_pool(node, OP_mean))) {
        place_average(placer, node);
    } else if (is_elementwise(node->op) || is_view(node->op) || node->op == OP_dropout ||
               node->op == OP_batch_norm || node->op == OP_pad) {
        pass_through(placer, node);
    }
}

void annotate_activations(Annotator *annotator) {
    const Graph *graph = annotator->graph;
    const QuantOptions *options = &annotator->quantizer->options;
    Arena *scratch = arena_create(annotator->quantizer->arena);
    Placer placer = {annotator, annotator->quantizer->annotations,
                     NEW_ARRAY(scratch, Flow, graph->nodes.count),
                     options->preset == PRESET_XNNPACK,
                     options->preset == PRESET_XNNPACK || options->like_torchao};
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = placer.flows[id].base = graph->nodes.items[id];
        bool makes_indices = node->op == OP_cast && is_float(dtype_of(node->inputs[0])) &&
                             !is_float(dtype_of(node)) && dtype_of(node) != BOOL;
        bool locates = options->method != METHOD_PLAIN && !is_product(node) &&
                       (makes_indices || placer.flows[id].locates);
        for (int i = 0; i < node->input_count; i++) {
            if (!node->inputs[i])
                continue;
            Flow *flow = flow_of(&placer, node->inputs[i]);
            flow->feeds |= placer.flows[id].feeds || is_integer_layer(&placer, node);
            flow->locates |= locates && is_float(dtype_of(node->inputs[i]));
        }
    }
    FOR_EACH (node, graph->nodes)
        if (annotator->uses[(*node)->id] && !placer.annotations[(*node)->id].is_in_loop)
            place(&placer, *node);
    arena_free(scratch);
}
