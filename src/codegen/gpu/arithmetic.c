/* Spells elementwise operators on a thread's scalars. */
#include "codegen/gpu/writer.h"

#include <math.h>

const char *gpu_constant(Writer *w, DType dtype, Scalar value) {
    if (!is_float(dtype) || isfinite(value.real))
        return constant_value(w->coder, dtype, value).name;
    return string_format(w->arena, "((%s)f32_of_u32(0x%s%s00000u))", register_type(dtype),
                         signbit(value.real) ? "ff" : "7f", isnan(value.real) ? "c" : "8");
}

const char *gpu_combine(Writer *w, Op op, DType dtype, const char *a, const char *b) {
    if (!is_float(dtype) && op_info[op].class == CLASS_ARITHMETIC)
        return define(w->coder, dtype, false, "%s_%s(%s, %s)", op_info[op].name,
                      register_type(dtype), a, b)
            .name;
    return combine(w->coder, op, dtype, (Value){a, false}, (Value){b, false}).name;
}

const char *gpu_multiply_add(Writer *w, DType dtype, const char *a, const char *b,
                             const char *sum) {
    const char *type = register_type(dtype);
    if (is_float(dtype))
        return string_format(w->arena, "MATH_%s(fma)(%s, %s, %s)", type, a, b, sum);
    return string_format(w->arena, "add_%s(mul_%s(%s, %s), %s)", type, type, a, b, sum);
}

const char *gpu_widen(Writer *w, DType dtype, const char *element) {
    if (dtype != BOOL && !is_half(dtype))
        return element;
    return string_format(w->arena, "from_%s(%s)", dtype_info[dtype].short_name, element);
}

const char *gpu_narrow(Writer *w, DType dtype, const char *value) {
    return string_format(w->arena, dtype == BOOL || is_half(dtype) ? "to_%s(%s)" : "(%s)(%s)",
                         dtype_info[dtype].short_name, value);
}

static const char *cast(Writer *w, const Formula *from, DType to, const char *x) {
    if (to == BOOL)
        return string_format(w->arena, "-(%s != 0)", x);
    if (from->dtype == BOOL)
        x = string_format(w->arena, "-%s", x);
    if (!is_float(from->dtype) || is_float(to))
        return gpu_widen(w, to, gpu_narrow(w, to, x));
    return gpu_narrow(w, to,
                      string_format(w->arena, "truncate_%s(%s)", register_type(from->dtype), x));
}

static const char *expression_of(Writer *w, const Formula *formula, const char *const *operands) {
    Op op = formula->op;
    DType dtype = formula->operands[formula->operand_count - 1]->dtype;
    const char *a = operands[0], *type = register_type(dtype);
    const char *all =
        formula->operand_count > 1 ? string_format(w->arena, "%s, %s", a, operands[1]) : a;
    if (op == OP_cast)
        return cast(w, formula->operands[0], formula->dtype, a);
    if (op == OP_where)
        return string_format(w->arena, "%s ? %s : %s", a, operands[1], operands[2]);
    if (op == OP_fma)
        return gpu_multiply_add(w, dtype, a, operands[1], operands[2]);
    if (op == OP_round_within)
        return string_format(w->arena, "round_within(%s, %s)", all, operands[2]);
    if (op == OP_bit_not || (op == OP_neg && is_float(dtype)))
        return string_format(w->arena, "%c%s", op == OP_neg ? '-' : '~', a);
    if (!is_float(dtype))
        return string_format(w->arena, "%s_%s(%s)", op_info[op].name, type, all);
    return string_format(w->arena, "MATH_%s(%s)(%s)", type,
                         op == OP_abs ? "fabs" : op_info[op].name, all);
}

const char *gpu_apply(Writer *w, const Formula *formula, const char *const *operands) {
    Op op = formula->op;
    DType dtype = formula->operands[0]->dtype;
    if ((op == OP_div || op == OP_fmod) && !is_float(dtype))
        emit(w->coder, "if (%s == 0) report(fault, launch, %d, 0, -1);", operands[1],
             formula->site + 1);
    bool is_call = op == OP_pow || op == OP_fmod || op_info[op].class == CLASS_FUNCTION;
    if (formula->operand_count == 2 && !is_call)
        return gpu_combine(w, op, dtype, operands[0], operands[1]);
    return define(w->coder, formula->dtype, false, "%s", expression_of(w, formula, operands)).name;
}

const char *gpu_check(Writer *w, const Formula *check, const char *index) {
    Coder *coder = w->coder;
    const char *extent = gpu_spell(w, check->expr);
    Value found = check->wraps
                      ? define(coder, I64, false, "%s + (%s < 0 ? %s : 0)", index, index, extent)
                      : define(coder, I64, false, "%s", index);
    scope_open(coder, 0, "if ((u64)%s >= (u64)(%s)) {", found.name, extent);
    emit(coder, "report(fault, launch, %d, %s, %s);", check->site + 1, index, extent);
    emit(coder, "%s = -1;", found.name);
    scope_close(coder);
    return found.name;
}
