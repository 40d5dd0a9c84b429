/* An export keeps no custom backward, and run_decompositions() removes detach and no_grad as well.
 * The metadata of the nodes still shows where they were. This restores what it can, and lists the
 * rest in the model, so that training stops where a gradient would be a guess. */
#include "pt2/importer.h"
#include "pt2/power_iteration.h"
#include "pt2/records.h"

#include <string.h>

enum { STEP_DEPTH = 6 };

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

/* After `spike = Spike.apply`, the only sign is a forward in the trace that is no layer's, and was
 * not called by that name. A module that is made on the spot looks the same. */
static bool may_be_in_custom_function(Json *node) {
    const char *trace = record_metadata(node, "stack_trace"), *last = last_frame(trace, NULL);
    const char *modules = record_metadata(node, "nn_module_stack");
    int spare = 0;
    for (const char *at = trace; (at = strstr(at, ", in forward\n")); at++)
        spare += at == last || !line_has(at, "forward(");
    for (const char *at = modules; at && *at; at = strchr(at + 1, ';'))
        spare--;
    return spare > 0 && string_starts_with(modules, "L__self__,,");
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
    if (call->source.lost_gradient)
        return string_format(call->importer->arena, "%.400s", call->source.lost_gradient);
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
    bool rounds = record_calls(node, "round round_ floor floor_ ceil ceil_ trunc trunc_ sign sign_ "
                                     "sgn floor_divide floor_divide_") ||
                  (record_calls(node, "div div_") && record_argument(node, "rounding_mode"));
    if (rounds && is_in_custom_function(node))
        return "an autograd.Function rounds here, and the export has dropped its backward. To pass "
               "the gradient straight through f, write x + (f(x) - x).detach()";
    return NULL;
}

/* Whether it is simple arithmetic on roundings, comparisons and constants, and so has no slope. */
static bool is_step(const Node *node, int depth) {
    Scalar known;
    Op op = node->op;
    if (!is_float(dtype_of(node)) || node_is_constant(node, &known) || op == OP_floor ||
        op == OP_ceil || op == OP_trunc || op == OP_rint)
        return true;
    bool is_simple = is_view(op) || op == OP_cast || op == OP_where || op == OP_add ||
                     op == OP_sub || op == OP_mul || op == OP_div;
    for (int i = 0; is_simple && i < node->input_count; i++)
        is_simple = depth > 0 && is_step(node->inputs[i], depth - 1);
    return is_simple;
}

/* A Function may use masks on its way, but one that gives a step, as a spiking neuron does, relies
 * on its backward. Its result is known only once a call outside it follows. */
static void mark_step_function(Call *call, bool is_in_function) {
    Importer *importer = call->importer;
    if (importer->last_step && !is_in_function)
        importer_cut_gradient(importer, importer->last_step,
                              "an autograd.Function gives a step here, and the export has dropped "
                              "its backward. To give f the gradient of g, write "
                              "g(x) + (f(x) - g(x)).detach()");
    const Value *result = call->results.count == 1 ? call->results.items : NULL;
    if (!is_in_function)
        importer->last_step = NULL;
    else if (result && result->kind == VALUE_TENSOR)
        importer->last_step = is_float(dtype_of(result->node)) && is_step(result->node, STEP_DEPTH)
                                  ? result->node
                                  : NULL;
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
            /* An older node has other users, whose gradients are sound. Those of a complex
             * tensor read its parts, and not the node that joins them. */
            if (base_of(result->node)->id < first_new || meta_is_complex(call->first_meta))
                result->node = graph_make(call->graph, OP_surrogate, 2,
                                          (Node *[]){result->node, result->node}, NULL);
            importer_cut_gradient(importer, result->node, cause);
        }
    }
    importer->was_in_function = is_in_custom_function(node);
    mark_step_function(call, importer->was_in_function || may_be_in_custom_function(node));
}
