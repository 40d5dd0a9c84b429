/* The converted model with switches: in float, where each rounding can be on alone; or in integers,
 * where each weight can have 4 bits or 8. */
#include "quant/conversion.h"

#include "graph/build.h"
#include "quant/codes.h"
#include "quant/groups.h"

/* Moving an element through memory takes about as long as so many multiplications. */
enum { WORK_AN_ELEMENT = 16 };

typedef struct {
    Converter converter;
    const Node **inputs[2];   /* of the old graph, by layer: for its input, and for its weights */
    const Conversion *narrow; /* where the switches choose widths */
} Switcher;

static Node *switch_of(Applier *applier, int layer, bool of_weights) {
    return applier->rewrite->mapped[((Switcher *)applier)->inputs[of_weights][layer]->id];
}

static Node *switched_round(Applier *applier, Point point, Node *x) {
    return op_where(switch_of(applier, point.owner, false), real_round(applier, point, x), x);
}

static Node *switched_weight(Applier *applier, const QParams *qparams, int id, const Node *layer,
                             Node *weight) {
    const Quantizer *quantizer = applier->quantizer;
    const Converted *converted = &((Converter *)applier)->conversion->converted[qparams->index];
    Graph *graph = weight->graph;
    Quantization quantization = codes_of(qparams);
    quantization.scale = tensor_node(graph, "scales", &converted->scales);
    quantization.zero_point = op_integer(graph, I32, 0);
    Node *codes = codes_unpacked(&converted->codes, op_weight(graph, converted->stored_codes));
    Node *rounded =
        from_groups(qparams, dequantized(codes, &quantization, F32), weight->type.shape);
    Node *exact = weight; /* which needs no copy in memory */
    if (quantizer->annotations[qparams->reader].norm != NO_NODE || qparams->input ||
        qparams->offset.data) {
        Tensor values = weight_to_round(graph->arena, quantizer, applier->rewrite->from, qparams);
        exact = tensor_node(graph, qparams->name, &values);
    }
    if (qparams->input) {
        Node *balance = along_inputs(layer, tensor_node(graph, "balance", &qparams->input->balance),
                                     quantizer->annotations[id].is_transposed);
        rounded = op_div(rounded, balance);
        exact = op_div(exact, balance);
    }
    return op_where(switch_of(applier, weight_qparams_of(quantizer, id)->reader, true),
                    op_cast(rounded, dtype_of(weight)), op_cast(exact, dtype_of(weight)));
}

static Node *switched_bias(Applier *applier, int id, const Node *old, Node **inputs) {
    const Quantizer *quantizer = applier->quantizer;
    Graph *graph = applier->rewrite->to;
    if (!quantizer->annotations[id].has_own_bias)
        return rebuild_folded(applier, id, old, inputs, NULL);
    Tensor exact = folded_bias(graph->arena, quantizer, applier->rewrite->from, id);
    Node *bias = tensor_node(graph, "bias", &exact);
    const QParams *qparams = weight_qparams_of(quantizer, id);
    if (qparams && qparams->rounded && qparams->rounded->shift.data)
        bias = op_where(switch_of(applier, qparams->reader, true),
                        op_add(bias, tensor_node(graph, "shift", &qparams->rounded->shift)), bias);
    return rebuild_folded(applier, id, old, inputs, op_cast(bias, dtype_of(old)));
}

static double elements_of(const Node *node) {
    return (double)expr_hint(shape_count(&node->type.shape));
}

static double layer_work(const Quantizer *quantizer, const Graph *graph, int id) {
    const Node *node = graph->tracked.items[id];
    if (!node || !quantizer->annotations[id].record)
        return 0;
    double depth = 0;
    if (node->op == OP_matmul)
        depth = (double)expr_hint(extent_of(node->inputs[0], -1));
    else if (node->op == OP_conv || node->op == OP_conv_transpose)
        depth = elements_of(node->inputs[1]) / fmax((double)expr_hint(extent_of(node, 1)), 1);
    else if (node->op == OP_attention)
        depth = 2 * (double)expr_hint(extent_of(node->inputs[1], -2));
    else if (node->op == OP_rnn)
        depth = (elements_of(node->inputs[3]) + elements_of(node->inputs[4])) /
                fmax((double)expr_hint(extent_of(node, -1)), 1);
    double read = node->op == OP_gather ? 0 : elements_of(node->inputs[0]);
    return elements_of(node) * (depth + WORK_AN_ELEMENT) + read * WORK_AN_ELEMENT;
}

