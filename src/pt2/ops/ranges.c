/* Evenly spaced values and window functions. */
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

#include <math.h>

/* The ends are first converted to the result's dtype. */
static Node *between_ends(Call *call, DType step_dtype) {
    arg_ignore(call, "dtype");
    Node *start = op_cast(arg_as(call, "start", recorded_dtype(call)), step_dtype);
    Node *end = op_cast(arg_as(call, "end", recorded_dtype(call)), step_dtype);
    return evenly_spaced(start, end, arg_size(call, "steps", fixed(0)));
}

static Node *linspace(Call *call) {
    DType dtype = recorded_dtype(call);
    return op_cast(between_ends(call, is_float(dtype) ? working_dtype(call) : F64), dtype);
}

static Node *logspace(Call *call) {
    Node *power = op_binary(OP_pow, arg_as_or(call, "base", F64, 10), between_ends(call, F64));
    return op_cast(power, recorded_dtype(call));
}

enum { HANN, HAMMING, BLACKMAN, BARTLETT };

static Node *window(Call *call) {
    static const double weights[][3] = {
        [HANN] = {0.5, 0.5}, [HAMMING] = {0.54, 0.46}, [BLACKMAN] = {0.42, 0.5, 0.08}};
    Graph *graph = call->graph;
    arg_ignore(call, "dtype");
    Expr length = arg_size(call, "window_length", fixed(0));
    Expr period = expr_plus(length, arg_bool(call, "periodic", true) ? 0 : -1);
    Node *phase = op_div(op_cast(op_iota(graph, length), F64), size_as(graph, period, F64));
    Node *y = one_minus(op_unary(OP_abs, plus(times(phase, 2), -1)));
    if (call->variant != BARTLETT) {
        const double *weight = weights[call->variant];
        Node *first = op_unary(OP_cos, times(phase, 2 * M_PI));
        y = plus(times(first, -arg_real(call, "beta", weight[1])),
                 arg_real(call, "alpha", weight[0]));
        y = op_add(y, times(op_unary(OP_cos, times(phase, 4 * M_PI)), weight[2]));
    }
    Node *is_single = is_equal(op_extent(graph, length), op_integer(graph, I64, 1));
    return op_cast(op_where(is_single, op_like(y, 1), y), recorded_dtype(call));
}

const Operator ranges_operators[] = {
    {"linspace", linspace, 0, 0},
    {"logspace", logspace, 0, 0},
    {"hann_window", window, HANN, 0},
    {"hamming_window", window, HAMMING, 0},
    {"blackman_window", window, BLACKMAN, 0},
    {"bartlett_window", window, BARTLETT, 0},
    {0},
};
