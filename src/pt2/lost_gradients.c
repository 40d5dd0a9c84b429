/* An export keeps no custom backward, and run_decompositions() removes detach and no_grad as well.
 * The metadata of the nodes still shows where they were. This restores what it can, and lists the
 * rest in the model, so that training stops where a gradient would be a guess. */
#include "pt2/importer.h"
#include "pt2/power_iteration.h"
#include "pt2/records.h"

#include <string.h>

/* The Python function that the node was traced from, as in "add_2;method_descriptor.add". */
static bool was_traced_from(Json *node, const char *suffix) {
    return string_ends_with(record_metadata(node, "torch_fn"), suffix);
}

bool record_was_detach(Json *node) {
    return record_calls(node, "alias") &&
           (was_traced_from(node, ".detach") || was_traced_from(node, ".detach_"));
}

bool record_was_instance_norm(Json *node) {
    return was_traced_from(node, ".instance_norm");
}

/* Whether decomposition has taken the call out of a no_grad region. */
static bool was_in_region(const Call *call, Json *node) {
    return !string_starts_with(call->name, "higher_order.") &&
           was_traced_from(node, ".wrap_with_set_grad_enabled");
}

/* A trace lists the calls of methods named forward, each with its line of source. */
static const char *last_frame(const char *trace, const char *before) {
    const char *last = NULL;
    for (const char *at = trace; (at = strstr(at, ", in forward\n")) && (!before || at < before);)
        last = at++;
    return last;
}

static bool line_has(const char *frame, const char *words) {
    const char *line = frame ? strchr(frame, '\n') + 1 : "", *found = strstr(line, words);
    return found && found < line + strcspn(line, "\n");
}

static bool is_in_custom_function(Json *node) {
    const char *trace = record_metadata(node, "stack_trace"), *last = last_frame(trace, NULL);
    return last && line_has(last_frame(trace, last), ".apply(");
}

static bool is_reentrant_checkpoint(Json *node) {
    const char *file = strstr(record_metadata(node, "stack_trace"), "checkpoint.py\", line ");
    const char *frame = file ? strstr(file, ", in forward\n") : NULL;
    return frame && frame < strchr(file, '\n');
}

/* For a region that only looks like no_grad: the forward pass of something that had a backward. */
static const char *cause_of_region(Importer *importer, Json *graph) {
    Json *nodes = json_field(graph, "nodes");
    for (int i = 0; i < json_count(nodes); i++) {
        Json *node = json_item(nodes, i);
        importer->after_checkpoint |= is_reentrant_checkpoint(node);
        if (importer->after_checkpoint)
            return "a reentrant checkpoint, and all after it, is exported without gradients: pass "
                   "use_reentrant=False, or turn checkpointing off, and export again";
        if (string_starts_with(record_metadata(node, "source_fn_stack"), "autograd.function,"))
            return "a strict export keeps no gradient of an autograd.Function: export with "
                   "strict=False";
    }
    return NULL;
}

/* A later view of a view is made of its base, and would pass a mark on the view by. */
static const Node *base_of(const Node *node) {
    while (is_view(node->op))
        node = node->inputs[0];
    return node;
}

void importer_cut_gradient(Importer *importer, const Node *node, const char *cause) {
    PUSH(importer->arena, importer->model->cuts, (Cut){base_of(node), cause});
}

/* Whether the node is the pure form of a call such as mul_, += or x[i] = y. */
static bool was_write(const Call *call, Json *node) {
    const char *function = strrchr(record_metadata(node, "torch_fn"), '.');
    if (!function || string_starts_with(call->name, "higher_order.") || strstr(call->name, "_.") ||
        record_was_detach(node) || !json_find(json_find(node, "metadata"), "from_node"))
        return false;
    return string_ends_with(function, "__")
               ? string_equal(function, ".__setitem__") ||
                     (function[3] == 'i' && call_is(call, "add sub mul div"))
               : string_ends_with(function, "_");
}

/* Decomposition gives a write through a detached view to its base, as if autograd had seen it.
 * After any write it makes each view again, and does not say which were detached. */
static bool may_have_lost_detach(const Call *call, Json *node) {
    const Value *self = call->argument_count ? &call->arguments[0].value : NULL;
    if (!self || !self->alias)
        return false;
    if (was_write(call, node))
        return alias_is_detached(self->alias);
    return record_calls(node, "alias") && !record_was_detach(node) &&
           !was_traced_from(node, ".__getitem__") &&
           map_find(&call->importer->rewritten, &self->node, sizeof(Node *));
}

/* A Function that returns its input does so for the sake of its backward. Autograd then calls
 * view_as itself. */
static bool is_identity_function(const Call *call, Json *node) {
    if (record_calls(node, "view_as"))
        return json_same(record_argument(node, "self"), record_argument(node, "other"));
    const char *last = last_frame(record_metadata(node, "stack_trace"), NULL);
    if (was_traced_from(node, ".view_as") && call->argument_count && call->results.count &&
        call->results.items->node == call->arguments->value.node)
        return line_has(last, ".apply(") || is_in_custom_function(node);
    return record_calls(node, "clone") && !call->importer->was_in_function &&
           is_in_custom_function(node) && line_has(last, "return ");
}

static const char *cause_of(Call *call, Json *node) {
    if (string_ends_with(call->name, ".wrap_with_set_grad_enabled"))
        return value_int(call, arg_at(call, 0))
                   ? NULL
                   : cause_of_region(call->importer, arg_at(call, 1)->json);
    if (was_in_region(call, node))
        return "run_decompositions() has erased a no_grad region, so the gradient here is not "
               "known: export the model without it";
    if (may_have_lost_detach(call, node))
        return "run_decompositions() has erased which tensors were detached, so the gradient here "
               "is not known: export the model without it";
    if (power_iteration_is_missing(call))
        return "its spectral norm was exported in eval mode, without the power iteration that "
               "training needs: export after model.train()";
    if (is_identity_function(call, node))
        return "an autograd.Function returns its input here, and the export has dropped its "
               "backward. To multiply a gradient by k, write k * x + ((1 - k) * x).detach()";
    if (record_calls(node, "round round_ floor floor_ ceil ceil_ trunc trunc_ sign sign_ sgn") &&
        is_in_custom_function(node))
        return "an autograd.Function rounds here, and the export has dropped its backward. To pass "
               "the gradient straight through f, write x + (f(x) - x).detach()";
    return NULL;
}

void mark_lost_gradients(Call *call, Json *node, int first_new) {
    Importer *importer = call->importer;
    const char *cause = cause_of(call, node);
    FOR_EACH (result, call->results) {
        if (result->kind != VALUE_TENSOR)
            continue;
        if (was_write(call, node))
            *map_slot(&importer->rewritten, &result->node, sizeof(Node *)) = call;
        if (!is_float(dtype_of(result->node))) {
            if (call_is(call, "detach detach_") || was_in_region(call, node))
                importer_cut_gradient(importer, result->node, NULL);
        } else if (cause) {
            /* An older node has other users, whose gradients are sound. */
            if (base_of(result->node)->id < first_new)
                result->node = graph_make(call->graph, OP_surrogate, 2,
                                          (Node *[]){result->node, result->node}, NULL);
            importer_cut_gradient(importer, result->node, cause);
        }
    }
    importer->was_in_function = is_in_custom_function(node);
}
