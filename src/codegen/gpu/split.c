/* Makes two kernels of one whose sums are shared between blocks. The first stores each block's part
 * of each sum. The second adds the parts in a fixed order, and does the rest. */
#include "codegen/gpu/work.h"

#include "lower/uses.h"

typedef struct {
    Arena *arena;
    ExprPool *pool;
    SplitKernel kernels;
    Expr place;    /* of an element among all of one part */
    Expr elements; /* in a part */
    int splits;
    int variable; /* counts the parts in the second kernel */
    Map copies;
} Splitter;

static Expr offset_in_part(const Splitter *s, int variable) {
    return expr_add(expr_mul(expr_variable(s->pool, variable, fixed(s->splits)), s->elements),
                    s->place);
}

static Formula *sum_of_parts(Splitter *s, Formula *reduction) {
    Kernel *first = s->kernels.parts;
    Buffer *buffer = NEW(s->arena, Buffer);
    *buffer = (Buffer){.id = -1 - first->stores.count,
                       .kind = BUFFER_WORKING,
                       .dtype = reduction->dtype,
                       .count = expr_times(s->elements, s->splits)};
    Store *store = NEW(s->arena, Store);
    *store = (Store){{buffer, .offset = offset_in_part(s, GPU_SPLIT)}, reduction};
    PUSH(s->arena, first->stores, store);

    Formula *load = NEW(s->arena, Formula), *sum = NEW(s->arena, Formula);
    *load = (Formula){.kind = FORMULA_LOAD,
                      .dtype = reduction->dtype,
                      .access = {buffer, .offset = offset_in_part(s, s->variable)}};
    *sum = (Formula){.kind = FORMULA_REDUCE,
                     .dtype = reduction->dtype,
                     .op = reduction->op,
                     .operand_count = 1,
                     .operands = {load},
                     .over = VARIABLE(s->variable)};
    return sum;
}

static Formula *copy_formula(Splitter *s, Formula *formula) {
    Formula **copy = (Formula **)map_slot(&s->copies, &formula, sizeof formula);
    if (*copy)
        return *copy;
    if (is_reduction(formula))
        return *copy = sum_of_parts(s, formula);
    *copy = arena_copy(s->arena, formula, 1, sizeof *formula);
    for (int i = 0; i < formula->operand_count; i++)
        (*copy)->operands[i] = copy_formula(s, formula->operands[i]);
    Access *access = &(*copy)->access;
    access->lookups = NEW_ARRAY(s->arena, Formula *, access->lookup_count);
    for (int i = 0; i < access->lookup_count; i++)
        access->lookups[i] = copy_formula(s, formula->access.lookups[i]);
    return *copy;
}

Kernel *gpu_emptied(Arena *arena, const Kernel *kernel) {
    Kernel *copy = arena_copy(arena, kernel, 1, sizeof *kernel);
    copy->stores = (__typeof__(copy->stores)){0};
    copy->formulas = (__typeof__(copy->formulas)){0};
    copy->buffers = (__typeof__(copy->buffers)){0};
    return copy;
}

SplitKernel gpu_split(Arena *arena, ExprPool *pool, const Kernel *kernel, int splits) {
    Splitter s = {arena,
                  pool,
                  {gpu_emptied(arena, kernel), gpu_emptied(arena, kernel)},
                  .elements = kernel_count(kernel, kernel->axes),
                  .splits = splits,
                  .copies = map_start(arena)};
    for (int id = 0; id < kernel->variable_count; id++) {
        Expr extent = kernel->extents[id];
        if (kernel->axes & VARIABLE(id)) {
            s.place = expr_add(expr_mul(s.place, extent), expr_variable(pool, id, extent));
        } else {
            s.kernels.whole->extents[id] = fixed(1);
            s.variable = id;
        }
    }
    s.kernels.whole->extents[s.variable] = fixed(splits);
    FOR_EACH (store, kernel->stores) {
        Store *copy = arena_copy(arena, *store, 1, sizeof **store);
        copy->value = copy_formula(&s, copy->value);
        PUSH(arena, s.kernels.whole->stores, copy);
    }
    kernel_find_uses(arena, arena, s.kernels.parts);
    kernel_find_uses(arena, arena, s.kernels.whole);
    return s.kernels;
}
