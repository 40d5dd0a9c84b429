/* Cutting a kernel along its outermost axis, so that a loop can run it a slice at a time. */
#include "lower/memory/bands.h"

static int outermost_axis(const Kernel *kernel) {
    return __builtin_ctzll(kernel->axes);
}

/* Of a number or of a multiple of a size that is known before a run; else 0. */
static int64_t coefficient_of(Expr e) {
    if (expr_is_fixed(e))
        return e.constant;
    const Term *term = expr_term(e, 0);
    bool is_multiple = !e.constant && expr_term_count(e) == 1 && term->degree == 1 &&
                       term->factors[0]->kind == ATOM_SYMBOL && !expr_has_count(e);
    return is_multiple && expr_hint(e) > 0 ? term->coefficient : 0;
}

Expr slices_units(const Kernel *kernel) {
    Expr extent = kernel->extents[outermost_axis(kernel)];
    return expr_div(extent, fixed(coefficient_of(extent)));
}

Expr slices_share(Expr count, const Region *loop) {
    int64_t slices = coefficient_of(loop->count);
    ensure(slices);
    return fixed(coefficient_of(count) / slices);
}

int64_t slices_extent(const Kernel *kernel) {
    if (kernel->kind != KERNEL_MAP || kernel->region->kind != REGION_RUN || !kernel->axes ||
        kernel->sites.count || kernel->copies_update || kernel->overwrites)
        return 0;
    int axis = outermost_axis(kernel);
    bool is_column = kernel->panel_width && axis == kernel->column;
    return is_column ? 0 : coefficient_of(kernel->extents[axis]);
}

static bool stays_in_its_part(const Kernel *kernel, const Access *access) {
    int axis = outermost_axis(kernel);
    Expr stride, count = access->buffer->count;
    if (!expr_stride(access->offset, axis, &stride) || !expr_is_fixed(stride) ||
        !expr_same(expr_mul(stride, kernel->extents[axis]), count))
        return false;
    Expr rest = expr_sub(access->offset, expr_part(access->offset, VARIABLE(axis)));
    return expr_low(rest) >= 0 && expr_high(rest) < stride.constant;
}

bool slices_keep_apart(const Kernel *kernel, const Buffer *buffer) {
    FOR_EACH (formula, kernel->formulas)
        if ((*formula)->access.buffer == buffer && !stays_in_its_part(kernel, &(*formula)->access))
            return false;
    FOR_EACH (store, kernel->stores)
        if ((*store)->access.buffer == buffer && !stays_in_its_part(kernel, &(*store)->access))
            return false;
    return true;
}

bool slices_all_read(const Kernel *kernel, const Buffer *buffer) {
    FOR_EACH (formula, kernel->formulas)
        if ((*formula)->access.buffer == buffer &&
            !((*formula)->variables & VARIABLE(outermost_axis(kernel))))
            return true;
    return false;
}

static void make_local(Access *access) {
    if (access->buffer && access->buffer->kind == BUFFER_LOCAL)
        access->offset =
            expr_sub(access->offset, expr_part(access->offset, VARIABLE(VARIABLE_ITERATION)));
}

void slices_take(Arena *arena, ExprPool *pool, Kernel *kernel, Region *loop) {
    Arena *scratch = arena_create(arena);
    int axis = outermost_axis(kernel);
    Expr extent = kernel->extents[axis] = slices_share(kernel->extents[axis], loop);
    Expr values[MAX_VARIABLES] = {0};
    values[axis] = expr_add(expr_mul(expr_variable(pool, VARIABLE_ITERATION, loop->count), extent),
                            expr_variable(pool, axis, extent));
    ExprList exprs = kernel_find_uses(arena, scratch, kernel);
    FOR_EACH (e, exprs)
        **e = expr_substitute(**e, VARIABLE(axis), values);
    FOR_EACH (formula, kernel->formulas)
        make_local(&(*formula)->access);
    FOR_EACH (store, kernel->stores)
        make_local(&(*store)->access);
    if (expr_is(extent, 1)) {
        kernel->axes &= ~VARIABLE(axis);
        kernel->row_axes &= ~VARIABLE(axis);
    }
    kernel->region = loop;
    kernel_find_uses(arena, scratch, kernel);
    arena_free(scratch);
}
