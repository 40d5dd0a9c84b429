/* The canonical form, and sums and products. */
#include "graph/expr_internal.h"

#include "base/map.h"

#include <string.h>

/* Far beyond any real size or index; they keep a hostile file from exhausting time or stack. */
enum { MAX_TERMS = 128, MAX_DEPTH = 64, MAX_SIZE = 1 << 18 };

struct ExprPool {
    Arena *arena;
    Map atoms, sums;
};

ExprPool *expr_pool_create(Arena *arena) {
    ExprPool *pool = NEW(arena, ExprPool);
    *pool = (ExprPool){arena, map_start(arena), map_start(arena)};
    return pool;
}

static _Noreturn void too_complex(void) {
    unsupported("a size or index expression is too complex");
}

static int64_t size_of(Expr e) {
    return e.terms ? e.terms->size : 0;
}

static Expr intern_terms(const Term *term, int count, int64_t constant) {
    if (!count)
        return fixed(constant);
    ExprPool *pool = term[0].factors[0]->pool;
    size_t bytes = (size_t)count * sizeof *term;
    void **slot = map_slot(&pool->sums, term, bytes);
    if (*slot)
        return (Expr){constant, *slot};
    Terms *terms = arena_alloc(pool->arena, 1, sizeof *terms + bytes);
    terms->pool = pool;
    terms->count = count;
    memcpy(terms->term, term, bytes);
    for (int i = 0; i < count; i++) {
        int64_t hint = term[i].coefficient;
        terms->hash = hash_mix(terms->hash, (uint64_t)term[i].coefficient);
        for (int j = 0; j < term[i].degree; j++) {
            const Atom *atom = term[i].factors[j];
            terms->hash = hash_mix(terms->hash, atom->hash);
            terms->variables |= atom->variables;
            terms->has_count |=
                atom->is_count || (atom->kind > ATOM_VARIABLE &&
                                   (expr_has_count(atom->a) || expr_has_count(atom->b)));
            terms->depth = (int)max_int(terms->depth, atom->depth);
            terms->size +=
                1 + (atom->kind > ATOM_VARIABLE ? size_of(atom->a) + size_of(atom->b) : 0);
            hint = checked_mul(hint, atom->hint);
        }
        terms->hint = checked_add(terms->hint, hint);
    }
    if (terms->size > MAX_SIZE)
        too_complex();
    bound_terms(terms);
    *slot = terms;
    return (Expr){constant, terms};
}

Expr expr_of_term(const Term *term) {
    if (!term->degree || !term->coefficient)
        return fixed(term->coefficient);
    return intern_terms(term, 1, 0);
}

Expr expr_of_atom(const Atom *atom) {
    return expr_of_term(&(Term){1, 1, {atom}});
}

Term term_without(const Term *term, int factor) {
    Term rest = {.coefficient = term->coefficient};
    for (int i = 0; i < term->degree; i++)
        if (i != factor)
            rest.factors[rest.degree++] = term->factors[i];
    return rest;
}

static uint64_t hash_expr(uint64_t hash, Expr e) {
    return hash_mix(hash_mix(hash, (uint64_t)e.constant), e.terms ? e.terms->hash : 0);
}

static Expr intern_atom(ExprPool *pool, Atom atom) {
    struct {
        int64_t kind, id, is_count, low, high, hint;
        Expr a, b;
    } key = {atom.kind, atom.id, atom.is_count, atom.low, atom.high, atom.hint, atom.a, atom.b};
    void **slot = map_slot(&pool->atoms, &key, sizeof key);
    if (*slot)
        return expr_of_atom(*slot);
    atom.pool = pool;
    /* Leaves sort by kind and id, which reads well; the rest by structure. */
    atom.hash = (uint64_t)atom.kind << 56 | (uint64_t)atom.id << 32 |
                hash_expr(hash_expr(0, atom.a), atom.b) >> (atom.kind <= ATOM_VARIABLE ? 32 : 8);
    if (atom.kind == ATOM_VARIABLE) {
        atom.variables = (Variables)1 << atom.id;
    } else if (atom.kind != ATOM_SYMBOL) {
        atom.variables = expr_variables(atom.a) | expr_variables(atom.b);
        atom.hint = atom_apply(atom.kind, expr_hint(atom.a), expr_hint(atom.b));
        atom.depth = 1 + (int)max_int(atom.a.terms ? atom.a.terms->depth : 0,
                                      atom.b.terms ? atom.b.terms->depth : 0);
        if (atom.depth > MAX_DEPTH)
            too_complex();
    }
    bound_atom(&atom);
    if (atom.kind > ATOM_VARIABLE && atom.low == atom.high && atom.low != INT64_MAX)
        return fixed(atom.low);
    *slot = arena_copy(pool->arena, &atom, 1, sizeof atom);
    return expr_of_atom(*slot);
}

