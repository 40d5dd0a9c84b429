#include "codegen/gpu/work.h"

#include "base/integer.h"

#include <stdlib.h>
#include <string.h>

static bool is_plain_load(const Formula *operand) {
    return unrounded(operand)->kind == FORMULA_LOAD && !unrounded(operand)->access.lookup_count;
}

static bool same_border(const Border *a, const Border *b) {
    if (!a || !b)
        return a == b;
    return a->count == b->count && a->value.integer == b->value.integer &&
           memcmp(a->indices, b->indices, sizeof a->indices) == 0 &&
           memcmp(a->extents, b->extents, sizeof a->extents) == 0;
}

static bool is_sibling(const Formula *first, const Formula *other) {
    const Access *a = &unrounded(first->operands[0])->access,
                 *b = &unrounded(other->operands[0])->access;
    return first->over == other->over && a->buffer == b->buffer &&
           expr_same(a->offset, b->offset) && same_border(a->border, b->border) &&
           first->dtype == other->dtype && first->operands[0]->dtype == other->operands[0]->dtype &&
           first->operands[1]->dtype == other->operands[1]->dtype &&
           first->operands[1]->variables == other->operands[1]->variables;
}

static void find_directions(Contraction *c, const Store *stored) {
    for (int side = 0; side < 2; side++) {
        const Formula *load = unrounded(c->products[0]->operands[side]);
        c->lies_across[side] = load->kind == FORMULA_LOAD &&
                               gpu_stride(&load->access, c->depth) >
                                   gpu_stride(&load->access, side ? c->columns : c->rows);
    }
    c->stores_down = gpu_stride(&stored->access, c->rows) < gpu_stride(&stored->access, c->columns);
}

bool gpu_find_contraction(const Kernel *kernel, Contraction *contraction) {
    *contraction = (Contraction){0};
    FOR_EACH (item, kernel->formulas) {
        const Formula *product = *item;
        if (product->kind != FORMULA_PRODUCT)
            continue;
        if (contraction->parts == MOST_PARTS || !is_plain_load(product->operands[0]) ||
            !is_plain_load(product->operands[1]) ||
            (contraction->parts && !is_sibling(contraction->products[0], product)))
            return false;
        contraction->products[contraction->parts++] = product;
    }
    if (!contraction->parts || kernel->kind != KERNEL_MAP || kernel->row_axes)
        return false;
    const Formula *first = contraction->products[0];
    Variables left = first->operands[0]->variables, right = first->operands[1]->variables;
    contraction->batch = kernel->axes & left & right;
    contraction->rows = kernel->axes & left & ~right;
    contraction->columns = kernel->axes & ~left;
    contraction->depth = first->over;
    find_directions(contraction, kernel->stores.items[0]);
    return true;
}

/* Whether one of the indices is the axis itself, so that its values never meet in one element. */
static bool keeps_apart(const Access *target, int axis) {
    for (int i = 0; i < target->lookup_count; i++) {
        const Formula *index = target->lookups[i]->operands[0];
        const Atom *atom = index->kind == FORMULA_INDEX ? expr_atom(index->expr) : NULL;
        if (atom && atom->kind == ATOM_VARIABLE && atom->id == axis)
            return true;
    }
    return false;
}

Variables gpu_items(const Kernel *kernel) {
    Variables items = kernel->row_axes ? kernel->row_axes : kernel->axes;
    for (int axis = 0; axis < kernel->variable_count; axis++)
        if ((kernel->ordered & VARIABLE(axis)) &&
            !keeps_apart(&kernel->stores.items[0]->access, axis))
            items &= ~VARIABLE(axis);
    return items;
}

int gpu_transposed_axis(const Kernel *kernel) {
    enum { FAR = 32, SHORTEST = 8 };
    int found = -1;
    FOR_EACH (item, kernel->formulas) {
        const Formula *load = *item;
        if (is_reduction(load))
            return -1;
        int64_t stride = gpu_stride(&load->access, kernel->axes);
        if (load->variables != kernel->axes || stride < FAR || stride == INT64_MAX)
            continue;
        for (int axis = 0; axis < kernel->variable_count; axis++)
            if (gpu_stride(&load->access, kernel->axes & VARIABLE(axis)) == 1 &&
                expr_hint(kernel->extents[axis]) >= SHORTEST)
                found = axis;
    }
    return kernel->kind == KERNEL_MAP && !kernel->row_axes ? found : -1;
}

bool gpu_is_shared(const Kernel *kernel, const Formula *formula) {
    return is_reduction(formula) && kernel->kind == KERNEL_MAP &&
           !(formula->variables & ~gpu_items(kernel)) && !kernel_unmentioned_variables(kernel);
}

int gpu_level(Map *known, const Kernel *kernel, const Formula *formula) {
    int **slot = (int **)map_slot(known, &formula, sizeof formula);
    if (*slot)
        return **slot;
    int level = 0;
    for (int i = 0; i < formula->operand_count; i++)
        level = (int)max_int(level, gpu_level(known, kernel, formula->operands[i]));
    for (int i = 0; i < formula->access.lookup_count; i++)
        level = (int)max_int(level, gpu_level(known, kernel, formula->access.lookups[i]));
    level += gpu_is_shared(kernel, formula);
    *slot = arena_copy(known->arena, &level, 1, sizeof level);
    return level;
}

bool gpu_can_split(const Kernel *kernel) {
    Arena *scratch = arena_create(kernel->subject->graph->arena);
    Map levels = map_start(scratch);
    bool sums = false, apart = !kernel->row_axes;
    FOR_EACH (formula, kernel->formulas) {
        if (!is_reduction(*formula) || (*formula)->code_bits)
            continue;
        sums = true;
        apart &= (*formula)->over && gpu_is_shared(kernel, *formula) &&
                 gpu_level(&levels, kernel, *formula) == 1;
    }
    arena_free(scratch);
    return sums && apart;
}

int gpu_run_width(const Kernel *kernel, Variables set, int most) {
    if (!set)
        return 1;
    while (!expr_is(expr_mod(kernel->extents[innermost_of(set)], fixed(most)), 0))
        most /= 2;
    return most;
}

int gpu_access_width(const Kernel *kernel, const Access *access, Variables set, int most) {
    Expr stride;
    if (!set || !expr_stride(access->offset, innermost_of(set), &stride) || !expr_is(stride, 1))
        return 1;
    for (int i = 0; access->border && i < access->border->count; i++)
        if (expr_variables(access->border->indices[i]) & VARIABLE(innermost_of(set)))
            return 1;
    Expr rest = expr_sub(access->offset, expr_part(access->offset, VARIABLE(innermost_of(set))));
    int widest = ACCESS_BYTES / dtype_info[access->buffer->dtype].bytes;
    int width = gpu_run_width(kernel, set, (int)min_int(most, widest));
    while (!expr_is(expr_mod(rest, fixed(width)), 0))
        width /= 2;
    return width;
}

int64_t gpu_stride(const Access *access, Variables set) {
    if (!set || !(expr_variables(access->offset) & VARIABLE(innermost_of(set))))
        return INT64_MAX;
    Expr values[MAX_VARIABLES] = {0};
    values[innermost_of(set)] = fixed(1);
    Expr next = expr_substitute(access->offset, VARIABLE(innermost_of(set)), values);
    return llabs(expr_hint(next) - expr_hint(access->offset));
}

bool gpu_copies_directly(const Gpu *gpu, const Formula *load, DType held, int width) {
    return gpu->copies_directly && load->dtype == held &&
           width * dtype_info[held].bytes == ACCESS_BYTES;
}
