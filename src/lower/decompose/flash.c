/* Attention as one kernel: always on a GPU, and on a CPU where many keys go unread. */
#include "lower/decompose/decomposer.h"

/* The kernel writes out a head's columns. Below so many keys, a causal mask's half is too little to
 * make up for a GEMM's better use of the registers. */
enum { WIDEST_HEAD = 512, FEWEST_CAUSAL_KEYS = 256, FEW_QUERIES = 4 };

/* An added mask this low leaves a key no weight beside any other, as in recognizing attention. */
static const double highest_fill = -1e9;

/* What the keys are moved, widened or dequantized from, or written into. */
static const Node *store_of(const Node *x) {
    while (is_view(x->op) || x->op == OP_cast || x->op == OP_scatter || x->op == OP_concat ||
           (x->op == OP_mul && narrow_dtype(x->inputs[0]) == I8))
        x = x->inputs[0];
    return x;
}

static bool suits_processor(Decomposer *d, const Node *old, Node **inputs) {
    const Node *q = inputs[0], *keys = inputs[1], *store = store_of(keys);
    for (int i = 1; i < 3; i++) {
        Expr width = extent_of(inputs[i], 3);
        if (!expr_is_fixed(width) || width.constant < 2 || width.constant > WIDEST_HEAD)
            return false;
    }
    if (dtype_of(q) != F32 || !expr_is_fixed(extent_of(q, 1)) ||
        !expr_is_fixed(extent_of(keys, 1)) || expr_high(extent_of(keys, 2)) < 2 ||
        expr_high(extent_of(keys, 2)) > INT32_MAX / 2 || traits_of(d->analysis, keys)->frozen)
        return false;
    return is_state(d->analysis, store) ||
           (store->op == OP_input && expr_hint(extent_of(q, 2)) < FEW_QUERIES) ||
           (old->at->attention.causal && expr_hint(extent_of(keys, 2)) >= FEWEST_CAUSAL_KEYS);
}

/* The place after the last key that the mask leaves to each query. Layers share it, as the mask. */
static Node *ends_of_mask(Node *mask, Node *all) {
    Expr keys = extent_of(mask, 3);
    mask = mask->op == OP_broadcast ? mask->inputs[0] : mask;
    if (!expr_same(extent_of(mask, 3), keys))
        return all;
    Node *none = op_like(all, 0);
    Node *after = op_add(op_cast(op_iota(mask->graph, keys), I32), op_like(all, 1));
    if (dtype_of(mask) == BOOL)
        return op_squeeze(op_reduce(OP_max, op_where(mask, after, none), AXIS(3)), 3);
    Node *is_low = op_binary(OP_le, mask, op_like(mask, highest_fill));
    Node *ends = op_squeeze(op_reduce(OP_max, op_where(is_low, none, after), AXIS(3)), 3);
    return op_where(op_binary(OP_eq, ends, none), all, ends); /* Where all are low, all count. */
}

static Node *attend_on_processor(Decomposer *d, const Node *old, Node **inputs) {
    Graph *graph = inputs[0]->graph;
    Node *ends = op_cast(op_extent(graph, extent_of(inputs[1], 2)), I32);
    if (old->at->attention.causal)
        ends = op_binary(OP_minimum, ends,
                         op_add(op_cast(op_iota(graph, extent_of(old, 2)), I32), op_like(ends, 1)));
    else if (inputs[3])
        ends = ends_of_mask(inputs[3], ends);
    for (int i = 0; i < 3; i++)
        if (traits_of(d->analysis, inputs[i])->strides[3] != 1 &&
            !is_state(d->analysis, store_of(inputs[i])))
            inputs[i] = arranged(inputs[i], NULL);
    ends = op_broadcast(ends, shape_part(&old->type.shape, 0, 3));
    return op_make_from(OP_attend, old->at, 5,
                        (Node *[]){inputs[0], inputs[1], inputs[2], inputs[3], ends});
}

/* A GPU's block has many queries and asks only its last, so these ends never fall. None is 0, which
 * would stand for no keys at all. */
static Node *rising_ends(Node **inputs) {
    Node *all = op_cast(op_extent(inputs[0]->graph, extent_of(inputs[1], 2)), I32);
    Node *ends = ends_of_mask(inputs[3], all);
    if (ends == all)
        return NULL;
    ends = op_reduce(OP_max, op_binary(OP_maximum, ends, op_like(ends, 1)), AXIS(0) | AXIS(1));
    ends = op_scan(ends, 2, COMBINE_MAX);
    return op_broadcast(ends, shape_part(&inputs[0]->type.shape, 0, 3));
}

/* Fills in the first five inputs of an `attend`. Matrix instructions take the weights in the
 * operands' dtype, so those stay narrow only where the graph allows that rounding. */
static void prepare_for_gpu(Decomposer *d, const Node *old, Node **inputs, Node **prepared) {
    bool has_cache = inputs[3] && is_state(d->analysis, store_of(inputs[1])) &&
                     expr_high(extent_of(inputs[1], 2)) <= INT32_MAX / 2;
    DType dtype = old->at->attention.operands ? (DType)old->at->attention.operands : dtype_of(old);
    bool narrows = is_half(dtype);
    for (int i = 0; i < 3; i++)
        narrows &= narrow_dtype(inputs[i]) == dtype;
    for (int i = 0; i < 4; i++)
        prepared[i] = narrows && i < 3 ? narrowed(inputs[i]) : inputs[i];
    prepared[4] = has_cache ? rising_ends(inputs) : NULL;
}

static Node *attend_on_gpu(Decomposer *d, const Node *old, Node **inputs) {
    Node *prepared[5];
    prepare_for_gpu(d, old, inputs, prepared);
    return op_make_from(OP_attend, old->at, COUNT_OF(prepared), prepared);
}

Node *decompose_attention_adjoint(Decomposer *d, const Node *old, Node **inputs) {
    if (!d->target.device->fuses_attention)
        unsupported("only a GPU compiles attention_adjoint");
    Node *prepared[8], *y = inputs[4], *dy = inputs[5];
    prepare_for_gpu(d, old, inputs, prepared);
    Attributes at = {.attention = old->at->attention};
    at.attention.gives = GIVES_STATISTICS;
    prepared[6] = op_make_from(OP_attend, &at, 5, prepared);
    prepared[4] = NULL;
    DType dtype = dtype_of(prepared[0]);
    prepared[5] = narrow_dtype(dy) == dtype ? narrowed(dy) : op_cast(dy, dtype);
    prepared[7] =
        op_reshape(decompose_sum(d, op_mul(dy, y), AXIS(3)), shape_part(&y->type.shape, 0, 3));
    return op_make_from(OP_attend, old->at, COUNT_OF(prepared), prepared);
}

Node *attend_at_once(Decomposer *d, const Node *old, Node **inputs) {
    if (d->target.device->fuses_attention)
        return attend_on_gpu(d, old, inputs);
    return suits_processor(d, old, inputs) ? attend_on_processor(d, old, inputs) : NULL;
}
