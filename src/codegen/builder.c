/* Leaves, statements and scopes. */
#include "codegen/builder.h"

#include "base/integer.h"
#include "codegen/print.h"
#include "lower/uses.h"

#include <string.h>

static Value numbered_variable(Builder *b, ValueType type, const char *name, int number) {
    return ir_make(b->arena,
                   (struct ValueNode){VALUE_VARIABLE, type, .name = name, .number = number});
}

static void enter(Builder *b, Statement *statement, Variables defines) {
    Scope scope = {b->scope, statement, defines, map_start(b->arena)};
    b->scope = arena_copy(b->arena, &scope, 1, sizeof scope);
}

Builder builder_start(Arena *arena, ExprPool *pool, const Device *device, const Kernel *kernel,
                      const Backend *backend) {
    Builder b = {arena,
                 pool,
                 device,
                 kernel,
                 backend,
                 .function = NEW(arena, Function),
                 NEW_ARRAY(arena, Value, kernel->buffers.count)};
    enter(&b, &b.function->block, 0);
    for (int i = 0; i < kernel->buffers.count; i++) {
        const Buffer *buffer = kernel->buffers.items[i];
        ValueType type = pointer_to(memory_type(buffer->dtype, 1), SPACE_GLOBAL);
        type.read_only = !store_to(kernel, buffer);
        b.buffers[i] = numbered_variable(&b, type, "b", i);
    }
    b.function->iteration = index_variable(&b, VARIABLE_ITERATION);
    int64_t lookups = kernel->stores.items[0]->access.lookup_count;
    FOR_EACH (formula, kernel->formulas)
        lookups = max_int(lookups, (*formula)->access.lookup_count);
    for (int i = 0; i < lookups; i++)
        declare(&b, index_variable(&b, VARIABLE_LOOKUP + i), NULL);
    return b;
}

Value buffer_pointer(const Builder *b, const Buffer *buffer) {
    int i = 0;
    while (b->kernel->buffers.items[i] != buffer)
        i++;
    return b->buffers[i];
}

Value number(Builder *b, int64_t value) {
    return ir_number(b->arena, value);
}

Value constant(Builder *b, DType dtype, Scalar value) {
    if (dtype == BOOL)
        value.integer = -value.integer;
    return ir_make(b->arena, (struct ValueNode){VALUE_CONSTANT, register_type(dtype, false),
                                                .constant = value});
}

static void mention_symbol(Builder *b, int id) {
    Function *function = b->function;
    int at = 0;
    while (at < function->symbols.count && function->symbols.items[at] < id)
        at++;
    if (at < function->symbols.count && function->symbols.items[at] == id)
        return;
    PUSH(b->arena, function->symbols, id);
    int *place = &function->symbols.items[at];
    memmove(place + 1, place, (size_t)(function->symbols.count - 1 - at) * sizeof id);
    *place = id;
}

static void note_large_index(Builder *b, Expr terms) {
    Function *function = b->function;
    FOR_EACH (known, function->large_indices)
        if (expr_same(*known, terms))
            return;
    PUSH(b->arena, function->large_indices, terms);
    function->has_narrow_indices = expr_magnitude(terms, NULL) <= NARROW_INDEX_LIMIT;
}

static void note_index(Builder *b, Expr e, bool is_computed) {
    const int64_t limit = NARROW_INDEX_LIMIT;
    Expr terms = {0, e.terms};
    if (e.constant < -limit || e.constant > limit)
        b->function->has_narrow_indices = false;
    if (b->function->has_narrow_indices && (expr_low(terms) < -limit || expr_high(terms) > limit))
        note_large_index(b, terms);
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        for (int j = 0; j < term->degree; j++) {
            const Atom *atom = term->factors[j];
            if (atom->kind == ATOM_SYMBOL && is_computed)
                mention_symbol(b, atom->id);
            if (atom->kind > ATOM_VARIABLE) {
                note_index(b, atom->a, is_computed);
                note_index(b, atom->b, is_computed);
            }
        }
    }
}

