/* Binds a routine to sizes, and runs its calls. */
#include "execute/routine.h"

#include "base/clock.h"
#include "execute/counter.h"
#include "graph/signature.h"

#include <string.h>

/* Keeps two threads' arguments off one cache line. */
enum { ARGUMENT_GAP = 16 };

typedef struct {
    char *start;
    int64_t thread_stride; /* between the copies of a local buffer */
} Address;

struct Executor {
    const Routine *routine;
    Prepared prepared;
    int threads;
    Pool *pool;
    Address *addresses; /* by buffer id */
    Block *blocks;
    BoundCall *bound_calls;
    void **arguments;
    const char *bound; /* where the memory was when `sizes` were bound; NULL if none are */
    int64_t *sizes;
    Counter *counter; /* or NULL */
    double *seconds;  /* of the run in hand, by call; or NULL */
    HostCall *host;
    const void *host_context;
};

static void place(Executor *executor, const Buffers *buffers, Pages *pages, const char *purpose) {
    int threads = executor->threads;
    pages_reserve(pages, plan_layout(buffers, executor->sizes, threads, executor->blocks), purpose);
    for (int i = 0; i < buffers->count; i++) {
        const Buffer *buffer = buffers->items[i];
        executor->addresses[buffer->id] =
            (Address){pages->start + executor->blocks[i].offset,
                      buffer->kind == BUFFER_LOCAL ? executor->blocks[i].bytes / threads : 0};
    }
}

Executor *executor_create(Arena *arena, const Routine *routine, Prepared prepared, int threads,
                          Executor *const *earlier) {
    Executor *executor = NEW(arena, Executor);
    size_t arguments = (size_t)threads * (size_t)(routine->most_arguments + ARGUMENT_GAP);
    *executor = (Executor){.routine = routine,
                           .prepared = prepared,
                           .threads = threads,
                           .pool = earlier ? earlier[0]->pool : pool_in(arena, threads),
                           .addresses = NEW_ARRAY(arena, Address, routine->buffer_count),
                           .blocks = NEW_ARRAY(arena, Block, routine->buffer_count),
                           .bound_calls = NEW_ARRAY(arena, BoundCall, routine->run.count),
                           .arguments = NEW_ARRAY(arena, void *, arguments),
                           .sizes = NEW_ARRAY(arena, int64_t, routine->symbol_count),
                           .counter = counter_create(arena, routine)};
    FOR_EACH (buffer, routine->kept)
        executor->addresses[(*buffer)->id].start = prepared[(*buffer)->id];
    FOR_EACH (buffer, routine->mapped)
        executor->addresses[(*buffer)->id].start = prepared[(*buffer)->id];
    FOR_EACH (buffer, routine->live)
        executor->addresses[(*buffer)->id].start = (*buffer)->weight->live;
    FOR_EACH (loan, routine->loans) {
        ensure(earlier);
        executor->addresses[loan->buffer->id] = earlier[loan->lender]->addresses[loan->id];
    }
    place(executor, &routine->state, pages_in(arena), "the model's state");
    executor_reset(executor);
    return executor;
}

void executor_set_host(Executor *executor, HostCall *host, const void *context) {
    executor->host = host;
    executor->host_context = context;
}

void executor_reset(Executor *executor) {
    FOR_EACH (buffer, executor->routine->state)
        memcpy(executor->addresses[(*buffer)->id].start, executor->prepared[(*buffer)->id],
               (size_t)buffer_bytes(*buffer, NULL));
}

void executor_bind(Executor *executor, Pages *memory, const int64_t *sizes) {
    const Routine *routine = executor->routine;
    size_t bytes = (size_t)routine->symbol_count * sizeof *sizes;
    if (executor->counter)
        counter_forget(executor->counter, executor->sizes);
    if (executor->bound && executor->bound == memory->start &&
        memcmp(executor->sizes, sizes, bytes) == 0)
        return;
    executor->bound = NULL;
    memcpy(executor->sizes, sizes, bytes);
    if (executor->counter)
        counter_check_bounds(executor->counter, sizes);
    place(executor, &routine->working, memory,
          executor->counter ? "running the model with every size at its bound"
                            : "running the model");
    for (int i = 0; i < routine->run.count; i++)
        if (!call_waits_for_counts(&routine->run.items[i]))
            executor->bound_calls[i] =
                bound_call_create(routine, &routine->run.items[i], executor->sizes);
    executor->bound = memory->start;
}

const int64_t *executor_sizes(const Executor *executor) {
    return executor->sizes;
}

static void bind_to_counts(Executor *executor, int first, int end) {
    const Routine *routine = executor->routine;
    for (int i = first; i < end; i++)
        if (call_waits_for_counts(&routine->run.items[i]))
            executor->bound_calls[i] =
                bound_call_create(routine, &routine->run.items[i], executor->sizes);
}

