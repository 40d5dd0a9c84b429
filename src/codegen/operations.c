/* Spells elementwise operators on scalars and vectors. */
#include "codegen/coder.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

const char *register_type(DType dtype) {
    return dtype_info[register_dtype(dtype)].short_name;
}

const char *memory_type(DType dtype) {
    return dtype == BOOL ? "u8" : is_half(dtype) ? "u16" : dtype_info[dtype].short_name;
}

Value define(Coder *coder, DType dtype, bool vector, const char *format, ...) {
    Text text = text_start(coder->arena);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&text, format, arguments);
    va_end(arguments);
    Value value = {fresh_name(coder, vector ? 'v' : 'x'), vector};
    emit(coder, "%s%s %s = %s;", vector ? "v" : "", register_type(dtype), value.name, text.chars);
    return value;
}

Value define_once(Coder *coder, DType dtype, const char *text) {
    const Value *known = recall(coder, text, strlen(text));
    return known ? *known
                 : remember(coder, text, strlen(text), define(coder, dtype, true, "%s", text));
}

Value constant_value(Coder *coder, DType dtype, Scalar value) {
    Text text = text_start(coder->arena);
    text_add(&text, "((%s)", register_type(dtype));
    if (!is_float(dtype)) {
        if (value.integer == INT64_MIN)
            text_add(&text, "0x8000000000000000");
        else
            text_add(&text, "%" PRId64, dtype == BOOL ? -value.integer : value.integer);
    } else if (isfinite(value.real)) {
        size_t start = text.length;
        text_add_real(&text, value.real);
        text_add(&text, "%s", strpbrk(text.chars + start, ".e") ? "" : ".0");
    } else {
        text_add(&text, "%s%s", signbit(value.real) ? "-" : "",
                 isnan(value.real) ? "__builtin_nan(\"\")" : "__builtin_inf()");
    }
    text_add(&text, ")");
    return (Value){text.chars, false};
}

Value as_vector(Coder *coder, DType dtype, Value value) {
    if (value.vector)
        return value;
    return define_once(
        coder, dtype,
        string_format(coder->arena, "splat_%s(%s)", register_type(dtype), value.name));
}

const char *in_lane(Coder *coder, Value value) {
    return value.vector ? string_format(coder->arena, "%s[i%d]", value.name, VARIABLE_LANE)
                        : value.name;
}

const char *lanes_open(Coder *coder, DType dtype, const Point *point) {
    const char *lanes = fresh_name(coder, 'l');
    emit(coder, "%s %s[LANES]%s;", register_type(dtype), lanes,
         expr_is(point->active, coder->device->lanes) ? "" : " = {0}");
    scope_open(coder, 0, "for (i64 i%d = 0; i%d < %s; i%d++) {", VARIABLE_LANE, VARIABLE_LANE,
               spell(coder, point->active), VARIABLE_LANE);
    return lanes;
}

Value lanes_close(Coder *coder, DType dtype, const char *lanes, const char *element) {
    emit(coder, "%s[i%d] = %s;", lanes, VARIABLE_LANE, element);
    scope_close(coder);
    return define(coder, dtype, true, "load_%s(%s)", register_type(dtype), lanes);
}

static const char *infix_of(Op op, DType dtype) {
    switch (op) {
    case OP_add: return "+";
    case OP_sub: return "-";
    case OP_mul: return "*";
    case OP_div: return is_float(dtype) ? "/" : NULL;
    case OP_bit_and: return "&";
    case OP_bit_or: return "|";
    case OP_bit_xor: return "^";
    case OP_eq: return "==";
    case OP_ne: return "!=";
    case OP_lt: return "<";
    case OP_le: return "<=";
    default: return NULL;
    }
}

Value combine(Coder *coder, Op op, DType dtype, Value a, Value b) {
    bool vector = a.vector || b.vector;
    a = vector ? as_vector(coder, dtype, a) : a;
    b = vector ? as_vector(coder, dtype, b) : b;
    const char *infix = infix_of(op, dtype);
    if (!infix)
        return define(coder, dtype, vector, "%s%s_%s(%s, %s)", vector ? "v" : "", op_info[op].name,
                      register_type(dtype), a.name, b.name);
    if (op_info[op].class != CLASS_COMPARISON)
        return define(coder, dtype, vector, "%s %s %s", a.name, infix, b.name);
    return define(coder, BOOL, vector, vector ? "CONVERT(%s %s %s, vi32)" : "-(%s %s %s)", a.name,
                  infix, b.name);
}

/* Scalars use the vector's function too, so that an element's value never depends on its place. */
static Value call_on_vectors(Coder *coder, const char *function, DType from, DType to, int count,
                             const Value *operands) {
    Text arguments = text_start(coder->arena);
    bool vector = false;
    for (int i = 0; i < count; i++) {
        vector |= operands[i].vector;
        text_add(&arguments, "%s%s", i ? ", " : "", as_vector(coder, from, operands[i]).name);
    }
    return define(coder, to, vector, "v%s_%s(%s)%s", function, register_type(from), arguments.chars,
                  vector ? "" : "[0]");
}

static Value cast(Coder *coder, DType from, DType to, Value x) {
    if (to == BOOL)
        return combine(coder, OP_ne, from, x, constant_value(coder, from, (Scalar){0}));
    if (from == BOOL)
        x = define(coder, I32, x.vector, "-%s", x.name);
    if (is_float(from) && !is_float(to)) {
        x = call_on_vectors(coder, "truncate", from, I64, 1, &x);
        from = I64;
    }
    if (register_dtype(from) != register_dtype(to))
        x = x.vector ? define(coder, to, true, "CONVERT(%s, v%s)", x.name, register_type(to))
                     : define(coder, to, false, "(%s)%s", register_type(to), x.name);
    if (to == register_dtype(to))
        return x;
    const char *wide = as_vector(coder, to, x).name;
    return define(coder, to, x.vector, "as_%s(%s)%s", dtype_info[to].short_name, wide,
                  x.vector ? "" : "[0]");
}

