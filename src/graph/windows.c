#include "graph/windows.h"

#include "base/integer.h"
#include "graph/build.h"

Node *pad_spatial(Node *x, const int64_t *before, const int64_t *after, Scalar value) {
    Expr front[MAX_RANK] = {0}, back[MAX_RANK] = {0};
    for (int i = 2; i < rank_of(x); i++) {
        front[i] = fixed(before[i - 2]);
        back[i] = fixed(after[i - 2]);
    }
    return op_pad(x, front, back, value);
}

/* How far the last window may reach beyond the declared padding. */
static int64_t overhang_of(const Node *pool, int axis) {
    const Window *window = &pool->at->pool.window;
    Expr last = expr_times(expr_plus(extent_of(pool, 2 + axis), -1), window->stride[axis]);
    Expr reach = expr_plus(expr_sub(last, extent_of(pool->inputs[0], 2 + axis)),
                           (pool->at->pool.size[axis] - 1) * window->dilation[axis] + 1 -
                               window->before[axis] - window->after[axis]);
    return pool->at->pool.ceil_mode ? max_int(min_int(expr_high(reach), window->stride[axis]), 0)
                                    : 0;
}

static Node *unfold_all(const Node *pool, Node *padded) {
    const Window *window = &pool->at->pool.window;
    for (int i = 0; i < rank_of(pool) - 2; i++) {
        padded = op_unfold(padded, 2 + i, fixed(pool->at->pool.size[i]), window->stride[i],
                           window->dilation[i]);
        padded = op_slice(padded, 2 + i, fixed(0), extent_of(pool, 2 + i), 1);
    }
    return padded;
}

Node *pool_windows(const Node *pool, Node *x, Scalar padding) {
    const Window *window = &pool->at->pool.window;
    int64_t after[MAX_SPATIAL] = {0};
    for (int i = 0; i < rank_of(x) - 2; i++)
        after[i] = window->after[i] + overhang_of(pool, i);
    return unfold_all(pool, pad_spatial(x, window->before, after, padding));
}

Axes pool_taps(const Node *pool) {
    return AXIS(2 * rank_of(pool) - 2) - AXIS(rank_of(pool));
}

Node *pool_divisor(const Node *pool, Node *x) {
    const Attributes *at = pool->at;
    const Window *window = &at->pool.window;
    int64_t none[MAX_SPATIAL] = {0}, overhang[MAX_SPATIAL] = {0};
    double taps = 1;
    bool counts_all = true;
    for (int i = 0; i < rank_of(x) - 2; i++) {
        overhang[i] = overhang_of(pool, i);
        taps *= (double)at->pool.size[i];
        counts_all &=
            !overhang[i] && (at->pool.counts_padding || (!window->before[i] && !window->after[i]));
    }
    if (at->pool.divisor || counts_all)
        return op_like(x, at->pool.divisor ? (double)at->pool.divisor : taps);
    Shape plane = x->type.shape;
    plane.dim[0] = plane.dim[1] = fixed(1);
    Node *counted = pad_spatial(op_broadcast(op_like(x, 1), plane), window->before, window->after,
                                (Scalar){.real = at->pool.counts_padding ? 1 : 0});
    counted = unfold_all(pool, pad_spatial(counted, none, overhang, (Scalar){0}));
    Node *counts = op_drop_axes(op_reduce(OP_sum, counted, pool_taps(pool)), pool_taps(pool));
    return op_binary(OP_maximum, counts, op_like(x, 1));
}
