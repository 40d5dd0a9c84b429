#include "support/graphs.h"

#include "graph/interpret.h"
#include "graph/print.h"
#include "graph/signature.h"
#include "support/graph_parse.h"
#include "support/graph_verify.h"

#include <math.h>

char *graph_text(Arena *arena, const Graph *graph) {
    Text text = text_start(arena);
    graph_print(&text, graph);
    return text.chars;
}

Graph *graph_of_text(Arena *arena, const char *text) {
    Graph *graph = graph_parse(arena, text);
    if (!graph->outputs.count)
        graph_add_output(graph, "y", graph->nodes.items[graph->nodes.count - 1]);
    graph_verify(arena, graph);
    return graph;
}

static void parse_text(void *argument) {
    const Text *text = argument;
    graph_parse(text->arena, text->chars);
}

void assert_text_fails(Arena *arena, const char *text, const char *words) {
    Text copy = text_start(arena);
    text_add(&copy, "%s", text);
    assert_fails(parse_text, &copy, ERROR_INVALID, words);
}

int count_op(Arena *arena, const Graph *graph, Op op) {
    const bool *live = graph_live_nodes(arena, graph);
    int count = 0;
    FOR_EACH (node, graph->nodes)
        count += live[(*node)->id] && (*node)->op == op;
    return count;
}

Tensor *random_inputs(Arena *arena, const Graph *graph, const int64_t *sizes, uint64_t seed) {
    Tensor *inputs = NEW_ARRAY(arena, Tensor, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++) {
        Tensor type = type_resolve(&graph->inputs.items[i].node->type, sizes);
        inputs[i] = tensor_create(arena, type.dtype, type.rank, type.shape);
        for (int64_t j = 0, count = tensor_count(&type); j < count; j++)
            tensor_set(&inputs[i], j,
                       is_float(type.dtype)
                           ? random_real(&seed)
                           : (double)random_int(&seed, 0, type.dtype == BOOL ? 1 : 3));
    }
    return inputs;
}

Tensor *interpreted(Arena *arena, const Graph *graph, const Tensor *inputs) {
    Tensor *outputs = NEW_ARRAY(arena, Tensor, graph->outputs.count + graph->updates.count);
    interpret(arena, graph, inputs, outputs);
    return outputs;
}

bool is_close(double actual, double expected, double tolerance) {
    if (!isfinite(expected))
        return isnan(expected) ? isnan(actual) : actual == expected;
    return fabs(actual - expected) <= tolerance * fmax(1, fabs(expected));
}

void assert_same_results(Arena *arena, const Graph *before, const Graph *after,
                         const int64_t *sizes, double tolerance) {
    graph_verify(arena, after);
    assert_int_equal(before->outputs.count, after->outputs.count);
    assert_int_equal(before->updates.count, after->updates.count);
    const Tensor *inputs = random_inputs(arena, before, sizes, 1);
    const Tensor *expected = interpreted(arena, before, inputs);
    const Tensor *actual = interpreted(arena, after, inputs);
    for (int i = 0; i < before->outputs.count + before->updates.count; i++) {
        assert_string_equal(tensor_describe(arena, &actual[i]),
                            tensor_describe(arena, &expected[i]));
        for (int64_t j = 0; j < tensor_count(&expected[i]); j++)
            if (!is_close(tensor_get(&actual[i], j), tensor_get(&expected[i], j), tolerance))
                fail_msg("output %d, element %d is %g, not %g\nbefore:\n%safter:\n%s", i, (int)j,
                         tensor_get(&actual[i], j), tensor_get(&expected[i], j),
                         graph_text(arena, before), graph_text(arena, after));
    }
}
