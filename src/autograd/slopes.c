#include "autograd/slopes.h"

#include "autograd/rules.h"
#include "graph/quantize.h"

/* How gradients pass through one node. */
typedef struct {
    const char *source;  /* some wanted leaf that it is computed from */
    bool varies;         /* with the model's inputs */
    bool is_detached;    /* on purpose, though it holds no floats */
    bool has_slope;      /* to a root */
    bool selects;        /* it is a mask or an index of something that has */
    bool has_bypass;     /* it is computed from an activation that has */
    const Node *blocker; /* a layer without a slope, through which it bears on a root */
} GradientFlow;

static bool is_rounding(const Node *node) {
    Op op = node->op;
    return op == OP_floor || op == OP_ceil || op == OP_trunc || op == OP_rint;
}

/* The input, unless the model or the op's definition keeps gradients from it. */
static const Node *open_input(const GradientFlow *flows, const Node *node, int index) {
    bool is_closed = node->op == OP_detach || flows[node->id].is_detached ||
                     (node->op == OP_surrogate && index == 0) ||
                     (is_quantization(node->op) && index > 0);
    return is_closed ? NULL : node->inputs[index];
}

static void find_slopes(GradientFlow *flows, const Graph *graph, const bool *roots) {
    for (int i = 0; i < graph->outputs.count; i++) {
        const Node *output = graph->outputs.items[i].node;
        flows[output->id].has_slope |= roots[i] && is_float(dtype_of(output));
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        bool passes = flows[id].has_slope && !is_rounding(node);
        for (int i = 0; (passes || flows[id].selects) && i < node->input_count; i++) {
            const Node *input = open_input(flows, node, i);
            if (input && is_float(dtype_of(input)))
                flows[input->id].has_slope |= passes;
            else if (input)
                flows[input->id].selects = true;
        }
    }
}

static void find_origins(GradientFlow *flows, const Graph *graph) {
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        GradientFlow *own = &flows[node->id];
        own->varies = node->op == OP_input;
        for (int i = 0; i < node->input_count; i++) {
            if (!node->inputs[i])
                continue;
            const GradientFlow *input = &flows[node->inputs[i]->id];
            own->source = own->source ? own->source : input->source;
            own->varies |= input->varies;
            own->has_bypass |= input->has_bypass || (input->varies && input->has_slope);
        }
    }
}

/* A mask or an index beside a real path, as a router's is, blocks nothing that was meant to pass.
 */
static void find_blockers(GradientFlow *flows, const Graph *graph) {
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        const GradientFlow *own = &flows[id];
        for (int i = 0; i < node->input_count; i++) {
            const Node *input = open_input(flows, node, i);
            if (!input)
                continue;
            bool blocks = (own->has_slope && is_rounding(node)) ||
                          (own->selects && !own->has_bypass && is_float(dtype_of(input)));
            if (blocks || own->blocker)
                flows[input->id].blocker = blocks ? node : own->blocker;
        }
    }
}

static _Noreturn void refuse_blocker(const Node *blocker, const char *weight) {
    Blame blame;
    blame_push(&blame, "layer", blocker->layer);
    reject("%s has no slope, so '%.200s' would never learn; an export drops the backward of an "
           "autograd.Function. To pass the gradient straight through f, write "
           "x + (f(x) - x).detach(). To leave the layers before it as they are, use --freeze",
           is_rounding(blocker) || blocker->op == OP_cast || blocker->op == OP_quantize
               ? "its rounding"
           : dtype_of(blocker) == BOOL ? "its comparison"
                                       : "its choice of an index",
           weight);
}

static void refuse_loops(const GradientFlow *flows, const Graph *graph) {
    FOR_EACH (node, graph->nodes) {
        const GradientFlow *own = &flows[(*node)->id];
        if ((*node)->op != OP_final || !own->has_slope || !own->source)
            continue;
        Blame blame;
        blame_push(&blame, "layer", (*node)->layer);
        unsupported(NO_LOOP_GRADIENT ". Use --freeze on '%.200s' and whatever else comes before "
                                     "the loop's end",
                    own->source);
    }
}

bool *require_slopes(Arena *arena, const Model *model, const bool *roots,
                     const GradientRequest *request) {
    const Graph *graph = model->graph;
    GradientFlow *flows = NEW_ARRAY(arena, GradientFlow, graph->nodes.count);
    FOR_EACH (node, graph->nodes)
        if ((*node)->op == OP_weight && request->wanted(request->context, *node))
            flows[(*node)->id].source = (*node)->at->weight->name;
    FOR_EACH (input, graph->inputs)
        if (request->wanted(request->context, input->node))
            flows[input->node->id].source = input->name;
    FOR_EACH (cut, model->cuts) {
        ensure(cut->node->graph == graph);
        flows[cut->node->id].is_detached |= !cut->cause;
    }
    find_slopes(flows, graph, roots);
    find_origins(flows, graph);
    refuse_loops(flows, graph);
    find_blockers(flows, graph);
    FOR_EACH (cut, model->cuts) {
        const GradientFlow *own = &flows[cut->node->id];
        if (!cut->cause || !own->has_slope || !own->source)
            continue;
        Blame blame;
        blame_push(&blame, "layer", cut->node->layer);
        unsupported("%s. Or use --freeze on '%.200s' and whatever else comes before it", cut->cause,
                    own->source);
    }
    FOR_EACH (node, graph->nodes) {
        const GradientFlow *own = &flows[(*node)->id];
        if ((*node)->op == OP_weight && own->source && own->blocker && !own->has_slope)
            refuse_blocker(own->blocker, own->source);
    }
    bool *reached = NEW_ARRAY(arena, bool, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++)
        reached[i] = flows[graph->inputs.items[i].node->id].has_slope;
    return reached;
}
