/* What can be proved of an expression's range, and minima and maxima, which simplify by it. */
#include "graph/expr_internal.h"

typedef struct {
    int64_t low, high;
} Range;

static bool is_unbounded(int64_t value) {
    return value == INT64_MIN || value == INT64_MAX;
}

/* `unknown` is the side on which it is safe to err. */
static int64_t add_bounds(int64_t a, int64_t b, int64_t unknown) {
    int64_t sum;
    return a == unknown || b == unknown || __builtin_add_overflow(a, b, &sum) ? unknown : sum;
}

static int64_t multiply_bounds(int64_t a, int64_t b) {
    int64_t product;
    if (a && b && (is_unbounded(a) || is_unbounded(b)))
        return (a < 0) != (b < 0) ? INT64_MIN : INT64_MAX;
    if (__builtin_mul_overflow(a, b, &product))
        return (a < 0) != (b < 0) ? INT64_MIN : INT64_MAX;
    return product;
}

static Range multiply_ranges(Range a, Range b) {
    int64_t w = multiply_bounds(a.low, b.low), x = multiply_bounds(a.low, b.high);
    int64_t y = multiply_bounds(a.high, b.low), z = multiply_bounds(a.high, b.high);
    return (Range){min_int(min_int(w, x), min_int(y, z)), max_int(max_int(w, x), max_int(y, z))};
}

static Range term_range(const Term *term) {
    Range range = {term->coefficient, term->coefficient};
    for (int i = 0; i < term->degree; i++)
        range = multiply_ranges(range, (Range){term->factors[i]->low, term->factors[i]->high});
    return range;
}

void bound_terms(Terms *terms) {
    for (int i = 0; i < terms->count; i++) {
        Range range = term_range(&terms->term[i]);
        terms->low = add_bounds(terms->low, range.low, INT64_MIN);
        terms->high = add_bounds(terms->high, range.high, INT64_MAX);
    }
}

int64_t expr_low(Expr e) {
    return e.terms ? add_bounds(e.terms->low, e.constant, INT64_MIN) : e.constant;
}

int64_t expr_high(Expr e) {
    return e.terms ? add_bounds(e.terms->high, e.constant, INT64_MAX) : e.constant;
}

static int64_t divide_bound(int64_t a, int64_t b) {
    return is_unbounded(a) ? a : floor_div(a, b);
}

static int64_t scale_bound(int64_t a, int64_t factor_bits) {
    return is_unbounded(a) ? a : atom_apply(ATOM_SCALE, a, factor_bits);
}

void bound_atom(Atom *atom) {
    Range a = {expr_low(atom->a), expr_high(atom->a)}, b = {expr_low(atom->b), expr_high(atom->b)};
    Range divisor = {max_int(b.low, 1), max_int(b.high, 1)}, range = {atom->low, atom->high};
    switch (atom->kind) {
    case ATOM_SYMBOL: break;
    case ATOM_VARIABLE: range = (Range){0, add_bounds(a.high, -1, INT64_MAX)}; break;
    case ATOM_DIV:
        range = (Range){divide_bound(a.low, a.low < 0 ? divisor.low : divisor.high),
                        divide_bound(a.high, a.high < 0 ? divisor.high : divisor.low)};
        if (b.low <= 0) /* a zero divisor gives zero */
            range = (Range){min_int(range.low, 0), max_int(range.high, 0)};
        break;
    case ATOM_MOD:
        range = (Range){
            0, min_int(add_bounds(divisor.high, -1, INT64_MAX), a.low >= 0 ? a.high : INT64_MAX)};
        break;
    case ATOM_SCALE: range = (Range){scale_bound(a.low, b.low), scale_bound(a.high, b.low)}; break;
    case ATOM_MIN: range = (Range){min_int(a.low, b.low), min_int(a.high, b.high)}; break;
    case ATOM_MAX: range = (Range){max_int(a.low, b.low), max_int(a.high, b.high)}; break;
    }
    atom->low = range.low;
    atom->high = range.high;
}

/* Numeric ranges cannot show that i < s for i in [0, s), or that s <= s * t. The prover lowers the
 * difference step by step, putting a bound in place of one factor, until its range shows it. */

enum { PROOF_STEPS = 48 };

static bool nonnegative(Expr e, int *steps);

