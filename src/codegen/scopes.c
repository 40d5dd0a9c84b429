/* Scopes, statements, and the spelling of index expressions. */
#include "codegen/coder.h"

#include <inttypes.h>

static void indent(Scope *scope, int depth) {
    text_add(&scope->text, "%*s", 2 * depth, "");
}

void emit(Coder *coder, const char *format, ...) {
    indent(coder->scope, coder->scope->depth);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&coder->scope->text, format, arguments);
    va_end(arguments);
    text_add(&coder->scope->text, "\n");
}

void scope_open(Coder *coder, Variables defines, const char *format, ...) {
    Scope *parent = coder->scope, *scope = NEW(coder->arena, Scope);
    *scope = (Scope){parent, parent->depth + 1, text_start(coder->arena), defines,
                     map_start(coder->arena)};
    indent(scope, parent->depth);
    va_list arguments;
    va_start(arguments, format);
    text_add_list(&scope->text, format, arguments);
    va_end(arguments);
    text_add(&scope->text, "\n");
    coder->scope = scope;
}

void scope_open_loop(Coder *coder, int variable, Expr count) {
    if (expr_is(count, 1))
        scope_open(coder, VARIABLE(variable), "{");
    else
        scope_open(coder, VARIABLE(variable), "for (i64 i%d = 0; i%d < %s; i%d++) {", variable,
                   variable, spell(coder, count), variable);
}

void scope_close(Coder *coder) {
    const Scope *scope = coder->scope;
    coder->scope = scope->parent;
    text_add_bytes(&coder->scope->text, scope->text.chars, scope->text.length);
    emit(coder, "}");
}

Scope *scope_defining(const Coder *coder, Variables variables) {
    Scope *scope = coder->scope;
    while (scope->parent && !(scope->defines & variables))
        scope = scope->parent;
    return scope;
}

const Value *recall(const Coder *coder, const void *key, size_t key_bytes) {
    const Value *value = NULL;
    for (const Scope *scope = coder->scope; scope && !value; scope = scope->parent)
        value = map_find(&scope->known, key, key_bytes);
    return value;
}

Value remember(Coder *coder, const void *key, size_t key_bytes, Value value) {
    *map_slot(&coder->scope->known, key, key_bytes) =
        arena_copy(coder->arena, &value, 1, sizeof value);
    return value;
}

const char *fresh_name(Coder *coder, char prefix) {
    return string_format(coder->arena, "%c%d", prefix, coder->names++);
}

Expr lane_variable(const Coder *coder) {
    return expr_variable(coder->pool, VARIABLE_LANE, fixed(coder->device->lanes));
}

static void mention_symbol(Coder *coder, int id) {
    FOR_EACH (symbol, coder->symbols)
        if (*symbol == id)
            return;
    PUSH(coder->arena, coder->symbols, id);
}

static void spell_atom(Coder *coder, Text *text, const Atom *atom) {
    static const char *const functions[] = {[ATOM_DIV] = "floor_div",
                                            [ATOM_MOD] = "floor_mod",
                                            [ATOM_MIN] = "minimum",
                                            [ATOM_MAX] = "maximum"};
    if (atom->kind == ATOM_SYMBOL)
        mention_symbol(coder, atom->id);
    if (atom->kind <= ATOM_VARIABLE) {
        text_add(text, "%c%d", atom->kind == ATOM_SYMBOL ? 's' : 'i', atom->id);
        return;
    }
    const char *a = spell(coder, atom->a), *b = spell(coder, atom->b);
    const char *type = coder->narrow_indices ? "i32" : "i64";
    if (atom->kind == ATOM_SCALE) {
        text_add(text, "(%s)((f64)(%s) * ", type, a);
        text_add_real(text, atom_factor(atom));
        text_add(text, ")");
        return;
    }
    if (atom->kind > ATOM_MOD || expr_low(atom->a) < 0 || expr_low(atom->b) < 0) {
        text_add(text, "%s_%s(%s, %s)", functions[atom->kind], type, a, b);
        return;
    }
    bool may_be_zero = expr_low(atom->b) == 0; /* which gives zero */
    if (may_be_zero)
        text_add(text, "((%s) == 0 ? 0 : ", b);
    text_add(text, "(%s)((%s)(%s) %c (%s))%s", type,
             expr_high(atom->a) <= INT32_MAX && expr_high(atom->b) <= INT32_MAX ? "u32" : "u64", a,
             atom->kind == ATOM_DIV ? '/' : '%', b, may_be_zero ? ")" : "");
}

const char *spell(Coder *coder, Expr e) {
    Text text = text_start(coder->arena);
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        text_add(&text, "%s", i ? " + " : "");
        if (term->coefficient != 1)
            text_add(&text, "%" PRId64 " * ", term->coefficient);
        for (int j = 0; j < term->degree; j++) {
            text_add(&text, "%s", j ? " * " : "");
            spell_atom(coder, &text, term->factors[j]);
        }
    }
    if (e.constant || !e.terms)
        text_add(&text, "%s%" PRId64, e.terms ? " + " : "", e.constant);
    return text.chars;
}
