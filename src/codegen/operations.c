/* Elementwise operators on scalars and vectors. What a device lacks is rewritten away here. */
#include "codegen/builder.h"

#include <math.h>

static bool has_vector(int count, const Value *operands) {
    for (int i = 0; i < count; i++)
        if (operands[i]->type.vector)
            return true;
    return false;
}

/* For an op that vectors have as scalars do. */
static Value apply_plainly(Builder *b, Op op, DType dtype, int count, const Value *operands) {
    bool vector = has_vector(count, operands);
    Value alike[3] = {0};
    for (int i = 0; i < count; i++)
        alike[i] =
            vector ? as_vector(b, op == OP_where && !i ? BOOL : dtype, operands[i]) : operands[i];
    DType result = op_info[op].class == CLASS_COMPARISON ? BOOL : dtype;
    return define(b, ir_apply(op, dtype, register_type(result, vector), count, alike));
}

Value combine(Builder *b, Op op, DType dtype, Value x, Value y) {
    return apply_plainly(b, op, dtype, 2, (Value[]){x, y});
}

Value multiply_add(DType dtype, Value x, Value y, Value sum) {
    if (is_float(dtype) || sum->type.vector)
        return ir_apply(OP_fma, dtype, sum->type, 3, (Value[]){x, y, sum});
    Value product = ir_apply(OP_mul, dtype, sum->type, 2, (Value[]){x, y});
    return ir_apply(OP_add, dtype, sum->type, 2, (Value[]){product, sum});
}

/* The prelude's function for `dtype`. Where there are vectors a scalar uses theirs, so that an
 * element's value never depends on its place. */
static Value call_prelude(Builder *b, const char *name, DType dtype, DType result, int count,
                          const Value *operands) {
    bool widens = b->backend->has_vectors;
    Value arguments[4] = {0};
    for (int i = 0; i < count; i++)
        arguments[i] = widens ? as_vector(b, dtype, operands[i]) : operands[i];
    Value call = call_with(b, register_type(result, widens),
                           widens ? string_format(b->arena, "v%s", name) : name, dtype, arguments);
    return define(b, widens && !has_vector(count, operands) ? ir_element_at(call, 0) : call);
}

static Value cast(Builder *b, DType from, DType to, Value x) {
    if (to == BOOL)
        return combine(b, OP_ne, from, x, constant(b, from, (Scalar){0}));
    if (from == BOOL)
        x = apply_plainly(b, OP_neg, I32, 1, &x);
    if (is_float(from) && !is_float(to)) {
        x = call_prelude(b, "truncate", register_dtype(from), I64, 1, &x);
        from = I64;
    }
    if (register_dtype(from) != register_dtype(to))
        x = define(b, ir_cast(register_type(to, x->type.vector), x));
    return to == register_dtype(to) ? x : call_prelude(b, "round_to", to, to, 1, &x);
}

/* Leaves the branch open. */
static void open_fault(Builder *b, Value condition, int site, Value index, Value extent) {
    open_if(b, 0, condition);
    b->scope->statement->is_rare = true;
    add_statement(b, (Statement){.kind = STATEMENT_FAULT, {number(b, site + 1), index, extent}});
}

/* For an op that only scalars have. */
static Value apply_by_lanes(Builder *b, const Formula *formula, const Value *operands,
                            const Point *point) {
    DType dtype = formula->dtype;
    int count = formula->operand_count;
    Value lanes = has_vector(count, operands) ? start_vector(b, dtype, point) : NULL;
    Value scalars[3] = {0};
    for (int i = 0; i < count; i++)
        scalars[i] = in_lane(b, operands[i]);
    if (!is_float(dtype) && (formula->op == OP_div || formula->op == OP_fmod)) {
        open_fault(b, ir_operate_with(scalars[1], IR_EQ, 0), formula->site, number(b, 0),
                   number(b, -1));
        close_scopes(b, 1);
    }
    Value result = ir_apply(formula->op, dtype, register_type(dtype, false), count, scalars);
    return lanes ? finish_vector(b, dtype, lanes, result) : define(b, result);
}

