/* Single calls, and those that prepare the weights. */
#include "execute/routine.h"

#include "base/integer.h"

#include <inttypes.h>

/* Less work than this is not worth another thread's wait for it. */
enum { SHARED_CYCLES = 3000 };

BoundCall bound_call_create(const Routine *routine, const KernelCall *call, const int64_t *sizes) {
    bool empty = false;
    FOR_EACH (extent, call->extents)
        empty |= !expr_evaluate(*extent, sizes);
    return (BoundCall){
        .function = call->kernel < 0 ? NULL : routine->functions[call->kernel],
        .tasks = empty ? 0 : expr_evaluate(call->tasks, sizes),
        .grain = ceil_div(SHARED_CYCLES, max_int(expr_evaluate(call->task_cycles, sizes), 1)),
        .sizes = sizes ? sizes + call->first_symbol : NULL};
}

static void do_tasks(void *context, int64_t begin, int64_t end, int thread) {
    BoundCall *bound = context;
    (void)thread;
    bound->function(bound->arguments, bound->sizes, bound->iteration, begin, end, &bound->fault);
}

void bound_call_run(BoundCall *bound, Pool *pool) {
    pool_run(pool, bound->tasks, bound->grain, do_tasks, bound);
}

void fault_check(Fault *fault, const FaultSite *sites) {
    int64_t site = fault->site;
    if (!site)
        return;
    fault->site = 0;
    Blame blame;
    blame_push(&blame, "layer", sites[site - 1].layer);
    if (sites[site - 1].assertion)
        reject("an assertion failed: %s", sites[site - 1].assertion);
    if (fault->extent < 0)
        reject("integer division by zero");
    reject("index %" PRId64 " is out of range for a dimension of size %" PRId64, fault->index,
           fault->extent);
}

typedef struct {
    Arena *scratch;
    WeightReader *read;
    const void *context;
    char **addresses;
    bool *filled;
} Preparation;

static void place_frozen(Arena *arena, Preparation *work, const Buffers *buffers) {
    Block *blocks = NEW_ARRAY(work->scratch, Block, buffers->count);
    Pages *pages = pages_in(arena);
    pages_reserve(pages, plan_layout(buffers, NULL, 1, blocks), "holding the weights");
    for (int i = 0; i < buffers->count; i++)
        work->addresses[buffers->items[i]->id] = pages->start + blocks[i].offset;
}

static char *filled_address(Preparation *work, const Buffer *buffer) {
    char **address = &work->addresses[buffer->id];
    if (!work->filled[buffer->id])
        *address = work->read(work->context, work->scratch, buffer, *address);
    work->filled[buffer->id] = true;
    return *address;
}

/* A weight is read just before its first kernel, into memory that earlier ones have left. */
Prepared routine_prepare(Arena *arena, const Routine *routine, int threads, WeightReader *read,
                         const void *context, const Prepared *earlier) {
    Arena *scratch = arena_create(arena);
    Preparation work = {scratch, read, context, NEW_ARRAY(arena, char *, routine->buffer_count),
                        NEW_ARRAY(scratch, bool, routine->buffer_count)};
    void **arguments = NEW_ARRAY(scratch, void *, routine->most_arguments);
    Pool *pool = pool_in(scratch, threads);
    place_frozen(arena, &work, &routine->kept);
    place_frozen(arena, &work, &routine->state);
    place_frozen(scratch, &work, &routine->transient);
    FOR_EACH (loan, routine->loans) {
        ensure(earlier);
        work.addresses[loan->buffer->id] = earlier[loan->lender][loan->id];
        work.filled[loan->buffer->id] = true;
    }
    FOR_EACH (call, routine->prepare) {
        for (int i = 0; i < call->buffers.count; i++)
            arguments[i] = filled_address(&work, call->buffers.items[i]);
        BoundCall bound = bound_call_create(routine, call, NULL);
        bound.arguments = arguments;
        bound_call_run(&bound, pool);
        fault_check(&bound.fault, call->sites.items);
    }
    FOR_EACH (buffer, routine->kept)
        filled_address(&work, *buffer);
    FOR_EACH (buffer, routine->mapped)
        filled_address(&work, *buffer);
    FOR_EACH (buffer, routine->state) { /* An empty KV cache may be as large as the weights. */
        char *placed = work.addresses[(*buffer)->id];
        if (filled_address(&work, *buffer) == placed)
            pages_forget_zeros(placed, (size_t)buffer_bytes(*buffer, NULL));
    }
    arena_free(scratch);
    return work.addresses;
}
