#include "passes/fit.h"

#include "graph/channels.h"
#include "graph/rewrite.h"
#include "graph/signature.h"
#include "passes/passes.h"
#include "passes/resize.h"

#include <inttypes.h>

/* The op of a batch norm stands for the updates of its statistics, which a file may spell out. */
static Graph *copy_without_norm_updates(Arena *arena, const Graph *graph) {
    Graph *copy = graph_copy_whole(arena, graph);
    copy->updates = without_norm_updates(arena, copy).updates;
    return copy;
}

/* One dimension of one input. */
typedef struct {
    int input, axis;
    int64_t from, to;
} Mismatch;

/* The next fixed extent that the inputs do not have. A change to 1 comes last, since a size of 1 is
 * harder to follow and makes others so. */
static bool find_mismatch(const Graph *graph, const Tensor *inputs, Mismatch *found) {
    found->to = 0;
    for (int i = 0; i < graph->inputs.count; i++) {
        const Node *node = graph->inputs.items[i].node;
        if (inputs[i].dtype != dtype_of(node) || inputs[i].rank != rank_of(node))
            return false;
        for (int axis = 0; axis < rank_of(node); axis++) {
            Expr extent = extent_of(node, axis);
            int64_t given = inputs[i].shape[axis];
            if (!expr_is_fixed(extent) || extent.constant == given)
                continue;
            if (extent.constant < 1 || given < 1)
                return false;
            if (!found->to || (found->to == 1 && given > 1))
                *found = (Mismatch){i, axis, extent.constant, given};
        }
    }
    return found->to > 0;
}

/* In each input, the first axis that changes in the same way. */
static SizeChange plan_change(const Graph *graph, const Tensor *inputs, Mismatch mismatch,
                              Meaning meaning) {
    int *axes = NEW_ARRAY(graph->arena, int, graph->inputs.count);
    for (int i = 0; i < graph->inputs.count; i++) {
        axes[i] = -1;
        for (int axis = inputs[i].rank - 1; axis >= 0; axis--)
            if (expr_is(extent_of(graph->inputs.items[i].node, axis), mismatch.from) &&
                inputs[i].shape[axis] == mismatch.to)
                axes[i] = axis;
    }
    return (SizeChange){meaning, mismatch.from, mismatch.to, axes};
}

static _Noreturn void reject_size(Arena *arena, const Port *input, const Tensor *given, int axis,
                                  const char *cause) {
    const char *advice = channels_advice(arena, &input->node->type, given);
    if (advice)
        reject("input '%.300s' must be %s, but is %s; %s", input->name,
               type_describe(arena, &input->node->type), tensor_describe(arena, given), advice);
    reject("input '%.300s' must be %s, but is %s: %s. If the module takes other sizes, export it "
           "again with this one, or with {%d: torch.export.Dim.DYNAMIC} for this input in "
           "dynamic_shapes and an example of size 2 or more",
           input->name, type_describe(arena, &input->node->type), tensor_describe(arena, given),
           cause, axis);
}

static const char *describe_pin(Arena *arena, Pin pin, int axis) {
    if (!pin.why)
        return "only a batch or an RNN's length can change";
    return string_format(arena, "%s pins dimension %d, since it %s",
                         pin.layer[0] ? string_format(arena, "layer '%.300s'", pin.layer)
                                      : "the model's own forward()",
                         axis, pin.why);
}

static bool only_drops_rows(const Graph *graph, const Tensor *inputs) {
    for (int i = 0; i < graph->inputs.count; i++) {
        const Node *node = graph->inputs.items[i].node;
        for (int axis = 0; axis < rank_of(node) && axis < inputs[i].rank; axis++) {
            Expr extent = extent_of(node, axis);
            int64_t given = inputs[i].shape[axis];
            if (expr_is_fixed(extent) &&
                (axis ? given != extent.constant : given > extent.constant))
                return false;
        }
    }
    return true;
}

