/* Regions and assertions. */
#include "pt2/assertions.h"
#include "pt2/counts.h"
#include "pt2/importer.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

/* The subgraph is the argument at `position`, and those after it are its operands. */
static Node *inline_from(Call *call, int position) {
    Json *graph = arg_graph_at(call, position);
    int count = call->argument_count - position - 1;
    Value *operands = NEW_ARRAY(call->scratch, Value, count);
    for (int i = 0; i < count; i++)
        operands[i] = *arg_at(call, position + 1 + i);
    Value results = import_subgraph(call->importer, graph, count, operands);
    for (int i = 0; i < results.count; i++)
        give_value(call, results.items[i]);
    return NULL;
}

/* No gradient comes back through what a region without them has computed. */
static Node *with_gradient_mode(Call *call) {
    Importer *importer = call->importer;
    bool enabled = value_int(call, arg_at(call, 0)), outer = importer->without_gradients;
    for (int i = 2; enabled && i < call->argument_count; i++)
        if (arg_at(call, i)->alias)
            alias_leave_untracked(importer, arg_at(call, i)->alias);
    importer->without_gradients = !enabled;
    inline_from(call, 1);
    importer->without_gradients = outer;
    FOR_EACH (result, call->results)
        if (result->alias && !enabled && !outer)
            result->node = alias_leave_untracked(importer, result->alias);
    return NULL;
}

/* Whether the nodes from `first` on have a contraction but no half-precision value. */
static bool is_all_wide(const Graph *graph, int first) {
    bool contracts = false;
    for (int id = first; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (is_half(dtype_of(node)))
            return false;
        contracts |= dtype_of(node) == F32 && !node->keeps_dtype &&
                     (node->op == OP_matmul || node->op == OP_conv);
    }
    return contracts;
}

/* A 16-bit DType, or 0. */
static int64_t region_dtype(Call *call) {
    const Value *value = arg_at(call, 1);
    bool known = value->kind == VALUE_DTYPE && dtype_code_is_known(value->integer.constant);
    DType dtype = known ? dtype_of_code(value->integer.constant) : F32;
    return is_half(dtype) ? dtype : 0;
}

static bool names_own_device(Call *call) {
    Json *device = json_find(json_find(call->first_meta, "device"), "type");
    const Value *named = arg_at(call, 0);
    return device && named->kind == VALUE_STRING && string_equal(named->string, json_text(device));
}

/* The arguments are a device, a dtype, whether it is on, a cache flag, and the graph. The body
 * has no casts, but the dtypes that it records show where they belong. They show none if
 * the region is for another device, or was traced in strict mode by torch 2.6. */
static Node *with_autocast(Call *call) {
    for (int i = 0; i < 4; i++)
        arg_at(call, i);
    bool is_on = value_int(call, arg_at(call, 2)), kept = call->graph->keeps_dtypes;
    Autocasting *inner = &call->importer->autocast, outer = *inner;
    inner->is_on |= is_on;
    if (names_own_device(call))
        inner->dtype = is_on ? region_dtype(call) : 0;
    call->graph->keeps_dtypes = !is_on;
    int first = call->graph->nodes.count;
    inline_from(call, 4);
    if (inner->dtype && is_all_wide(call->graph, first))
        unsupported("the file records no 16-bit dtype in this autocast region; export it again "
                    "with strict=False, or call run_decompositions()");
    *inner = outer;
    call->graph->keeps_dtypes = kept;
    return NULL;
}

/* It repeats what the types already say, or only helps PyTorch's own tracing. */
static Node *no_effect(Call *call) {
    for (int i = 0; i < call->argument_count; i++)
        arg_at(call, i);
    return NULL;
}

/* One about the inputs' sizes is checked when they are bound. */
static Node *assertion(Call *call) {
    const Value *condition = arg_at(call, 0);
    const char *message = arg_string(call, "assert_msg", "it has no message");
    if (condition->node) {
        counts_learn_claim(call->importer, condition->node);
    } else {
        Expr truth = value_size(call, condition);
        if (counts_is_doubted(call->importer, truth) ||
            (!expr_has_count(truth) && graph_assume_eq(call->graph, truth, fixed(1))))
            return NULL;
    }
    call_forbid(call, negated(value_as(call, condition, BOOL)), message);
    return NULL;
}

static void require_order(Call *call, Node *lower, Node *higher) {
    Node *claim = op_binary(OP_le, lower, higher);
    counts_learn_claim(call->importer, claim);
    call_forbid(call, negated(claim), "a number is out of the range that the model gave it");
}

static Node *constrain_range(Call *call) {
    const Value *number = arg_at(call, 0);
    Node *value = number->kind == VALUE_NUMBER ? value_as(call, number, I64) : NULL;
    if (value && (call->variant || arg_is_given(call, "min")))
        require_order(call, arg_as_or(call, "min", I64, 0), value);
    if (value && arg_is_given(call, "max"))
        require_order(call, value, arg_as(call, "max", I64));
    return no_effect(call);
}

const Operator control_operators[] = {
    {"higher_order.wrap_with_set_grad_enabled", with_gradient_mode, 0, 0},
    {"higher_order.wrap_with_autocast", with_autocast, 0, 0},
    {"_assert_scalar _assert_async", assertion, 0, 0},
    {"sym_constrain_range", constrain_range, false, 0},
    {"sym_constrain_range_for_size", constrain_range, true, 0},
    {"_assert_tensor_metadata", no_effect, 0, 0},
    {0},
};
