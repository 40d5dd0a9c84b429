/* Shared by the files that implement expr.h. */
#ifndef TAPER_GRAPH_EXPR_INTERNAL_H
#define TAPER_GRAPH_EXPR_INTERNAL_H

#include "base/integer.h"
#include "graph/expr.h"

/* Sorted, highest degree first, in an order that depends on structure alone. */
struct Terms {
    ExprPool *pool;
    uint64_t hash;
    Variables variables;
    int64_t low, high, hint;
    int depth, count;
    bool has_count;
    int64_t size; /* the factors in it at any depth, with none shared */
    Term term[];
};

/* The value of an atom that is no leaf. A scale's `b` holds the bits of its factor. */
int64_t atom_apply(AtomKind kind, int64_t a, int64_t b);
/* Interns such an atom as it is. */
Expr expr_make_atom(AtomKind kind, Expr a, Expr b);
Expr expr_of_term(const Term *term);
Term term_without(const Term *term, int factor);

/* These set `low` and `high`. */
void bound_atom(Atom *atom);
void bound_terms(Terms *terms);

#endif
