/* Quotients and remainders. Their simplification is what lets a kernel see through reshapes. */
#include "graph/expr_internal.h"

#include "base/dtype.h"

/* dividend = quotient * divisor + rest, with any rest */
typedef struct {
    Expr quotient, rest;
} Split;

static bool divide_term(const Term *term, const Term *divisor, Term *quotient) {
    if (term->coefficient == INT64_MIN || term->coefficient % divisor->coefficient)
        return false;
    *quotient = (Term){.coefficient = term->coefficient / divisor->coefficient};
    int matched = 0;
    for (int i = 0; i < term->degree; i++) {
        if (matched < divisor->degree && term->factors[i] == divisor->factors[matched])
            matched++;
        else
            quotient->factors[quotient->degree++] = term->factors[i];
    }
    return matched == divisor->degree;
}

/* Polynomial long division. */
static Split split(Expr a, Expr b) {
    Term lead = b.terms ? *expr_term(b, 0) : (Term){.coefficient = b.constant};
    Split result = {fixed(0), a};
    for (int i = 0, rounds = 0; i < expr_term_count(result.rest) && rounds < 256; i++) {
        Term part;
        if (!divide_term(expr_term(result.rest, i), &lead, &part))
            continue;
        result.quotient = expr_add(result.quotient, expr_of_term(&part));
        result.rest = expr_sub(result.rest, expr_mul(expr_of_term(&part), b));
        i = -1;
        rounds++;
    }
    if (expr_is_fixed(b)) {
        result.quotient = expr_plus(result.quotient, floor_div(result.rest.constant, b.constant));
        result.rest.constant = floor_mod(result.rest.constant, b.constant);
    } else if (expr_term_count(result.rest) >= expr_term_count(a)) {
        return (Split){fixed(0), a};
    } else if (expr_is_fixed(result.rest) && result.rest.constant < 0) { /* as in q * b - 1 */
        return (Split){expr_plus(result.quotient, -1), expr_add(result.rest, b)};
    }
    return result;
}

static bool is_below(Expr a, Expr b) {
    return expr_proves_le(fixed(0), a) && expr_proves_le(expr_plus(a, 1), b);
}

/* Finds a factor f > 1 of the divisor with a = f * quotient + rest and 0 <= rest < f. That is how
 * a vector's lanes are seen to stay within one row. */
static int64_t find_common_factor(Expr a, int64_t divisor, Split *parts) {
    for (int i = 0; i < expr_term_count(a); i++) {
        int64_t factor = gcd(expr_term(a, i)->coefficient, divisor);
        if (factor == 1 || factor == divisor)
            continue;
        *parts = split(a, fixed(factor));
        if (is_below(parts->rest, fixed(factor)))
            return factor;
    }
    return 0;
}

/* The atom, if `a` is x % m for a multiple m of `b`. */
static const Atom *wider_remainder(Expr a, Expr b) {
    const Atom *atom = expr_atom(a);
    return atom && atom->kind == ATOM_MOD && expr_is(split(atom->b, b).rest, 0) ? atom : NULL;
}

static Expr divide_rest(Expr a, Expr b) {
    if (is_below(a, b))
        return fixed(0);
    Split parts;
    int64_t factor = expr_is_fixed(b) ? find_common_factor(a, b.constant, &parts) : 0;
    if (factor)
        return expr_div(parts.quotient, fixed(b.constant / factor));
    const Atom *inner = expr_atom((Expr){0, a.terms});
    if (inner && inner->kind == ATOM_DIV) /* (x / c + k) / b = (x + k * c) / (c * b) */
        return expr_div(expr_add(inner->a, expr_times(inner->b, a.constant)),
                        expr_mul(inner->b, b));
    if ((inner = wider_remainder(a, b))) /* x % (c * b) / b = x / b % c */
        return expr_mod(expr_div(inner->a, b), expr_div(inner->b, b));
    return expr_make_atom(ATOM_DIV, a, b);
}

static void require_nonzero(Expr divisor) {
    if (expr_is(divisor, 0))
        reject("a size is divided by zero");
}

Expr expr_div(Expr a, Expr b) {
    require_nonzero(b);
    if (expr_is(b, 1))
        return a;
    if (expr_is_fixed(b) && b.constant < 0)
        return expr_div(expr_times(a, -1), expr_times(b, -1));
    Split parts = split(a, b);
    return expr_add(parts.quotient, divide_rest(parts.rest, b));
}

Expr expr_ceil_div(Expr a, Expr b) {
    if (expr_is_fixed(b) && b.constant < 0)
        return expr_ceil_div(expr_times(a, -1), expr_times(b, -1));
    return expr_div(expr_add(a, expr_plus(b, -1)), b);
}

Expr expr_scale(Expr a, double factor) {
    enum { UNIT = 1024, LARGEST = 1 << 20 };
    if (!(factor > 0 && factor < LARGEST))
        reject("a size's factor is out of range");
    /* A factor such as 2 or 0.25 rounds nothing, and more can be proved of a quotient. */
    int64_t units = (int64_t)(factor * UNIT), common = gcd(units, UNIT);
    if ((double)units == factor * UNIT && expr_low(a) >= 0)
        return expr_div(expr_times(a, units / common), fixed(UNIT / common));
    return expr_make_atom(ATOM_SCALE, a, fixed((Scalar){.real = factor}.integer));
}

Expr expr_mod(Expr a, Expr b) {
    require_nonzero(b);
    if (expr_is_fixed(b) && b.constant < 0)
        return expr_times(expr_mod(expr_times(a, -1), expr_times(b, -1)), -1);
    a = split(a, b).rest;
    if (expr_is(a, 0) || is_below(a, b))
        return a;
    Split parts;
    int64_t factor = expr_is_fixed(b) ? find_common_factor(a, b.constant, &parts) : 0;
    if (factor)
        return expr_add(expr_times(expr_mod(parts.quotient, fixed(b.constant / factor)), factor),
                        parts.rest);
    const Atom *inner = wider_remainder(a, b);
    return inner ? expr_mod(inner->a, b) : expr_make_atom(ATOM_MOD, a, b);
}

/* How many divisions the terms hold, nested ones counting more. */
static int count_divisions(Expr e) {
    int count = 0;
    for (int i = 0; i < expr_term_count(e); i++)
        for (int j = 0; j < expr_term(e, i)->degree; j++) {
            const Atom *atom = expr_term(e, i)->factors[j];
            count += atom->variables || atom->kind == ATOM_MOD ? atom->depth : 0;
        }
    return count;
}

/* What multiplies `atom` in `e`. */
static Expr multiplier(Expr e, const Atom *atom) {
    Expr sum = fixed(0);
    for (int i = 0; i < expr_term_count(e); i++)
        for (int j = 0; j < expr_term(e, i)->degree; j++)
            if (expr_term(e, i)->factors[j] == atom) {
                Term rest = term_without(expr_term(e, i), j);
                sum = expr_add(sum, expr_of_term(&rest));
                break;
            }
    return sum;
}

Expr expr_rejoin(Expr e) {
    for (int i = 0; i < expr_term_count(e); i++)
        for (int j = 0; j < expr_term(e, i)->degree; j++) {
            const Atom *atom = expr_term(e, i)->factors[j];
            if (atom->kind != ATOM_MOD)
                continue;
            Expr zero = expr_sub(expr_sub(atom->a, expr_mul(expr_div(atom->a, atom->b), atom->b)),
                                 expr_of_atom(atom));
            Expr other = expr_add(e, expr_mul(multiplier(e, atom), zero));
            if (count_divisions(other) < count_divisions(e))
                return expr_rejoin(other);
        }
    return e;
}