Expr expr_symbol(ExprPool *pool, int id, int64_t low, int64_t high, int64_t hint) {
    return intern_atom(
        pool, (Atom){.kind = ATOM_SYMBOL, .id = id, .low = low, .high = high, .hint = hint});
}

Expr expr_count(ExprPool *pool, int id, Expr bound, int64_t hint) {
    ensure(!expr_has_count(bound));
    return intern_atom(pool, (Atom){.kind = ATOM_SYMBOL,
                                    .id = id,
                                    .is_count = true,
                                    .a = bound,
                                    .high = max_int(expr_high(bound), 0),
                                    .hint = hint});
}

Expr expr_variable(ExprPool *pool, int id, Expr extent) {
    ensure(id >= 0 && id < MAX_VARIABLES);
    if (expr_high(extent) <= 1)
        return fixed(0);
    return intern_atom(pool, (Atom){.kind = ATOM_VARIABLE, .id = id, .a = extent});
}

Expr expr_make_atom(AtomKind kind, Expr a, Expr b) {
    if (!a.terms && !b.terms)
        return fixed(atom_apply(kind, a.constant, b.constant));
    if (kind >= ATOM_MIN && hash_expr(0, a) > hash_expr(0, b))
        return expr_make_atom(kind, b, a);
    return intern_atom((a.terms ? a.terms : b.terms)->pool, (Atom){.kind = kind, .a = a, .b = b});
}

/* Negative if `a` comes first; zero only for the same factors. */
static int compare_terms(const Term *a, const Term *b) {
    if (a->degree != b->degree)
        return a->degree > b->degree ? -1 : 1;
    for (int i = 0; i < a->degree; i++)
        if (a->factors[i] != b->factors[i])
            return a->factors[i]->hash <= b->factors[i]->hash ? -1 : 1;
    return 0;
}

typedef struct {
    int count;
    Term term[MAX_TERMS];
} Sum;

static void sum_add(Sum *sum, const Term *term, int64_t scale) {
    int64_t coefficient = checked_mul(term->coefficient, scale);
    if (!coefficient)
        return;
    int at = 0, order = 1;
    while (at < sum->count && (order = compare_terms(term, &sum->term[at])) > 0)
        at++;
    Term *place = &sum->term[at];
    if (order == 0) {
        place->coefficient = checked_add(place->coefficient, coefficient);
        if (!place->coefficient)
            memmove(place, place + 1, (size_t)(--sum->count - at) * sizeof *place);
        return;
    }
    if (sum->count == MAX_TERMS)
        too_complex();
    memmove(place + 1, place, (size_t)(sum->count++ - at) * sizeof *place);
    *place = *term;
    place->coefficient = coefficient;
}

static void sum_add_terms(Sum *sum, Expr e, int64_t scale) {
    for (int i = 0; i < expr_term_count(e); i++)
        sum_add(sum, expr_term(e, i), scale);
}

/* a + scale * b */
static Expr add_scaled(Expr a, Expr b, int64_t scale) {
    int64_t constant = checked_add(a.constant, checked_mul(b.constant, scale));
    if (!b.terms || (!a.terms && scale == 1))
        return (Expr){constant, b.terms ? b.terms : a.terms};
    Sum sum;
    sum.count = 0;
    sum_add_terms(&sum, a, 1);
    sum_add_terms(&sum, b, scale);
    return intern_terms(sum.term, sum.count, constant);
}

Expr expr_add(Expr a, Expr b) {
    return add_scaled(a, b, 1);
}

Expr expr_sub(Expr a, Expr b) {
    return add_scaled(a, b, -1);
}

Expr expr_plus(Expr a, int64_t b) {
    return add_scaled(a, fixed(b), 1);
}

Expr expr_times(Expr a, int64_t b) {
    return add_scaled(fixed(0), a, b);
}

