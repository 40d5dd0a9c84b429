/* The loss of connectionist temporal classification. */
#include "pt2/assertions.h"
#include "pt2/ops/composite.h"
#include "pt2/ops/families.h"

enum { REDUCE_NONE, REDUCE_MEAN, REDUCE_SUM };

/* A tensor or a list, as a vector. */
static Node *read_lengths(Call *call, const char *name) {
    const Value *given = arg(call, name);
    if (given->kind != VALUE_LIST)
        return flattened(value_as(call, given, I64));
    if (!given->count)
        reject("its batch is empty");
    Node **each = NEW_ARRAY(call->scratch, Node *, given->count);
    bool are_equal = true;
    for (int i = 0; i < given->count; i++) {
        each[i] = op_unsqueeze(value_as(call, &given->items[i], I64), 0);
        are_equal &= each[i] == each[0];
    }
    return are_equal ? op_broadcast(each[0], SHAPE(fixed(given->count)))
                     : op_concat(given->count, each, 0);
}

/* How long a target may be. One that is longer than its input has no path, however long it is. */
static Expr longest_target(Call *call, Expr room, Expr steps) {
    const Value *given = arg(call, "target_lengths");
    Expr most = expr_min(room, expr_plus(steps, 1)), longest = fixed(0);
    for (int i = 0; i < given->count; i++) {
        if (given->items[i].kind != VALUE_INTEGER || !expr_is_fixed(given->items[i].integer))
            return most;
        longest = expr_max(longest, given->items[i].integer);
    }
    return given->count ? expr_min(longest, most) : most;
}

/* Targets that follow one another, each in a row of its own. */
static Node *in_rows(Call *call, Node *targets, Node *lengths, Expr width) {
    Graph *graph = call->graph;
    Expr total = extent_of(targets, 0);
    require_counts(call, lengths, 0, total);
    Node *starts = op_unsqueeze(op_sub(op_scan(lengths, 0, COMBINE_ADD), lengths), 1);
    Node *places = lesser_of(op_add(starts, op_iota(graph, width)), op_extent(graph, total));
    return op_take(op_pad_axis(targets, 0, fixed(0), fixed(1)), 0, at_least(places, 0), false);
}

/* Fails a run in which a length is negative or above `most`. */
static void require_within(Call *call, Node *lengths, Expr most, const char *message) {
    Node *is_long = is_less(op_extent(call->graph, most), lengths);
    call_forbid(call, either(is_long, is_less(lengths, op_like(lengths, 0))), message);
}

static Node *kept_within(Node *lengths, Expr most) {
    return at_least(lesser_of(lengths, op_extent(lengths->graph, most)), 0);
}

/* The variant is the inner operator, whose zero_infinity bears only on the gradient. */
static Node *ctc_loss(Call *call) {
    Node *scores = arg_self(call), *targets = arg_as(call, "targets", I64);
    Node *steps = read_lengths(call, "input_lengths");
    Node *lengths = read_lengths(call, "target_lengths");
    bool has_batch = rank_of(scores) != 2;
    scores = require_rank(has_batch ? scores : op_unsqueeze(scores, 1), 3);
    last_axes(1, rank_of(targets));
    Expr time = extent_of(scores, 0), room = extent_of(targets, -1);
    Expr width = longest_target(call, room, time);
    require_within(call, steps, time, "an input length is out of range");
    require_within(call, lengths, room, "a target length is out of range");
    targets = rank_of(targets) == 1 ? in_rows(call, targets, lengths, width)
                                    : op_slice(targets, 1, fixed(0), width, 1);
    Node *inputs[] = {scores, targets, kept_within(steps, time), kept_within(lengths, width)};
    Attributes at = {.ctc = {arg_int(call, "blank", 0), arg_bool(call, "zero_infinity", false)}};
    Node *losses = op_make_from(OP_ctc_loss, &at, COUNT_OF(inputs), inputs);
    if (call->variant) {
        at.ctc.zero_infinity = false;
        return op_surrogate(op_make_from(OP_ctc_loss, &at, COUNT_OF(inputs), inputs), losses);
    }
    int64_t reduction = arg_int(call, "reduction", REDUCE_MEAN);
    if (reduction == REDUCE_MEAN) {
        losses = op_div(losses, op_cast(at_least(lengths, 1), dtype_of(losses)));
        return op_squeeze(op_reduce(OP_mean, losses, AXIS(0)), 0);
    }
    return reduction == REDUCE_SUM || !has_batch ? sum_along(losses, AXIS(0)) : losses;
}

const Operator ctc_operators[] = {
    {"ctc_loss", ctc_loss, false, IN_FLOAT},
    {"_ctc_loss", ctc_loss, true, IN_FLOAT},
    {0},
};
