/* torch.fft, and the short-time transforms. */
#include "pt2/assertions.h"
#include "pt2/ops/families.h"
#include "pt2/ops/fft.h"

/* A dynamic length costs as much as its bound, so past this it is held to the example's. */
enum { MOST_DYNAMIC_LENGTH = 1 << 20 };

/* A row's variant. A half spectrum has the first n / 2 + 1 bins of the last of the axes. */
enum { INVERSE = 1, TO_HALF = 2, FROM_HALF = 4, TWO_AXES = 8, ANY_AXES = 16 };

/* In ATen's numbering. */
typedef enum { UNSCALED, BY_ROOT, BY_LENGTH } Scaling;

typedef struct {
    int kind; /* as a variant */
    Scaling scaling;
    int count, axes[MAX_RANK];
    Expr lengths[MAX_RANK]; /* of the signal, which is cropped or padded to them */
} Transform;

static Expr half_of(Expr length) {
    return expr_plus(expr_div(length, fixed(2)), 1);
}

static Expr usable_length(Call *call, Expr length) {
    if (expr_has_count(length))
        unsupported("the length of its transform depends on data");
    if (!call_assume_le(call, fixed(1), length, "a Fourier transform needs at least one point"))
        reject("it needs at least one point");
    if (expr_is_fixed(length) || expr_high(length) <= MOST_DYNAMIC_LENGTH)
        return length;
    call->graph->reason = "the length of a Fourier transform can change only if it has a bound; "
                          "export it with a Dim whose max is 1048576 or less";
    int64_t example = pin_size(call, length);
    call->graph->reason = NULL;
    return fixed(example);
}

static Node *resized(Node *x, int axis, Expr length) {
    return op_pad_axis(x, axis, fixed(0), expr_sub(length, extent_of(x, axis)));
}

/* The bins that are their own conjugates get an exact zero, on whose sign their angle depends. */
static Complex with_real_bins(Complex x, const Transform *transform) {
    Graph *graph = x.re->graph;
    Node *is_complex = op_integer(graph, BOOL, 0);
    for (int i = 0; i < transform->count; i++) {
        Node *k = positions_along(x.re, transform->axes[i]);
        Node *rest = op_binary(OP_fmod, op_add(k, k), op_extent(graph, transform->lengths[i]));
        is_complex = i ? either(is_complex, truth_of(rest)) : truth_of(rest);
    }
    return (Complex){x.re, zero_unless(is_complex, x.im)};
}

static Complex along_all(Complex x, const Transform *transform, int count, bool inverse) {
    for (int i = count - 1; i >= 0; i--)
        x = fft_complex(x, transform->axes[i], inverse);
    return x;
}

/* Where one side is real, the other direction is the conjugate. */
static Complex unscaled(Complex x, const Transform *transform) {
    bool inverse = transform->kind & INVERSE;
    int last = transform->count - 1, axis = transform->axes[last];
    Expr length = transform->lengths[last];
    if (transform->kind & FROM_HALF) {
        x = along_all(inverse ? x : complex_conjugate(x), transform, last, true);
        return (Complex){fft_to_real(x, axis, length), NULL};
    }
    if (x.im)
        return along_all(x, transform, transform->count, inverse);
    x = fft_of_real(x.re, axis, transform->kind & TO_HALF ? half_of(length) : length);
    x = with_real_bins(along_all(x, transform, last, false), transform);
    return inverse ? complex_conjugate(x) : x;
}

static Complex transformed(Call *call, Complex x, Transform transform) {
    if (transform.kind & TO_HALF && x.im)
        reject("it needs a real signal");
    if (!transform.count)
        return x;
    Node *points = op_real(call->graph, F64, 1);
    for (int i = 0; i < transform.count; i++) {
        Expr length = transform.lengths[i] = usable_length(call, transform.lengths[i]);
        bool is_half_axis = transform.kind & FROM_HALF && i == transform.count - 1;
        x = EACH_PART(resized, x, transform.axes[i], is_half_axis ? half_of(length) : length);
        points = op_mul(points, size_as(call->graph, length, F64));
    }
    x = unscaled(x, &transform);
    if (transform.scaling == UNSCALED)
        return x;
    points = transform.scaling == BY_ROOT ? op_unary(OP_sqrt, points) : points;
    return EACH_PART(op_mul, x, op_cast(op_div(op_like(points, 1), points), dtype_of(x.re)));
}

/* Each axis with its own extent for a length. */
static Transform along(Call *call, const Node *x, Shape axes, int kind) {
    Transform transform = {.kind = kind, .count = axes.rank};
    if (axes.rank > rank_of(x))
        reject("it transforms %d dimensions, and the tensor has %d", axes.rank, rank_of(x));
    for (int i = 0; i < axes.rank; i++) {
        transform.axes[i] = wrap_axis(pin_size(call, axes.dim[i]), rank_of(x));
        transform.lengths[i] = extent_of(x, transform.axes[i]);
    }
    return transform;
}

static Node *result_of(Call *call, Complex x, Transform transform) {
    x = transformed(call, x, transform);
    return transform.kind & FROM_HALF ? x.re : pairs_of(x);
}

