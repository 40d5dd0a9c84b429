/* Cooley and Tukey's algorithm in Stockham's order, with radices so large that each stage is one
 * matrix product and runs on the GEMM kernels. With n = r m, sample j m + i and frequency q + r k,
 * a stage takes transforms of length r over j, multiplies by the twiddles w^(i q), and leaves
 * transforms of length m over i. The digits q so far make the last axis, along which vectors lie,
 * so the frequencies come out in order and nothing is ever transposed.
 *
 * The first stage skips the inputs that are zero, and the last the results that nobody wants. That
 * halves both for a real signal. Matrices and twiddles are computed once, in float64. */
#include "pt2/ops/fft.h"

#include "base/integer.h"

#include <math.h>

/* A radix of 32 has 64 columns, the widest register tile. Up to the longest dense length, one
 * product takes less time than two with a pass between them. It may be twice as long for a real
 * signal, or where the other way is Bluestein's. */
enum { MOST_RADIX = 32, LEAST_REST = 8, LONGEST_DENSE = 64 };
/* Stages add axes, and so does lowering. */
enum { MOST_AXES = 4 };

/* A transform of a signal that goes on with zeros up to this length. */
typedef struct {
    Expr length;
    Expr bins; /* only the first are wanted */
    bool inverse;
    bool real_only; /* of those, only the real parts */
} Wanted;

static int last_axis(const Node *x) {
    return rank_of(x) - 1;
}

/* exp(-2 pi i steps / n), or for the inverse transform its conjugate, in the dtype of `like`. */
static Complex roots(const Node *like, Node *steps, Expr n, bool inverse) {
    Node *rest = op_cast(op_binary(OP_fmod, steps, op_extent(like->graph, n)), F64);
    Node *angle = op_div(times(rest, inverse ? 2 * M_PI : -2 * M_PI), size_as(like->graph, n, F64));
    Complex z = {op_unary(OP_cos, angle), op_unary(OP_sin, angle)};
    return EACH_PART(op_cast, z, dtype_of(like));
}

/* The roots for each row's number times each column's. */
static Complex root_table(const Node *like, int64_t rows, int64_t columns, int64_t n,
                          bool inverse) {
    Shape shape = SHAPE(fixed(rows), fixed(columns));
    Node *steps = op_mul(op_position(like->graph, shape, 0), op_position(like->graph, shape, 1));
    return roots(like, steps, fixed(n), inverse);
}

static Node *joined(Node *a, Node *b, int axis) {
    return op_concat(2, (Node *[]){a, b}, axis);
}

static Node *wide_product(Node *a, Node *b) {
    Graph *graph = a->graph;
    bool kept = graph->keeps_dtypes;
    graph->keeps_dtypes = true;
    Node *y = op_matmul(a, b);
    graph->keeps_dtypes = kept;
    return y;
}

/* Contracts x's last axis, or the one before it, with w's rows, and puts w's columns in its place.
 * It is one real product, with the parts side by side. */
static Complex contracted(Complex x, int axis, Complex w, bool real_only) {
    Node *matrix = real_only ? w.re : joined(w.re, w.im, 1), *y = x.re;
    if (x.im) {
        Node *negative = op_unary(OP_neg, w.im);
        matrix = joined(matrix, real_only ? negative : joined(negative, w.re, 1), 0);
        y = joined(x.re, x.im, axis);
    }
    y = axis == last_axis(y) ? wide_product(y, matrix)
                             : wide_product(op_transpose(matrix, 0, 1), y);
    Expr count = extent_of(w.re, 1);
    return (Complex){op_slice(y, axis, fixed(0), count, 1),
                     real_only ? NULL : op_slice(y, axis, count, count, 1)};
}

static Node *resized(Node *x, Expr length) {
    return op_pad_axis(x, last_axis(x), fixed(0), expr_sub(length, extent_of(x, -1)));
}

/* Makes two axes of one: a place below `step`, and then the samples that are `step` apart. */
static Node *decimated(Node *x, int axis, int64_t step) {
    Shape shape = x->type.shape;
    shape.dim[axis] = fixed(step);
    shape = shape_with(&shape, axis, fixed(extent_of(x, axis).constant / step));
    return op_transpose(op_reshape(x, shape), axis, axis + 1);
}

/* 1 if the length has no small factor. One that fills whole vectors is best. */
static int64_t radix_of(int64_t n) {
    enum { WHOLE_VECTORS = 16 };
    int64_t most = min_int(MOST_RADIX, n / LEAST_REST), best = 1;
    for (int64_t radix = 2; radix <= most; radix++)
        if (n % radix == 0 && (best % WHOLE_VECTORS || radix % WHOLE_VECTORS == 0))
            best = radix;
    return best;
}

static Complex transform(Complex x, Wanted wanted);

/* The least power of two, or three or five times one, that is no shorter. */
static int64_t smooth_length(int64_t least) {
    int64_t best = INT64_MAX;
    for (int64_t odd = 1; odd <= 5; odd += 2) {
        int64_t length = odd;
        while (length < least)
            length = checked_mul(length, 2);
        best = min_int(best, length);
    }
    return best;
}

/* Bluestein's algorithm. Since 2 j k = j^2 + k^2 - (k - j)^2, a transform is a convolution with a
 * chirp, which transforms of any length from 2 n - 1 up can compute. */
