/* Merges kernels over the same elements: a norm's sums, or an optimizer's updates of one weight. */
#include "lower/memory/passes.h"

enum { FURTHEST_MOVE = 4, MOST_FORMULAS = 160, MOST_STORES = 8, MOST_SHARED_BUFFERS = 64 };

static Variables reduced_variables(const Kernel *kernel) {
    Variables over = 0;
    FOR_EACH (formula, kernel->formulas)
        over |= (*formula)->over;
    return over;
}

static bool same_extents(const Kernel *a, const Kernel *b, Variables variables) {
    for (int id = 0; id < KERNEL_VARIABLES; id++)
        if ((variables & VARIABLE(id)) && !expr_same(a->extents[id], b->extents[id]))
            return false;
    return true;
}

static bool is_plain(const Kernel *kernel) {
    return kernel->kind == KERNEL_MAP && !kernel->sites.count && !kernel->copies_update &&
           !is_contraction(kernel->subject->op) && kernel->subject->op != OP_pack;
}

/* The store whose very element the load reads, or NULL. */
static const Store *source_of(const Kernel *kernel, const Access *load) {
    FOR_EACH (store, kernel->stores)
        if ((*store)->access.buffer == load->buffer && !load->border &&
            expr_same((*store)->access.offset, load->offset))
            return *store;
    return NULL;
}

static bool loads_same(const Kernel *kernel, const Access *load) {
    FOR_EACH (formula, kernel->formulas)
        if ((*formula)->access.buffer == load->buffer &&
            expr_same((*formula)->access.offset, load->offset))
            return true;
    return false;
}

/* Whether it stores one value, made of nothing but a few that a stack has in its registers. */
static bool digests_a_stack(const Kernel *first, const Kernel *second) {
    FOR_EACH (formula, second->formulas)
        if ((*formula)->kind == FORMULA_LOAD && !source_of(first, &(*formula)->access))
            return false;
    return first->subject->op == OP_stack && second->stores.count == 1;
}

static bool is_too_large(const Kernel *first, const Kernel *second) {
    return first->formulas.count + second->formulas.count > MOST_FORMULAS ||
           first->stores.count + second->stores.count > MOST_STORES;
}

/* It must be safe, and must save reading something as large as the kernels' own work. */
static bool should_merge(const Device *device, const Kernel *first, const Kernel *second) {
    Variables over = reduced_variables(second);
    bool are_alike =
        first->row_axes ? device->has_slow_launches && !over : !over == !reduced_variables(first);
    if (!is_plain(first) || first->axes != second->axes ||
        !same_extents(first, second, first->axes) || !are_alike ||
        touches_output_of(first, second) ||
        (is_too_large(first, second) && !digests_a_stack(first, second)) ||
        first->variable_count + second->variable_count > KERNEL_VARIABLES)
        return false;
    bool saves = false;
    FOR_EACH (item, second->formulas) {
        const Formula *load = *item;
        if (load->kind != FORMULA_LOAD)
            continue;
        bool forwarded = source_of(first, &load->access);
        if (!forwarded && store_to(first, load->access.buffer))
            return false;
        saves |= (forwarded && !over) ||
                 (load->variables == (second->axes | over) && loads_same(first, &load->access));
    }
    return saves;
}

static bool all_reduce_over(const Kernel *kernel, Variables over) {
    FOR_EACH (formula, kernel->formulas)
        if ((*formula)->over && (*formula)->over != over)
            return false;
    return true;
}

/* Gives the second kernel's reductions variables of their own among the first's. */
static void renumber(ExprPool *pool, Kernel *first, Kernel *second, const ExprList *exprs) {
    Variables over = reduced_variables(second);
    int shift = first->variable_count;
    Expr values[KERNEL_VARIABLES] = {0};
    for (int id = 0; id < second->variable_count; id++) {
        first->extents[id + shift] = over & VARIABLE(id) ? second->extents[id] : fixed(1);
        values[id] = expr_variable(pool, id + shift, second->extents[id]);
    }
    first->variable_count += second->variable_count;
    FOR_EACH (e, *exprs)
        **e = expr_substitute(**e, over, values);
    FOR_EACH (formula, second->formulas)
        (*formula)->over <<= shift;
}

