/* Makes two kernels of attention whose keys are shared between more blocks than a cluster has. The
 * first stores each part's sums, with the greatest score that their weights are relative to, and
 * the total of those. The second joins the parts in a fixed order. */
#include "codegen/gpu/attention_tiling.h"

#include "lower/uses.h"

#include <math.h>

typedef struct {
    Arena *arena;
    ExprPool *pool;
    Kernel *parts;
    DType dtype;
    int splits;
} Splitter;

/* Only `zero_empty` tells the second kernel what to make of a row without weights. */
bool gpu_can_split_attention(const Kernel *kernel) {
    const Node *node = kernel->subject;
    return node->at->attention.gives == GIVES_RESULT &&
           (node->at->attention.zero_empty || expr_low(extent_of(node->inputs[1], 2)) > 0);
}

static Formula *made(const Splitter *s, Formula formula) {
    formula.dtype = formula.op == OP_eq ? BOOL : s->dtype;
    while (formula.operand_count < COUNT_OF(formula.operands) &&
           formula.operands[formula.operand_count])
        formula.operand_count++;
    return arena_copy(s->arena, &formula, 1, sizeof formula);
}

#define APPLIED(s, operation, ...) \
    made(s, (Formula){FORMULA_APPLY, .op = operation, .operands = {__VA_ARGS__}})

static Formula *reduced(const Splitter *s, Op op, Variables over, Formula *x) {
    return made(s, (Formula){FORMULA_REDUCE, .op = op, .operands = {x}, .over = over});
}

static Formula *zero_if_equal(const Splitter *s, Formula *x, double value, Formula *otherwise) {
    Formula *other = made(s, (Formula){FORMULA_CONSTANT, .constant.real = value});
    return APPLIED(s, OP_where, APPLIED(s, OP_eq, x, other),
                   made(s, (Formula){.kind = FORMULA_CONSTANT}), otherwise);
}

static Expr offset_of(const Splitter *s, Variables axes, int part) {
    Expr offset = expr_variable(s->pool, part, fixed(s->splits));
    for (int id = 0; id < s->parts->variable_count; id++)
        if (axes & VARIABLE(id))
            offset = expr_add(expr_mul(offset, s->parts->extents[id]),
                              expr_variable(s->pool, id, s->parts->extents[id]));
    return offset;
}

static Buffer *store_parts(const Splitter *s, Variables axes, Formula *value) {
    Buffer *buffer = NEW(s->arena, Buffer);
    *buffer = (Buffer){.id = -1 - s->parts->stores.count,
                       .kind = BUFFER_WORKING,
                       .dtype = s->dtype,
                       .count = expr_times(kernel_count(s->parts, axes), s->splits)};
    Store *store = NEW(s->arena, Store);
    *store = (Store){{buffer, .offset = offset_of(s, axes, GPU_SPLIT)}, value};
    PUSH(s->arena, s->parts->stores, store);
    return buffer;
}

static Formula *load_part(const Splitter *s, Buffer *buffer, Variables axes, int part) {
    return made(s, (Formula){FORMULA_LOAD, .access = {buffer, .offset = offset_of(s, axes, part)}});
}

SplitKernel gpu_split_attention(Arena *arena, ExprPool *pool, const Kernel *kernel, int splits) {
    Store *last = arena_copy(arena, kernel->stores.items[0], 1, sizeof *last);
    Formula **slot = &last->value;
    if (last->value->kind != FORMULA_PRODUCT) {
        last->value = arena_copy(arena, last->value, 1, sizeof *last->value);
        slot = &last->value->operands[0];
    }
    Formula *product = *slot, *score = product->operands[0];
    Splitter s = {arena, pool, gpu_emptied(arena, kernel), product->dtype, splits};
    Variables all = kernel->axes, rows = all & ~gpu_find_attention(kernel).result.columns;
    Buffer *sums = store_parts(&s, all, product);
    Buffer *peaks = store_parts(&s, rows, reduced(&s, OP_maximum, product->over, score));
    Buffer *totals = store_parts(&s, rows, reduced(&s, OP_add, product->over, score));

    /* The variables of the keys and of the head now count the parts. */
    Kernel *whole = gpu_emptied(arena, kernel);
    int first = kernel->variable_count - 2, second = first + 1;
    whole->kind = KERNEL_MAP;
    whole->extents[first] = whole->extents[second] = fixed(splits);
    Formula *peak = reduced(&s, OP_maximum, VARIABLE(first), load_part(&s, peaks, rows, first));
    Formula *weight = APPLIED(&s, OP_exp,
                              APPLIED(&s, OP_sub, load_part(&s, peaks, rows, second),
                                      zero_if_equal(&s, peak, -INFINITY, peak)));
    Formula *sum = reduced(&s, OP_add, VARIABLE(second),
                           APPLIED(&s, OP_mul, weight, load_part(&s, sums, all, second)));
    Formula *total = reduced(&s, OP_add, VARIABLE(second),
                             APPLIED(&s, OP_mul, weight, load_part(&s, totals, rows, second)));
    *slot = APPLIED(&s, OP_div, sum, total);
    if (kernel->subject->at->attention.zero_empty)
        *slot = zero_if_equal(&s, total, 0, *slot);
    PUSH(arena, whole->stores, last);
    kernel_find_uses(arena, arena, s.parts);
    kernel_find_uses(arena, arena, whole);
    return (SplitKernel){s.parts, whole};
}
