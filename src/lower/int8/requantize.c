/* From an integer layer's sums to the next layer's codes, in few instructions: the output's scale
 * goes into the frozen multipliers and biases, and ReLU into the range of codes. */
#include "lower/int8/codes.h"
#include "lower/int8/integers_internal.h"

#include <math.h>

enum { DEEPEST_EPILOGUE = 12 };

static bool is_own(const Integers *pass, const Node *x) {
    return !map_find(&pass->shared, &x, sizeof(Node *));
}

static bool is_bound(const Node *x, double *bound) {
    Scalar value = {.real = 0};
    bool bounds = x->op == OP_relu || ((x->op == OP_maximum || x->op == OP_minimum) &&
                                       node_is_constant(x->inputs[1], &value));
    *bound = value.real;
    return bounds && !isnan(value.real);
}

/* As floats. */
static bool is_integer_sum(const Node *x) {
    if (x->op != OP_cast)
        return x->op == OP_conv && x->at->conv.on_codes;
    x = x->inputs[0]->op == OP_sub ? x->inputs[0]->inputs[0] : x->inputs[0];
    return dtype_of(x) == I32 &&
           (x->op == OP_conv || x->op == OP_conv_transpose || x->op == OP_matmul);
}

/* Whether x is an integer layer's sums times scales, plus other terms, and nothing else needs the
 * steps between. With `clamped`, bounds may follow. */
static bool has_sums(const Integers *pass, const Node *x, bool clamped, int depth) {
    double bound;
    if (!depth || !is_own(pass, x))
        return false;
    if (is_view(x->op) || (clamped && is_bound(x, &bound)))
        return has_sums(pass, x->inputs[0], clamped, depth - 1);
    if (x->op == OP_add)
        return has_sums(pass, x->inputs[0], false, depth - 1) ||
               has_sums(pass, x->inputs[1], false, depth - 1);
    return x->op == OP_mul && is_integer_sum(x->inputs[0]);
}

static Node *view_like(const Node *view, Node *x) {
    return graph_make(x->graph, view->op, 1, &x, view->at);
}

/* Rounding keeps order, so a bound on the value is a bound on its code. */
static Node *strip_bounds(Node *x, Quantization *q) {
    double bound;
    if (is_view(x->op))
        return view_like(x, strip_bounds(x->inputs[0], q));
    if (!is_bound(x, &bound))
        return x;
    float inverse = (float)(1 / q->scale->at->constant.value.real);
    double code = rintf((float)bound * inverse) + (double)q->zero_point->at->constant.value.integer;
    code = fmin(fmax(code, (double)q->least), (double)q->most);
    *(x->op == OP_minimum ? &q->most : &q->least) = (int64_t)code;
    return strip_bounds(x->inputs[0], q);
}

/* Under its views, so that a bias stays a vector. */
static Node *times(Node *x, Node *factor) {
    return is_view(x->op) ? view_like(x, times(x->inputs[0], factor)) : op_mul(x, factor);
}

static Node *fused_sum(Integers *pass, Node *a, Node *b) {
    if (a->op != OP_mul || views_frozen(pass, a))
        return op_add(a, b);
    return graph_make(a->graph, OP_fma, 3, (Node *[]){a->inputs[0], a->inputs[1], b}, NULL);
}

/* x times the factor. The sums come last, since a node joins the kernel that grew last. */
static Node *scaled(Integers *pass, Node *x, Node *factor) {
    bool leads = has_sums(pass, x, false, DEEPEST_EPILOGUE);
    if (leads && is_view(x->op))
        return view_like(x, scaled(pass, x->inputs[0], factor));
    if (leads && x->op == OP_add) {
        int side = !has_sums(pass, x->inputs[0], false, DEEPEST_EPILOGUE);
        Node *other = scaled(pass, x->inputs[!side], factor);
        Node *sums = scaled(pass, x->inputs[side], factor);
        return sums->op == OP_mul ? fused_sum(pass, sums, other) : fused_sum(pass, other, sums);
    }
    if (x->op == OP_mul && (x->inputs[0]->op == OP_cast || is_integer_sum(x->inputs[0])) &&
        views_frozen(pass, x->inputs[1]))
        return op_mul(x->inputs[0], times(x->inputs[1], factor));
    return views_frozen(pass, x) ? times(x, factor) : op_mul(x, factor);
}

Node *requantize(Integers *pass, Node *x, Quantization q) {
    if (x->op == OP_dequantize) {
        Quantization before = quantization_of(x, x->inputs);
        if (same_qparams(&q, &before) && !is_half(dtype_of(x)) &&
            (dtype_info[q.dtype].bytes == 1 || q.dtype == pass->codes)) {
            Node *codes = x->inputs[0];
            bool all = q.most - q.least == UINT8_MAX &&
                       (q.dtype != I16 || (q.least == before.least && q.most == before.most));
            return all ? codes : op_clamp(codes, (double)q.least, (double)q.most);
        }
        before.scale = stored_scale(pass, before.scale);
        x = dequantized(x->inputs[0], &before, dtype_of(x));
    }
    bool folds = dtype_of(x) == F32 && same_qparams(&q, &q) && q.scale->op == OP_constant &&
                 q.zero_point->op == OP_constant && has_sums(pass, x, true, DEEPEST_EPILOGUE);
    x = folds ? strip_bounds(x, &q) : x;
    q.scale = stored_scale(pass, q.scale);
    if (folds) {
        x = scaled(pass, x, op_cast(op_div(op_like(q.scale, 1), q.scale), F32));
        q.scale = op_like(x, 1);
    }
    return op_quantize(x, &q);
}