/* Gives `graph` itself if no fixed extent is at odds with the inputs, or something else is. */
static const Graph *resize(Arena *arena, const Graph *graph, int count, const Tensor *inputs,
                           Meaning meaning) {
    Mismatch mismatch;
    if (count != graph->inputs.count || !find_mismatch(graph, inputs, &mismatch))
        return graph;
    if (!only_drops_rows(graph, inputs))
        meaning = AS_THE_MODULE;
    const Graph *result = copy_without_norm_updates(arena, graph);
    do {
        const Port *input = &graph->inputs.items[mismatch.input];
        Resized resized = pass_resize(result, plan_change(result, inputs, mismatch, meaning));
        if (resized.graph && resized.is_length && meaning != AS_THE_MODULE)
            resized = (Resized){.pin = {"", "runs an RNN along it"}};
        if (!resized.graph || !(resized.is_batch || resized.is_length))
            reject_size(arena, input, &inputs[mismatch.input], mismatch.axis,
                        describe_pin(arena, resized.pin, mismatch.axis));
        if (meaning == AS_THE_MODULE)
            graph_note(resized.graph,
                       "the %s (dimension %d of input '%s') was exported as %" PRId64
                       " and runs as %" PRId64
                       "; any number that Python computed from it is unchanged",
                       resized.is_length ? "RNN's length" : "batch", mismatch.axis, input->name,
                       mismatch.from, mismatch.to);
        result = resized.graph;
    } while (find_mismatch(result, inputs, &mismatch));
    return result;
}

const Graph *require_sizes(Arena *arena, const Graph *graph, int count, const Tensor *inputs,
                           bool resizes) {
    /* First, so that nobody is sent to a flag that will not help. */
    const Graph *resized = resize(arena, graph, count, inputs, AS_THE_MODULE);
    Mismatch mismatch;
    if (resized != graph && !resizes && find_mismatch(graph, inputs, &mismatch))
        reject_size(arena, &graph->inputs.items[mismatch.input], &inputs[mismatch.input],
                    mismatch.axis,
                    "the export fixed that size, and any number that Python computed from it, such "
                    "as len(x). If there is none, --resize changes it (the option resize; for a "
                    "program, with input_shapes)");
    return resized;
}

int64_t *sizes_of_inputs(Arena *arena, const Graph *graph, int count, const Tensor *inputs) {
    int64_t *sizes = NEW_ARRAY(arena, int64_t, graph->symbols.count);
    signature_match(arena, graph, count, inputs, sizes);
    return sizes;
}

int64_t *example_sizes(Arena *arena, const Graph *graph) {
    int64_t *sizes = NEW_ARRAY(arena, int64_t, graph->symbols.count);
    for (int i = 0; i < graph->symbols.count; i++)
        sizes[i] = graph->symbols.items[i].is_count ? UNSETTLED : graph->symbols.items[i].hint;
    return sizes;
}

Fit fit_model(Arena *arena, const Model *model, int count, const Tensor *inputs, bool resizes) {
    const Graph *graph = model->graph;
    if (!model->manifest)
        graph = require_sizes(arena, graph, count, inputs, resizes);
    return (Fit){graph, sizes_of_inputs(arena, graph, count, inputs)};
}

void require_exported_sizes(Arena *arena, const Graph *graph, const Tensor *inputs, bool resizes) {
    int count = graph->inputs.count;
    int64_t exported = graph_exported_batch(graph);
    Tensor *full = arena_copy(arena, inputs, (size_t)count, sizeof *inputs);
    for (int i = 0; i < count; i++) {
        const Node *input = graph->inputs.items[i].node;
        if (rank_of(input) && expr_is(extent_of(input, 0), exported) && full[i].shape[0] < exported)
            full[i].shape[0] = exported;
    }
    require_sizes(arena, graph, count, full, resizes);
}

Fit fit_rows(Arena *arena, const Graph *graph, int count, const Tensor *inputs, bool are_first) {
    graph = resize(arena, graph, count, inputs, are_first ? FIRST_ROWS : ANY_ROWS);
    return (Fit){graph, sizes_of_inputs(arena, graph, count, inputs)};
}

bool graph_keeps_rows_apart(Arena *arena, const Graph *graph) {
    int *axes = NEW_ARRAY(arena, int, graph->inputs.count);
    int64_t rows = graph_exported_batch(graph);
    if (rows < 2)
        return rows == 1;
    for (int i = 0; i < graph->inputs.count; i++) {
        const Node *input = graph->inputs.items[i].node;
        axes[i] = rank_of(input) && expr_is(extent_of(input, 0), rows) ? 0 : -1;
    }
    Arena *scratch = arena_create(arena);
    Graph *copy = graph_copy_whole(scratch, graph);
    copy->updates.count = 0;
    Resized resized = pass_resize(copy, (SizeChange){FIRST_ROWS, rows, 1, axes});
    arena_free(scratch);
    return resized.graph && !resized.is_length;
}

int64_t graph_exported_batch(const Graph *graph) {
    FOR_EACH (input, graph->inputs)
        if (rank_of(input->node))
            return expr_is_fixed(extent_of(input->node, 0)) ? extent_of(input->node, 0).constant
                                                            : 0;
    return 0;
}
