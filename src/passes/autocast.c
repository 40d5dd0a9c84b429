/* Mixed precision, by the policies of the op table. docs/autocast.md has the rules for users.
 *
 * Nodes keep their types, and arithmetic stays in float32. A contraction reads each operand as a
 * 16-bit value widened again, which lowering keeps 16-bit in memory. The policies say which other
 * values may be 16-bit too. Rounding those would cost time and accuracy and save nothing, unless a
 * contraction needs the 16-bit copy anyway: then all users read that, and no other is stored. */
#include "passes/passes.h"

#include "graph/build.h"
#include "graph/quantize.h"
#include "graph/rewrite.h"
#include "passes/norm_paths.h"

/* In the order of promotion. Parameters and constants are of any width that their user has. */
typedef enum { ANY_WIDTH, NARROW, WIDE } Width;

typedef struct {
    Width width;
    bool quantized, cached; /* its elements come from integer codes; from a written buffer */
    bool narrows;           /* a contraction or a lookup that takes 16-bit operands */
    const char *obstacle;   /* why a contraction does not */
    bool wanted;            /* in 16 bits */
    bool compared;          /* as in x == max(x), which holds only if neither side is rounded */
    Node *narrow;           /* the 16-bit copy, in the new graph */
} Value;

typedef struct {
    DType dtype;
    const bool *frozen, *is_table;
    Value *values; /* by old id */
} Plan;

static Value *value_of(const Plan *plan, const Node *node) {
    ensure(node);
    return &plan->values[node->id];
}

/* Biases, masks and states are only added, so they stay in float32. */
static bool is_multiplied(const Node *node, int input) {
    if (!node->inputs[input])
        return false;
    switch (node->op) {
    case OP_gather: return input == 0;
    case OP_attention:
    case OP_attention_adjoint: return input < 3 || input == 5;
    case OP_correlate: return input != 1;
    case OP_rnn: return input == 0 || input == 3 || input == 4 || input == 7;
    case OP_rnn_adjoint: return input == 1 || input == 2;
    default: return input < 2;
    }
}

static bool rearranges(const Node *node) {
    return is_view(node->op) || node->op == OP_pad || node->op == OP_concat;
}

static bool is_embedding(const Plan *plan, const Node *node) {
    const Node *table = node->op == OP_gather ? node->inputs[0] : NULL;
    return table && table->op == OP_weight && table->at->weight->role == WEIGHT_PARAMETER &&
           rank_of(table) > 1 && plan->frozen[table->id];
}

static const char *find_obstacle(const Plan *plan, const Node *node) {
    for (int i = 0; i < node->input_count; i++)
        if (is_multiplied(node, i) && value_of(plan, node->inputs[i])->quantized &&
            is_half(plan->dtype))
            return "it is quantized";
    DType own =
        op_info[node->op].attributes == ATTRIBUTES_RNN ? rnn_operand_dtype(node) : dtype_of(node);
    if (own != F32)
        return is_float(own) && own != plan->dtype ? "the model gives it another dtype" : NULL;
    if (node->op == OP_matmul && !expr_is(extent_of(node->inputs[0], -1), 1) &&
        (plan->is_table[node->inputs[0]->id] || plan->is_table[node->inputs[1]->id]))
        return "a formula gives its matrix, as in a Fourier transform";
    if (node->keeps_dtype)
        return "the model turns autocast off there";
    /* Such as positions times frequencies. With no sum, 16 bits would gain nothing. */
    if (node->op == OP_matmul && expr_is(extent_of(node->inputs[0], -1), 1))
        return "it is an outer product";
    if (op_info[node->op].attributes == ATTRIBUTES_ATTENTION &&
        value_of(plan, node->inputs[1])->cached && is_half(plan->dtype))
        return "its keys lie in a float32 buffer, all of which every run would have to round";
    return NULL;
}

