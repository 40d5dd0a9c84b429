#include "compile/plan.h"

#include "base/integer.h"

#include <inttypes.h>

/* Less work than this is not worth another thread's wait for it. */
enum { SHARED_CYCLES = 3000 };

int64_t buffer_bytes(const Buffer *buffer, const int64_t *sizes) {
    int64_t count = sizes ? expr_evaluate(buffer->count, sizes) : expr_hint(buffer->count);
    int64_t bytes = checked_mul(count, dtype_info[buffer->dtype].bytes);
    return checked_mul(ceil_div(bytes, BLOCK_ALIGNMENT), BLOCK_ALIGNMENT);
}

int64_t plan_layout(const Buffers *buffers, const int64_t *sizes, int threads, Block *blocks) {
    return plan_layout_aligned(buffers, sizes, threads, BLOCK_ALIGNMENT, blocks);
}

int64_t plan_layout_aligned(const Buffers *buffers, const int64_t *sizes, int threads,
                            int alignment, Block *blocks) {
    for (int i = 0; i < buffers->count; i++) {
        const Buffer *buffer = buffers->items[i];
        bool lasts = buffer->kept || buffer->kind == BUFFER_STATE;
        int64_t bytes = checked_mul(ceil_div(buffer_bytes(buffer, sizes), alignment), alignment);
        blocks[i] = (Block){.bytes = checked_mul(bytes, buffer->kind == BUFFER_LOCAL ? threads : 1),
                            .first = lasts ? 0 : buffer->first,
                            .last = lasts ? 0 : buffer->last};
    }
    int64_t bytes = layout_blocks(blocks, buffers->count);
    if (bytes < 0)
        fail_with(ERROR_MEMORY, "the model needs more memory than can be addressed");
    return bytes;
}

static void release_pages(void *pages) {
    pages_release(pages);
}

Pages *pages_in(Arena *arena) {
    Pages *pages = NEW(arena, Pages);
    arena_defer(arena, release_pages, pages);
    return pages;
}

void pages_reserve(Pages *pages, int64_t bytes, const char *purpose) {
    if (pages->start && pages->bytes >= (size_t)bytes)
        return;
    pages_release(pages);
    *pages = pages_acquire((size_t)bytes);
    if (!pages->start)
        fail_with(ERROR_MEMORY, "out of memory: %s needs %" PRId64 " bytes", purpose, bytes);
}

static void destroy_pool(void *pool) {
    pool_destroy(pool);
}

Pool *pool_in(Arena *arena, int threads) {
    Pool *pool = pool_create(threads);
    if (!pool)
        fail_with(ERROR_MEMORY, "cannot start %d threads", threads);
    arena_defer(arena, destroy_pool, pool);
    return pool;
}

BoundStep bound_step_create(const Program *program, const Step *step, const int64_t *sizes) {
    bool empty = false;
    for (int axis = 0; axis < step->kernel->variable_count; axis++)
        empty |= (step->kernel->axes & VARIABLE(axis)) &&
                 !expr_evaluate(step->kernel->extents[axis], sizes);
    return (BoundStep){
        .function = (KernelFunction *)program->kernels[step->source].function,
        .tasks = empty ? 0 : expr_evaluate(step->tasks, sizes),
        .grain = ceil_div(SHARED_CYCLES, max_int(expr_evaluate(step->task_cycles, sizes), 1)),
        .sizes = sizes};
}

static void do_tasks(void *context, int64_t begin, int64_t end, int thread) {
    BoundStep *bound = context;
    (void)thread;
    bound->function(bound->arguments, bound->sizes, bound->iteration, begin, end, &bound->fault);
}

void bound_step_run(BoundStep *bound, Pool *pool) {
    pool_run(pool, bound->tasks, bound->grain, do_tasks, bound);
}

void bound_step_check(BoundStep *bound, const Step *step) {
    Fault fault = bound->fault;
    if (!fault.site)
        return;
    bound->fault.site = 0;
    Blame blame;
    blame_push(&blame, "layer", step->kernel->sites.items[fault.site - 1]);
    if (fault.extent < 0)
        reject("integer division by zero");
    reject("index %" PRId64 " is out of range for a dimension of size %" PRId64, fault.index,
           fault.extent);
}