static bool has_nonnegative_factors(const Term *term) {
    for (int i = 0; i < term->degree; i++)
        if (term->factors[i]->low < 0)
            return false;
    return true;
}

/* An upper bound on `e` in which no variable stands alone in a term that it raises. */
static Expr raise_variables(Expr e) {
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        for (int j = 0; j < term->degree && has_nonnegative_factors(term); j++) {
            const Atom *atom = term->factors[j];
            if (atom->kind != ATOM_VARIABLE)
                continue;
            Term rest = term_without(term, j);
            Expr bound = term->coefficient > 0 ? expr_plus(atom->a, -1) : fixed(0);
            return raise_variables(
                expr_add(expr_sub(e, expr_of_term(term)), expr_mul(expr_of_term(&rest), bound)));
        }
    }
    return e;
}

static bool nonnegative_with(Expr e, const Term *term, int factor, Expr bound, int *steps) {
    Term rest = term_without(term, factor);
    /* Products this large could overflow, and no real proof needs them. */
    int64_t size = multiply_bounds(rest.coefficient, bound.constant);
    if (size > INT64_MAX / 4 || size < INT64_MIN / 4)
        return false;
    return nonnegative(
        expr_add(expr_sub(e, expr_of_term(term)), expr_mul(expr_of_term(&rest), bound)), steps);
}

static bool nonnegative_by_factor(Expr e, const Term *term, int factor, int *steps) {
    const Atom *atom = term->factors[factor];
    bool raise = term->coefficient < 0;
    if (atom->kind == ATOM_MIN || atom->kind == ATOM_MAX) {
        /* The atom is one of its operands, so both always suffice; on one side either does. */
        bool either = raise == (atom->kind == ATOM_MIN);
        bool first = nonnegative_with(e, term, factor, atom->a, steps);
        return first == either ? first : nonnegative_with(e, term, factor, atom->b, steps);
    }
    if (!raise)
        return (term->degree > 1 || atom->variables) && atom->low != INT64_MIN &&
               nonnegative_with(e, term, factor, fixed(atom->low), steps);
    if (atom->kind == ATOM_VARIABLE || atom->is_count)
        return nonnegative_with(e, term, factor, expr_plus(atom->a, atom->is_count - 1), steps);
    if (atom->kind == ATOM_MOD && (atom->variables || expr_low(atom->b) > 0))
        return nonnegative_with(e, term, factor, expr_plus(atom->b, -1), steps);
    if (atom->kind == ATOM_DIV && atom->variables && !expr_same(raise_variables(atom->a), atom->a))
        return nonnegative_with(e, term, factor, expr_div(raise_variables(atom->a), atom->b),
                                steps);
    return false;
}

static bool nonnegative(Expr e, int *steps) {
    if (expr_low(e) >= 0)
        return true;
    if (expr_hint(e) < 0 || --*steps < 0 || e.constant > INT64_MAX / 4 ||
        e.constant < INT64_MIN / 4)
        return false;
    /* Variables first: nothing is lost by bounding them. */
    for (int with_variables = 1; with_variables >= 0; with_variables--)
        for (int i = 0; i < expr_term_count(e); i++) {
            const Term *term = expr_term(e, i);
            for (int j = 0; j < term->degree; j++) {
                Term rest = term_without(term, j);
                if ((term->factors[j]->variables != 0) != with_variables ||
                    !has_nonnegative_factors(&rest))
                    continue;
                if (nonnegative_by_factor(e, term, j, steps))
                    return true;
                if (with_variables || *steps < 0)
                    return false;
            }
        }
    return false;
}

bool expr_proves_le(Expr a, Expr b) {
    if (expr_high(a) <= expr_low(b))
        return true;
    int64_t difference;
    if (expr_hint(a) > expr_hint(b) ||
        __builtin_sub_overflow(b.constant, a.constant, &difference) || a.constant == INT64_MIN)
        return false;
    int steps = PROOF_STEPS;
    return nonnegative(expr_sub(b, a), &steps);
}

Expr expr_min(Expr a, Expr b) {
    return expr_proves_le(a, b) ? a : expr_proves_le(b, a) ? b : expr_make_atom(ATOM_MIN, a, b);
}

Expr expr_max(Expr a, Expr b) {
    return expr_proves_le(a, b) ? b : expr_proves_le(b, a) ? a : expr_make_atom(ATOM_MAX, a, b);
}