static void **gather_arguments(const Executor *executor, int call, int thread) {
    const Buffers *buffers = &executor->routine->run.items[call].buffers;
    void **arguments = executor->arguments +
                       (ptrdiff_t)thread * (executor->routine->most_arguments + ARGUMENT_GAP);
    for (int i = 0; i < buffers->count; i++) {
        Address address = executor->addresses[buffers->items[i]->id];
        arguments[i] =
            address.thread_stride ? address.start + thread * address.thread_stride : address.start;
    }
    return arguments;
}

static void check_call(Executor *executor, int call) {
    fault_check(&executor->bound_calls[call].fault, executor->routine->run.items[call].sites.items);
}

static void run_call(Executor *executor, int call, int64_t iteration) {
    BoundCall *bound = &executor->bound_calls[call];
    double start = executor->seconds ? clock_seconds() : 0;
    bound->arguments = gather_arguments(executor, call, 0);
    bound->iteration = iteration;
    bound_call_run(bound, executor->pool);
    if (executor->host)
        executor->host(executor->host_context, call, bound->arguments);
    if (executor->seconds)
        executor->seconds[call] += clock_seconds() - start;
    check_call(executor, call);
    const KernelCall *made = &executor->routine->run.items[call];
    if (made->settles)
        counter_settle(executor->counter, made,
                       *(const int64_t *)bound->arguments[made->buffers.count - 1],
                       executor->sizes);
}

typedef struct {
    const Executor *executor;
    int first, end;
} Body;

/* One thread does all of an iteration's calls. The caller's share stands for all in a profile. */
static void run_iterations(void *context, int64_t begin, int64_t end, int thread) {
    const Body *body = context;
    const Executor *executor = body->executor;
    double *seconds = thread ? NULL : executor->seconds;
    for (int64_t iteration = begin; iteration < end; iteration++) {
        for (int call = body->first; call < body->end; call++) {
            BoundCall *bound = &executor->bound_calls[call];
            double start = seconds ? clock_seconds() : 0;
            if (bound->tasks)
                bound->function(gather_arguments(executor, call, thread), bound->sizes, iteration,
                                0, bound->tasks, &bound->fault);
            if (seconds)
                seconds[call] += clock_seconds() - start;
        }
    }
}

static void run_loop(Executor *executor, const Region *loop, int first, int end) {
    int64_t count = expr_evaluate(loop->count, executor->sizes);
    int64_t whole = loop->parallel && count > 1 ? count : 0;
    if (loop->splits_rest && whole % executor->threads <= executor->threads / 2)
        whole -= whole % executor->threads;
    if (whole) {
        pool_run(executor->pool, whole, 1, run_iterations, &(Body){executor, first, end});
        for (int call = first; call < end; call++)
            check_call(executor, call);
    }
    for (int64_t iteration = whole; iteration < count; iteration++)
        for (int call = first; call < end; call++)
            run_call(executor, call, iteration);
}

static bool is_set(const Executor *executor, const Buffer *flag) {
    return *executor->addresses[flag->id].start != 0;
}

/* Outermost first, since an inner condition is only computed if the outer one holds. */
static bool is_taken(const Executor *executor, const Region *region, const Region *outer) {
    return region == outer ||
           (is_taken(executor, region->parent, outer) &&
            (!region->flag || is_set(executor, region->flag) == region->expected));
}

static void run_calls(Executor *executor, const Region *outer, int first, int last_end);

static void run_while(Executor *executor, const Region *loop) {
    const KernelCall *calls = executor->routine->run.items;
    for (int turns = 0; is_set(executor, loop->flag); turns++) {
        if (turns == MAX_TURNS)
            reject_endless_loop(loop->layer);
        for (int i = loop->first; executor->counter && i < loop->end; i++)
            if (calls[i].settles) /* or a guard would compare the counts of two turns */
                executor->sizes[calls[i].settles - 1] = UNSETTLED;
        run_calls(executor, loop, loop->first, loop->end);
    }
}

/* One turn of the while `outer`, or with NULL the whole run. */
static void run_calls(Executor *executor, const Region *outer, int first, int last_end) {
    const KernelCall *calls = executor->routine->run.items;
    for (int end = first + 1; first < last_end; first = end++) {
        const Region *region = calls[first].region, *inner = while_around(region, outer);
        if (inner) {
            end = inner->end;
            if (is_taken(executor, inner->parent, outer))
                run_while(executor, inner);
            continue;
        }
        while (region->kind == REGION_LOOP && end < last_end && calls[end].region == region)
            end++;
        if (!is_taken(executor, region, outer))
            continue;
        if (executor->counter)
            bind_to_counts(executor, first, end);
        if (region->kind == REGION_LOOP)
            run_loop(executor, region, first, end);
        else
            run_call(executor, first, 0);
    }
}

void executor_run(Executor *executor, const Tensor *inputs, const Tensor *outputs,
                  double *seconds) {
    ensure(executor->bound);
    executor->seconds = seconds;
    if (executor->counter)
        counter_forget(executor->counter, executor->sizes);
    FOR_EACH (port, executor->routine->ports)
        executor->addresses[(*port)->id].start =
            ((*port)->kind == BUFFER_INPUT ? inputs : outputs)[(*port)->port].data;
    run_calls(executor, NULL, 0, executor->routine->run.count);
}
