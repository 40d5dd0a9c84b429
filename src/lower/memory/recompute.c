/* A tensor that one loop makes and reads, and a later one reads again, as a training step does with
 * a layer's input. If it is cheaply made of what the later loop reads anyway, that loop makes its
 * band again, and neither stores it whole. */
#include "lower/memory/bands.h"

enum { MOST_FORMULAS = 48 };

/* Indices of groups. */
typedef struct {
    LIST(int) touching, storing;
} Uses;

/* By a buffer's id, with room for a copy of each. */
static Uses *find_uses(const BandPlanner *planner) {
    Uses *all = NEW_ARRAY(planner->scratch, Uses, 2 * (ptrdiff_t)planner->lowered->buffers.count);
    for (int at = 0; at < planner->groups.count; at++) {
        FOR_EACH (kernel, planner->groups.items[at].kernels) {
            FOR_EACH (buffer, (*kernel)->buffers) {
                Uses *uses = &all[(*buffer)->id];
                if (!uses->touching.count || uses->touching.items[uses->touching.count - 1] != at)
                    PUSH(planner->scratch, uses->touching, at);
                if (store_to(*kernel, *buffer))
                    PUSH(planner->scratch, uses->storing, at);
            }
        }
    }
    return all;
}

static bool changes_within(const Uses *uses, int first, int last) {
    FOR_EACH (at, uses->storing)
        if (*at >= first && *at <= last)
            return true;
    return false;
}

static bool is_cut_by_all(const Kernels *kernels, const Buffer *buffer) {
    bool touched = false;
    FOR_EACH (kernel, *kernels) {
        touched |= kernel_touches(*kernel, buffer);
        if (!slices_keep_apart(*kernel, buffer))
            return false;
    }
    return touched;
}

/* Whether a kernel of the first group would give the same in the last, at little cost. */
static bool can_repeat(const BandPlanner *planner, const Uses *all, const Kernel *kernel, int first,
                       int last) {
    if (kernel->stores.count > 1 || kernel->formulas.count > MOST_FORMULAS)
        return false;
    FOR_EACH (item, kernel->formulas) {
        const Buffer *source = (*item)->access.buffer;
        if (is_reduction(*item))
            return false;
        if (source && changes_within(&all[source->id], first, last))
            return false;
        if (source && outgrows_caches(planner, source) &&
            !is_cut_by_all(&planner->groups.items[last].kernels, source))
            return false;
    }
    return true;
}

static Formula *copy_of(const Kernel *kernel, const Kernel *copy, const Formula *formula) {
    int at = 0;
    while (kernel->formulas.items[at] != formula)
        at++;
    ensure(at < copy->formulas.count); /* operands come first */
    return copy->formulas.items[at];
}

static Kernel *copy_kernel(Arena *arena, const Kernel *kernel) {
    Kernel *copy = arena_copy(arena, kernel, 1, sizeof *kernel);
    const Kernel empty = {0};
    copy->formulas = empty.formulas;
    copy->stores = empty.stores;
    copy->buffers = empty.buffers;
    FOR_EACH (item, kernel->formulas) {
        Formula *formula = arena_copy(arena, *item, 1, sizeof **item);
        for (int i = 0; i < formula->operand_count; i++)
            formula->operands[i] = copy_of(kernel, copy, formula->operands[i]);
        PUSH(arena, copy->formulas, formula);
    }
    Store *store = arena_copy(arena, kernel->stores.items[0], 1, sizeof *store);
    store->value = copy_of(kernel, copy, store->value);
    PUSH(arena, copy->stores, store);
    return copy;
}

static Buffer *replace_buffer(BandPlanner *planner, const Kernels *kernels, const Buffer *old) {
    Buffer *fresh = arena_copy(planner->arena, old, 1, sizeof *old);
    fresh->id = planner->lowered->buffers.count;
    PUSH(planner->arena, planner->lowered->buffers, fresh);
    substitute_buffer(planner, kernels, old, fresh);
    return fresh;
}

static void try_to_recompute(BandPlanner *planner, Uses *all, const Buffer *buffer) {
    const Uses *uses = &all[buffer->id];
    if (buffer->kind != BUFFER_WORKING || !outgrows_caches(planner, buffer) ||
        uses->touching.count != 2)
        return;
    int first = uses->touching.items[0], last = uses->touching.items[1];
    Group *making = &planner->groups.items[first], *reading = &planner->groups.items[last];
    if (!making->loops || !reading->loops || changes_within(uses, last, last) ||
        !is_read_among(&making->kernels, buffer) || !is_cut_by_all(&making->kernels, buffer) ||
        !is_cut_by_all(&reading->kernels, buffer))
        return;
    Kernels kernels = {0};
    FOR_EACH (kernel, making->kernels) {
        if (!store_to(*kernel, buffer))
            continue;
        if (!can_repeat(planner, all, *kernel, first, last))
            return;
        PUSH(planner->scratch, kernels, *kernel);
    }
    int repeated = kernels.count;
    FOR_EACH (kernel, reading->kernels)
        PUSH(planner->scratch, kernels, *kernel);
    if (!count_bands(planner, &kernels))
        return;
    for (int i = 0; i < repeated; i++)
        kernels.items[i] = copy_kernel(planner->arena, kernels.items[i]);
    const Buffer *fresh = replace_buffer(planner, &kernels, buffer);
    PUSH(planner->scratch, all[fresh->id].storing, last);
    reading->kernels = kernels;
}

void recompute_in_groups(BandPlanner *planner) {
    Uses *all = find_uses(planner);
    for (int id = 0, count = planner->lowered->buffers.count; id < count; id++)
        try_to_recompute(planner, all, planner->lowered->buffers.items[id]);
}
