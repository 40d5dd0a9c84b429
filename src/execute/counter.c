#include "execute/counter.h"

#include "graph/signature.h"

#include <inttypes.h>

typedef LIST(const Guard *) Guards;

struct Counter {
    Arena *arena;
    const Routine *routine;
    Guards *guards; /* by symbol: those that mention it */
};

Counter *counter_create(Arena *arena, const Routine *routine) {
    if (!routine->signature->has_counts)
        return NULL;
    Counter *counter = NEW(arena, Counter);
    *counter = (Counter){arena, routine, NEW_ARRAY(arena, Guards, routine->symbol_count)};
    FOR_EACH (guard, routine->signature->guards) {
        FOR_EACH_COUNT (id, guard->value)
            PUSH(arena, counter->guards[id], guard);
        FOR_EACH_COUNT (id, guard->waiver)
            PUSH(arena, counter->guards[id], guard);
    }
    return counter;
}

static const char *layer_of_count(const Routine *routine, int symbol) {
    FOR_EACH (call, routine->run)
        if (call->settles == symbol + 1)
            return call->sites.items[0].layer;
    return "";
}

static int widest_count(const Graph *graph, Expr e, const int64_t *sizes) {
    int widest = expr_next_count(e, -1);
    FOR_EACH_COUNT (id, e)
        if (expr_evaluate(graph->symbols.items[id].bound, sizes) >
            expr_evaluate(graph->symbols.items[widest].bound, sizes))
            widest = id;
    return widest;
}

static void check_bounds(const Routine *routine, const Buffers *buffers, const int64_t *sizes) {
    FOR_EACH (item, *buffers) {
        const Buffer *buffer = *item;
        if (!expr_has_count(buffer->count) ||
            expr_at_most(buffer->count, sizes) <=
                MAX_BOUNDED_BYTES / dtype_info[buffer->dtype].bytes)
            continue;
        int symbol = widest_count(routine->signature, buffer->count, sizes);
        Blame blame;
        blame_push(&blame, "layer", layer_of_count(routine, symbol));
        reject("its size depends on data and may be as much as %" PRId64 ", for which a tensor "
               "would pass the limit of %d GiB; bound it with torch._check(size <= N)",
               expr_evaluate(routine->signature->symbols.items[symbol].bound, sizes),
               (int)(MAX_BOUNDED_BYTES >> 30));
    }
}

void counter_check_bounds(const Counter *counter, const int64_t *sizes) {
    check_bounds(counter->routine, &counter->routine->working, sizes);
    check_bounds(counter->routine, &counter->routine->ports, sizes);
}

void counter_forget(const Counter *counter, int64_t *sizes) {
    for (int id = 0; id < counter->routine->symbol_count; id++)
        if (counter->routine->signature->symbols.items[id].is_count)
            sizes[id] = UNSETTLED;
}

void counter_settle(const Counter *counter, const KernelCall *call, int64_t value, int64_t *sizes) {
    const Graph *graph = counter->routine->signature;
    Blame blame;
    blame_push(&blame, "layer", call->sites.items[0].layer);
    signature_settle(graph, call->settles - 1, value, sizes);
    blame_pop(&blame);
    FOR_EACH (guard, counter->guards[call->settles - 1])
        signature_check(counter->arena, graph, *guard, sizes);
}

bool call_waits_for_counts(const KernelCall *call) {
    FOR_EACH (extent, call->extents)
        if (expr_has_count(*extent))
            return true;
    return expr_has_count(call->tasks) || expr_has_count(call->task_cycles);
}
