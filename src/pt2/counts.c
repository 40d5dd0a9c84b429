#include "pt2/counts.h"

#include "graph/counts.h"
#include "pt2/importer.h"
#include "pt2/ops/composite.h"

typedef struct {
    bool is_natural, is_bounded;
    Expr bound;
} NumberRange;

Expr call_count(Call *call, Node *value, Expr bound) {
    if (value->op == OP_extent)
        return value->at->extent;
    if (expr_is(bound, 0))
        return bound;
    void **slot = map_slot(&call->importer->counts, &value, sizeof value);
    if (!*slot) {
        Expr count = op_count(value, bound);
        *slot = arena_copy(call->scratch, &count, 1, sizeof count);
    }
    return *(const Expr *)*slot;
}

Expr call_recount(Call *call, Expr size) {
    Node *value = op_extent(call->graph, size);
    void **slot = map_slot(&call->importer->counts, &value, sizeof(Node *));
    if (!*slot) {
        Expr count = op_count(value, size);
        *slot = arena_copy(call->scratch, &count, 1, sizeof count);
    }
    return *(const Expr *)*slot;
}

Expr call_result_count(Call *call, Node *value, const Expr *bound) {
    int64_t most = sizes_recorded_bound(call->importer, call->first_meta);
    if (most == INT64_MAX)
        return call_count(call, value, bound ? *bound : fixed(USUAL_BOUND));
    return call_count(call, value, bound ? expr_min(*bound, fixed(most)) : fixed(most));
}

static NumberRange *range_of(Importer *importer, const Node *number) {
    NumberRange **range = (NumberRange **)map_slot(&importer->ranges, &number, sizeof number);
    if (!*range)
        *range = NEW(importer->scratch, NumberRange);
    return *range;
}

typedef struct Claim {
    NumberRange *range, before;
} Claim;

static NumberRange *range_to_narrow(Importer *importer, const Node *number) {
    NumberRange *range = range_of(importer, number);
    PUSH(importer->scratch, importer->claims,
         arena_copy(importer->scratch, &(Claim){range, *range}, 1, sizeof(Claim)));
    return range;
}

void counts_forget_claims(Importer *importer, int kept) {
    while (importer->claims.count > kept) {
        const Claim *claim = importer->claims.items[--importer->claims.count];
        *claim->range = claim->before;
    }
}

static bool is_known(const Node *number, Expr *size) {
    Scalar value;
    if (dtype_of(number) == I64 && node_is_constant(number, &value))
        *size = fixed(value.integer);
    else if (number->op == OP_extent)
        *size = number->at->extent;
    else
        return false;
    return true;
}

void counts_learn_claim(Importer *importer, const Node *claim) {
    if ((claim->op != OP_le && claim->op != OP_lt) || dtype_of(claim->inputs[0]) != I64)
        return;
    Expr known;
    if (is_known(claim->inputs[0], &known)) {
        range_to_narrow(importer, claim->inputs[1])->is_natural |=
            expr_low(known) >= -(claim->op == OP_lt);
    } else if (is_known(claim->inputs[1], &known) && expr_low(known) < MAX_ELEMENTS) {
        NumberRange *range = range_to_narrow(importer, claim->inputs[0]);
        known = expr_plus(known, -(claim->op == OP_lt));
        range->bound = range->is_bounded ? expr_min(range->bound, known) : known;
        range->is_bounded = true;
    }
}

enum { DEEPEST_ARITHMETIC = 8 };

static bool is_arithmetic(const Node *number) {
    return number->op == OP_add || number->op == OP_sub || number->op == OP_mul ||
           number->op == OP_minimum || number->op == OP_maximum;
}

/* Whether each number in it can be a count, so that `n + 3` less `n` is seen to be 3. */
static bool is_made_of_sizes(Importer *importer, const Node *number, int depth) {
    if (is_known(number, &(Expr){0}) || !is_arithmetic(number))
        return is_known(number, &(Expr){0}) || range_of(importer, number)->is_natural;
    return depth < DEEPEST_ARITHMETIC && is_made_of_sizes(importer, number->inputs[0], depth + 1) &&
           is_made_of_sizes(importer, number->inputs[1], depth + 1);
}

Expr number_as_size(Call *call, Node *number) {
    const Expr *counted = map_find(&call->importer->counts, &number, sizeof(Node *));
    if (counted)
        return *counted;
    Expr size;
    if (is_known(number, &size))
        return size;
    const NumberRange *range = range_of(call->importer, number);
    if (range->is_bounded || !is_arithmetic(number) || !is_made_of_sizes(call->importer, number, 0))
        return call_count(call, number, range->is_bounded ? range->bound : fixed(USUAL_BOUND));
    Expr a = number_as_size(call, number->inputs[0]), b = number_as_size(call, number->inputs[1]);
    return (number->op == OP_add       ? expr_add
            : number->op == OP_sub     ? expr_sub
            : number->op == OP_mul     ? expr_mul
            : number->op == OP_minimum ? expr_min
                                       : expr_max)(a, b);
}

Expr value_offset(Call *call, const Value *value) {
    Node *number = value->node;
    if (value->kind != VALUE_NUMBER || dtype_of(number) != I64 ||
        is_made_of_sizes(call->importer, number, 0))
        return value_size(call, value);
    const NumberRange *range = range_of(call->importer, number);
    Expr above = call_count(call, at_least(number, 0),
                            range->is_bounded ? extent_bound(range->bound) : fixed(USUAL_BOUND));
    return expr_sub(above,
                    call_count(call, at_least(op_unary(OP_neg, number), 0), fixed(USUAL_BOUND)));
}

void counts_doubt_two(Call *call, Expr count) {
    PUSH(call->scratch, call->importer->doubted, sizes_compare(count, fixed(2), false, true, true));
}

bool counts_is_doubted(const Importer *importer, Expr claim) {
    FOR_EACH (doubted, importer->doubted)
        if (expr_same(*doubted, claim))
            return true;
    return false;
}

Node *call_places_of(Call *call, Node *mask, bool is_result) {
    Expr all = extent_of(mask, 0);
    Node *total = sum_along(op_cast(mask, I64), AXIS(0));
    return places_of_true(mask, is_result ? call_result_count(call, total, &all)
                                          : call_count(call, total, all));
}

void call_indices_of(Call *call, Node *mask, bool is_result, Node **indices) {
    Node *place = call_places_of(call, flattened(mask), is_result);
    for (int axis = rank_of(mask) - 1; axis > 0; axis--) {
        Node *extent = size_as(call->graph, expr_max(extent_of(mask, axis), fixed(1)), I64);
        indices[axis] = op_binary(OP_fmod, place, extent);
        place = op_div(place, extent);
    }
    indices[0] = place;
}
