#include "lower/survey.h"

typedef struct {
    Arena *arena;
    Kernel *kernel;
    Map seen;
    ExprList exprs;
} Survey;

static bool is_new(Survey *survey, const void *thing) {
    void **slot = map_slot(&survey->seen, &thing, sizeof thing);
    bool unseen = !*slot;
    *slot = survey;
    return unseen;
}

static Variables visit_formula(Survey *survey, Formula *formula);

static Variables visit_access(Survey *survey, Access *access) {
    Variables variables = expr_variables(access->offset);
    for (int i = 0; i < access->lookup_count; i++)
        variables |= visit_formula(survey, access->lookups[i]);
    for (int i = 0; access->border && i < access->border->count; i++) {
        variables |= expr_variables(access->border->indices[i]);
        PUSH(survey->seen.arena, survey->exprs, &access->border->indices[i]);
    }
    if (is_new(survey, access->buffer))
        PUSH(survey->arena, survey->kernel->buffers, access->buffer);
    PUSH(survey->seen.arena, survey->exprs, &access->offset);
    return variables;
}

static Variables visit_formula(Survey *survey, Formula *formula) {
    ensure(formula);
    if (!is_new(survey, formula))
        return formula->variables;
    Variables variables = expr_variables(formula->expr);
    for (int i = 0; i < formula->operand_count; i++)
        variables |= visit_formula(survey, formula->operands[i]);
    if (formula->kind == FORMULA_LOAD)
        variables |= visit_access(survey, &formula->access);
    if (formula->kind == FORMULA_INDEX)
        PUSH(survey->seen.arena, survey->exprs, &formula->expr);
    PUSH(survey->arena, survey->kernel->formulas, formula);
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
    return touches_output_of(a, b) || touches_output_of(b, a);
}

bool is_read_among(const Kernels *kernels, const Buffer *buffer) {
    FOR_EACH (kernel, *kernels)
        if (kernel_touches(*kernel, buffer) && !store_to(*kernel, buffer))
            return true;
    return false;
}

ExprList survey_kernel(Arena *arena, Arena *scratch, Kernel *kernel) {
    Survey survey = {arena, kernel, .seen = map_start(scratch)};
    kernel->formulas.count = kernel->buffers.count = 0;
    FOR_EACH (store, kernel->stores) {
        visit_formula(&survey, (*store)->value);
        visit_access(&survey, &(*store)->access);
    }
    return survey.exprs;
}
