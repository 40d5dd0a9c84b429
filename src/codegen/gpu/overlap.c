/* Programmatic dependent launch. A kernel starts while the one before it runs, asks for its
 * weights, and then waits for that one to end. Until then it may touch nothing that a run writes.
 */
#include "codegen/gpu/backend.h"

bool gpu_is_constant(const Builder *b, const Buffer *buffer) {
    return buffer->kind == BUFFER_FROZEN && !(buffer->weight && buffer->weight->live) &&
           b->kernel->region->kind != REGION_PREPARE;
}

/* In a loop, the first turn has left it in the cache. */
static bool is_worth_prefetching(const Builder *b, const Buffer *buffer) {
    const Kernel *kernel = b->kernel;
    double read = 0, count = (double)expr_hint(buffer->count);
    FOR_EACH (load, kernel->formulas)
        if ((*load)->access.buffer == buffer && !(*load)->access.lookup_count)
            read += kernel_trips(kernel, (*load)->variables);
    return gpu_is_constant(b, buffer) && kernel->region->kind == REGION_RUN &&
           expr_is_fixed(buffer->count) && read >= count &&
           count * dtype_info[buffer->dtype].bytes <= (double)b->device->l2_bytes / 4;
}

void gpu_start_overlap(Builder *b) {
    b->gpu->must_await = b->device->gpu->overlaps_launches;
    if (!b->gpu->must_await)
        return;
    FOR_EACH (item, b->kernel->buffers) {
        const Buffer *buffer = *item;
        int64_t bytes = expr_hint(buffer->count) * dtype_info[buffer->dtype].bytes;
        if (bytes >= ACCESS_BYTES && is_worth_prefetching(b, buffer))
            PERFORM(b, "prefetch_share", ANY_DTYPE, buffer_pointer(b, buffer),
                    number(b, bytes / ACCESS_BYTES));
    }
}

void gpu_await_launch(Builder *b) {
    if (!b->gpu->must_await)
        return;
    b->gpu->must_await = false;
    PERFORM(b, "await_earlier_launch", ANY_DTYPE, NULL);
    /* Only now, so that no more than two launches hold the units at once. */
    PERFORM(b, "admit_next_launch", ANY_DTYPE, NULL);
}
