#include "lower/uses.h"

typedef struct {
    Arena *arena;
    Kernel *kernel;
    Map seen;
    ExprList exprs;
} Visitor;

static bool is_new(Visitor *visitor, const void *thing) {
    void **slot = map_slot(&visitor->seen, &thing, sizeof thing);
    bool unseen = !*slot;
    *slot = visitor;
    return unseen;
}

static Variables visit_formula(Visitor *visitor, Formula *formula);

static Variables visit_access(Visitor *visitor, Access *access) {
    Variables variables = expr_variables(access->offset);
    for (int i = 0; i < access->lookup_count; i++)
        variables |= visit_formula(visitor, access->lookups[i]);
    for (int i = 0; access->border && i < access->border->count; i++) {
        variables |= expr_variables(access->border->indices[i]);
        PUSH(visitor->seen.arena, visitor->exprs, &access->border->indices[i]);
    }
    if (is_new(visitor, access->buffer))
        PUSH(visitor->arena, visitor->kernel->buffers, access->buffer);
    PUSH(visitor->seen.arena, visitor->exprs, &access->offset);
    return variables;
}

static Variables visit_formula(Visitor *visitor, Formula *formula) {
    ensure(formula);
    if (!is_new(visitor, formula))
        return formula->variables;
    Variables variables = expr_variables(formula->expr);
    for (int i = 0; i < formula->operand_count; i++)
        variables |= visit_formula(visitor, formula->operands[i]);
    if (formula->kind == FORMULA_LOAD)
        variables |= visit_access(visitor, &formula->access);
    if (formula->kind == FORMULA_INDEX)
        PUSH(visitor->seen.arena, visitor->exprs, &formula->expr);
    PUSH(visitor->arena, visitor->kernel->formulas, formula);
    return formula->variables = variables & ALL_KERNEL_VARIABLES & ~formula->over;
}

const Store *store_to(const Kernel *kernel, const Buffer *buffer) {
    FOR_EACH (store, kernel->stores)
        if ((*store)->access.buffer == buffer)
            return *store;
    return NULL;
}

bool touches_output_of(const Kernel *kernel, const Kernel *other) {
    FOR_EACH (buffer, kernel->buffers)
        if (store_to(other, *buffer))
            return true;
    return false;
}

bool kernel_touches(const Kernel *kernel, const Buffer *buffer) {
    FOR_EACH (own, kernel->buffers)
        if (*own == buffer)
            return true;
    return false;
}

bool kernels_conflict(const Kernel *a, const Kernel *b) {
    return settles_count(a) || settles_count(b) || touches_output_of(a, b) ||
           touches_output_of(b, a);
}

bool is_read_among(const Kernels *kernels, const Buffer *buffer) {
    FOR_EACH (kernel, *kernels)
        if (kernel_touches(*kernel, buffer) && !store_to(*kernel, buffer))
            return true;
    return false;
}

ExprList kernel_find_uses(Arena *arena, Arena *scratch, Kernel *kernel) {
    Visitor visitor = {arena, kernel, .seen = map_start(scratch)};
    kernel->formulas.count = kernel->buffers.count = 0;
    FOR_EACH (store, kernel->stores) {
        visit_formula(&visitor, (*store)->value);
        visit_access(&visitor, &(*store)->access);
    }
    return visitor.exprs;
}