static Term multiply_terms(const Term *a, const Term *b) {
    if (a->degree + b->degree > MAX_DEGREE)
        too_complex();
    Term product = {.coefficient = checked_mul(a->coefficient, b->coefficient)};
    for (int i = 0, j = 0; i < a->degree || j < b->degree;) {
        bool from_a =
            j == b->degree || (i < a->degree && a->factors[i]->hash < b->factors[j]->hash);
        product.factors[product.degree++] = from_a ? a->factors[i++] : b->factors[j++];
    }
    return product;
}

Expr expr_mul(Expr a, Expr b) {
    if (!a.terms || !b.terms)
        return a.terms ? expr_times(a, b.constant) : expr_times(b, a.constant);
    Sum sum;
    sum.count = 0;
    sum_add_terms(&sum, a, b.constant);
    sum_add_terms(&sum, b, a.constant);
    for (int i = 0; i < a.terms->count; i++)
        for (int j = 0; j < b.terms->count; j++) {
            Term product = multiply_terms(expr_term(a, i), expr_term(b, j));
            sum_add(&sum, &product, 1);
        }
    return intern_terms(sum.term, sum.count, checked_mul(a.constant, b.constant));
}

Variables expr_variables(Expr e) {
    return e.terms ? e.terms->variables : 0;
}

const Atom *expr_atom(Expr e) {
    if (e.constant || expr_term_count(e) != 1)
        return NULL;
    const Term *term = expr_term(e, 0);
    return term->degree == 1 && term->coefficient == 1 ? term->factors[0] : NULL;
}

static Variables term_variables(const Term *term) {
    Variables variables = 0;
    for (int i = 0; i < term->degree; i++)
        variables |= term->factors[i]->variables;
    return variables;
}

Expr expr_part(Expr e, Variables variables) {
    Sum sum;
    sum.count = 0;
    for (int i = 0; i < expr_term_count(e); i++)
        if (term_variables(expr_term(e, i)) & variables)
            sum.term[sum.count++] = *expr_term(e, i);
    return intern_terms(sum.term, sum.count, 0);
}

bool expr_stride(Expr e, int variable, Expr *stride) {
    Variables wanted = (Variables)1 << variable;
    *stride = fixed(0);
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        for (int j = 0; j < term->degree; j++) {
            if (!(term->factors[j]->variables & wanted))
                continue;
            Term rest = term_without(term, j);
            if (term->factors[j]->kind != ATOM_VARIABLE || (term_variables(&rest) & wanted))
                return false;
            *stride = expr_add(*stride, expr_of_term(&rest));
        }
    }
    return true;
}

typedef struct {
    Expr (*replace)(void *, const Atom *);
    void *context;
    bool everything; /* otherwise only what mentions `variables` can change */
    Variables variables;
} Rewriter;

static Expr rewrite(Expr e, const Rewriter *rewriter);

static Expr rewrite_atom(const Atom *atom, const Rewriter *rewriter) {
    static Expr (*const rebuild[])(Expr, Expr) = {
        [ATOM_DIV] = expr_div, [ATOM_MOD] = expr_mod, [ATOM_MIN] = expr_min, [ATOM_MAX] = expr_max};
    if (!rewriter->everything && !(atom->variables & rewriter->variables))
        return expr_of_atom(atom);
    if (atom->kind <= ATOM_VARIABLE)
        return rewriter->replace(rewriter->context, atom);
    if (atom->kind == ATOM_SCALE)
        return expr_scale(rewrite(atom->a, rewriter), atom_factor(atom));
    return rebuild[atom->kind](rewrite(atom->a, rewriter), rewrite(atom->b, rewriter));
}

static Expr rewrite(Expr e, const Rewriter *rewriter) {
    if (!rewriter->everything && !(expr_variables(e) & rewriter->variables))
        return e;
    Expr sum = fixed(e.constant);
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        Expr product = rewrite_atom(term->factors[0], rewriter);
        for (int j = 1; j < term->degree; j++)
            product = expr_mul(product, rewrite_atom(term->factors[j], rewriter));
        sum = add_scaled(sum, product, term->coefficient);
    }
    return sum;
}

Expr expr_rewrite(Expr e, Expr (*replace)(void *, const Atom *), void *context) {
    return rewrite(e, &(Rewriter){replace, context, true, 0});
}

static Expr look_up(void *values, const Atom *variable) {
    return ((const Expr *)values)[variable->id];
}

Expr expr_substitute(Expr e, Variables which, const Expr *values) {
    return rewrite(e, &(Rewriter){look_up, (void *)values, false, which});
}
