/* Gradients of pools. Each input element gathers from the few windows that cover it, so nothing is
 * scattered and nothing as large as all the windows is stored.
 *
 * Along an axis, padded position q * stride + p lies in window q - j, at offset p + j * stride. */
#include "autograd/rules.h"

#include "base/integer.h"
#include "graph/windows.h"

static int64_t span_of(const Node *pool, int axis) {
    return (pool->at->pool.size[axis] - 1) * pool->at->pool.window.dilation[axis] + 1;
}

/* 0, step, 2 * step, ... along one axis of a tensor of this rank. */
static Node *ramp(Graph *graph, int64_t count, int64_t step, int axis, int rank) {
    Node *numbers = op_cast(op_iota(graph, fixed(count)), I32);
    return op_along(op_mul(numbers, op_integer(graph, I32, step)), axis, rank);
}

/* An offset in the window is numbered in row-major order, with room for a stride beyond its span.
 */
static Node *join_offset(const Node *pool, int axis, Node *outer, Node *offset) {
    int64_t radix = span_of(pool, axis) + pool->at->pool.window.stride[axis];
    return outer ? op_add(op_mul(outer, op_integer(pool->graph, I32, radix)), offset) : offset;
}

/* The offset of each window's first greatest element. */
static Node *find_winners(Node *pool) {
    Node *windows = pool_windows(pool, pool->inputs[0], scalar_lowest(dtype_of(pool)));
    Node *greatest = pool, *offset = NULL;
    int rank = rank_of(pool);
    for (int i = 0; i < rank - 2; i++) {
        greatest = op_unsqueeze(greatest, rank + i);
        offset = join_offset(pool, i, offset,
                             ramp(pool->graph, pool->at->pool.size[i],
                                  pool->at->pool.window.dilation[i], rank + i, rank_of(windows)));
    }
    Node *won = op_binary(OP_bit_or, op_binary(OP_eq, windows, greatest),
                          op_binary(OP_ne, windows, windows));
    Node *never = op_integer(pool->graph, I32, INT32_MAX);
    return op_drop_axes(op_reduce(OP_min, op_where(won, offset, never), pool_taps(pool)),
                        pool_taps(pool));
}

/* From [N, C, windows...] to [N, C, q, 1, q, 1, ..., j, j, ...]. */
static Node *covering_windows(const Node *pool, Node *y) {
    const Window *window = &pool->at->pool.window;
    int spatial = rank_of(pool) - 2;
    Expr before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int i = 0; i < spatial; i++) {
        Expr end = expr_plus(extent_of(pool->inputs[0], 2 + i), window->before[i]);
        before[2 + i] = fixed(ceil_div(span_of(pool, i), window->stride[i]) - 1);
        after[2 + i] =
            expr_sub(expr_ceil_div(end, fixed(window->stride[i])), extent_of(pool, 2 + i));
    }
    y = op_pad(y, before, after, (Scalar){0});
    for (int i = 0; i < spatial; i++)
        y = op_flip(op_unfold(y, 2 + i, expr_plus(before[2 + i], 1), 1, 1), rank_of(y));
    for (int i = 0; i < spatial; i++)
        y = op_unsqueeze(y, 3 + 2 * i);
    return y;
}

/* For each p and j: whether that offset is a tap, or with `winners`, the winning one. */
static Node *reaches(const Node *pool, Node *winners) {
    Graph *graph = pool->graph;
    int spatial = rank_of(pool) - 2, rank = 2 + 3 * spatial;
    Node *number = NULL, *is_tap = op_integer(graph, BOOL, 1);
    for (int i = 0; i < spatial; i++) {
        int64_t stride = pool->at->pool.window.stride[i], span = span_of(pool, i);
        Node *offset =
            op_add(ramp(graph, stride, 1, 3 + 2 * i, rank),
                   ramp(graph, ceil_div(span, stride), stride, 2 + 2 * spatial + i, rank));
        Node *skipped =
            op_binary(OP_fmod, offset, op_integer(graph, I32, pool->at->pool.window.dilation[i]));
        is_tap = op_binary(OP_bit_and, is_tap,
                           op_binary(OP_bit_and, compare_with(OP_lt, offset, (double)span),
                                     compare_with(OP_eq, skipped, 0)));
        number = join_offset(pool, i, number, offset);
    }
    return winners ? op_binary(OP_eq, covering_windows(pool, winners), number) : is_tap;
}

void pool_rule(const Backward *step) {
    Node *pool = step->node, *x = step->in[0], *g = step->gradient;
    bool averages = pool->op == OP_avg_pool;
    int spatial = rank_of(pool) - 2;
    Node *reached = reaches(pool, averages ? NULL : find_winners(pool));
    g = covering_windows(pool, averages ? op_div(g, pool_divisor(pool, x)) : g);
    g = op_reduce(OP_sum, only_where(reached, g), AXIS(rank_of(g)) - AXIS(2 + 2 * spatial));
    Shape padded = x->type.shape;
    for (int i = 0; i < spatial; i++)
        padded.dim[2 + i] = expr_mul(extent_of(g, 2 + 2 * i), extent_of(g, 3 + 2 * i));
    g = op_reshape(g, padded);
    for (int i = 0; i < spatial; i++)
        g = op_slice(g, 2 + i, fixed(step->at->pool.window.before[i]), extent_of(x, 2 + i), 1);
    GIVE(step, x, g);
}
