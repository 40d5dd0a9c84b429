/* Linear systems, inverses and determinants. */
#include "pt2/assertions.h"
#include "pt2/ops/families.h"
#include "pt2/ops/matrices.h"

#include <float.h>
#include <math.h>

static Node *identity_like(Node *a) {
    return identity_matrix(a, extent_of(a, -1), extent_of(a, -1));
}

/* X A = B is A' X' = B'. */
static Node *from_left(Node *x, bool is_left) {
    return is_left ? x : transposed(x);
}

static Node *triangular(Call *call) {
    bool left = arg_bool(call, "left", true);
    Node *x = solve_triangular(
        call, from_left(arg_self(call), left), from_left(arg_tensor(call, "B"), left),
        arg_bool(call, "upper", true) == left, arg_bool(call, "unitriangular", false));
    return from_left(x, left);
}

static Node *triangular_with_copy(Call *call) {
    bool transposes = arg_bool(call, "transpose", false);
    Node *a = arg_tensor(call, "A");
    Node *x = solve_triangular(call, from_left(a, !transposes), arg_self(call),
                               arg_bool(call, "upper", true) != transposes,
                               arg_bool(call, "unitriangular", false));
    Shape shape = x->type.shape;
    shape.dim[shape.rank - 1] = extent_of(a, -1);
    give(call, x);
    return op_broadcast(a, shape);
}

static Node *through_factor(Call *call, Node *l, Node *b) {
    return solve_triangular(call, transposed(l), solve_triangular(call, l, b, false, false), true,
                            false);
}

/* The variant inverts. PyTorch differentiates L L' X = B with respect to all of L. */
static Node *with_cholesky_factor(Call *call) {
    Node *l = require_square(call->variant ? arg_self(call) : arg_tensor(call, "input2"));
    l = from_left(l, !arg_bool(call, "upper", false));
    if (call->variant)
        call_forbid(call, negated(truth_of(matrix_diagonal(l))), "a matrix is singular");
    Node *b = call->variant ? identity_like(l) : arg_self(call), *x = through_factor(call, l, b);
    Node *residual = op_sub(b, op_matmul(op_matmul(l, transposed(l)), op_detach(x)));
    return op_surrogate(x, through_factor(call, op_detach(l), residual));
}

static Node *with_lu_factors(Call *call) {
    Lu lu = lu_of_arguments(call, "LU|LU_data", "pivots|LU_pivots");
    bool left = arg_bool(call, "left", true);
    Node *b = from_left(arg_tensor(call, "self|B"), left);
    return from_left(lu_solve(call, lu, b, arg_bool(call, "adjoint", false) == left), left);
}

/* B is a vector, or a batch of them, if it has A's shape less the last axis. */
static bool is_vector(Call *call, const Node *a, const Node *b) {
    bool fits = rank_of(b) == rank_of(a) - 1;
    for (int i = 0; fits && rank_of(b) > 1 && i < rank_of(b); i++)
        fits = expr_same(extent_of(a, i), extent_of(b, i)) ||
               pin_size(call, extent_of(a, i)) == pin_size(call, extent_of(b, i));
    return fits || rank_of(b) == 1;
}

enum { GIVES_INFO = 1, GIVES_FACTORS = 2 };

/* Without a B, it inverts. */
static Node *solve(Call *call) {
    Node *a = require_square(arg_self(call)), *b = arg_optional_tensor(call, "B");
    bool left = arg_bool(call, "left", true), has_vectors = b && is_vector(call, a, b);
    Lu lu = lu_factor(call, a);
    if (arg_bool(call, "check_errors", !call->variant))
        call_forbid(call, truth_of(lu_failure(lu)), "a matrix is singular");
    b = !b ? identity_like(a) : has_vectors ? op_unsqueeze(b, rank_of(b)) : b;
    Node *x = from_left(lu_solve(call, lu, from_left(b, left), !left), left);
    give(call, has_vectors ? op_squeeze(x, rank_of(x) - 1) : x);
    if (call->variant & GIVES_FACTORS)
        give_lu(call, lu);
    return call->variant ? lu_failure(lu) : NULL;
}

