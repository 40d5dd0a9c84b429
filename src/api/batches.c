/* A caller's batches come one by one, so a short one is known by its coming after a full one. */
#include "api/api.h"
#include "passes/passes.h"

void admit_batch(Call *call, Admission *admission, const Graph *graph, const Tensor *inputs) {
    if (admission->has_begun && admission->resizes)
        return;
    Arena *scratch = api_scratch(call);
    int count = graph->inputs.count;
    int64_t exported = graph_exported_batch(graph);
    Tensor *full = arena_copy(scratch, inputs, (size_t)count, sizeof *inputs);
    for (int i = 0; admission->has_begun && i < count; i++) {
        const Node *input = graph->inputs.items[i].node;
        if (rank_of(input) && expr_is(extent_of(input, 0), exported) && full[i].shape[0] < exported)
            full[i].shape[0] = exported;
    }
    pass_resize(scratch, graph, count, full, admission->resizes);
    admission->has_begun = true;
}