static Width width_of(const Plan *plan, const Node *node) {
    if (node->op == OP_weight)
        return plan->frozen[node->id] || node->at->weight->role == WEIGHT_PARAMETER ? ANY_WIDTH
                                                                                    : WIDE;
    Policy policy = dtype_of(node) == F32 ? op_info[node->op].policy : POLICY_WIDE;
    if (policy == POLICY_FOLLOW)
        return value_of(plan, node->inputs[0])->width;
    Width widest = node->op == OP_input || node->op == OP_carry ? WIDE : ANY_WIDTH;
    for (int i = 0; i < node->input_count; i++) {
        const Node *input = node->inputs[i];
        if (input && (policy != POLICY_PROMOTE || is_float(dtype_of(input))) &&
            value_of(plan, input)->width > widest)
            widest = value_of(plan, input)->width;
    }
    return policy == POLICY_PROMOTE || widest == ANY_WIDTH ? widest : WIDE;
}

/* An RNN's result holds its state, and what is frozen is computed once, before it is rounded. */
static void apply_policy(const Plan *plan, const Node *node) {
    Value *value = value_of(plan, node);
    bool frozen = plan->frozen[node->id];
    value->quantized =
        is_quantization(node->op) || (frozen && (dtype_of(node) == I8 || dtype_of(node) == U8));
    for (int i = 0; (frozen || rearranges(node)) && i < node->input_count; i++) {
        const Value *input = node->inputs[i] ? value_of(plan, node->inputs[i]) : value;
        value->quantized |= input->quantized;
        value->cached |= input->cached;
    }
    if ((op_info[node->op].policy == POLICY_NARROW || is_embedding(plan, node)) && !frozen) {
        value->obstacle = find_obstacle(plan, node);
        value->narrows = dtype_of(node) == F32 && !value->obstacle;
    }
    bool holds_state = op_info[node->op].attributes == ATTRIBUTES_RNN;
    value->width = value->narrows && !holds_state ? NARROW : width_of(plan, node);
}

/* Whether its 16-bit copy is made of its inputs', so that the kernel which computes the elements
 * also rounds them. A small part of a float32 value is better rounded alone. */
static bool moves_narrow(const Plan *plan, const Node *node) {
    return rearranges(node) && (node->op != OP_slice || value_of(plan, node)->width == NARROW);
}

static void pass_on_needs(const Plan *plan, const Node *node) {
    const Value *value = value_of(plan, node);
    bool compares = op_info[node->op].class == CLASS_COMPARISON &&
                    !node_is_constant(node->inputs[0], &(Scalar){0}) &&
                    !node_is_constant(node->inputs[1], &(Scalar){0});
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i])
            continue;
        Value *input = value_of(plan, node->inputs[i]);
        input->wanted |= (value->narrows && is_multiplied(node, i)) ||
                         (value->wanted && moves_narrow(plan, node));
        input->compared |=
            compares || (value->compared && (rearranges(node) || node->op == OP_gather));
    }
}

/* A trainer's weights change even if this graph only reads them. */
static bool *find_unchanging(Arena *arena, const Graph *graph) {
    bool *frozen = find_frozen(arena, graph);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        frozen[node->id] &= node->op != OP_weight || !node->at->weight->live;
        for (int i = 0; i < node->input_count; i++)
            frozen[node->id] &= !node->inputs[i] || frozen[node->inputs[i]->id];
    }
    return frozen;
}

static Plan plan_casts(Arena *arena, const Graph *graph, DType dtype) {
    ensure(is_half(dtype) || dtype == F32);
    Plan plan = {dtype, find_unchanging(arena, graph), find_tables(arena, graph),
                 NEW_ARRAY(arena, Value, graph->nodes.count)};
    FOR_EACH (update, graph->updates)
        value_of(&plan, update->target)->cached = value_of(&plan, update->value)->cached =
            !update->target->at->weight->live;
    FOR_EACH (node, graph->nodes)
        apply_policy(&plan, *node);
    const bool *live = graph_live_nodes(arena, graph);
    for (int id = graph->nodes.count - 1; id >= 0; id--)
        if (live[id])
            pass_on_needs(&plan, graph->nodes.items[id]);
    return plan;
}

