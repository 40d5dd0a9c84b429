/* Sizes from data. A count is written as item(), with assertions of its range and of the guards
 * that waited for it. Its readers take it from the shape of an empty tensor, since a branch can be
 * given that, and a reader of the file then knows it for a size. */
#include "pt2/export/spell.h"

#include "graph/counts.h"

typedef LIST(Guard) Guards;

/* Of the counts in `e` and `last`, which may be NULL, the one that is settled last. False if one is
 * never settled. */
static bool find_last_count(const Graph *graph, Expr e, const Node **last) {
    FOR_EACH_COUNT (id, e) {
        const Node *count = graph->symbols.items[id].node;
        if (!count)
            return false;
        *last = *last && (*last)->id > count->id ? *last : count;
    }
    return true;
}

static Guards *guards_after(Listing *listing, const Node *count) {
    Guards **guards = (Guards **)map_slot(&listing->count_guards, &count->id, sizeof count->id);
    if (!*guards)
        *guards = NEW(listing->arena, Guards);
    return *guards;
}

void counts_take_guards(Listing *listing) {
    const Graph *graph = listing->graph;
    FOR_EACH (guard, graph->guards) {
        const Node *last = NULL;
        if (expr_has_count(guard->value) && expr_low(guard->waiver) < 1 &&
            find_last_count(graph, guard->value, &last) &&
            find_last_count(graph, guard->waiver, &last))
            PUSH(listing->arena, *guards_after(listing, last), *guard);
    }
}

/* On a tensor, so that PyTorch's loader does not simplify its symbols by it. */
static Item *assert_guard(Listing *listing, const Guard *guard) {
    Expr applies = expr_max(expr_sub(fixed(1), guard->waiver), fixed(0));
    Item *value = CALL((Type){.dtype = I64}, "aten.scalar_tensor.default",
                       SIZE("s", expr_mul(guard->value, applies)), DTYPE("*dtype", I64), ON_CPU);
    Item *holds = CALL((Type){.dtype = BOOL}, guard->exact ? "aten.eq.Scalar" : "aten.ge.Scalar",
                       TENSOR("self", value), INT("other", 0));
    const char *reason = guard->reason ? guard->reason : "a size from the data does not fit";
    Given given[] = {TENSOR("self", holds), WORD("assert_msg", reason)};
    return listing_void_call(listing, "aten._assert_async.msg", COUNT_OF(given), given);
}

static Item *assert_order(Listing *listing, Expr lower, Expr higher, const char *message) {
    Given given[] = {TENSOR("self", listing_order(listing, lower, higher)),
                     WORD("assert_msg", message)};
    return listing_void_call(listing, "aten._assert_scalar.default", COUNT_OF(given), given);
}

Item *spell_count(Listing *listing, Node *node) {
    Expr count = node->at->extent, bound = expr_atom(count)->a;
    Item *number = listing_size_call(listing, count, "aten.item.default", 1,
                                     (Given[]){NODE("self", node->inputs[0])});
    /* Only the assertions read the number itself. */
    Map sizes = listing->sizes;
    listing->sizes = map_start(listing->arena);
    *map_slot(&listing->sizes, &count, sizeof count) = number;
    Items checks = {0};
    PUSH(listing->arena, checks,
         assert_order(listing, fixed(0), count, "a size from the data is negative"));
    PUSH(listing->arena, checks,
         assert_order(listing, count, bound, "a size from the data is past its bound"));
    FOR_EACH (guard, *guards_after(listing, node))
        PUSH(listing->arena, checks, assert_guard(listing, guard));
    Type type = {I64, 0, SHAPE(count, fixed(0))};
    Item *carrier = CALL(type, "aten.full.default", SIZES("size", 2, type.shape.dim),
                         INT("fill_value", 0), DTYPE("*dtype", I64), ON_CPU);
    FOR_EACH (check, checks)
        PUSH(listing->arena, carrier->reads, *check);
    listing->sizes = sizes;
    return carrier;
}

void counts_list_waivers(Listing *listing, Items *results) {
    const Graph *graph = listing->graph;
    for (int i = 0; i < graph->guards.count; i++) {
        FOR_EACH_COUNT (id, graph->guards.items[i].waiver)
            PUSH(listing->arena, *results, spelled(listing, graph->symbols.items[id].node));
    }
}