void require_index_range(Builder *b, Expr e) {
    note_index(b, e, false);
}

Value index_of(Builder *b, Expr e) {
    note_index(b, e, true);
    return ir_make(b->arena, (struct ValueNode){VALUE_INDEX, IR_TYPE(INDEX), .index = e});
}

Value variable(Builder *b, ValueType type, const char *name) {
    return numbered_variable(b, type, name, -1);
}

Value fresh_variable(Builder *b, ValueType type, const char *prefix) {
    return numbered_variable(b, type, prefix, b->names++);
}

Value index_variable(Builder *b, int id) {
    return numbered_variable(b, IR_TYPE(INDEX), "i", id);
}

Value list_of(Builder *b, int count, const Value *elements) {
    return ir_make(b->arena, (struct ValueNode){VALUE_LIST, .count = count, elements});
}

Value call_with(Builder *b, ValueType type, const char *name, DType dtype, const Value *operands) {
    int count = 0;
    while (operands[count])
        count++;
    return ir_make(b->arena, (struct ValueNode){VALUE_CALL, type, .name = name, dtype,
                                                .count = count, operands});
}

void add_statement(Builder *b, Statement statement) {
    PUSH(b->arena, b->scope->statement->body,
         arena_copy(b->arena, &statement, 1, sizeof statement));
}

Value declare(Builder *b, Value variable, Value initial) {
    add_statement(b, (Statement){.kind = STATEMENT_DECLARE, {variable, initial}});
    return variable;
}

Value let(Builder *b, ValueType type, const char *name, Value initial) {
    return declare(b, variable(b, type, name), initial);
}

Value define(Builder *b, Value value) {
    return declare(b, fresh_variable(b, value->type, value->type.vector ? "v" : "x"), value);
}

Value define_once(Builder *b, Value value) {
    Text key = print_value(b->arena, value);
    Value known = recall(b, key.chars, key.length);
    return known ? known : remember(b, key.chars, key.length, define(b, value));
}

void assign(Builder *b, Value target, Value value) {
    add_statement(b, (Statement){.kind = STATEMENT_ASSIGN, {target, value}});
}

void leave_if(Builder *b, StatementKind kind, Value condition) {
    open_if(b, 0, condition);
    add_statement(b, (Statement){.kind = kind});
    close_scopes(b, 1);
}

void skip_from(Builder *b, Value x, Value end) {
    leave_if(b, STATEMENT_CONTINUE, ir_operate(x, IR_GE, end));
}

static void open_scope(Builder *b, Variables defines, Statement statement) {
    enter(b, arena_copy(b->arena, &statement, 1, sizeof statement), defines);
}

void open_block(Builder *b, Variables defines) {
    open_scope(b, defines, (Statement){.kind = STATEMENT_BLOCK});
}

void open_if(Builder *b, Variables defines, Value condition) {
    open_scope(b, defines, (Statement){.kind = STATEMENT_IF, {condition}});
}

Value open_loop(Builder *b, Value counter, Value start, Value end, int64_t stride, Unroll unroll) {
    open_scope(
        b, 0,
        (Statement){.kind = STATEMENT_LOOP, {counter, start, end, number(b, stride)}, unroll});
    return counter;
}

void close_scopes(Builder *b, int count) {
    for (int i = 0; i < count; i++) {
        const Statement *closed = b->scope->statement;
        b->scope = b->scope->parent;
        PUSH(b->arena, b->scope->statement->body, closed);
    }
}

Scope *scope_defining(const Builder *b, Variables variables) {
    Scope *scope = b->scope;
    while (scope->parent && !(scope->defines & variables))
        scope = scope->parent;
    return scope;
}

Value recall(const Builder *b, const void *key, size_t key_bytes) {
    Value value = NULL;
    for (const Scope *scope = b->scope; scope && !value; scope = scope->parent)
        value = map_find(&scope->known, key, key_bytes);
    return value;
}

Value remember(Builder *b, const void *key, size_t key_bytes, Value value) {
    *map_slot(&b->scope->known, key, key_bytes) = (void *)value;
    return value;
}