static bool is_plain(Op op, DType dtype) {
    static const Op ops[] = {OP_add,     OP_sub,     OP_mul,     OP_neg,    OP_maximum, OP_minimum,
                             OP_bit_not, OP_bit_and, OP_bit_xor, OP_bit_or, OP_where};
    for (int i = 0; i < COUNT_OF(ops); i++)
        if (op == ops[i])
            return true;
    return op_info[op].class == CLASS_COMPARISON || (op == OP_div && is_float(dtype));
}

/* The name of the prelude's function on vectors, or NULL. */
static const char *vector_function(const Formula *formula, DType dtype) {
    static const Op for_f32[] = {OP_sqrt, OP_floor, OP_ceil, OP_trunc, OP_rint, OP_exp, OP_expm1,
                                 OP_log,  OP_log1p, OP_tanh, OP_erf,   OP_sin,  OP_cos, OP_copysign,
                                 OP_pow,  OP_exp2,  OP_log2, OP_fma,   OP_log10};
    Op op = formula->op;
    const Formula *bound = formula->operands[1];
    if ((op == OP_maximum || op == OP_minimum) && bound->kind == FORMULA_CONSTANT &&
        bound->dtype == F32 && !isnan(bound->constant.real))
        return op == OP_maximum ? "at_least" : "at_most";
    bool has = op == OP_abs || op_info[op].class == CLASS_ACTIVATION;
    for (int i = 0; i < COUNT_OF(for_f32); i++)
        has |= op == for_f32[i] && dtype == F32;
    return has ? op_info[op].name : NULL;
}

/* A vector's lanes can all be shifted by a count within their width. */
static bool is_uniform_shift(const Formula *formula) {
    const Formula *count = formula->operands[1];
    return (formula->op == OP_shift_left || formula->op == OP_shift_right) &&
           count->kind == FORMULA_CONSTANT && count->constant.integer >= 0 &&
           count->constant.integer < 8 * (int64_t)dtype_info[formula->dtype].bytes;
}

Value apply(Builder *b, const Formula *formula, const Value *operands, const Point *point) {
    Op op = formula->op;
    int count = formula->operand_count;
    DType dtype = formula->operands[count - 1]->dtype;
    if (op == OP_cast)
        return cast(b, dtype, formula->dtype, operands[0]);
    const char *function = op == OP_round_within     ? op_info[op].name
                           : b->backend->has_vectors ? vector_function(formula, dtype)
                                                     : NULL;
    if (function)
        return call_prelude(b, function, register_dtype(dtype), formula->dtype, count, operands);
    if (operands[0]->type.vector && is_uniform_shift(formula))
        return define(b, ir_apply(op, dtype, operands[0]->type, count, operands));
    return is_plain(op, dtype) ? apply_plainly(b, op, dtype, count, operands)
                               : apply_by_lanes(b, formula, operands, point);
}

Value check_index(Builder *b, const Formula *check, Value index, const Point *point) {
    Value lanes = index->type.vector ? start_vector(b, I64, point) : NULL;
    Value given = in_lane(b, index), extent = index_of(b, check->expr);
    Value wrapped =
        ir_add(given, ir_select(ir_operate_with(given, IR_LT, 0), extent, number(b, 0)));
    Value found = declare(b, fresh_variable(b, IR_TYPE(I64), "x"), check->wraps ? wrapped : given);
    Value is_outside =
        ir_operate(ir_cast(IR_TYPE(U64), found), IR_GE, ir_cast(IR_TYPE(U64), extent));
    open_fault(b, is_outside, check->site, given, extent);
    assign(b, found, number(b, -1));
    close_scopes(b, 1);
    return lanes ? finish_vector(b, I64, lanes, found) : found;
}
