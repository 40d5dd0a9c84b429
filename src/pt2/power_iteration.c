#include "pt2/power_iteration.h"

#include "pt2/importer.h"
#include "pt2/records.h"

#include <string.h>

static bool is_in_builtin_module(Json *node) {
    const char *class = strrchr(record_metadata(node, "nn_module_stack"), ',');
    return class && string_starts_with(class, ",torch.nn.");
}

/* No other module of torch.nn normalizes into a tensor. The older spectral norm is a hook on one.
 */
static bool normalizes_in_builtin_module(Json *node) {
    return is_in_builtin_module(node) &&
           string_ends_with(record_metadata(node, "torch_fn"), ".normalize");
}

static bool refines(Json *node) {
    return record_calls(node, "div") && record_argument(node, "out") &&
           normalizes_in_builtin_module(node);
}

static Node *refined_in_training(Node *old, Node *refined, bool is_on) {
    Attributes at = {.dropout = {is_on, 1, .source_mode = is_on ? 0 : SOURCE_TRAINING}};
    Node *is_eval = op_cast(op_make(OP_dropout, at, op_real(old->graph, F32, 1)), BOOL);
    return op_where(is_eval, old, op_detach(op_cast(refined, dtype_of(old))));
}

/* Decomposition leaves a plain quotient of vectors, so the buffer is found by its name. The newer
 * norm refines u and then v, and the older one v and then u. NULL for any other call. */
static Node *vector_of_decomposed(Call *call) {
    static const char *const names[][2] = {{"_u", "_v"}, {"weight_v", "weight_u"}};
    bool was_traced = record_metadata(call->record, "torch_fn")[0]; /* and not written by taper */
    if (!call_is(call, "div") || !was_traced || !is_in_builtin_module(call->record))
        return NULL;
    const Node *divisor = arg_at(call, 1)->node, *quotient = call->results.items[0].node;
    if (!divisor || rank_of(divisor) != 1 || rank_of(quotient) != 1)
        return NULL;
    Importer *importer = call->importer;
    const char *layer = call->graph->layer;
    for (int i = 0; i < COUNT_OF(names); i++) {
        const char *name = string_format(call->scratch, "%s%s%s", layer, layer[0] ? "." : "",
                                         names[i][importer->refinements % 2]);
        FOR_EACH (weight, importer->model->weights) {
            if ((*weight)->role != WEIGHT_BUFFER || !string_equal((*weight)->name, name))
                continue;
            importer->refinements++;
            return op_weight(call->graph, *weight);
        }
    }
    return NULL;
}

void power_iteration_import(Call *call, const Value *out) {
    Node *old = !out ? vector_of_decomposed(call) : refines(call->record) ? out->node : NULL;
    /* The addcdiv_ adds nothing. It is a refinement that is off, in a file that 0.1.0 trained. */
    if (old)
        call->results.items[0].node = refined_in_training(old, call->results.items[0].node, true);
    else if (call_is(call, "addcdiv_") && normalizes_in_builtin_module(call->record))
        call->results.items[0].node = refined_in_training(
            arg_self(call), op_div(arg_tensor(call, "tensor1"), arg_tensor(call, "tensor2")),
            false);
}

bool power_iteration_is_missing(const Call *call) {
    const Node *vector = call->argument_count ? call->arguments[0].value.node : NULL;
    if (!vector || vector->op != OP_weight || vector->at->weight->role != WEIGHT_BUFFER ||
        !string_ends_with(record_metadata(call->record, "torch_fn"), "dot"))
        return false;
    const char *name = vector->at->weight->name;
    return string_ends_with(name, "weight_u") ||
           (string_ends_with(name, "._u") && strstr(name, "parametrizations."));
}