static void forward(const Kernel *first, Formula **use) {
    const Store *source = (*use)->kind == FORMULA_LOAD ? source_of(first, &(*use)->access) : NULL;
    if (source) {
        *use = source->value;
        (*use)->hoisted |= reduced_variables(first) != 0;
    }
}

/* Reductions that keep the same variables will share one loop, so they must be independent. */
static void merge(Arena *arena, ExprPool *pool, Kernel *first, Kernel *second) {
    Arena *scratch = arena_create(arena);
    ExprList exprs = kernel_find_uses(arena, scratch, second);
    Variables over = reduced_variables(second);
    if (over && (touches_output_of(second, first) || !all_reduce_over(first, over) ||
                 !all_reduce_over(second, over) || !same_extents(first, second, over)))
        renumber(pool, first, second, &exprs);
    FOR_EACH (formula, second->formulas)
        for (int i = 0; i < (*formula)->operand_count; i++)
            forward(first, &(*formula)->operands[i]);
    FOR_EACH (store, second->stores)
        forward(first, &(*store)->value);
    FOR_EACH (store, second->stores)
        PUSH(arena, first->stores, *store);
    kernel_find_uses(arena, scratch, first);
    arena_free(scratch);
}

/* The kernel may move up past those that neither feed it nor touch what it writes. */
static Kernel *find_partner(const Device *device, const Kernels *before, const Kernel *kernel) {
    for (int i = before->count - 1; i >= 0 && i >= before->count - FURTHEST_MOVE; i--) {
        Kernel *other = before->items[i];
        if (other->region != kernel->region)
            break;
        if (should_merge(device, other, kernel))
            return other;
        if (kernels_conflict(kernel, other))
            break;
    }
    return NULL;
}

void merge_kernels(Arena *arena, ExprPool *pool, Kernels *kernels, const Device *device) {
    int most_buffers = device->most_buffers;
    Kernels kept = {0};
    FOR_EACH (kernel, *kernels) {
        Kernel *partner =
            is_plain(*kernel) && !(*kernel)->row_axes ? find_partner(device, &kept, *kernel) : NULL;
        if (partner &&
            (!most_buffers || partner->buffers.count + (*kernel)->buffers.count <= most_buffers))
            merge(arena, pool, partner, *kernel);
        else
            PUSH(arena, kept, *kernel);
    }
    *kernels = kept;
}

/* Whether the two only put independent values in their places, and have the same axes. */
static bool can_share_launch(const Device *device, const Kernel *first, const Kernel *second) {
    bool are_copies = first->copies_update && second->copies_update;
    bool are_scatters =
        first->kind == KERNEL_SCATTER && second->kind == KERNEL_SCATTER && !first->ordered &&
        !second->ordered && !is_too_large(first, second) &&
        first->stores.items[0]->access.lookup_count == second->stores.items[0]->access.lookup_count;
    int most_buffers = device->most_buffers ? device->most_buffers : MOST_SHARED_BUFFERS;
    return (are_copies || are_scatters) && first->region == second->region &&
           first->axes == second->axes && same_extents(first, second, first->axes) &&
           !kernels_conflict(first, second) &&
           first->buffers.count + second->buffers.count <= most_buffers;
}

static void share_launch(Arena *arena, Kernel *first, const Kernel *second) {
    FOR_EACH (formula, second->formulas)
        (*formula)->site += first->sites.count;
    FOR_EACH (site, second->sites)
        PUSH(arena, first->sites, *site);
    FOR_EACH (store, second->stores)
        PUSH(arena, first->stores, *store);
    Arena *scratch = arena_create(arena);
    kernel_find_uses(arena, scratch, first);
    arena_free(scratch);
}

void share_launches(Arena *arena, Kernels *kernels, const Device *device) {
    Kernels kept = {0};
    FOR_EACH (kernel, *kernels) {
        Kernel *partner = NULL;
        for (int i = kept.count - 1; !partner && i >= 0 && i >= kept.count - FURTHEST_MOVE; i--) {
            if (can_share_launch(device, kept.items[i], *kernel))
                partner = kept.items[i];
            else if (kept.items[i]->region != (*kernel)->region || kept.items[i]->sites.count ||
                     kernels_conflict(kept.items[i], *kernel))
                break;
        }
        if (partner)
            share_launch(arena, partner, *kernel);
        else
            PUSH(arena, kept, *kernel);
    }
    *kernels = kept;
}