static Node *fft(Call *call) {
    static const char *const norms[] = {"backward", "forward", "ortho"};
    Complex x = value_complex(call, arg_at(call, 0));
    int kind = call->variant, norm = arg_choice(call, "norm", COUNT_OF(norms), norms);
    Shape axes = arg_shape(call, "dim"), lengths = arg_shape(call, "n|s");
    int usual = kind & TWO_AXES ? 2 : 1;
    if (kind & ANY_AXES)
        usual = arg_is_given(call, "s") ? lengths.rank : rank_of(x.re);
    for (int i = -usual; !arg_is_given(call, "dim") && i < 0; i++)
        shape_push(&axes, fixed(i));
    Transform transform = along(call, x.re, axes, kind);
    for (int i = 0; i < transform.count; i++) {
        if (i < lengths.rank && !expr_is(lengths.dim[i], -1))
            transform.lengths[i] = lengths.dim[i];
        else if (kind & FROM_HALF && i == transform.count - 1)
            transform.lengths[i] = expr_times(expr_plus(transform.lengths[i], -1), 2);
    }
    bool divides = norm == !(kind & INVERSE);
    transform.scaling = norm == 2 ? BY_ROOT : divides ? BY_LENGTH : UNSCALED;
    return result_of(call, x, transform);
}

/* The three that all others decompose into. */
static Node *core_fft(Call *call) {
    Complex x = value_complex(call, arg_at(call, 0));
    int kind = call->variant | (arg_bool(call, "forward", true) ? 0 : INVERSE) |
               (arg_bool(call, "onesided", false) ? TO_HALF : 0);
    Transform transform = along(call, x.re, arg_shape(call, "dim"), kind);
    int64_t scaling = arg_int(call, "normalization", UNSCALED);
    if (scaling < UNSCALED || scaling > BY_LENGTH)
        reject("its normalization is not valid");
    transform.scaling = (Scaling)scaling;
    if (kind & FROM_HALF && transform.count)
        transform.lengths[transform.count - 1] = arg_size(call, "last_dim_size", fixed(0));
    return result_of(call, x, transform);
}

static Node *frequencies(Call *call) {
    Graph *graph = call->graph;
    arg_ignore(call, "dtype");
    Expr n = arg_size(call, "n", fixed(0));
    Node *k = op_iota(graph, call->variant & TO_HALF ? half_of(n) : n), *all = op_extent(graph, n);
    if (!(call->variant & TO_HALF))
        k = op_where(is_less(op_add(k, k), all), k, op_sub(k, all));
    Node *span = op_mul(op_cast(all, F64), arg_as_or(call, "d", F64, 1));
    DType dtype = recorded_dtype(call);
    return op_mul(op_cast(k, dtype), op_cast(op_div(op_like(span, 1), span), dtype));
}

typedef struct {
    int64_t size, hop;
    Complex window; /* of that size */
} Framing;

static Framing read_framing(Call *call) {
    int64_t size = arg_int(call, "n_fft", 0), hop = arg_int(call, "hop_length", size / 4);
    int64_t length = arg_int(call, "win_length", size);
    if (hop < 1 || length < 1 || length > size)
        reject("its hop and its window must have positive lengths, the window at most n_fft");
    Complex window = {filled(call->graph, recorded_dtype(call), SHAPE(fixed(length)), 1), NULL};
    if (arg_is_given(call, "window"))
        window = value_complex(call, arg(call, "window"));
    if (!graph_assume_eq(call->graph, extent_of(require_rank(window.re, 1), 0), fixed(length)))
        reject("its window is not win_length long");
    int64_t before = (size - length) / 2, after = size - length - before;
    return (Framing){size, hop, EACH_PART(op_pad_axis, window, 0, fixed(before), fixed(after))};
}

/* torch.stft has done the padding that centres the frames. */
static Node *stft(Call *call) {
    Complex x = value_complex(call, arg_at(call, 0));
    Framing framing = read_framing(call);
    if (arg_bool(call, "align_to_window", false))
        unsupported("align_to_window is not supported");
    arg_ignore(call, "return_complex"); /* without it, the result is these very pairs */
    int time = wrap_axis(-1, rank_of(x.re));
    Expr size = fixed(framing.size);
    x = complex_product(EACH_PART(op_unfold, x, time, size, framing.hop, 1), framing.window);
    Transform transform = along(call, x.re, SHAPE(fixed(-1)), 0);
    transform.kind = arg_bool(call, "onesided", !x.im) ? TO_HALF : 0;
    transform.scaling = arg_bool(call, "normalized", false) ? BY_ROOT : UNSCALED;
    x = transformed(call, x, transform);
    return pairs_of(EACH_PART(op_transpose, x, time, time + 1));
}

/* Adds up frames [..., count, size] that start a hop apart. Each is cut into `pieces` of one hop.
 * Hop t of the sum takes piece i of frame t - i, and those lie evenly spaced among all pieces. */
