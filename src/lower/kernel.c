#include "lower/kernel.h"

#include <math.h>

Expr kernel_count(const Kernel *kernel, Variables variables) {
    Expr count = fixed(1);
    for (int id = 0; id < kernel->variable_count; id++)
        if (variables & VARIABLE(id))
            count = expr_mul(count, kernel->extents[id]);
    return count;
}

double kernel_trips(const Kernel *kernel, Variables variables) {
    double trips = 1;
    for (int id = 0; id < kernel->variable_count; id++)
        if (variables & VARIABLE(id))
            trips *= (double)expr_hint(kernel->extents[id]);
    return trips;
}

Variables kernel_unmentioned_variables(const Kernel *kernel) {
    Variables variables = 0;
    for (int id = 0; id < kernel->variable_count; id++)
        if (expr_low(kernel->extents[id]) < 1 && expr_high(kernel->extents[id]) <= 1)
            variables |= VARIABLE(id);
    return variables & ~kernel->axes;
}

Scalar reduction_identity(const Formula *reduction) {
    DType dtype = reduction->dtype;
    Scalar neutral = scalar_convert((Scalar){.integer = reduction->op == OP_mul}, I64, dtype);
    return reduction->op == OP_maximum   ? scalar_lowest(dtype)
           : reduction->op == OP_minimum ? scalar_highest(dtype)
                                         : neutral;
}

double kernel_flops(const Kernel *kernel) {
    double flops = 0;
    FOR_EACH (item, kernel->formulas) {
        const Formula *formula = *item;
        if (formula->kind == FORMULA_PRODUCT)
            flops +=
                2 * kernel_trips(kernel, formula->over | formula->variables |
                                             (kernel->kind == KERNEL_ATTENTION ? 0 : kernel->axes));
        else if (formula->kind == FORMULA_REDUCE || formula->kind == FORMULA_APPLY)
            flops += kernel_trips(kernel, formula->variables | formula->over);
    }
    return flops;
}

static double elements_touched(const Kernel *kernel, const Buffer *buffer) {
    double elements = 0;
    FOR_EACH (formula, kernel->formulas)
        if ((*formula)->access.buffer == buffer)
            elements += kernel_trips(kernel, (*formula)->variables);
    FOR_EACH (store, kernel->stores)
        if ((*store)->access.buffer == buffer)
            elements +=
                kernel_trips(kernel, kernel->axes | expr_variables((*store)->access.offset));
    return fmin(elements, (double)expr_hint(buffer->count));
}

double kernel_bytes(const Kernel *kernel) {
    double bytes = 0;
    FOR_EACH (buffer, kernel->buffers)
        bytes += elements_touched(kernel, *buffer) * dtype_info[(*buffer)->dtype].bytes;
    return bytes;
}

static const char *formula_name(const Formula *formula) {
    switch (formula->kind) {
    case FORMULA_APPLY: return op_info[formula->op].name;
    case FORMULA_PRODUCT: return "contract";
    case FORMULA_CHECK: return "index";
    case FORMULA_REDUCE:
        return formula->op == OP_add       ? "sum"
               : formula->op == OP_mul     ? "product"
               : formula->op == OP_maximum ? "max"
                                           : "min";
    default: return NULL;
    }
}

static void describe_extents(Text *text, const Kernel *kernel, Variables variables) {
    Shape shape = {0};
    for (int id = 0; id < kernel->variable_count && shape.rank < MAX_RANK; id++)
        if (variables & VARIABLE(id))
            shape_push(&shape, kernel->extents[id]);
    text_add(text, "%s", shape_describe(text->arena, &shape));
}

char *kernel_describe(Arena *arena, const Kernel *kernel) {
    static const char *const kinds[] = {[KERNEL_MAP] = "",
                                        [KERNEL_SCATTER] = "scatter",
                                        [KERNEL_SCAN] = "scan",
                                        [KERNEL_SORT] = "sort",
                                        [KERNEL_ATTENTION] = "attention",
                                        [KERNEL_EXCHANGE] = "exchange",
                                        [KERNEL_AWAIT] = "await",
                                        [KERNEL_SUPPRESS] = ""};
    Text text = text_start(arena);
    text_add(&text, "%s", kernel->subject->op == OP_pack ? "pack" : kinds[kernel->kind]);
    Map named = map_start(arena);
    Variables over = 0;
    FOR_EACH (formula, kernel->formulas) {
        const char *name = formula_name(*formula);
        over = over ? over : (*formula)->over;
        if (name && !map_get(&named, name)) {
            text_add(&text, "%s%s", text.length ? "+" : "", name);
            map_put(&named, name, &named);
        }
    }
    const Formula *stored = kernel->stores.items[0]->value;
    if (!text.length)
        text_add(&text, "%s", stored->kind == FORMULA_LOAD ? "copy" : "fill");
    text_add(&text, " %s", dtype_info[stored->dtype].short_name);
    describe_extents(&text, kernel, kernel->axes);
    if (over) {
        text_add(&text, " over ");
        describe_extents(&text, kernel, over);
    }
    return text.chars;
}
