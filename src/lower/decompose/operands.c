/* Which of a contraction's operands stay narrow in memory. They arrive widened by casts, so leaving
 * the cast out changes no value. */
#include "lower/decompose/decomposer.h"

#include "lower/int8/integers.h"
#include "lower/int8/short_sums.h"

/* The 8-bit or 16-bit tensor that x is a widened and moved copy of, or NULL. */
static const Node *narrow_source(const Node *x) {
    while (is_view(x->op) || x->op == OP_arrange || x->op == OP_pad) {
        if (x->op == OP_pad && x->at->pad.value.integer)
            return NULL; /* only a zero is the same in every dtype */
        x = x->inputs[0];
    }
    if (x->op != OP_cast)
        return NULL;
    DType from = dtype_of(x->inputs[0]), to = dtype_of(x);
    bool widens = to == I32 ? from == U8 || from == I8 || from == I16
                            : to == F32 && (is_half(from) || from == I8);
    return widens ? x->inputs[0] : NULL;
}

DType narrow_dtype(const Node *x) {
    const Node *source = narrow_source(x);
    return dtype_of(source ? source : x);
}

static Node *without_cast(Node *x) {
    if (x->op == OP_cast)
        return x->inputs[0];
    Node *input = without_cast(x->inputs[0]);
    return graph_make(x->graph, x->op, 1, &input, x->at);
}

Node *narrowed(Node *x) {
    return narrow_source(x) ? without_cast(x) : x;
}

Node *take_scales(Decomposer *d, Node **w) {
    Node *x = *w;
    if (x->op != OP_mul || !traits_of(d->analysis, x)->frozen || narrow_dtype(x->inputs[0]) != I8 ||
        dtype_of(x) != F32 || x->inputs[1]->op != OP_broadcast ||
        !expr_is(extent_of(x->inputs[1]->inputs[0], 1), 1))
        return NULL;
    *w = x->inputs[0];
    return op_select(x->inputs[1], 1, fixed(0));
}

int depth_group(Decomposer *d, const Node *b) {
    const Device *device = d->target.device;
    if (!device->prepacks || !traits_of(d->analysis, b)->frozen)
        return 1;
    if (dtype_of(b) == I32)
        return narrow_dtype(b) == I8 && device->int8_depth > 1 ? code_group(device) : 1;
    return narrow_dtype(b) == BF16 ? 2 : 1;
}

static bool may_take_short_sums(Decomposer *d, const Node *x, const Node *w) {
    return d->target.device->has_short_sums && dtype_of(x) == I32 && narrow_dtype(x) == U8 &&
           depth_group(d, w) > 1;
}

int short_steps_of(Decomposer *d, const Node *x, const Node *w, int axis) {
    return may_take_short_sums(d, x, w) ? exact_short_steps(w, axis) : 0;
}

/* Under any views and padding, so that the kernel that makes the codes widens them. */
static Node *in_16_bits(Node *codes) {
    if (!is_view(codes->op) && codes->op != OP_pad)
        return op_cast(codes, I16);
    Node *input = in_16_bits(codes->inputs[0]);
    return graph_make(codes->graph, codes->op, 1, &input, codes->at);
}

Node *without_short_sums(Decomposer *d, Node *x, const Node *w) {
    return may_take_short_sums(d, x, w) ? op_cast(in_16_bits(narrowed(x)), I32) : x;
}

Node *second_operand_of(Decomposer *d, Node *b, bool packs) {
    /* What is packed in every run is widened on the way, once and not for every tile. */
    bool widens = packs && is_float(dtype_of(b)) && !traits_of(d->analysis, b)->frozen;
    return widens ? b : narrowed(b);
}

Node *first_operand_of(const Decomposer *d, Node *a, const Multiplier *b) {
    if (is_float(dtype_of(a)) && !is_float(narrow_dtype(a)))
        return a; /* or else it might meet other codes, and the sums would be integers */
    /* A tile takes a's elements one at a time, and could not afford to convert each. */
    bool converts =
        b->attributes.contract.width && is_float(dtype_of(a)) &&
        !(b->group > 1 && b->group == d->target.device->bf16_depth && narrow_dtype(a) == BF16);
    return converts ? a : narrowed(a);
}