static Node *overlap_added(Node *frames, int64_t hop) {
    int axis = rank_of(frames) - 2;
    Expr count = extent_of(frames, axis), size = extent_of(frames, -1);
    int64_t pieces = expr_ceil_div(size, fixed(hop)).constant;
    Expr margin = fixed(pieces - 1), before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    before[axis] = after[axis] = margin;
    after[axis + 1] = expr_sub(expr_times(fixed(pieces), hop), size);
    Node *x = op_pad(frames, before, after, (Scalar){0});
    Expr all = expr_times(extent_of(x, axis), pieces);
    x = op_reshape(x, shape_join(shape_part(&x->type.shape, 0, axis), SHAPE(all, fixed(hop))));
    if (pieces > 1) {
        x = op_slice(x, axis, margin, expr_sub(all, margin), 1);
        x = sum_along(op_unfold(x, axis, fixed(pieces), pieces, pieces - 1), AXIS(axis + 2));
    }
    Expr length = expr_add(size, expr_times(expr_plus(count, -1), hop));
    return op_slice(join_axes(x, axis, axis + 2), axis, fixed(0), length, 1);
}

static Node *istft(Call *call) {
    Complex x = value_complex(call, arg_at(call, 0));
    Framing framing = read_framing(call);
    if (framing.window.im)
        unsupported("a complex window is not supported");
    last_axes(2, rank_of(x.re));
    int time = rank_of(x.re) - 2;
    bool is_complex = arg_bool(call, "return_complex", false);
    arg_ignore(call, "onesided"); /* a real signal comes from the first half either way */
    x = EACH_PART(op_transpose, x, time, time + 1);
    Shape frames = SHAPE(extent_of(x.re, time), fixed(framing.size));
    Transform transform =
        along(call, x.re, SHAPE(fixed(-1)), INVERSE | (is_complex ? 0 : FROM_HALF));
    transform.lengths[0] = fixed(framing.size);
    transform.scaling = arg_bool(call, "normalized", false) ? BY_ROOT : BY_LENGTH;
    x = complex_product(transformed(call, x, transform), framing.window);
    x = EACH_PART(overlap_added, x, framing.hop);
    Node *envelope = overlap_added(op_broadcast(squared(framing.window.re), frames), framing.hop);

    Expr start = fixed(arg_bool(call, "center", true) ? framing.size / 2 : 0);
    Expr rest = expr_sub(extent_of(envelope, 0), start);
    Expr length = arg_size(call, "length", expr_sub(rest, start)), kept = expr_min(length, rest);
    envelope = op_slice(envelope, 0, start, kept, 1);
    call_forbid(call, is_less(envelope, op_like(envelope, 1e-11)),
                "its windows leave a sample without weight, so the transform has no inverse");
    x = complex_quotient(EACH_PART(op_slice, x, time, start, kept, 1), (Complex){envelope, NULL});
    x = EACH_PART(resized, x, time, length);
    return is_complex ? pairs_of(x) : x.re;
}

const Operator fourier_operators[] = {
    {"fft_fft", fft, 0, TAKES_COMPLEX},
    {"fft_fft2", fft, TWO_AXES, TAKES_COMPLEX},
    {"fft_fftn", fft, ANY_AXES, TAKES_COMPLEX},
    {"fft_ifft", fft, INVERSE, TAKES_COMPLEX},
    {"fft_ifft2", fft, INVERSE | TWO_AXES, TAKES_COMPLEX},
    {"fft_ifftn", fft, INVERSE | ANY_AXES, TAKES_COMPLEX},
    {"fft_rfft", fft, TO_HALF, TAKES_COMPLEX},
    {"fft_rfft2", fft, TO_HALF | TWO_AXES, TAKES_COMPLEX},
    {"fft_rfftn", fft, TO_HALF | ANY_AXES, TAKES_COMPLEX},
    {"fft_irfft", fft, INVERSE | FROM_HALF, TAKES_COMPLEX},
    {"fft_irfft2", fft, INVERSE | FROM_HALF | TWO_AXES, TAKES_COMPLEX},
    {"fft_irfftn", fft, INVERSE | FROM_HALF | ANY_AXES, TAKES_COMPLEX},
    {"fft_hfft", fft, FROM_HALF, TAKES_COMPLEX},
    {"fft_hfft2", fft, FROM_HALF | TWO_AXES, TAKES_COMPLEX},
    {"fft_hfftn", fft, FROM_HALF | ANY_AXES, TAKES_COMPLEX},
    {"fft_ihfft", fft, INVERSE | TO_HALF, TAKES_COMPLEX},
    {"fft_ihfft2", fft, INVERSE | TO_HALF | TWO_AXES, TAKES_COMPLEX},
    {"fft_ihfftn", fft, INVERSE | TO_HALF | ANY_AXES, TAKES_COMPLEX},
    {"_fft_c2c _fft_r2c", core_fft, 0, TAKES_COMPLEX},
    {"_fft_c2r", core_fft, INVERSE | FROM_HALF, TAKES_COMPLEX},
    {"fft_fftfreq", frequencies, 0, 0},
    {"fft_rfftfreq", frequencies, TO_HALF, 0},
    {"stft.default", stft, 0, TAKES_COMPLEX},
    {"istft", istft, 0, TAKES_COMPLEX},
    {0},
};
