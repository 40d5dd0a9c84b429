/* Integer expressions, for extents and for the indices of kernels.
 *
 * An expression is a constant plus a polynomial in atoms: symbols (run-time sizes), variables
 * (loop indices), and quotients, remainders, minima, maxima and rounded multiples of other
 * expressions. It is kept in one canonical form, so equal forms have equal bytes. Constants need no
 * pool. */
#ifndef TAPER_GRAPH_EXPR_H
#define TAPER_GRAPH_EXPR_H

#include "base/text.h"

typedef struct ExprPool ExprPool;
typedef struct Terms Terms;

typedef struct {
    int64_t constant;
    const Terms *terms; /* NULL for a constant */
} Expr;

typedef enum {
    ATOM_SYMBOL,
    ATOM_VARIABLE,
    ATOM_DIV,
    ATOM_MOD,
    ATOM_SCALE,
    ATOM_MIN,
    ATOM_MAX
} AtomKind;

/* A set of variables: bit i stands for the variable with id i. */
typedef uint64_t Variables;
enum { MAX_VARIABLES = 64, MAX_DEGREE = 8 };

typedef struct {
    AtomKind kind;
    int id;            /* of a symbol or variable */
    bool is_count;     /* a symbol whose value comes from the data */
    Expr a, b;         /* operands; a variable's extent and a count's bound are `a` */
    int64_t low, high; /* inclusive; INT64_MIN and INT64_MAX mean unbounded */
    int64_t hint;
    int depth;
    uint64_t hash;
    Variables variables;
    ExprPool *pool;
} Atom;

typedef struct {
    int64_t coefficient;
    int64_t degree;
    const Atom *factors[MAX_DEGREE];
} Term;

ExprPool *expr_pool_create(Arena *arena);

static inline Expr fixed(int64_t value) {
    return (Expr){value, NULL};
}

static inline bool expr_is_fixed(Expr e) {
    return !e.terms;
}

static inline bool expr_is(Expr e, int64_t value) {
    return !e.terms && e.constant == value;
}

static inline bool expr_same(Expr a, Expr b) {
    return a.constant == b.constant && a.terms == b.terms;
}

/* `hint` is the symbol's value in the exported example. Use graph_add_symbol for a graph's. */
Expr expr_symbol(ExprPool *pool, int id, int64_t low, int64_t high, int64_t hint);
/* A symbol that a run settles, from 0 to `bound`, which mentions no count. See graph/counts.h. */
Expr expr_count(ExprPool *pool, int id, Expr bound, int64_t hint);
/* Takes the values from 0 up to, and not including, `extent`. */
Expr expr_variable(ExprPool *pool, int id, Expr extent);

Expr expr_add(Expr a, Expr b);
Expr expr_sub(Expr a, Expr b);
Expr expr_mul(Expr a, Expr b);
Expr expr_plus(Expr a, int64_t b);
Expr expr_times(Expr a, int64_t b);
/* Division rounds down, and the remainder has the divisor's sign, as in Python. A symbolic
 * divisor must never be negative. */
Expr expr_div(Expr a, Expr b);
Expr expr_ceil_div(Expr a, Expr b);
Expr expr_mod(Expr a, Expr b);
Expr expr_min(Expr a, Expr b);
Expr expr_max(Expr a, Expr b);
/* Python's int(a * factor), which rounds in float64: 90 and 0.7 give 62. */
Expr expr_scale(Expr a, double factor);
double atom_factor(const Atom *scale);
/* Rejoins each (x / d) * d + x % d into x. */
Expr expr_rejoin(Expr e);

/* The value for the exported example, with every variable at 0. */
int64_t expr_hint(Expr e);
/* The value when symbol i is symbols[i]. */
int64_t expr_evaluate(Expr e, const int64_t *symbols);
/* The same, or for the example if `symbols` is NULL, but no less than any counts can make it. */
int64_t expr_at_most(Expr e, const int64_t *symbols);
/* With those symbols and any values of its variables, no sum or product on the way from its atoms
 * to its value is farther from 0. */
int64_t expr_magnitude(Expr e, const int64_t *symbols);
int64_t expr_low(Expr e);
int64_t expr_high(Expr e);
/* True only if a <= b for all values of the symbols and variables. */
bool expr_proves_le(Expr a, Expr b);

bool expr_has_count(Expr e);
/* The least id above `after` among the counts that it mentions, or -1. */
int expr_next_count(Expr e, int after);
#define FOR_EACH_COUNT(id, e) for (int id = -1; ((id) = expr_next_count(e, id)) >= 0;)

Variables expr_variables(Expr e);
/* The atom, if `e` is exactly one atom; else NULL. */
const Atom *expr_atom(Expr e);
Expr expr_of_atom(const Atom *atom);
int expr_term_count(Expr e);
const Term *expr_term(Expr e, int index);
/* The sum of the terms that mention any of `variables`. */
Expr expr_part(Expr e, Variables variables);
/* If e = stride * variable + (what does not mention the variable), sets *stride. */
bool expr_stride(Expr e, int variable, Expr *stride);

/* Rebuilds `e` with replace(context, atom) for each symbol and variable. */
Expr expr_rewrite(Expr e, Expr (*replace)(void *context, const Atom *leaf), void *context);
/* Puts values[i] for each variable i in `which`, all at once. */
Expr expr_substitute(Expr e, Variables which, const Expr *values);

/* As in "2*s0 + div(s1 + 1, 2) - 1"; the functions are div, mod, scale, min and max. */
void expr_print(Text *text, Expr e);

#endif