/* A leaf is rounded just before its first use, and all else as soon as it is made. */
static Node *narrow_copy(Rewrite *rewrite, const Node *old) {
    const Plan *plan = rewrite->context;
    Value *value = value_of(plan, old);
    if (!value->narrow)
        value->narrow = op_cast(rewrite->mapped[old->id], plan->dtype);
    return value->narrow;
}

static Node *move_in_16_bits(Rewrite *rewrite, const Node *old, Node **inputs) {
    Node **narrow =
        arena_copy(rewrite->to->arena, inputs, (size_t)old->input_count, sizeof(Node *));
    for (int i = 0; i < old->input_count; i++)
        if (dtype_of(inputs[i]) == F32)
            narrow[i] = narrow_copy(rewrite, old->inputs[i]);
    if (old->op != OP_pad)
        return op_make_from(old->op, old->at, old->input_count, narrow);
    return op_pad(narrow[0], old->at->pad.before, old->at->pad.after, old->at->pad.value);
}

static Node *multiply_in_16_bits(Rewrite *rewrite, const Node *old, Node **inputs) {
    const Plan *plan = rewrite->context;
    for (int i = 0; i < old->input_count; i++)
        if (is_multiplied(old, i))
            inputs[i] = op_cast(narrow_copy(rewrite, old->inputs[i]), F32);
    Attributes at;
    if (op_info[old->op].attributes == ATTRIBUTES_RNN) {
        at = (Attributes){.rnn = old->at->rnn};
        at.rnn.operands = plan->dtype;
    } else if (op_info[old->op].attributes == ATTRIBUTES_ATTENTION) {
        at = (Attributes){.attention = old->at->attention};
        at.attention.operands = plan->dtype;
    } else {
        return op_make_from(old->op, old->at, old->input_count, inputs);
    }
    return op_make_from(old->op, &at, old->input_count, inputs);
}

static Node *cast_node(Rewrite *rewrite, const Node *old, Node **inputs) {
    const Plan *plan = rewrite->context;
    Value *value = value_of(plan, old);
    if (value->obstacle)
        graph_note(rewrite->to, "autocast leaves it alone, since %s", value->obstacle);
    if (plan->dtype == F32) {
        rewrite->to->keeps_dtypes = !value->narrows;
        return NULL;
    }
    if (!old->input_count || (!value->narrows && !value->wanted))
        return NULL;
    if (old->op == OP_gather && value->narrows)
        return op_cast(value->narrow = move_in_16_bits(rewrite, old, inputs), F32);
    Node *node = value->narrows ? multiply_in_16_bits(rewrite, old, inputs)
                                : op_make_from(old->op, old->at, old->input_count, inputs);
    if (!value->wanted)
        return node;
    value->narrow = moves_narrow(plan, old) ? move_in_16_bits(rewrite, old, inputs)
                                            : op_cast(node, plan->dtype);
    return value->width == NARROW && !value->compared ? op_cast(value->narrow, F32) : node;
}

Graph *pass_autocast(const Graph *graph, DType dtype) {
    Arena *scratch = arena_create(graph->arena);
    Plan plan = plan_casts(scratch, graph, dtype);
    Graph *result = graph_rewrite(graph, cast_node, &plan);
    arena_free(scratch);
    return result;
}

DType *autocast_dtypes(Arena *arena, const Graph *graph, DType dtype) {
    Plan plan = plan_casts(arena, graph, dtype);
    DType *dtypes = NEW_ARRAY(arena, DType, graph->nodes.count);
    FOR_EACH (node, graph->nodes) {
        const Value *value = value_of(&plan, *node);
        dtypes[(*node)->id] = value->narrows || value->width == NARROW ? dtype : dtype_of(*node);
    }
    return dtypes;
}
