/* Orders the kernels, joins their adjoining axes, and finds how long each buffer is needed. */
#include "lower/fuse/fuser.h"

#include "base/integer.h"
#include "lower/memory/passes.h"

#include <stdlib.h>

typedef struct {
    Fuser *fuser;
    Kernel *kernel;
    ExprList exprs;
} Joiner;

static bool separates(Variables set, Variables pair) {
    return (set & pair) && (set & pair) != pair;
}

static bool can_join(const Joiner *joiner, int outer, int inner) {
    const Kernel *kernel = joiner->kernel;
    Variables pair = VARIABLE(outer) | VARIABLE(inner);
    if (separates(kernel->axes, pair) || separates(kernel->row_axes, pair) ||
        separates(kernel->ordered, pair) || (kernel->panel_width && inner == kernel->column))
        return false;
    FOR_EACH (formula, kernel->formulas)
        if (separates((*formula)->over, pair))
            return false;
    FOR_EACH (e, joiner->exprs) {
        Expr wide, narrow;
        if (!expr_stride(**e, outer, &wide) || !expr_stride(**e, inner, &narrow) ||
            expr_variables(narrow) || !expr_same(wide, expr_mul(narrow, kernel->extents[inner])))
            return false;
    }
    return true;
}

static void join(const Joiner *joiner, int outer, int inner) {
    Kernel *kernel = joiner->kernel;
    Expr values[MAX_VARIABLES] = {0};
    kernel->extents[inner] = expr_mul(kernel->extents[outer], kernel->extents[inner]);
    kernel->extents[outer] = fixed(1);
    values[inner] = expr_variable(joiner->fuser->graph->pool, inner, kernel->extents[inner]);
    FOR_EACH (e, joiner->exprs)
        **e = expr_substitute(**e, VARIABLE(outer) | VARIABLE(inner), values);
    kernel->axes &= ~VARIABLE(outer);
    kernel->row_axes &= ~VARIABLE(outer);
    kernel->ordered &= ~VARIABLE(outer);
    FOR_EACH (formula, kernel->formulas)
        (*formula)->over &= ~VARIABLE(outer);
}

static void join_adjoining_variables(const Joiner *joiner) {
    const Kernel *kernel = joiner->kernel;
    for (int inner = 0, outer = -1; inner < kernel->variable_count; inner++) {
        if (expr_is(kernel->extents[inner], 1))
            continue;
        if (outer >= 0 && can_join(joiner, outer, inner))
            join(joiner, outer, inner);
        outer = inner;
    }
}

static void join_all(Fuser *fuser, const Kernels *kernels) {
    FOR_EACH (kernel, *kernels) {
        if ((*kernel)->kind == KERNEL_ATTENTION)
            continue; /* Its tiles need to know heads from queries. */
        Arena *scratch = arena_create(fuser->scratch);
        join_adjoining_variables(
            &(Joiner){fuser, *kernel, kernel_find_uses(fuser->arena, scratch, *kernel)});
        kernel_find_uses(fuser->arena, scratch, *kernel);
        arena_free(scratch);
    }
}

static void need(Buffer *buffer, int first, int last) {
    buffer->first = buffer->last < 0 ? first : (int)min_int(buffer->first, first);
    buffer->last = (int)max_int(buffer->last, last);
}

/* What a while is given from before it must last through all its turns. */
static void need_from(const Region *region, Buffer *buffer, int first, int last) {
    need(buffer, first, last);
    for (; region; region = region->parent)
        if (region->kind == REGION_WHILE && buffer->first < region->first)
            need(buffer, first, region->end - 1);
}

/* What any kernel of a loop touches is needed throughout the loop. */
static void find_lifetimes(const Kernels *kernels, bool prepares) {
    for (int first = 0, last = 0; first < kernels->count; first = ++last) {
        const Region *region = kernels->items[first]->region;
        while (region->kind == REGION_LOOP && last + 1 < kernels->count &&
               kernels->items[last + 1]->region == region)
            last++;
        for (const Region *outer = region; outer; outer = outer->parent)
            if (outer->flag)
                need_from(region, outer->flag, first, last);
        for (int i = first; i <= last; i++) {
            FOR_EACH (buffer, kernels->items[i]->buffers) {
                if ((*buffer)->kind == BUFFER_FROZEN && !prepares) {
                    (*buffer)->kept = true;
                    (*buffer)->is_usual |= !region->is_rare;
                } else {
                    need_from(region, *buffer, first, last);
                }
            }
        }
    }
}

typedef struct {
    Kernel *kernel;
    int serial;
} Ranked;

/* At one position, a kernel that was made later feeds those that were made before it. */
static int compare_ranked(const void *first, const void *second) {
    const Ranked *a = first, *b = second;
    return a->kernel->position != b->kernel->position ? a->kernel->position - b->kernel->position
                                                      : b->serial - a->serial;
}

void finish(Fuser *fuser, Target target) {
    int count = fuser->kernels.count;
    Ranked *ranked = NEW_ARRAY(fuser->scratch, Ranked, count);
    for (int i = 0; i < count; i++)
        ranked[i] = (Ranked){fuser->kernels.items[i], i};
    qsort(ranked, (size_t)count, sizeof *ranked, compare_ranked);
    Lowered *lowered = fuser->lowered;
    for (int i = 0; i < count; i++) {
        Kernel *kernel = ranked[i].kernel;
        if (expr_is(kernel_count(kernel, kernel->axes), 0))
            continue;
        Arena *scratch = arena_create(fuser->scratch);
        kernel_find_uses(fuser->arena, scratch, kernel);
        arena_free(scratch);
        Kernels *list = kernel->region == fuser->prepare ? &lowered->prepare : &lowered->run;
        PUSH(fuser->arena, *list, kernel);
    }
    gather_whiles(fuser);
    merge_kernels(fuser->arena, lowered->pool, &lowered->run, target.device);
    update_in_place(fuser->arena, lowered);
    if (target.device->has_slow_launches)
        share_launches(fuser->arena, &lowered->run, target.device);
    join_all(fuser, &lowered->prepare);
    join_all(fuser, &lowered->run);
    if (target.device->has_core_caches)
        run_in_bands(fuser->arena, lowered, target);
    locate_whiles(fuser);
    find_lifetimes(&lowered->prepare, true);
    find_lifetimes(&lowered->run, false);
}
