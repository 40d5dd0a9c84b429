/* Finds when each node must be computed: once, in every run, in a branch or in a loop. */
#include "lower/fuse/fuser.h"

#include "graph/counts.h"
#include "graph/loops.h"

static Region *region_create(Fuser *fuser, RegionKind kind, Region *parent) {
    Region *region = NEW(fuser->arena, Region);
    *region = (Region){.kind = kind, .parent = parent, .depth = parent ? parent->depth + 1 : 0};
    return region;
}

/* The results of one `cond` are several choose nodes, and share its two branches. */
static Region *branch_in(Fuser *fuser, Region *parent, const Node *condition, bool expected,
                         bool is_rare) {
    struct {
        const void *parent, *condition;
        int64_t expected;
    } key = {parent, condition, expected};
    ensure(condition);
    void **slot = map_slot(&fuser->known_branches, &key, sizeof key);
    if (!*slot) {
        Region *branch = *slot = region_create(fuser, REGION_BRANCH, parent);
        branch->condition = condition;
        branch->expected = expected;
        branch->is_rare = is_rare;
        entry_of(fuser, condition)->is_condition = true;
        PUSH(fuser->scratch, fuser->branches, branch);
    }
    return *slot;
}

static Region *branch_of(Fuser *fuser, const Node *choose, bool expected) {
    return branch_in(fuser, entry_of(fuser, choose)->region, choose->inputs[0], expected,
                     !expected && is_repair(choose));
}

/* The results of one `cond` may be needed in different regions below `top`. What they share must
 * still wait for its condition, without which it may fail or read out of range. */
static Region *shared_branches(Fuser *fuser, const Region *a, const Region *b, Region *top) {
    if (a == top)
        return top;
    Region *outer = shared_branches(fuser, a->parent, b, top);
    for (; a->kind == REGION_BRANCH && b != top; b = b->parent)
        if (b->kind == REGION_BRANCH && b->condition == a->condition && b->expected == a->expected)
            return branch_in(fuser, outer, a->condition, a->expected, a->is_rare);
    return outer;
}

static void need_in(Fuser *fuser, const Node *node, Region *region) {
    Entry *entry = entry_of(fuser, node);
    Region *known = entry->region ? entry->region : region, *other = known, *top = region;
    while (other != top) {
        ensure(other && top);
        if (other->depth > top->depth)
            other = other->parent;
        else
            top = top->parent;
    }
    entry->region = shared_branches(fuser, known, region, top);
}

/* Kernels run in the order of their nodes, so no region holds one from before its condition. */
static Region *outside_later_conditions(const Node *node, Region *region) {
    Region *result = region;
    for (; region; region = region->parent)
        if (region->condition && region->condition->id >= node->id)
            result = region->parent;
    return result;
}

static void open_while(Fuser *fuser, const Node *loop) {
    const Node *head = loop->inputs[0];
    Entry *entry = entry_of(fuser, loop);
    entry->region = outside_later_conditions(head, entry->region);
    Region *body = region_create(fuser, REGION_WHILE, entry->region);
    body->condition = head;
    body->expected = true;
    body->layer = loop->layer;
    entry_of(fuser, head)->inner[0] = body;
    PUSH(fuser->scratch, fuser->whiles, body);
    for (int i = 0; i < loop->input_count; i++)
        need_in(fuser, loop->inputs[i], body);
}

/* A carry's uses come to be its while's and those in the body: what only names it is none. */
static void assign_loop_node(Fuser *fuser, const Node *node) {
    Region *region = entry_of(fuser, node)->region;
    if (node->op == OP_while) {
        open_while(fuser, node);
        return;
    }
    if (node->op == OP_final) {
        region = entry_of(fuser, node)->region = outside_later_conditions(node, region);
    } else {
        if (!region || region != entry_of(fuser, head_of(node))->inner[0])
            refuse_escape(node);
        region = region->parent;
    }
    need_in(fuser, node->inputs[0], region);
    if (node->input_count > 1)
        entry_of(fuser, node->inputs[1])->uses--;
}

void assign_regions(Fuser *fuser) {
    const Graph *graph = fuser->graph;
    fuser->known_branches = map_start(fuser->scratch);
    fuser->run = region_create(fuser, REGION_RUN, NULL);
    fuser->prepare = region_create(fuser, REGION_PREPARE, NULL);
    FOR_EACH (output, graph->outputs)
        need_in(fuser, output->node, fuser->run);
    FOR_EACH (update, graph->updates) {
        need_in(fuser, update->target, fuser->run);
        need_in(fuser, update->value, fuser->run);
    }
    FOR_EACH (update, graph->input_updates) {
        need_in(fuser, update->target, fuser->run);
        need_in(fuser, update->value, fuser->run);
    }
    FOR_EACH (assertion, graph->assertions)
        need_in(fuser, assertion->violated, fuser->run);
    FOR_EACH (guard, graph->guards) {
        FOR_EACH_COUNT (id, guard->waiver)
            need_in(fuser, graph->symbols.items[id].node, fuser->run);
    }
    Region *loop = NULL;
    int64_t loop_start = graph->nodes.count;
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        Entry *entry = entry_of(fuser, node);
        if (!entry->uses)
            continue;
        if (traits_of(fuser->analysis, node)->frozen) {
            entry->region = fuser->prepare;
            continue;
        }
        if (is_loop_op(node->op)) {
            assign_loop_node(fuser, node);
            continue;
        }
        if (node->op == OP_await) /* every rank takes part, whichever branch it is in */
            entry->region = fuser->run;
        Region *outer = outside_later_conditions(node, entry->region);
        bool is_inside = loop && id >= loop_start; /* or, as a repeat, beside */
        entry->region = is_inside && node->op != OP_repeat ? loop : outer;
        if (node->op == OP_repeat)
            entry->inner[0] = is_inside ? loop : outer;
        if (node->op == OP_repeat && !is_inside && !expr_is(node->at->repeat.count, 1)) {
            loop = entry->inner[0] = region_create(fuser, REGION_LOOP, outer);
            loop->count = node->at->repeat.count;
            loop->parallel = node->at->repeat.parallel;
            loop_start = node->at->repeat.first;
        }
        for (const Node *count = NULL; (count = next_count_read(node, count));)
            need_in(fuser, count, outer);
        for (int i = 0; i < node->input_count; i++) {
            if (node->op == OP_choose && i > 0)
                entry->inner[i - 1] = branch_of(fuser, node, i == 1);
            if (node->inputs[i])
                need_in(fuser, node->inputs[i],
                        node->op == OP_choose && i ? entry->inner[i - 1] : outer);
        }
    }
}
