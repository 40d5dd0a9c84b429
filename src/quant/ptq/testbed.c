#include "quant/ptq/testbed.h"

#include "base/integer.h"
#include "graph/build.h"
#include "graph/rewrite.h"
#include "graph/signature.h"
#include "passes/fit.h"
#include "passes/passes.h"

enum { MOST_OUTPUT_BYTES = 64 << 20 };

bool is_stream(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile) {
    return !compile->resets_state && graph_carries_state(arena, quantizer_graph(quantizer));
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

Graph *graph_to_compare(Arena *arena, const Quantizer *quantizer, int count, const Tensor *inputs,
                        int **origins) {
    Graph *graph = graph_for_inputs(arena, quantizer, count, inputs);
    int outputs = graph->outputs.count;
    *origins = NEW_ARRAY(arena, int, outputs + graph->nodes.count + 1);
    int *reached = NEW_ARRAY(arena, int, graph->nodes.count); /* from which output, plus one */
    for (int i = outputs - 1; i >= 0; i--) {
        const Node *node = graph->outputs.items[i].node;
        (*origins)[i] = i;
        reached[node->id] = is_float(dtype_of(node)) ? 0 : i + 1;
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        Node *node = graph->nodes.items[id];
        if (reached[id] && is_float(dtype_of(node)) && node->input_count) {
            (*origins)[graph->outputs.count] = reached[id] - 1;
            graph_add_output(graph, "source", node);
        }
        for (int i = 0; reached[id] && !is_float(dtype_of(node)) && i < node->input_count; i++)
            if (node->inputs[i])
                reached[node->inputs[i]->id] = reached[id];
    }
    Node *earlier = outputs ? scores_of_earlier_tokens(graph->outputs.items->node) : NULL;
    if (earlier)
        graph_add_output(graph, "source", earlier);
    return graph;
}

int output_of_predictions(const Graph *graph, const int *origins) {
    int last = graph->outputs.count - 1;
    while (origins[last])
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
