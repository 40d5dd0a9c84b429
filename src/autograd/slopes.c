#include "autograd/slopes.h"

#include "graph/quantize.h"

/* What is known of one node. */
typedef struct {
    const char *source;  /* some wanted leaf that it is computed from */
    bool varies;         /* with the model's inputs */
    bool is_detached;    /* on purpose, though it holds no floats */
    bool has_slope;      /* to a root */
    bool selects;        /* it is a mask or an index of something that has */
    bool has_bypass;     /* it is computed from an activation that has */
    const Node *blocker; /* a layer without a slope, through which it bears on a root */
} Facts;

static bool is_rounding(const Node *node) {
    Op op = node->op;
    return op == OP_floor || op == OP_ceil || op == OP_trunc || op == OP_rint;
}

/* The input, unless the model or the op's definition keeps gradients from it. */
static const Node *open_input(const Facts *facts, const Node *node, int index) {
    bool is_closed = node->op == OP_detach || facts[node->id].is_detached ||
                     (node->op == OP_surrogate && index == 0) ||
                     (is_quantization(node->op) && index > 0);
    return is_closed ? NULL : node->inputs[index];
}

static void find_slopes(Facts *facts, const Graph *graph, const bool *roots) {
    for (int i = 0; i < graph->outputs.count; i++) {
        const Node *output = graph->outputs.items[i].node;
        facts[output->id].has_slope |= roots[i] && is_float(dtype_of(output));
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        bool passes = facts[id].has_slope && !is_rounding(node);
        for (int i = 0; (passes || facts[id].selects) && i < node->input_count; i++) {
            const Node *input = open_input(facts, node, i);
            if (input && is_float(dtype_of(input)))
                facts[input->id].has_slope |= passes;
            else if (input)
                facts[input->id].selects = true;
        }
    }
}

static void find_origins(Facts *facts, const Graph *graph) {
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        Facts *own = &facts[node->id];
        own->varies = node->op == OP_input;
        for (int i = 0; i < node->input_count; i++) {
            if (!node->inputs[i])
                continue;
            const Facts *input = &facts[node->inputs[i]->id];
            own->source = own->source ? own->source : input->source;
            own->varies |= input->varies;
            own->has_bypass |= input->has_bypass || (input->varies && input->has_slope);
        }
    }
}

/* A mask or an index beside a real path, as a router's is, blocks nothing that was meant to pass.
 */
static void find_blockers(Facts *facts, const Graph *graph) {
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        const Facts *own = &facts[id];
        for (int i = 0; i < node->input_count; i++) {
            const Node *input = open_input(facts, node, i);
            if (!input)
                continue;
            bool blocks = (own->has_slope && is_rounding(node)) ||
                          (own->selects && !own->has_bypass && is_float(dtype_of(input)));
            if (blocks || own->blocker)
                facts[input->id].blocker = blocks ? node : own->blocker;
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

bool *require_slopes(Arena *arena, const Model *model, const bool *roots,
                     const GradientRequest *request) {
    const Graph *graph = model->graph;
    Facts *facts = NEW_ARRAY(arena, Facts, graph->nodes.count);
    FOR_EACH (node, graph->nodes)
        if ((*node)->op == OP_weight && request->wanted(request->context, *node))
            facts[(*node)->id].source = (*node)->at->weight->name;
    FOR_EACH (input, graph->inputs)
        if (request->wanted(request->context, input->node))
            facts[input->node->id].source = input->name;
    FOR_EACH (cut, model->cuts) {
        ensure(cut->node->graph == graph);
        facts[cut->node->id].is_detached |= !cut->cause;
    }
    find_slopes(facts, graph, roots);
    find_origins(facts, graph);
    find_blockers(facts, graph);
    FOR_EACH (cut, model->cuts) {
        const Facts *own = &facts[cut->node->id];
        if (!cut->cause || !own->has_slope || !own->source)
            continue;
        Blame blame;
        blame_push(&blame, "layer", cut->node->layer);
        unsupported("%s. Or use --freeze on '%.200s' and whatever else comes before it", cut->cause,
                    own->source);
    }
    FOR_EACH (node, graph->nodes) {
        const Facts *own = &facts[(*node)->id];
        if ((*node)->op == OP_weight && own->source && own->blocker && !own->has_slope)
            refuse_blocker(own->blocker, own->source);
    }
    bool *reached = NEW_ARRAY(arena, bool, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++)
        reached[i] = facts[graph->inputs.items[i].node->id].has_slope;
    return reached;
}