static void note_owner(void *owns, const Point *point, const Node *reader) {
    (void)reader;
    ((bool *)owns)[point->owner] = true;
}

Switches conversion_switches(Arena *arena, const Conversion *conversion, const Graph *graph) {
    const Quantizer *quantizer = conversion->quantizer;
    int count = quantizer->own->nodes.count;
    bool *owns = NEW_ARRAY(arena, bool, count);
    double *weights = NEW_ARRAY(arena, double, count), all_weights = 1, all_work = 1;
    visit_points(quantizer, note_owner, owns);
    FOR_EACH (qparams, quantizer->qparams) {
        if (!is_for_weight(*qparams))
            continue;
        double elements = elements_of(own_node(quantizer, (*qparams)->source));
        weights[weight_qparams_of(quantizer, (*qparams)->reader)->reader] += elements;
        all_weights += elements;
    }
    for (int id = 0; id < count; id++)
        all_work += layer_work(quantizer, graph, id);
    Switches switches = {.work = all_work};
    for (int of_weights = 0; of_weights < 2; of_weights++) {
        for (int id = 0; id < count; id++) {
            const QParams *qparams = weight_qparams_of(quantizer, id);
            if (of_weights ? weights[id] > 0 : owns[id])
                PUSH(arena, switches.list,
                     (Switch){id, of_weights, name_to_skip(quantizer->annotations[id].record),
                              qparams ? qparams->bits : 0,
                              layer_work(quantizer, graph, id) / all_work,
                              weights[id] / all_weights, qparams ? qparams->short_steps : 0});
        }
    }
    return switches;
}

static Graph *with_switches(Switcher *switcher, Graph *graph, const Switches *switches) {
    int count = switcher->converter.applier.quantizer->own->nodes.count;
    for (int i = 0; i < 2; i++)
        switcher->inputs[i] = NEW_ARRAY(graph->arena, const Node *, count);
    FOR_EACH (each, switches->list)
        switcher->inputs[each->of_weights][each->layer] =
            graph_add_input(graph, "switch", (Type){.dtype = BOOL});
    return run_converter(&switcher->converter, graph);
}

Graph *conversion_with_switches(const Conversion *conversion, Graph *graph,
                                const Switches *switches) {
    Actions actions = {switched_round, switched_weight, switched_bias};
    Applier applier = {conversion->quantizer, .actions = &actions, .keeps_layers_apart = true};
    return with_switches(&(Switcher){.converter = {applier, .conversion = conversion}}, graph,
                         switches);
}

/* ---- Widths ---- */

Switches conversion_width_switches(Arena *arena, const Conversion *conversion, const Graph *graph) {
    Switches all = conversion_switches(arena, conversion, graph), narrow = {.work = all.work};
    FOR_EACH (each, all.list) {
        const QParams *qparams = weight_qparams_of(conversion->quantizer, each->layer);
        if (each->of_weights && qparams->group && qparams->bits < 8 && !qparams->input)
            PUSH(arena, narrow.list, *each);
    }
    return narrow;
}

static Node *switched_width(Applier *applier, int id, const Node *old, Node **inputs) {
    const Switcher *switcher = (Switcher *)applier;
    const Quantizer *quantizer = switcher->narrow->quantizer;
    const QParams *qparams = weight_qparams_of(quantizer, id);
    if (!qparams || !switcher->inputs[true][qparams->reader])
        return deploy_node(applier, id, old, inputs);
    Node *others[] = {inputs[0], inputs[1]};
    Converter narrow = {{.rewrite = applier->rewrite}, .conversion = switcher->narrow};
    Node *weight =
        applier->rewrite->mapped[applier->rewrite->from->tracked.items[qparams->source]->id];
    others[old->op == OP_matmul] =
        as_operand(old, real_weight(&narrow.applier, qparams, id, old, weight),
                   quantizer->annotations[id].is_transposed);
    Node *wide = deploy_node(applier, id, old, inputs);
    return op_where(switch_of(applier, qparams->reader, true),
                    deploy_node(applier, id, old, others), wide);
}

Graph *conversion_with_widths(const Conversion *narrow, const Conversion *wide, Graph *graph,
                              const Switches *switches) {
    Actions actions = {real_round, real_weight, switched_width};
    Applier applier = {wide->quantizer, .actions = &actions};
    Switcher switcher = {.converter = {applier, .conversion = wide}, .narrow = narrow};
    return with_deployed_caches(wide->quantizer, with_switches(&switcher, graph, switches));
}
