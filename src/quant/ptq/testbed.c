#include "quant/ptq/testbed.h"

#include "base/integer.h"
#include "graph/build.h"
#include "graph/counts.h"
#include "graph/loops.h"
#include "graph/rewrite.h"
#include "graph/signature.h"
#include "passes/fit.h"
#include "passes/passes.h"
#include "quant/ptq/choices.h"

enum { MOST_OUTPUT_BYTES = 64 << 20 };

bool is_stream(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile) {
    return !compile->resets_state && graph_carries_state(arena, quantizer_graph(quantizer));
}

bool runs_start_afresh(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile) {
    return !is_stream(arena, quantizer, compile) &&
           (compile->resets_state || !quantizer_graph(quantizer)->updates.count);
}

/* A caller's own batches may each need a graph for other shapes, and autocast would take what
 * crosses a cut for float32. */
Cuts testbed_cuts(Arena *arena, const Testbed *testbed, const Samples *samples, const Graph *graph,
                  bool gives_early) {
    if (!samples->dataset || testbed->compile.autocast ||
        !runs_start_afresh(arena, testbed->quantizer, &testbed->compile))
        return cuts_none(arena, graph);
    return cuts_for_weights(arena, graph,
                            (Workload){samples_shapes(arena, samples),
                                       ceil_div(samples->count, samples->rows), gives_early});
}

Graph *graph_for_inputs(Arena *arena, const Quantizer *quantizer, int count, const Tensor *inputs) {
    Fit fit = fit_rows(arena, quantizer_graph(quantizer), count, inputs, false);
    return graph_copy(arena, fit.graph, NULL, NULL);
}

/* A language model that gives only its last token's scores has computed those of the others too,
 * and some of them tell far more. NULL for any other output. */
static Node *scores_of_earlier_tokens(Node *output) {
    enum { TOKENS_APART = 2 };
    Node *last = output;
    while (last->op == OP_reshape)
        last = last->inputs[0];
    if (last->op != OP_slice || !is_float(dtype_of(last)) ||
        expr_hint(last->at->slice.count) != 1 || rank_of(last) != 3 || last->at->slice.axis != 1 ||
        expr_low(extent_of(last, 2)) < LEAST_VOCABULARY)
        return NULL;
    Expr end = last->at->slice.start, apart = fixed(TOKENS_APART);
    return op_slice(last->inputs[0], 1, expr_mod(end, apart), expr_plus(expr_div(end, apart), 1),
                    TOKENS_APART);
}

/* Whether the floats behind an output of integers or of unlike rows end at this node. A selection
 * often takes a class at a time, and a rare class's scores are judged beside the others. */
static bool is_source(const Node *node, const bool *unlike) {
    return is_float(dtype_of(node)) && !unlike[node->id] &&
           !(node->graph->has_counts && is_view(node->op));
}

/* Adds an output for each source, and says which of the model's it stands for. */
static void add_sources(Arena *arena, Graph *graph, const bool *unlike, int *origins) {
    const bool *in_loops = nodes_in_loops(arena, graph);
    int *reached = NEW_ARRAY(arena, int, graph->nodes.count); /* from which output, plus one */
    for (int i = graph->outputs.count - 1; i >= 0; i--) {
        const Node *node = graph->outputs.items[i].node;
        reached[node->id] = is_float(dtype_of(node)) && origins[i] != UNLIKE_ROWS ? 0 : i + 1;
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        Node *node = graph->nodes.items[id];
        bool ends = !in_loops[id] && is_source(node, unlike);
        if (reached[id] && ends && node->input_count) {
            origins[graph->outputs.count] = reached[id] - 1;
            graph_add_output(graph, "source", node);
        }
        if (!reached[id] || ends)
            continue;
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i])
                reached[node->inputs[i]->id] = reached[id];
        for (const Node *count = NULL; (count = next_count_read(node, count));)
            reached[count->id] = reached[id];
    }
}

