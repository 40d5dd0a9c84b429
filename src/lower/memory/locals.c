/* Threads are at different kernels of a loop, so the plan of memory keeps all its buffers apart.
 * But one thread's band can reuse its own, which are then still in its cache. */
#include "lower/memory/bands.h"

#include <math.h>

void substitute_buffer(BandPlanner *planner, const Kernels *kernels, const Buffer *old,
                       Buffer *fresh) {
    FOR_EACH (kernel, *kernels) {
        FOR_EACH (formula, (*kernel)->formulas)
            if ((*formula)->access.buffer == old)
                (*formula)->access.buffer = fresh;
        FOR_EACH (store, (*kernel)->stores)
            if ((*store)->access.buffer == old)
                (*store)->access.buffer = fresh;
        kernel_find_uses(planner->arena, planner->scratch, *kernel);
    }
}

static bool is_touched_among(const Kernels *kernels, int first, int end, const Buffer *buffer) {
    for (int i = first; i < end; i++)
        if (kernel_touches(kernels->items[i], buffer))
            return true;
    return false;
}

/* Of those that no kernel from `at` on needs, the nearest in size; or NULL. */
static Buffer *find_free(const Kernels *kernels, int at, const Buffer *wanted) {
    Buffer *best = NULL;
    double size = bytes_held(wanted);
    for (int i = at - 1; i >= 0; i--) {
        FOR_EACH (item, kernels->items[i]->buffers) {
            Buffer *buffer = *item;
            if (buffer->kind == BUFFER_LOCAL && buffer->dtype == wanted->dtype &&
                (!best || fabs(bytes_held(buffer) - size) < fabs(bytes_held(best) - size)) &&
                !is_touched_among(kernels, at, kernels->count, buffer))
                best = buffer;
        }
    }
    return best;
}

void reuse_locals(BandPlanner *planner, const Kernels *kernels) {
    for (int at = 1; at < kernels->count; at++) {
        FOR_EACH (store, kernels->items[at]->stores) {
            const Buffer *own = (*store)->access.buffer;
            if (own->kind != BUFFER_LOCAL || is_touched_among(kernels, 0, at, own))
                continue;
            Buffer *idle = find_free(kernels, at, own);
            if (idle) {
                idle->count = expr_max(idle->count, own->count);
                substitute_buffer(planner, kernels, own, idle);
            }
        }
    }
}
