/* Loads and stores. Neighbouring points share one wherever their elements adjoin. */
#include "codegen/gpu/backend.h"

#include "base/integer.h"

int gpu_take_shared(Builder *b, int bytes) {
    int offset = b->gpu->shared_used;
    b->gpu->shared_used += (int)ceil_div(bytes, ACCESS_BYTES) * ACCESS_BYTES;
    b->function->shared_bytes = (int)max_int(b->function->shared_bytes, b->gpu->shared_used);
    return offset;
}

Value gpu_shared(Builder *b, int offset) {
    return ir_plus(variable(b, pointer_to(IR_TYPE(U8), SPACE_SHARED), "shared"), offset);
}

Value gpu_shared_array(Builder *b, const char *name, DType dtype, int offset) {
    ValueType type = pointer_to(memory_type(dtype, 1), SPACE_SHARED);
    return let(b, type, name, ir_cast(type, gpu_shared(b, offset)));
}

Value gpu_widen(Builder *b, DType dtype, Value element) {
    if (dtype != BOOL && !is_half(dtype))
        return element;
    return CALL_FOR(b, register_type(dtype, false), "from", dtype, element);
}

Value gpu_narrow(Builder *b, DType dtype, Value value) {
    if (dtype != BOOL && !is_half(dtype))
        return ir_cast(memory_type(dtype, 1), value);
    return CALL_FOR(b, memory_type(dtype, 1), "to", dtype, value);
}

Value gpu_element(Value run, int place) {
    return run->type.run ? ir_element_at(run, place) : run;
}

Value gpu_inside_border(Builder *b, const Access *access, const Point *point, Value inside) {
    for (int i = 0; access->border && i < access->border->count; i++) {
        ValueType type = IR_TYPE(UNSIGNED_INDEX);
        Value index = ir_cast(type, index_of(b, at_point(access->border->indices[i], point)));
        Value extent = ir_cast(type, index_of(b, access->border->extents[i]));
        inside = ir_operate(inside, IR_BIT_AND, ir_operate(index, IR_LT, extent));
    }
    return inside;
}

Value gpu_border_element(Builder *b, const Formula *load) {
    const Border *border = load->access.border;
    if (!border || !border->value.integer)
        return NULL;
    return gpu_narrow(b, load->dtype, constant(b, load->dtype, border->value));
}

static bool same_value(const Formula *formula, const Point *one, const Point *other) {
    for (int id = 0; id < KERNEL_VARIABLES; id++)
        if ((formula->variables & VARIABLE(id)) && !expr_same(one->values[id], other->values[id]))
            return false;
    return true;
}

static bool adjoin(const Access *access, const Point *points, int width) {
    Expr first = offset_at(access, points);
    for (int place = 1; place < width; place++) {
        if (!expr_same(offset_at(access, &points[place]), expr_plus(first, place)))
            return false;
        for (int i = 0; i < access->lookup_count; i++)
            if (!same_value(access->lookups[i], points, &points[place]))
                return false;
        for (int i = 0; access->border && i < access->border->count; i++)
            if (!expr_same(at_point(access->border->indices[i], points),
                           at_point(access->border->indices[i], &points[place])))
                return false;
    }
    return expr_is(expr_mod(first, fixed(width)), 0);
}

/* How many of the points around this one can be accessed at once. */
static int width_around(const Access *access, const Point *point) {
    int width = (int)min_int(point->width, ACCESS_BYTES / dtype_info[access->buffer->dtype].bytes);
    while (width > 1 && !adjoin(access, point - point->place % width, width))
        width /= 2;
    return width;
}

static Value both(Value first, Value second) {
    return first ? ir_operate(first, IR_AND, second) : second;
}

/* Gives the lookups their values, and returns the condition on which memory is touched, or NULL. */
static Value guard_of(Builder *b, const Access *access, const Point *point) {
    Value indices[MAX_RANK],
        guard = access->border ? gpu_inside_border(b, access, point, number(b, 1)) : NULL;
    for (int i = 0; i < access->lookup_count; i++)
        indices[i] = value_of(b, access->lookups[i], point);
    for (int i = 0; i < access->lookup_count; i++) {
        assign(b, index_variable(b, VARIABLE_LOOKUP + i), indices[i]);
        guard = both(guard, ir_operate_with(indices[i], IR_GE, 0));
    }
    return guard;
}

static void assign_if(Builder *b, Value guard, Value target, Value value) {
    if (guard)
        open_if(b, 0, guard);
    assign(b, target, value);
    close_scopes(b, guard != NULL);
}

static Value memory_at(Builder *b, const Access *access, const Point *point, int width) {
    Value buffer = buffer_pointer(b, access->buffer);
    Value offset = index_of(b, offset_at(access, point));
    return width == 1
               ? ir_element(buffer, offset)
               : ir_dereference(memory_type(access->buffer->dtype, width), ir_add(buffer, offset));
}

Value gpu_load(Builder *b, const Formula *load, const Point *point) {
    int width = width_around(&load->access, point);
    const Point *first = point - point->place % width;
    Value guard = guard_of(b, &load->access, first), outside = gpu_border_element(b, load);
    Value memory = memory_at(b, &load->access, first, width);
    Value run =
        declare(b, fresh_variable(b, memory->type, "r"), guard ? list_of(b, 0, NULL) : memory);
    for (int i = 0; i < width && outside; i++)
        assign(b, gpu_element(run, i), outside);
    if (guard)
        assign_if(b, guard, run, memory);
    for (int i = 0; i < width; i++)
        remember_formula(b, load, &first[i],
                         declare(b, fresh_variable(b, register_type(load->dtype, false), "x"),
                                 gpu_widen(b, load->dtype, gpu_element(run, i))));
    return recall_formula(b, load, point);
}

/* A value of a whole row is stored where this is 0, at the row's first element. */
static Expr distance_along_row(const Builder *b, const Store *store, const Point *point) {
    Variables along = b->kernel->axes & ~expr_variables(store->access.offset);
    Expr distance = fixed(0);
    for (int id = 0; id < KERNEL_VARIABLES && b->kernel->kind == KERNEL_MAP; id++)
        if (along & VARIABLE(id))
            distance = expr_add(distance, point->values[id]);
    return distance;
}

static void store_run(Builder *b, const Store *store, const Point *first, int width) {
    DType dtype = store->access.buffer->dtype;
    Expr distance = distance_along_row(b, store, first);
    if (expr_low(distance) > 0)
        return;
    Value run = declare(b, fresh_variable(b, memory_type(dtype, width), "r"), NULL);
    for (int i = 0; i < width; i++)
        assign(b, gpu_element(run, i),
               gpu_narrow(b, dtype, value_of(b, unrounded(store->value), &first[i])));
    Value guard = guard_of(b, &store->access, first);
    if (!expr_is(distance, 0))
        guard = both(guard, ir_operate_with(index_of(b, distance), IR_EQ, 0));
    assign_if(b, guard, memory_at(b, &store->access, first, width), run);
}

/* All the values come first, since a store may overwrite what another value reads. */
void gpu_store(Builder *b, const Point *points) {
    for (int i = 0; i < points->width; i++)
        FOR_EACH (store, b->kernel->stores)
            value_of(b, unrounded((*store)->value), &points[i]);
    FOR_EACH (store, b->kernel->stores) {
        for (int i = 0, width; i < points->width; i += width) {
            width = width_around(&(*store)->access, &points[i]);
            store_run(b, *store, &points[i], width);
        }
    }
}
