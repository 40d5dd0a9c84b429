/* The values of formulas at a strand's points. Each is computed once, and the points share a load
 * or a store wherever their elements adjoin. */
#include "codegen/gpu/writer.h"

#include "base/integer.h"

const char *gpu_run_type(Writer *w, DType dtype, int width) {
    return width > 1 ? string_format(w->arena, "%sx%d", memory_type(dtype), width)
                     : memory_type(dtype);
}

const char *gpu_element(Writer *w, const char *run, int width, int lane) {
    return width > 1 ? string_format(w->arena, "%s.e[%d]", run, lane) : run;
}

const char *gpu_buffer_name(Writer *w, const Buffer *buffer) {
    int place = 0;
    while (w->kernel->buffers.items[place] != buffer)
        place++;
    return string_format(w->arena, "b%d", place);
}

Expr gpu_offset(const Access *access, const Point *point) {
    return expr_rejoin(at_point(access->offset, point));
}

const char *gpu_inside_border(Writer *w, const Access *access, const Point *point) {
    const char *inside = "1", *type = w->coder->narrow_indices ? "u32" : "u64";
    for (int i = 0; access->border && i < access->border->count; i++)
        inside = string_format(w->arena, "%s & ((%s)(%s) < (%s)(%s))", inside, type,
                               gpu_spell(w, at_point(access->border->indices[i], point)), type,
                               gpu_spell(w, access->border->extents[i]));
    return inside;
}

const char *gpu_border_element(Writer *w, const Formula *load) {
    const Border *border = load->access.border;
    if (!border || !border->value.integer)
        return NULL;
    return gpu_narrow(w, load->dtype, gpu_constant(w, load->dtype, border->value));
}

static bool same_value(const Formula *formula, const Point *a, const Point *b) {
    for (int id = 0; id < KERNEL_VARIABLES; id++)
        if ((formula->variables & VARIABLE(id)) && !expr_same(a->values[id], b->values[id]))
            return false;
    return true;
}

static bool adjoin(const Access *access, const Point *points, int width) {
    Expr first = gpu_offset(access, points);
    for (int lane = 1; lane < width; lane++) {
        if (!expr_same(gpu_offset(access, &points[lane]), expr_plus(first, lane)))
            return false;
        for (int i = 0; i < access->lookup_count; i++)
            if (!same_value(access->lookups[i], points, &points[lane]))
                return false;
        for (int i = 0; access->border && i < access->border->count; i++)
            if (!expr_same(at_point(access->border->indices[i], points),
                           at_point(access->border->indices[i], &points[lane])))
                return false;
    }
    return expr_is(expr_mod(first, fixed(width)), 0);
}

/* How many of the lanes around this one can be accessed at once. */
static int width_around(const Access *access, Strand strand, int lane) {
    int width = (int)min_int(strand.width, ACCESS_BYTES / dtype_info[access->buffer->dtype].bytes);
    while (width > 1 && !adjoin(access, &strand.points[lane - lane % width], width))
        width /= 2;
    return width;
}

/* Gives the lookups their values, and returns what must go before the access as its guard. */
static const char *guard_of(Writer *w, const Access *access, Strand strand, int lane) {
    const char *indices[MAX_RANK];
    for (int i = 0; i < access->lookup_count; i++)
        indices[i] = gpu_value(w, access->lookups[i], strand, lane);
    Text guard = text_start(w->arena);
    if (access->border)
        text_add(&guard, "if (%s) ", gpu_inside_border(w, access, &strand.points[lane]));
    for (int i = 0; i < access->lookup_count; i++) {
        emit(w->coder, "i%d = %s;", VARIABLE_LOOKUP + i, indices[i]);
        text_add(&guard, "%s%s >= 0%s", i ? " && " : "if (", indices[i],
                 i + 1 < access->lookup_count ? "" : ") ");
    }
    return guard.chars;
}

static const char *memory_at(Writer *w, const Access *access, const Point *point, int width) {
    const char *buffer = gpu_buffer_name(w, access->buffer);
    const char *offset = gpu_spell(w, gpu_offset(access, point));
    if (width == 1)
        return string_format(w->arena, "%s[%s]", buffer, offset);
    return string_format(w->arena, "*(GLOBAL %s *)(%s + (%s))",
                         gpu_run_type(w, access->buffer->dtype, width), buffer, offset);
}