static Node *product_along_last(Node *x) {
    Axes last = last_axes(1, rank_of(x));
    return op_drop_axes(op_reduce(OP_product, x, last), last);
}

static Node *sign_of_exchanges(Lu lu) {
    Node *stays = is_equal(lu.pivots, op_iota(lu.pivots->graph, extent_of(lu.pivots, -1)));
    return product_along_last(op_where(stays, op_like(lu.packed, 1), op_like(lu.packed, -1)));
}

/* A stand-in with the gradient of log |det a|, which is the inverse of a'. */
static Node *log_slope(Call *call, Node *a, Lu lu) {
    Node *slope = lu_solve(call, lu, identity_like(a), true);
    return sum_along(sloped(a, slope), last_axes(2, rank_of(a)));
}

/* A singular matrix has a gradient too. Nudging its pivots off zero finds it, as in PyTorch. */
static Node *determinant(Call *call) {
    Node *a = require_square(arg_self(call));
    Lu lu = lu_factor(call, a), nudged = lu;
    Node *sign = sign_of_exchanges(lu);
    Node *nudge = times(identity_like(a), dtype_of(a) == F64 ? DBL_EPSILON : FLT_EPSILON);
    nudged.packed = op_where(truth_of(lu.packed), lu.packed, nudge);
    Node *near = op_mul(sign, product_along_last(matrix_diagonal(nudged.packed)));
    give(call, op_surrogate(op_mul(sign, product_along_last(matrix_diagonal(lu.packed))),
                            sloped(log_slope(call, a, nudged), near)));
    if (call->variant)
        give_lu(call, lu);
    return NULL;
}

enum { WITH_SIGN = 1 };

static Node *log_determinant(Call *call) {
    Node *a = require_square(arg_self(call));
    Lu lu = lu_factor(call, a);
    Node *pivots = matrix_diagonal(lu.packed), *zero = op_like(a, 0);
    Node *signs = op_sub(op_cast(is_less(zero, pivots), dtype_of(a)),
                         op_cast(is_less(pivots, zero), dtype_of(a)));
    Node *sign = op_mul(sign_of_exchanges(lu), product_along_last(signs));
    Node *size = sum_along(op_unary(OP_log, op_unary(OP_abs, pivots)), AXIS(rank_of(sign)));
    size = op_surrogate(size, log_slope(call, a, lu));
    if (!call->variant)
        return op_where(is_less(sign, zero), op_like(a, NAN), size);
    give(call, sign);
    give(call, size);
    if (call->variant & GIVES_FACTORS)
        give_lu(call, lu);
    return NULL;
}

const Operator solvers_operators[] = {
    {"linalg_solve_triangular", triangular, 0, 0},
    {"triangular_solve", triangular_with_copy, 0, 0},
    {"cholesky_solve", with_cholesky_factor, false, 0},
    {"cholesky_inverse", with_cholesky_factor, true, 0},
    {"lu_solve linalg_lu_solve", with_lu_factors, 0, 0},
    {"linalg_solve linalg_inv inverse", solve, 0, 0},
    {"linalg_solve_ex linalg_inv_ex", solve, GIVES_INFO, 0},
    {"_linalg_solve_ex", solve, GIVES_INFO | GIVES_FACTORS, 0},
    {"det linalg_det", determinant, 0, 0},
    {"_linalg_det", determinant, GIVES_FACTORS, 0},
    {"logdet", log_determinant, 0, 0},
    {"slogdet linalg_slogdet", log_determinant, WITH_SIGN, 0},
    {"_linalg_slogdet", log_determinant, WITH_SIGN | GIVES_FACTORS, 0},
    {0},
};
