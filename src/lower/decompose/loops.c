/* Attention, as a loop over small graphs. */
#include "lower/decompose/decomposer.h"

#include "base/integer.h"

#include <math.h>

/* The queries of one head that are scored together. */
typedef struct {
    Expr batch, head, start, count;
} Block;

static Node *pick_head(Node *x, Expr batch, Expr head) {
    return op_select(op_select(x, 0, batch), 0, head);
}

static Node *pick_block(Node *x, const Block *block) {
    return op_slice(pick_head(x, block->batch, block->head), 0, block->start, block->count, 1);
}

/* Enough queries to repay reading the keys, and few enough that their scores stay in cache. */
static Expr count_blocks(const Decomposer *d, Expr queries, Expr keys) {
    enum { FEWEST_QUERIES = 24, MOST_QUERIES = 256 };
    int64_t fit =
        d->target.device->l2_bytes / 4 / (int64_t)sizeof(float) / max_int(expr_hint(keys), 1);
    int64_t most = max_int(min_int(fit, MOST_QUERIES), FEWEST_QUERIES);
    return expr_high(queries) <= most ? fixed(1) : expr_ceil_div(queries, fixed(most));
}

/* One head's part of x [B, G, K, n]: packed in the loop if only this iteration will use it. */
static Multiplier head_multiplier(Decomposer *d, Node *x, const Multiplier *whole, Expr batch,
                                  Expr group, Expr rows) {
    if (!whole->node)
        return multiplier_create(d, pick_head(x, batch, group), 0, rows, 0);
    Multiplier part = *whole;
    part.node = pick_head(whole->node, batch, group);
    part.attributes.contract.batch_axes = 0;
    return part;
}

static Node *mask_scores(const Node *old, Node *scores, Node *mask, const Block *block) {
    Graph *graph = scores->graph;
    Node *never = op_like(scores, -INFINITY);
    if (mask) {
        mask = pick_block(mask, block);
        scores = dtype_of(mask) == BOOL ? op_where(mask, scores, never) : op_add(scores, mask);
    }
    if (!old->at->attention.causal)
        return scores;
    Node *query =
        op_add(op_along(op_iota(graph, block->count), 0, 2), op_extent(graph, block->start));
    Node *key = op_iota(graph, extent_of(scores, 1));
    return op_where(op_binary(OP_le, op_cast(key, I32), op_cast(query, I32)), scores, never);
}

static Node *replace_value(Node *x, double from, double to) {
    return op_where(op_binary(OP_eq, x, op_like(x, from)), op_like(x, to), x);
}

Node *decompose_attention(Decomposer *d, const Node *old, Node **inputs) {
    Node *whole = attend_at_once(d, old, inputs);
    if (whole)
        return whole;
    Node *q = inputs[0], *keys = op_transpose(inputs[1], 2, 3), *values = inputs[2];
    Expr batch = extent_of(q, 0), heads = extent_of(q, 1), queries = extent_of(q, 2);
    Expr sharing = expr_div(heads, extent_of(keys, 1));
    Expr blocks = count_blocks(d, queries, extent_of(keys, 3)),
         rows = expr_ceil_div(queries, blocks);
    Multiplier all_keys = {0}, all_values = {0};
    if (!expr_is(blocks, 1)) {
        all_keys = multiplier_create(d, keys, 2, rows, 0);
        all_values = multiplier_create(d, values, 2, rows, 0);
    }
    /* Heads side by side, as the projection that follows wants them. */
    Node *memory = loop_reserve(q, SHAPE(batch, queries, heads, extent_of(values, 3)));
    Loop loop = loop_open(memory, expr_mul(expr_mul(batch, heads), blocks), true);
    Expr pair = expr_div(loop.iteration, blocks);
    /* The last block overlaps the one before, which writes some rows twice with equal values. */
    Block block = {
        expr_div(pair, heads), expr_mod(pair, heads),
        expr_min(expr_mul(expr_mod(loop.iteration, blocks), rows), expr_sub(queries, rows)), rows};
    Expr group = expr_div(block.head, sharing);

    Multiplier k = head_multiplier(d, keys, &all_keys, block.batch, group, rows);
    Node *scores =
        op_mul(multiply(d, pick_block(q, &block), &k), op_like(q, old->at->attention.scale));
    scores = mask_scores(old, scores, inputs[3], &block);
    Node *greatest = op_reduce(OP_max, scores, AXIS(1));
    if (old->at->attention.zero_empty)
        greatest = replace_value(greatest, -INFINITY, 0);
    Node *powers = op_unary(OP_exp, op_sub(scores, greatest));
    Node *scale = op_div(op_like(q, 1), replace_value(op_reduce(OP_sum, powers, AXIS(1)), 0, 1));
    Multiplier v = head_multiplier(d, values, &all_values, block.batch, group, rows);
    Node *result = op_mul(multiply(d, powers, &v), scale);
    loop_write(&loop, pick_block(op_transpose(memory, 1, 2), &block), result);
    return op_transpose(loop_close(&loop), 1, 2);
}