static Complex by_chirps(Complex x, Wanted wanted) {
    Graph *graph = x.re->graph;
    Expr period = expr_times(wanted.length, 2), most = fixed(expr_high(wanted.length));
    Expr size = fixed(smooth_length(checked_mul(most.constant, 2) - 1));
    Node *place = op_unsqueeze(op_iota(graph, size), 0);
    Node *lag = lesser_of(place, op_sub(op_extent(graph, size), place));
    Complex chirp = roots(x.re, squared(op_iota(graph, most)), period, wanted.inverse);
    Wanted forward = {size, size, false, false}, back = {size, most, true, false};
    Complex filter = transform(roots(x.re, squared(lag), period, !wanted.inverse), forward);
    filter = EACH_PART(times, filter, 1 / (double)size.constant);
    x = transform(complex_product(EACH_PART(resized, x, most), chirp), forward);
    x = complex_product(transform(complex_product(x, filter), back), chirp);
    return EACH_PART(op_slice, x, last_axis(x.re), fixed(0), wanted.bins, 1);
}

/* Takes [..., m, done] through the other stages, to [..., bins]. */
static Complex later_stages(Complex x, Wanted wanted) {
    int axis = last_axis(x.re) - 1;
    int64_t m = extent_of(x.re, axis).constant;
    for (int64_t radix; m > LONGEST_DENSE && (radix = radix_of(m)) > 1; m /= radix) {
        Complex twiddles = root_table(x.re, m / radix, radix, m, wanted.inverse);
        Complex w = root_table(x.re, radix, radix, radix, wanted.inverse);
        x = contracted(EACH_PART(decimated, x, axis, m / radix), axis + 1, w, false);
        x = complex_product(x, EACH_PART(op_unsqueeze, twiddles, 2));
        x = EACH_PART(join_axes, x, axis + 1, axis + 3);
    }
    int64_t kept = ceil_div(wanted.bins.constant, extent_of(x.re, -1).constant);
    if (m <= 2 * LONGEST_DENSE) {
        x = contracted(x, axis, root_table(x.re, m, kept, m, wanted.inverse), wanted.real_only);
    } else {
        x = by_chirps(EACH_PART(op_transpose, x, axis, axis + 1),
                      (Wanted){fixed(m), fixed(kept), wanted.inverse, false});
        x = EACH_PART(op_transpose, x, axis, axis + 1);
    }
    x = EACH_PART(join_axes, x, axis, axis + 2);
    return EACH_PART(op_slice, x, axis, fixed(0), wanted.bins, 1);
}

/* Along the last of two or more axes. */
static Complex transform(Complex x, Wanted wanted) {
    if (!expr_is_fixed(wanted.length))
        return by_chirps(x, wanted);
    int last = last_axis(x.re);
    int64_t n = wanted.length.constant, given = extent_of(x.re, last).constant, radix = radix_of(n);
    if (n <= (radix == 1 || !x.im || wanted.real_only ? 2 * LONGEST_DENSE : LONGEST_DENSE))
        return contracted(x, last, root_table(x.re, given, wanted.bins.constant, n, wanted.inverse),
                          wanted.real_only);
    if (radix == 1)
        return by_chirps(x, wanted);
    int64_t m = n / radix, depth = ceil_div(given, m);
    Complex w = root_table(x.re, depth, radix, radix, wanted.inverse);
    x = EACH_PART(resized, x, fixed(depth * m));
    x = contracted(EACH_PART(decimated, x, last, m), last + 1, w, false);
    return later_stages(complex_product(x, root_table(x.re, m, radix, n, wanted.inverse)), wanted);
}

/* A product reads its rows at any strides, so a few other axes stay apart. */
static Node *as_rows(Node *x, int axis) {
    x = op_move_axis(x, axis, last_axis(x));
    return rank_of(x) == 1 || rank_of(x) > MOST_AXES ? join_axes(x, 0, last_axis(x)) : x;
}

static Node *from_rows(Node *rows, const Node *original, int axis) {
    Shape shape = shape_without(&original->type.shape, axis);
    shape_push(&shape, extent_of(rows, -1));
    return op_move_axis(op_reshape(rows, shape), shape.rank - 1, axis);
}

static Complex transform_along(Complex x, int axis, Wanted wanted) {
    Complex y = transform(EACH_PART(as_rows, x, axis), wanted);
    return EACH_PART(from_rows, y, x.re, axis);
}

Complex fft_complex(Complex x, int axis, bool inverse) {
    Expr length = extent_of(x.re, axis);
    return transform_along(x, axis, (Wanted){length, length, inverse, false});
}

Complex fft_of_real(Node *x, int axis, Expr bins) {
    return transform_along((Complex){x, NULL}, axis,
                           (Wanted){extent_of(x, axis), bins, false, false});
}

/* A bin and its conjugate add up to twice the real part of either. */
Node *fft_to_real(Complex x, int axis, Expr length) {
    Node *k = positions_along(x.re, axis), *one = op_like(x.re, 1), *two = op_like(x.re, 2);
    Node *has_twin = both(truth_of(k), is_less(op_add(k, k), op_extent(k->graph, length)));
    x.re = op_mul(x.re, op_where(has_twin, two, one));
    x.im = x.im ? zero_unless(has_twin, op_mul(x.im, two)) : NULL;
    return transform_along(x, axis, (Wanted){length, length, true, true}).re;
}
