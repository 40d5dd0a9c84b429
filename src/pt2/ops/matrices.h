/* Factorizations and triangular solves of small matrices, with any batch axes, as LAPACK's
 * unblocked routines do them. Each column is a step of the graph, so their number is limited. */
#ifndef TAPER_PT2_OPS_MATRICES_H
#define TAPER_PT2_OPS_MATRICES_H

#include "pt2/ops/composite.h"

/* Returns x. */
Node *require_matrix(Node *x);
Node *require_square(Node *x);
Node *transposed(Node *x);
Node *identity_matrix(Node *like, Expr rows, Expr columns);
/* With zeros above, or below, the diagonal; and on it too, if `strict`. */
Node *lower_triangle(Node *x, bool strict);
Node *upper_triangle(Node *x, bool strict);
Node *first_rows(Node *x, Expr count);
Node *first_columns(Node *x, Expr count);
Node *matrix_diagonal(Node *x);
/* LAPACK's `info`, in i32: the first true place along the last axis counted from 1, or else 0. */
Node *first_failure(Node *failed);

/* a's other triangle is not read, nor its diagonal if that is `unit`. Batch axes broadcast. */
Node *solve_triangular(Call *call, Node *a, Node *b, bool upper, bool unit);
/* The lower factor, from a's lower triangle. Its diagonal has a NaN if a is not definite. */
Node *cholesky_factor(Call *call, Node *a);

typedef struct {
    Node *packed; /* L below the diagonal, and U on and above it */
    Node *pivots; /* i64, from 0: step k exchanged row k with that one */
} Lu;

Lu lu_factor(Call *call, Node *a);
/* As PyTorch passes one: with its pivots in i32, counted from 1. */
Lu lu_of_arguments(Call *call, const char *packed, const char *pivots);
void give_lu(Call *call, Lu lu);
/* Where U has a zero on its diagonal, as first_failure. */
Node *lu_failure(Lu lu);
/* For each row of LU, the row of the matrix that it stands for, as [..., rows, 1]. */
Node *lu_row_order(Call *call, Lu lu);
Node *lu_solve(Call *call, Lu lu, Node *b, bool transposes);

typedef struct {
    Node *packed; /* R on and above the diagonal, and Householder's vectors below it */
    Node *scales; /* of the reflections */
} Qr;

Qr qr_factor(Call *call, Node *a);
/* Q b, or Q' b. */
Node *qr_multiply(Call *call, Qr qr, Node *b, bool transposes);

#endif
