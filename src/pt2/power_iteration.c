#include "pt2/power_iteration.h"

#include "pt2/generic.h"
#include "pt2/records.h"

#include <string.h>

/* No other module of torch.nn normalizes into a tensor. The older spectral norm is a hook on one.
 */
static bool normalizes_in_builtin_module(Json *node) {
    const char *class = strrchr(record_metadata(node, "nn_module_stack"), ',');
    return class && string_starts_with(class, ",torch.nn.") &&
           string_ends_with(record_metadata(node, "torch_fn"), ".normalize");
}

static bool refines(Json *node) {
    return record_calls(node, "div") && record_argument(node, "out") &&
           normalizes_in_builtin_module(node);
}

void power_iteration_import(Call *call, const Value *out) {
    bool is_on = out && refines(call->record);
    if (!is_on && !(call_is(call, "addcdiv_") && normalizes_in_builtin_module(call->record)))
        return;
    Node *old = is_on ? out->node : arg_self(call), **result = &call->results.items[0].node;
    Node *refined =
        is_on ? *result : op_div(arg_tensor(call, "tensor1"), arg_tensor(call, "tensor2"));
    Attributes at = {.dropout = {is_on, 1, .source_mode = is_on ? 0 : SOURCE_TRAINING}};
    Node *is_eval = op_cast(op_make(OP_dropout, at, op_real(call->graph, F32, 1)), BOOL);
    *result = op_where(is_eval, old, op_detach(op_cast(refined, dtype_of(old))));
}

Json *power_iteration_switched_off(Arena *arena, Json *node) {
    if (!refines(node))
        return NULL;
    Json *call = call_in_place_of(arena, node, "aten.addcdiv_.default", 1);
    record_pass(arena, call, "self", record_argument(node, "out"));
    record_pass(arena, call, "tensor1", record_argument(node, "self"));
    record_pass(arena, call, "tensor2", record_argument(node, "other"));
    record_pass_keyword(arena, call, "value", record_int(arena, 0));
    return call;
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