static const char *load(Writer *w, const Formula *formula, Strand strand, int lane) {
    const Access *access = &formula->access;
    int width = width_around(access, strand, lane), first = lane - lane % width;
    const char *guard = guard_of(w, access, strand, first), *run = fresh_name(w->coder, 'r');
    const char *type = gpu_run_type(w, formula->dtype, width), *wanted = NULL;
    const char *memory = memory_at(w, access, &strand.points[first], width);
    const char *outside = gpu_border_element(w, formula);
    if (*guard) {
        emit(w->coder, "%s %s = {0};", type, run);
        for (int i = 0; i < width && outside; i++)
            emit(w->coder, "%s = %s;", gpu_element(w, run, width, i), outside);
        emit(w->coder, "%s%s = %s;", guard, run, memory);
    } else {
        emit(w->coder, "const %s %s = %s;", type, run, memory);
    }
    for (int i = 0; i < width; i++) {
        const char *element = gpu_widen(w, formula->dtype, gpu_element(w, run, width, i));
        const char *name = define(w->coder, formula->dtype, false, "%s", element).name;
        gpu_set_value(w, formula, &strand.points[first + i], name);
        wanted = first + i == lane ? name : wanted;
    }
    return wanted;
}

static const char *reduce_in_thread(Writer *w, const Formula *reduction, Point *point) {
    Total total = gpu_start_total(w, reduction);
    Strand terms = gpu_open_runs(w, (Strand){point, 1}, reduction->over, 1, "0", 1);
    gpu_accumulate(w, reduction, total, terms, 0);
    gpu_close(w, 1);
    return total.name;
}

static const char *compute(Writer *w, const Formula *formula, Strand strand, int lane) {
    const char *operands[3] = {0};
    for (int i = 0; i < formula->operand_count && !is_reduction(formula); i++)
        operands[i] = gpu_value(w, formula->operands[i], strand, lane);
    Point *point = &strand.points[lane];
    switch (formula->kind) {
    case FORMULA_CONSTANT: return gpu_constant(w, formula->dtype, formula->constant);
    case FORMULA_INDEX:
        return define(w->coder, I64, false, "%s", gpu_spell(w, at_point(formula->expr, point)))
            .name;
    case FORMULA_LOAD: return load(w, formula, strand, lane);
    case FORMULA_APPLY: return gpu_apply(w, formula, operands);
    case FORMULA_CHECK: return gpu_check(w, formula, operands[0]);
    case FORMULA_REDUCE:
    case FORMULA_PRODUCT: return reduce_in_thread(w, formula, point);
    }
    unreachable();
}

void gpu_set_value(Writer *w, const Formula *formula, const Point *point, const char *name) {
    remember_formula(w->coder, formula, point, (Value){name, false});
}

const char *gpu_value(Writer *w, const Formula *formula, Strand strand, int lane) {
    Coder *coder = w->coder;
    const Point *point = &strand.points[lane];
    const Value *known = recall_formula(coder, formula, point);
    if (known)
        return known->name;
    Scope *here = coder->scope;
    if (formula->hoisted)
        coder->scope = hoisting_scope(coder, formula, point);
    const char *name = compute(w, formula, strand, lane);
    gpu_set_value(w, formula, point, name);
    coder->scope = here;
    return name;
}

static void store_lanes(Writer *w, const Store *store, Strand strand, int first, int width) {
    DType dtype = store->access.buffer->dtype;
    const char *run = fresh_name(w->coder, 'r');
    emit(w->coder, "%s %s;", gpu_run_type(w, dtype, width), run);
    for (int i = 0; i < width; i++) {
        const char *value = gpu_value(w, unrounded(store->value), strand, first + i);
        emit(w->coder, "%s = %s;", gpu_element(w, run, width, i), gpu_narrow(w, dtype, value));
    }
    const char *guard = guard_of(w, &store->access, strand, first);
    emit(w->coder, "%s%s = %s;", guard, memory_at(w, &store->access, &strand.points[first], width),
         run);
}

/* All the values come first, since a store may overwrite what another value reads. */
void gpu_store(Writer *w, Strand strand) {
    for (int lane = 0; lane < strand.width; lane++)
        FOR_EACH (store, w->kernel->stores)
            gpu_value(w, unrounded((*store)->value), strand, lane);
    FOR_EACH (store, w->kernel->stores) {
        for (int lane = 0, width; lane < strand.width; lane += width) {
            width = width_around(&(*store)->access, strand, lane);
            store_lanes(w, *store, strand, lane, width);
        }
    }
}
