/* Cholesky, LU and QR factorizations. */
#include "pt2/assertions.h"
#include "pt2/ops/families.h"
#include "pt2/ops/matrices.h"

/* The variant also gives LAPACK's `info`. The gradient is symmetric, as PyTorch's is. */
static Node *cholesky(Call *call) {
    bool upper = arg_bool(call, "upper", false);
    Node *a = require_square(arg_self(call));
    a = op_surrogate(upper ? transposed(a) : a, times(op_add(a, transposed(a)), 0.5));
    Node *l = cholesky_factor(call, a);
    Node *info = first_failure(negated(is_less(op_like(l, 0), matrix_diagonal(l))));
    if (arg_bool(call, "check_errors", !call->variant))
        call_forbid(call, truth_of(info), "a matrix is not positive definite");
    give(call, upper ? transposed(l) : l);
    return call->variant ? info : NULL;
}

static Lu pivoted_lu(Call *call) {
    if (!arg_bool(call, "pivot", true))
        unsupported("LU without pivoting is not supported");
    return lu_factor(call, arg_self(call));
}

enum { GIVES_INFO = 1, CHECKS = 2 };

static Node *packed_lu(Call *call) {
    Lu lu = pivoted_lu(call);
    arg_ignore(call, "check_errors");
    if (call->variant & CHECKS ||
        (call_is(call, "linalg_lu_factor_ex") && arg_bool(call, "check_errors", false)))
        call_forbid(call, truth_of(lu_failure(lu)), "a matrix is singular");
    give_lu(call, lu);
    return call->variant & GIVES_INFO ? lu_failure(lu) : NULL;
}

/* P, L and U. What is not asked for is empty. */
static Node *give_unpacked(Call *call, Lu lu, bool gives_order, bool gives_factors) {
    Node *a = lu.packed, *nothing = filled(call->graph, dtype_of(a), SHAPE(fixed(0)), 0);
    Expr rows = extent_of(a, -2), side = expr_min(rows, extent_of(a, -1));
    Node *p = op_cast(is_equal(lu_row_order(call, lu), op_iota(call->graph, rows)), dtype_of(a));
    Node *l = op_add(lower_triangle(first_columns(a, side), true), identity_matrix(a, rows, side));
    give(call, gives_order ? transposed(p) : nothing);
    give(call, gives_factors ? l : nothing);
    return gives_factors ? upper_triangle(first_rows(a, side), false) : nothing;
}

static Node *unpacked_lu(Call *call) {
    return give_unpacked(call, pivoted_lu(call), true, true);
}

static Node *unpack_lu(Call *call) {
    return give_unpacked(call, lu_of_arguments(call, "LU_data", "LU_pivots"),
                         arg_bool(call, "unpack_pivots", true),
                         arg_bool(call, "unpack_data", true));
}

static Node *packed_qr(Call *call) {
    Qr qr = qr_factor(call, arg_self(call));
    give(call, qr.packed);
    return qr.scales;
}

/* The steps have no slope where they skip a reflection, so the gradient comes from A = QR itself:
 * Q' dQ is antisymmetric, and dR is upper triangular. */
static Node *give_sloped_qr(Call *call, Node *a, Node *q, Node *r) {
    Expr side = extent_of(q, -1);
    Node *fixed_q = op_detach(q), *fixed_r = op_detach(r), *back = transposed(fixed_q);
    Node *x = transposed(solve_triangular(call, transposed(first_columns(fixed_r, side)),
                                          transposed(first_columns(a, side)), false, false));
    Node *m = op_matmul(back, x), *below = lower_triangle(m, true);
    Node *turn = op_sub(below, transposed(below));
    give(call, op_surrogate(q, op_sub(x, op_matmul(fixed_q, op_sub(m, turn)))));
    return op_surrogate(
        r, upper_triangle(op_sub(op_matmul(back, a), op_matmul(turn, fixed_r)), false));
}

static Node *unpacked_qr(Call *call) {
    enum { REDUCED, COMPLETE, ONLY_R };
    static const char *const modes[] = {"reduced", "complete", "r"};
    int mode =
        arg_bool(call, "some", true) ? arg_choice(call, "mode", COUNT_OF(modes), modes) : COMPLETE;
    Node *a = arg_self(call);
    Qr qr = qr_factor(call, a);
    Expr rows = extent_of(a, -2), side = mode == COMPLETE ? rows : extent_of(qr.scales, -1);
    Node *q = qr_multiply(call, qr, identity_matrix(a, rows, side), false);
    Node *r = upper_triangle(first_rows(qr.packed, side), false);
    if (mode != ONLY_R && expr_hint(side) == expr_hint(extent_of(qr.scales, -1)))
        return give_sloped_qr(call, a, q, r);
    give(call, mode == ONLY_R ? filled(call->graph, dtype_of(a), SHAPE(fixed(0)), 0) : q);
    return r;
}

static Qr qr_of_arguments(Call *call) {
    return (Qr){require_matrix(arg_self(call)), value_tensor(arg_at(call, 1))};
}

static Node *form_q(Call *call) {
    Qr qr = qr_of_arguments(call);
    Node *ones = identity_matrix(qr.packed, extent_of(qr.packed, -2), extent_of(qr.packed, -1));
    return qr_multiply(call, qr, ones, false);
}

static Node *multiply_by_q(Call *call) {
    Qr qr = qr_of_arguments(call);
    Node *b = arg_tensor(call, "input3");
    bool transposes = arg_bool(call, "transpose", false);
    return arg_bool(call, "left", true)
               ? qr_multiply(call, qr, b, transposes)
               : transposed(qr_multiply(call, qr, transposed(b), !transposes));
}

static Node *check_errors(Call *call) {
    arg_ignore(call, "api_name|is_matrix");
    call_forbid(call, truth_of(arg_self(call)), "a matrix is singular, or not positive definite");
    return NULL;
}

const Operator factorizations_operators[] = {
    {"cholesky linalg_cholesky", cholesky, false, 0},
    {"linalg_cholesky_ex", cholesky, true, 0},
    {"linalg_lu_factor", packed_lu, CHECKS, 0},
    {"linalg_lu_factor_ex _lu_with_info", packed_lu, GIVES_INFO, 0},
    {"linalg_lu", unpacked_lu, 0, 0},
    {"lu_unpack", unpack_lu, 0, 0},
    {"geqrf", packed_qr, 0, 0},
    {"qr linalg_qr", unpacked_qr, 0, 0},
    {"orgqr linalg_householder_product", form_q, 0, 0},
    {"ormqr", multiply_by_q, 0, 0},
    {"_linalg_check_errors", check_errors, 0, 0},
    {0},
};
