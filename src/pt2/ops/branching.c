/* torch.cond. */
#include "graph/counts.h"
#include "pt2/counts.h"
#include "pt2/importer.h"
#include "pt2/ops/families.h"
#include "pt2/ops/tensor_ops.h"

static Node *choose(Node *condition, Node *yes, Node *no) {
    return graph_make(condition->graph, OP_choose, 3, (Node *[]){condition, yes, no}, NULL);
}

/* `inside` where the branch is taken, and it alone computes that. */
static Node *choose_in(const Branch *branch, Node *inside, Node *outside) {
    return branch->expected ? choose(branch->condition, inside, outside)
                            : choose(branch->condition, outside, inside);
}

/* 1 unless the branch is taken, as are those around it. */
static Expr waiver_of(const Branch *branch) {
    Graph *graph = branch->condition->graph;
    Node *is_passed = op_integer(graph, I64, 0);
    for (; branch; branch = branch->outer)
        is_passed = choose_in(branch, is_passed, op_integer(graph, I64, 1));
    return op_count(is_passed, fixed(1));
}

/* What a branch assumes of counts holds only there. So where there are any, it shares no node or
 * guard with what comes after. */
static Value import_apart(Call *call, const Branch *branch, const Value *operands) {
    Importer *importer = call->importer;
    Graph *graph = call->graph;
    bool is_apart = graph->has_counts;
    Expr outer_waiver = graph->waiver;
    graph->waiver = is_apart ? waiver_of(branch) : outer_waiver;
    Map counts = importer->counts, nodes = graph->known_nodes, guards = graph->known_guards;
    importer->counts = map_start(call->scratch);
    importer->branch = branch;
    int claims = importer->claims.count;
    if (is_apart) {
        graph->known_nodes = map_start(graph->arena);
        graph->known_guards = map_start(graph->arena);
    }
    Value results = import_subgraph(importer, arg_graph_at(call, branch->expected ? 1 : 2),
                                    operands->count, operands->items);
    if (is_apart) {
        graph->known_nodes = nodes;
        graph->known_guards = guards;
    }
    graph->waiver = outer_waiver;
    importer->branch = branch->outer;
    importer->counts = counts;
    counts_forget_claims(importer, claims);
    return results;
}

/* Imports a branch, and takes back what it wrote to each operand's memory, into written[i]. Its
 * assertions count only when it is taken. */
static Value import_branch(Call *call, const Branch *branch, const Value *operands,
                           Node **written) {
    Value *before = NEW_ARRAY(call->scratch, Value, operands->count);
    for (int i = 0; i < operands->count; i++)
        if (operands->items[i].alias)
            before[i] = alias_whole(&operands->items[i]);
    Graph *graph = call->graph;
    int first = graph->assertions.count;
    Value results = import_apart(call, branch, operands);
    for (int i = first; i < graph->assertions.count; i++) {
        Node **violated = &graph->assertions.items[i].violated;
        *violated = choose_in(branch, *violated, op_integer(graph, BOOL, 0));
    }
    for (int i = 0; i < operands->count; i++)
        written[i] = before[i].alias ? alias_read(before[i].alias) : NULL;
    for (int i = 0; i < operands->count; i++)
        if (written[i] != before[i].node)
            call_write(call, &before[i], before[i].node);
    return results;
}

/* The count is x's own extent wherever this is computed, so it needs no guard. One that is always
 * waived keeps later passes from adding theirs. */
static Node *cut_to(Node *x, int axis, Expr count) {
    Graph *graph = x->graph;
    Expr waiver = graph->waiver;
    graph->waiver = fixed(1);
    x = op_slice(x, axis, fixed(0), count, 1);
    graph->waiver = waiver;
    return x;
}

/* Where the sides' sizes differ, the result's is a count. */
static Node *join_sides(Call *call, Node *condition, Node *a, Node *b) {
    Graph *graph = call->graph;
    int index = call->results.count;
    const char *name = index < call->result_count ? call->result_names[index] : NULL;
    Json *meta = name ? json_find(call->importer->scope->tensor_metas, name) : NULL;
    Geometry recorded = meta ? meta_geometry(meta) : (Geometry){0};
    for (int axis = 0; axis < rank_of(a) && axis < rank_of(b); axis++) {
        Expr yes = extent_of(a, axis), no = extent_of(b, axis);
        bool is_recorded = axis < recorded.rank && recorded.sizes[axis] != UNKNOWN_SIZE;
        if (expr_same(yes, no) ||
            (is_recorded && !expr_has_count(expr_sub(yes, no)) && graph_assume_eq(graph, yes, no)))
            continue;
        Expr count = op_count(choose(condition, size_as(graph, yes, I64), size_as(graph, no, I64)),
                              expr_max(yes, no));
        a = cut_to(a, axis, count);
        b = cut_to(b, axis, count);
    }
    return choose(condition, a, b);
}

static Node *cond(Call *call) {
    Node *condition = op_reshape(value_as(call, arg_at(call, 0), BOOL), (Shape){0});
    const Branch *outer = call->importer->branch;
    const Branch sides[] = {{outer, condition, true}, {outer, condition, false}};
    const Value *operands = arg_at(call, 3);
    Node **if_yes = NEW_ARRAY(call->scratch, Node *, operands->count);
    Node **if_no = NEW_ARRAY(call->scratch, Node *, operands->count);
    Value yes = import_branch(call, &sides[0], operands, if_yes);
    Value no = import_branch(call, &sides[1], operands, if_no);
    for (int i = 0; i < operands->count; i++) {
        if (!if_yes[i])
            continue;
        Value whole = alias_whole(&operands->items[i]);
        Node *after = if_yes[i] == if_no[i] ? if_yes[i] : choose(condition, if_yes[i], if_no[i]);
        if (after != whole.node)
            call_write(call, &whole, after);
    }
    if (yes.count != no.count)
        damaged("its branches differ in their number of results");
    for (int i = 0; i < yes.count; i++) {
        if (yes.items[i].kind != VALUE_TENSOR || no.items[i].kind != VALUE_TENSOR)
            unsupported("a branch returns something other than a tensor");
        give(call, join_sides(call, condition, yes.items[i].node, no.items[i].node));
    }
    return NULL;
}

const Operator branching_operators[] = {
    {"higher_order.cond", cond, 0, 0},
    {0},
};