Graph *graph_to_compare(Arena *arena, const Quantizer *quantizer, int count, const Tensor *inputs,
                        int **origins) {
    Graph *graph = graph_for_inputs(arena, quantizer, count, inputs);
    int outputs = graph->outputs.count;
    const bool *unlike = find_unlike(arena, graph);
    *origins = NEW_ARRAY(arena, int, outputs + graph->nodes.count + 1);
    for (int i = 0; i < outputs; i++) {
        const Node *node = graph->outputs.items[i].node;
        (*origins)[i] = unlike[node->id] && is_sized_by_data(node) ? UNLIKE_ROWS : i;
    }
    add_sources(arena, graph, unlike, *origins);
    bool *compared = NEW_ARRAY(arena, bool, graph->outputs.count);
    for (int i = 0; i < graph->outputs.count; i++)
        compared[i] = is_compared(graph, *origins, i);
    if (hides_a_layer(arena, graph, unlike, compared)) {
        graph = with_float_choices(graph);
        for (int i = 0; i < outputs; i++)
            (*origins)[i] = i;
    }
    Node *earlier = outputs && **origins != UNLIKE_ROWS
                        ? scores_of_earlier_tokens(graph->outputs.items->node)
                        : NULL;
    if (earlier)
        graph_add_output(graph, "source", earlier);
    return graph;
}

bool is_compared(const Graph *graph, const int *origins, int output) {
    return origins[output] != UNLIKE_ROWS && is_float(dtype_of(graph->outputs.items[output].node));
}

int output_of_predictions(const Graph *graph, const int *origins) {
    int last = graph->outputs.count - 1;
    while (last && origins[last])
        last--;
    return last;
}

static Node *restore_state(Rewrite *rewrite, const Node *old, Node **inputs) {
    (void)inputs;
    const Weight *own =
        old->op == OP_weight ? map_get(rewrite->context, old->at->weight->name) : NULL;
    return own ? op_weight(rewrite->to, own) : NULL;
}

/* What the last batch of training left in a stream's buffers is no state to start from. */
Graph *with_trained_weights(Arena *arena, const Map *trained, const Graph *graph) {
    Graph *copy = graph_copy(arena, graph, NULL, NULL);
    if (!trained)
        return copy;
    Map state = map_start(arena);
    FOR_EACH (update, graph->updates)
        map_put(&state, update->target->at->weight->name, (void *)update->target->at->weight);
    Graph rest = without_inference_writes(arena, graph);
    FOR_EACH (update, rest.updates)
        map_put(&state, update->target->at->weight->name, NULL);
    return graph_rewrite(pass_replace_weights(copy, trained), restore_state, &state);
}

typedef struct {
    Arena *arena;
    const Quantizer *quantizer;
    const Samples *samples;
    int64_t bytes;
} Sizing;

static void size_results(void *argument) {
    Sizing *sizing = argument;
    Fit fit =
        fit_rows(sizing->arena, quantizer_graph(sizing->quantizer), sizing->samples->input_count,
                 samples_shapes(sizing->arena, sizing->samples), false);
    Graph *copy = graph_copy(sizing->arena, fit.graph, fit.sizes, NULL);
    quantizer_expose_results(sizing->quantizer, copy);
    FOR_EACH (output, copy->outputs) {
        Tensor tensor = type_resolve(&output->node->type, NULL);
        sizing->bytes = checked_add(sizing->bytes, tensor_bytes(&tensor));
    }
}

int64_t rows_that_fit(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile,
                      const Samples *samples, int64_t *batches) {
    Arena *scratch = arena_create(arena);
    Sizing full = {scratch, quantizer, samples, 1};
    size_results(&full);
    const Tensor *first = samples_shapes(scratch, samples);
    int64_t rows = first->rank ? max_int(first->shape[0], 1) : 1;
    int64_t fewer = max_int(rows / ceil_div(full.bytes, MOST_OUTPUT_BYTES), 1);
    Samples cut = samples_fewer(scratch, samples, fewer, 1);
    Error error;
    if (fewer < rows && !is_stream(scratch, quantizer, compile) &&
        accepts(size_results, &(Sizing){scratch, quantizer, &cut, 0}, &error))
        rows = fewer;
    *batches = max_int(MOST_OUTPUT_BYTES / full.bytes, 1);
    arena_free(scratch);
    return rows;
}
