#include "lower/int8/short_sums.h"

#include "base/integer.h"
#include "graph/build.h"

#include <string.h>

enum { SAMPLED_CODES = 4096, WIDTH = 16 };

typedef int8_t Codes __attribute__((vector_size(WIDTH)));
typedef uint8_t Sizes __attribute__((vector_size(WIDTH)));
typedef uint16_t Halves __attribute__((vector_size(WIDTH)));
typedef uint32_t Words __attribute__((vector_size(WIDTH)));

/* For each of the bytes from `first` on, all ones if a set that started there would pass the limit.
 */
static Codes overflows_from(const int8_t *first, Sets sets) {
    Sizes above = (Sizes){0} + SET_LIMIT, below = above; /* the room that is left */
    Codes overflows = {0};
    for (int member = 0; member < set_size(sets); member++) {
        Codes codes;
        memcpy(&codes, first + set_member(sets, member), sizeof codes);
        Sizes rise = (Sizes)(codes & (codes > 0)), fall = -(Sizes)(codes & (codes < 0));
        overflows |= (rise > above) | (fall > below);
        above -= rise;
        below -= fall;
    }
    return overflows;
}

/* The usual case, where one vector holds two whole sets: each word's halves have a pair of each. */
static bool adjoining_sets_fit(const int8_t *first, int64_t count) {
    Halves overflows = {0};
    for (int64_t at = 0; at < count; at += WIDTH) {
        Codes codes;
        memcpy(&codes, first + at, sizeof codes);
        Halves sides[] = {(Halves)(codes & (codes > 0)), (Halves) - (Sizes)(codes & (codes < 0))};
        for (int side = 0; side < 2; side++) {
            Words pairs = (Words)((sides[side] & UINT8_MAX) + (sides[side] >> 8));
            pairs += (Words){pairs[2], pairs[3], pairs[0], pairs[1]};
            pairs += (Words){pairs[1], pairs[0], pairs[3], pairs[2]};
            overflows |= (Halves)pairs + (UINT8_MAX - SET_LIMIT);
        }
    }
    return overflows[0] <= UINT8_MAX && overflows[1] <= UINT8_MAX;
}

/* There is room to read WIDTH bytes past the end. */
static bool sets_fit(const int8_t *codes, int64_t count, Sets sets) {
    int64_t block = sets.stride * sets.steps * STEP_CODES;
    if (sets.stride == 1 && block == WIDTH)
        return adjoining_sets_fit(codes, count);
    for (int64_t at = 0; at < 3 * sets.stride; at += WIDTH) {
        Codes overflows = {0};
        for (int64_t start = at; start < count; start += block)
            overflows |= overflows_from(codes + start, sets);
        for (int i = 0; i < WIDTH && at + i < 3 * sets.stride; i++)
            if (overflows[i] && (at + i) / sets.stride != 1)
                return false;
    }
    return true;
}

static bool keeps_codes(const Node *x) {
    return x->op == OP_cast && (dtype_of(x) == I8 || dtype_of(x) == I32) &&
           (dtype_of(x->inputs[0]) == I8 || dtype_of(x->inputs[0]) == I32);
}

/* Whether they are unpacked from halves of bytes, so that any eight fit. */
static bool are_nibbles(const Node *x) {
    while (is_view(x->op) || keeps_codes(x) || x->op == OP_dequantize)
        x = x->inputs[0];
    if (x->op == OP_concat)
        return x->input_count == 2 && are_nibbles(x->inputs[0]) && are_nibbles(x->inputs[1]);
    Scalar shift;
    if (x->op != OP_shift_right || !node_is_constant(x->inputs[1], &shift) || shift.integer != 4)
        return false;
    x = x->inputs[0];
    return dtype_of(keeps_codes(x) && dtype_of(x) == I32 ? x->inputs[0] : x) == I8;
}

/* The axis of its input that is the node's `axis`, whole, alone and in order; or -1. */
static int axis_in_input(const Node *x, int axis) {
    if (x->op == OP_permute)
        return (int)x->at->order[axis];
    if (x->op != OP_reshape && x->op != OP_broadcast && x->op != OP_dequantize && !keeps_codes(x))
        return -1;
    const Shape *from = &x->inputs[0]->type.shape, *to = &x->type.shape;
    for (int i = 0; i < from->rank; i++)
        if (expr_same(from->dim[i], to->dim[axis]) &&
            (x->op == OP_reshape
                 ? expr_same(shape_count_after(from, i), shape_count_after(to, axis))
                 : i == axis))
            return i;
    return -1;
}

static int short_steps(const Node *x, int axis, bool samples) {
    Expr depth = extent_of(x, axis);
    Sets sets = {expr_is_fixed(depth) ? most_short_steps(depth.constant) : 0, 1};
    if (!sets.steps || are_nibbles(x))
        return sets.steps;
    for (; axis >= 0 && x->input_count; x = x->inputs[0])
        axis = axis_in_input(x, axis);
    if (axis < 0 || x->op != OP_weight || dtype_of(x) != I8)
        return 0;
    Weight weight = *x->at->weight;
    int64_t row = 1;
    for (int i = 1; i < weight.rank; i++) {
        row *= weight.shape[i];
        sets.stride *= i > axis ? weight.shape[i] : 1;
    }
    int64_t rows = axis ? ceil_div(SAMPLED_CODES, max_int(row, 1)) : sets.steps * STEP_CODES;
    weight.shape[0] = samples ? min_int(weight.shape[0], rows) : weight.shape[0];
    Arena *scratch = arena_create(x->graph->arena);
    int8_t *codes = NEW_ARRAY(scratch, int8_t, weight.shape[0] * row + WIDTH);
    weight_read_into(scratch, &weight, codes);
    while (sets.steps && !sets_fit(codes, weight.shape[0] * row, sets))
        sets.steps /= 2;
    arena_free(scratch);
    return sets.steps;
}

int exact_short_steps(const Node *codes, int axis) {
    return short_steps(codes, axis, false);
}

int likely_short_steps(const Node *codes, int axis) {
    return short_steps(codes, axis, true);
}
