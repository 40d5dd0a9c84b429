/* A function such as exp is one long chain of dependent instructions. Compilers keep the order that
 * they are given, and a processor looks only a little way ahead, so a tile's vectors go through
 * each step together. */
#include "codegen/cpu/backend.h"

#include "base/integer.h"

enum { MOST_TOGETHER = 4 }; /* as in prelude/functions.h */

static bool is_pending(const Builder *b, const Formula *formula, const Point *points, int count) {
    if (!is_long_function(formula) || formula->hoisted || (formula->variables & ~b->kernel->axes))
        return false;
    for (int i = 0; i < count; i++)
        if (!varies_by_lane(formula, &points[i]) || recall_formula(b, formula, &points[i]))
            return false;
    return true;
}

/* A loop keeps the vectors in memory, which leaves the registers to those that are at work. */
static void call_in_groups(Builder *b, Op op, Value vectors, int count) {
    const char *name = string_format(b->arena, "each_%s", op_info[op].name);
    int64_t group = ceil_div(count, ceil_div(count, MOST_TOGETHER)), left = count % group;
    Value first = open_loop(b, fresh_variable(b, IR_TYPE(INDEX), "x"), number(b, 0),
                            number(b, count - left), group, UNROLL_NEVER);
    PERFORM(b, name, F32, ir_add(vectors, first), number(b, group));
    close_scopes(b, 1);
    if (left)
        PERFORM(b, name, F32, ir_plus(vectors, count - left), number(b, left));
}

static void compute_together(Builder *b, const Formula *function, const Point *points, int count) {
    Value vectors = fresh_variable(b, array_of(register_type(F32, true), count), "t");
    declare(b, vectors, NULL);
    for (int i = 0; i < count; i++)
        assign(b, ir_element_at(vectors, i),
               as_vector(b, F32, value_of(b, function->operands[0], &points[i])));
    call_in_groups(b, function->op, vectors, count);
    for (int i = 0; i < count; i++)
        remember_formula(b, function, &points[i], ir_element_at(vectors, i));
}

void interleave_functions(Builder *b, const Point *points, int count) {
    if (count == 1 || b->kernel->kind != KERNEL_MAP || kernel_unmentioned_variables(b->kernel))
        return;
    FOR_EACH (formula, b->kernel->formulas)
        if (is_pending(b, *formula, points, count))
            compute_together(b, *formula, points, count);
}
