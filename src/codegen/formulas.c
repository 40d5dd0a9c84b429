/* Computes each formula once for each distinct point that it is needed at. */
#include "codegen/builder.h"

typedef struct {
    const Formula *formula;
    Expr parts[KERNEL_VARIABLES + 1];
} Key;

Expr at_point(Expr e, const Point *point) {
    return expr_substitute(e, ALL_KERNEL_VARIABLES, point->values);
}

Expr offset_at(const Access *access, const Point *point) {
    return expr_rejoin(at_point(access->offset, point));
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

Value recall_formula(const Builder *b, const Formula *formula, const Point *point) {
    Key key;
    return recall(b, &key, make_key(formula, point, &key));
}

void remember_formula(Builder *b, const Formula *formula, const Point *point, Value value) {
    Key key;
    remember(b, &key, make_key(formula, point, &key), value);
}

static Value index_value(Builder *b, Expr index, const Point *point) {
    Expr stride;
    if (!(expr_variables(index) & VARIABLE(VARIABLE_LANE)))
        return declare(b, fresh_variable(b, IR_TYPE(I64), "x"), index_of(b, index));
    if (!expr_stride(index, VARIABLE_LANE, &stride))
        return finish_vector(b, I64, start_vector(b, I64, point), index_of(b, index));
    ValueType type = register_type(I64, true);
    Value first = index_of(b, expr_sub(index, expr_mul(stride, lane_variable(b))));
    Value lanes = CALL_FOR(b, register_type(I32, true), "lane_numbers", ANY_DTYPE, NULL);
    Value steps = ir_operate(ir_cast(type, lanes), IR_MUL,
                             CALL_FOR(b, type, "splat", I64, index_of(b, stride)));
    return define(b, ir_add(CALL_FOR(b, type, "splat", I64, first), steps));
}

static Value compute(Builder *b, const Formula *formula, const Point *point) {
    Value operands[3] = {0};
    for (int i = 0; i < formula->operand_count && !is_reduction(formula); i++)
        operands[i] = value_of(b, formula->operands[i], point);
    switch (formula->kind) {
    case FORMULA_CONSTANT: return constant(b, formula->dtype, formula->constant);
    case FORMULA_INDEX: return index_value(b, at_point(formula->expr, point), point);
    case FORMULA_LOAD: return b->backend->load(b, formula, point);
    case FORMULA_APPLY: return apply(b, formula, operands, point);
    case FORMULA_CHECK: return check_index(b, formula, operands[0], point);
    case FORMULA_REDUCE:
    case FORMULA_PRODUCT: return b->backend->reduce(b, formula, point);
    }
    unreachable();
}

Value value_of(Builder *b, const Formula *formula, const Point *point) {
    Value value = recall_formula(b, formula, point);
    if (value)
        return value;
    Scope *here = b->scope;
    bool is_fixed_load =
        formula->kind == FORMULA_LOAD && !formula->variables && !formula->access.lookup_count;
    if (formula->hoisted || (is_fixed_load && b->hoists_fixed_loads))
        b->scope = scope_defining(b, needed_variables(formula, point) |
                                         kernel_unmentioned_variables(b->kernel));
    value = compute(b, formula, point);
    remember_formula(b, formula, point, value);
    b->scope = here;
    return value;
}

Value start_total(Builder *b, const Formula *reduction, bool vector) {
    DType dtype = register_dtype(reduction->dtype);
    Value identity = constant(b, reduction->dtype, reduction_identity(reduction));
    return define(b, vector ? CALL_FOR(b, register_type(dtype, true), "splat", dtype, identity)
                            : identity);
}

/* It may be codes, which meet floats. */
static Value factor_of(Builder *b, const Formula *product, int side, Value x) {
    if (register_dtype(product->operands[side]->dtype) == product->dtype)
        return x;
    return define_once(b, ir_cast(register_type(product->dtype, x->type.vector), x));
}

/* Whether the device multiplies and adds these in one instruction. */
static bool fuses(const Builder *b, const Formula *product, Value total) {
    bool has_bytes = product->operands[0]->dtype == U8 && product->operands[1]->dtype == I8;
    return !b->backend->has_vectors || (total->type.vector && (product->dtype == F32 || has_bytes));
}

void accumulate(Builder *b, const Formula *reduction, const Point *point, Value total,
                bool masked) {
    DType dtype = reduction->dtype;
    Value term = value_of(b, reduction->operands[0], point);
    if (reduction->kind == FORMULA_PRODUCT) {
        Value factor = value_of(b, reduction->operands[1], point);
        term = factor_of(b, reduction, 0, term);
        factor = factor_of(b, reduction, 1, factor);
        if (fuses(b, reduction, total) && !masked) {
            term = total->type.vector ? as_vector(b, dtype, term) : term;
            factor = total->type.vector ? as_vector(b, dtype, factor) : factor;
            assign(b, total, multiply_add(dtype, term, factor, total));
            return;
        }
        term = combine(b, OP_mul, dtype, term, factor);
    }
    Value next = combine(b, reduction->op, dtype, total, term);
    if (masked) {
        Value mask = CALL_FOR(b, register_type(BOOL, true), "first_lanes", ANY_DTYPE,
                              index_of(b, point->active));
        next = ir_apply(OP_where, dtype, total->type, 3, (Value[]){mask, next, total});
    }
    assign(b, total, next);
}
