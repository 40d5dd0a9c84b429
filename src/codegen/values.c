/* Computes each formula once for each distinct point that it is needed at. */
#include "codegen/coder.h"

typedef struct {
    const Formula *formula;
    Expr parts[KERNEL_VARIABLES + 1];
} Key;

Expr at_point(Expr e, const Point *point) {
    return expr_substitute(e, ALL_KERNEL_VARIABLES, point->values);
}

/* The loops' variables that the formula depends on at this point. */
static Variables needed_variables(const Formula *formula, const Point *point) {
    Variables needed = 0;
    for (int id = 0; id < KERNEL_VARIABLES; id++)
        if (formula->variables & VARIABLE(id))
            needed |= expr_variables(point->values[id]);
    return needed;
}

bool varies_by_lane(const Formula *formula, const Point *point) {
    return needed_variables(formula, point) & VARIABLE(VARIABLE_LANE);
}

/* Returns the key's size. */
static size_t make_key(const Formula *formula, const Point *point, Key *key) {
    int count = 0;
    key->formula = formula;
    for (int id = 0; id < KERNEL_VARIABLES; id++)
        if (formula->variables & VARIABLE(id))
            key->parts[count++] = point->values[id];
    if (varies_by_lane(formula, point))
        key->parts[count++] = point->active;
    return offsetof(Key, parts) + (size_t)count * sizeof(Expr);
}

const Value *recall_formula(const Coder *coder, const Formula *formula, const Point *point) {
    Key key;
    return recall(coder, &key, make_key(formula, point, &key));
}

void remember_formula(Coder *coder, const Formula *formula, const Point *point, Value value) {
    Key key;
    remember(coder, &key, make_key(formula, point, &key), value);
}

static Value index_value(Coder *coder, Expr index, const Point *point) {
    Expr stride;
    if (!(expr_variables(index) & VARIABLE(VARIABLE_LANE)))
        return define(coder, I64, false, "%s", spell(coder, index));
    if (!expr_stride(index, VARIABLE_LANE, &stride)) {
        const char *lanes = lanes_open(coder, I64, point);
        return lanes_close(coder, I64, lanes, spell(coder, index));
    }
    const char *first = spell(coder, expr_sub(index, expr_mul(stride, lane_variable(coder))));
    return define(coder, I64, true, "splat_i64(%s) + CONVERT(lane_numbers(), vi64) * splat_i64(%s)",
                  first, spell(coder, stride));
}

static Value compute(Coder *coder, const Formula *formula, const Point *point) {
    Value operands[3] = {0};
    for (int i = 0; i < formula->operand_count && !is_reduction(formula); i++)
        operands[i] = value_of(coder, formula->operands[i], point);
    switch (formula->kind) {
    case FORMULA_CONSTANT: return constant_value(coder, formula->dtype, formula->constant);
    case FORMULA_INDEX: return index_value(coder, at_point(formula->expr, point), point);
    case FORMULA_LOAD: return load_value(coder, formula, point);
    case FORMULA_APPLY: return apply(coder, formula, operands, point);
    case FORMULA_CHECK: return check_index(coder, formula, operands[0], point);
    case FORMULA_REDUCE:
    case FORMULA_PRODUCT: return reduce_alone(coder, formula, point);
    }
    unreachable();
}

Scope *hoisting_scope(const Coder *coder, const Formula *formula, const Point *point) {
    return scope_defining(coder, needed_variables(formula, point) |
                                     kernel_unmentioned_variables(coder->kernel));
}

/* The compiler would load it again after every store, which might have changed it. A tile with sums
 * has no register to spare for it. */
static bool is_fixed_element(const Coder *coder, const Formula *formula) {
    if (formula->kind != FORMULA_LOAD || formula->variables || formula->access.lookup_count ||
        coder->kernel->kind != KERNEL_MAP || coder->kernel->overwrites)
        return false;
    FOR_EACH (other, coder->kernel->formulas)
        if (is_reduction(*other))
            return false;
    return true;
}

Value value_of(Coder *coder, const Formula *formula, const Point *point) {
    const Value *known = recall_formula(coder, formula, point);
    if (known)
        return *known;
    Scope *here = coder->scope;
    if (formula->hoisted || is_fixed_element(coder, formula))
        coder->scope = hoisting_scope(coder, formula, point);
    Value value = compute(coder, formula, point);
    remember_formula(coder, formula, point, value);
    coder->scope = here;
    return value;
}