static bool has_vector_function(Op op, DType dtype) {
    static const Op for_f32[] = {OP_sqrt,  OP_floor, OP_ceil,  OP_trunc, OP_rint, OP_exp,
                                 OP_expm1, OP_log,   OP_log1p, OP_tanh,  OP_erf,  OP_copysign,
                                 OP_sin,   OP_cos,   OP_pow,   OP_exp2,  OP_log2, OP_log10};
    for (int i = 0; i < COUNT_OF(for_f32); i++)
        if (op == for_f32[i] && dtype == F32)
            return true;
    return op == OP_abs;
}

static void fault_if(Coder *coder, const char *condition, int site, const char *index,
                     const char *extent) {
    scope_open(coder, 0, "if (__builtin_expect(%s, 0)) {", condition);
    emit(coder, "fault[0] = %d, fault[1] = %s, fault[2] = %s;", site + 1, index, extent);
    emit(coder, "return;");
    scope_close(coder);
}

/* The C library's function, or the prelude's for integers. */
static Value call_on_lanes(Coder *coder, const Formula *formula, const Value *operands,
                           const Point *point) {
    DType dtype = formula->dtype;
    Op op = formula->op;
    int last = formula->operand_count - 1;
    bool vector = operands[0].vector || operands[last].vector;
    const char *lanes = vector ? lanes_open(coder, dtype, point) : NULL;
    const char *a = in_lane(coder, operands[0]), *b = in_lane(coder, operands[last]);
    if (!is_float(dtype) && (op == OP_div || op == OP_fmod))
        fault_if(coder, string_format(coder->arena, "%s == 0", b), formula->site, "0", "-1");
    const char *function =
        op == OP_lgamma ? "log_gamma"
        : is_float(dtype)
            ? string_format(coder->arena, "__builtin_%s%s", op_info[op].name,
                            dtype == F32 ? "f" : "")
            : string_format(coder->arena, "%s_%s", op_info[op].name, register_type(dtype));
    const char *call =
        string_format(coder->arena, "%s(%s%s%s)", function, a, last ? ", " : "", last ? b : "");
    return vector ? lanes_close(coder, dtype, lanes, call)
                  : define(coder, dtype, false, "%s", call);
}

static Value choose(Coder *coder, DType dtype, const Value *operands) {
    if (!operands[0].vector && !operands[1].vector && !operands[2].vector)
        return define(coder, dtype, false, "%s ? %s : %s", operands[0].name, operands[1].name,
                      operands[2].name);
    const char *names[3];
    for (int i = 0; i < 3; i++)
        names[i] = as_vector(coder, i ? dtype : BOOL, operands[i]).name;
    return define(coder, dtype, true, "select_%s(%s, %s, %s)", register_type(dtype), names[0],
                  names[1], names[2]);
}

static bool is_number(const Formula *formula) {
    return formula->kind == FORMULA_CONSTANT && formula->dtype == F32 &&
           !isnan(formula->constant.real);
}

static bool is_plain_shift(const Formula *formula) {
    const Formula *count = formula->operands[1];
    return (formula->op == OP_shift_left || formula->op == OP_shift_right) &&
           count->kind == FORMULA_CONSTANT && count->constant.integer >= 0 &&
           count->constant.integer < 8 * (int64_t)dtype_info[formula->dtype].bytes;
}

Value apply(Coder *coder, const Formula *formula, const Value *operands, const Point *point) {
    Op op = formula->op;
    DType dtype = formula->operands[formula->operand_count - 1]->dtype;
    bool extreme = op == OP_maximum || op == OP_minimum;
    if (op == OP_cast)
        return cast(coder, dtype, formula->dtype, operands[0]);
    if (op == OP_where)
        return choose(coder, dtype, operands);
    if (op == OP_neg || op == OP_bit_not)
        return define(coder, dtype, operands[0].vector, "%c%s", op == OP_neg ? '-' : '~',
                      operands[0].name);
    if (extreme && is_number(formula->operands[1]))
        return call_on_vectors(coder, op == OP_maximum ? "at_least" : "at_most", dtype, dtype, 2,
                               operands);
    if (op == OP_fma || op == OP_round_within)
        return call_on_vectors(coder, op_info[op].name, F32, formula->dtype, 3, operands);
    if (is_plain_shift(formula))
        return define(coder, dtype, operands[0].vector, "%s %s %s", operands[0].name,
                      op == OP_shift_left ? "<<" : ">>", operands[1].name);
    if (extreme || infix_of(op, dtype))
        return combine(coder, op, dtype, operands[0], operands[1]);
    if (has_vector_function(op, dtype))
        return call_on_vectors(coder, op_info[op].name, dtype, dtype, formula->operand_count,
                               operands);
    return call_on_lanes(coder, formula, operands, point);
}

Value check_index(Coder *coder, const Formula *check, Value index, const Point *point) {
    const char *lanes = index.vector ? lanes_open(coder, I64, point) : NULL;
    const char *given = in_lane(coder, index), *extent = spell(coder, check->expr);
    Value found = check->wraps
                      ? define(coder, I64, false, "%s + (%s < 0 ? %s : 0)", given, given, extent)
                      : define(coder, I64, false, "%s", given);
    fault_if(coder, string_format(coder->arena, "(u64)%s >= (u64)(%s)", found.name, extent),
             check->site, given, extent);
    return index.vector ? lanes_close(coder, I64, lanes, found.name) : found;
}
