/* Walks the graph backwards, and sums what reaches each node. */
#include "autograd/gradients.h"

#include "autograd/rules.h"
#include "graph/ctc.h"
#include "graph/quantize.h"

/* A gradient that counts only if a choose took one side. Keeping it apart from the condition for as
 * long as possible leaves the other side's values uncomputed, as they were going forward. */
typedef struct Branch {
    const struct Branch *parent;
    int depth;
    Node *condition;
    bool expected;
} Branch;

typedef struct {
    Node *sum;
    const Branch *branch;
    int uses; /* of a leaf: those that have not had their step */
} Pending;

struct Tape {
    Arena *arena;
    const bool *needed;
    Pending *pending;     /* by node id */
    const Branch *branch; /* of the step in hand */
    Map branches;
};

static int depth_of(const Branch *branch) {
    return branch ? branch->depth : 0;
}

static const Branch *enter_branch(Tape *tape, const Branch *parent, Node *condition,
                                  bool expected) {
    const void *key[] = {parent, condition, expected ? tape : NULL};
    void **slot = map_slot(&tape->branches, key, sizeof key);
    if (!*slot)
        *slot =
            arena_copy(tape->arena, &(Branch){parent, depth_of(parent) + 1, condition, expected}, 1,
                       sizeof(Branch));
    return *slot;
}

static void leave_branch(Pending *pending) {
    const Branch *branch = pending->branch;
    Node *sides[] = {zeros_like(pending->sum), pending->sum};
    Node *inputs[] = {branch->condition, sides[branch->expected], sides[!branch->expected]};
    pending->sum = op_make_from(OP_choose, NULL, 3, inputs);
    pending->branch = branch->parent;
}

bool wants(const Backward *step, const Node *x) {
    return x && step->tape->needed[x->id];
}

void contribute(const Backward *step, const Node *x, Node *gradient) {
    Pending *pending = &step->tape->pending[x->id];
    Pending share = {op_reshape(op_cast(gradient, dtype_of(x)), x->type.shape), step->tape->branch,
                     pending->uses};
    if (pending->sum) {
        while (share.branch != pending->branch)
            leave_branch(depth_of(share.branch) > depth_of(pending->branch) ? &share : pending);
        share.sum = op_add(pending->sum, share.sum);
    }
    *pending = share;
}

static void choose_rule(const Backward *step) {
    const Branch *outer = step->tape->branch;
    for (int side = 1; side <= 2; side++) {
        step->tape->branch = enter_branch(step->tape, outer, step->in[0], side == 1);
        GIVE(step, step->in[side], step->gradient);
    }
}

/* The farthest number, on the side of `half`, that still rounds to the whole number `end`. */
static Node *last_rounding_to(Node *end, double half) {
    Node *tie = op_add(end, op_like(end, half));
    double precision = dtype_of(end) == F64 ? 0x1p-53 : 0x1p-24;
    Node *inward = op_sub(tie, scaled_by(op_unary(OP_abs, tie), 2 * half * precision));
    return op_where(op_binary(OP_eq, op_unary(OP_rint, tie), end), tie, inward);
}

/* Straight through to each element that is not clamped. The scale gets none. Comparing before
 * rounding is cheap enough to repeat, so that the forward pass stores nothing for it. */
static void fake_quantize_rule(const Backward *step) {
    Quantization quantization = quantization_of(step->node, step->in);
    RoundTrip trip = round_trip_of(step->in[0], &quantization);
    Node *above = op_binary(OP_le, last_rounding_to(trip.low, -0.5), trip.scaled);
    Node *below = op_binary(OP_le, trip.scaled, last_rounding_to(trip.high, 0.5));
    GIVE(step, step->in[0], only_where(above, only_where(below, step->gradient)));
}

static void apply_rule(const Backward *step) {
    switch (step->node->op) {
    case OP_surrogate: GIVE(step, step->in[1], step->gradient); break;
    case OP_choose: choose_rule(step); break;
    case OP_final: unsupported(NO_LOOP_GRADIENT);
    case OP_fake_quantize: fake_quantize_rule(step); break;
    case OP_matmul: matmul_rule(step); break;
    case OP_conv:
    case OP_conv_transpose: conv_rule(step); break;
    case OP_max_pool:
    case OP_avg_pool: pool_rule(step); break;
    case OP_attention: attention_rule(step); break;
    case OP_rnn: rnn_rule(step); break;
    case OP_ctc_loss:
        GIVE(step, step->in[0],
             op_mul(ctc_slopes(step->node, step->in), op_unsqueeze(step->gradient, 1)));
        break;
    case OP_pad:
    case OP_concat:
    case OP_gather:
    case OP_scatter: movement_rule(step); break;
    default:
        if (is_elementwise(step->node->op))
            elementwise_rule(step);
        else if (is_view(step->node->op))
            movement_rule(step);
        else
            rows_rule(step);
    }
}

bool *gradients_needed(Arena *arena, const Graph *graph, const GradientRequest *request) {
    bool *needed = NEW_ARRAY(arena, bool, graph->nodes.count);
    FOR_EACH (item, graph->nodes) {
        const Node *node = *item;
        if ((!is_float(dtype_of(node)) && node->op != OP_while) || node->op == OP_detach ||
            node->op == OP_random)
            continue;
        needed[node->id] = !node->input_count && request->wanted(request->context, node);
        int end = is_quantization(node->op) ? 1 : node->input_count;
        for (int i = node->op == OP_surrogate; i < end; i++)
            needed[node->id] |= node->inputs[i] && needed[node->inputs[i]->id];
    }
    return needed;
}

static void release_leaves(Tape *tape, const Node *user, const GradientRequest *request) {
    for (int i = 0; i < user->input_count; i++) {
        Node *leaf = user->inputs[i];
        Pending *pending = leaf && !leaf->input_count ? &tape->pending[leaf->id] : NULL;
        if (!pending || --pending->uses || !pending->sum)
            continue;
        while (pending->branch)
            leave_branch(pending);
        request->receive(request->context, leaf, pending->sum);
    }
}

void gradients_add(Node *loss, Node *seed, const GradientRequest *request) {
    Graph *graph = loss->graph;
    Arena *scratch = arena_create(graph->arena);
    Tape tape = {scratch, gradients_needed(scratch, graph, request),
                 NEW_ARRAY(scratch, Pending, loss->id + 1), .branches = map_start(scratch)};
    const int *uses = graph_count_uses(scratch, graph, loss);
    for (int id = 0; id <= loss->id; id++)
        tape.pending[id].uses = uses[id];
    tape.pending[loss->id].sum = tape.needed[loss->id] ? seed : NULL;
    for (int id = loss->id; id >= 0; id--) {
        Node *node = graph->nodes.items[id];
        if (!uses[id] || !node->input_count)
            continue;
        Blame blame;
        blame_push(&blame, "layer", node->layer);
        graph_stand_at(graph, node);
        tape.branch = tape.pending[id].branch;
        if (tape.pending[id].sum && !expr_is(shape_count(&node->type.shape), 0))
            apply_rule(&(Backward){&tape, node, tape.pending[id].sum, node->inputs, node->at});
        release_leaves(&tape, node, request);
        blame_pop(&blame);
    }
    graph_stand_at(graph, NULL);
    arena_free(scratch);
}
