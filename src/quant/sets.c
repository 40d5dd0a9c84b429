#include "quant/sets.h"

#include "base/integer.h"
#include "graph/build.h"

#include <stdlib.h>

/* With fewer, a layer has no panels. */
enum { FEWEST_OUTPUTS = 4 };
/* A layer that is under both would gain a few microseconds, or a small share at a large batch. */
enum { FEWEST_WEIGHTS = 1 << 14, FEWEST_PRODUCTS = 1 << 20 };

int possible_short_steps(const Quantizer *quantizer, int id) {
    const QuantOptions *options = &quantizer->options;
    const Node *layer = own_node(quantizer, id);
    const QParams *qparams = weight_qparams_of(quantizer, id);
    if (options->preset != PRESET_X86 || quantizer->input_group ||
        (layer->op != OP_conv && layer->op != OP_matmul) || !qparams || qparams->bits != 8 ||
        qparams->reader != id || !quantizer->annotations[id].operands[0].qparams)
        return 0;
    const Node *weight = own_node(quantizer, qparams->source);
    int64_t groups = layer->op == OP_conv ? layer->at->conv.groups : 1;
    int steps = most_short_steps(extent_of(weight, !qparams->output_axis).constant);
    return steps > 1 && extent_of(weight, qparams->output_axis).constant / groups >= FEWEST_OUTPUTS
               ? steps
               : 0;
}

int useful_short_steps(const Quantizer *quantizer, int id) {
    int steps = quantizer->options.full_range ? 0 : possible_short_steps(quantizer, id);
    if (!steps)
        return 0;
    const QParams *qparams = weight_qparams_of(quantizer, id);
    const Node *weight = own_node(quantizer, qparams->source);
    int64_t weights = shape_count(&weight->type.shape).constant;
    int64_t depth = weights / extent_of(weight, qparams->output_axis).constant;
    int64_t outputs = expr_hint(shape_count(&own_node(quantizer, id)->type.shape));
    return weights >= FEWEST_WEIGHTS || outputs >= FEWEST_PRODUCTS / depth ? steps : 0;
}

Sets sets_of(const QParams *qparams, const Tensor *weight) {
    int64_t count = tensor_count(weight) / weight->shape[0];
    return (Sets){qparams->short_steps, qparams->output_axis ? count : count / weight->shape[1]};
}

/* The size of the set's codes that have the sign of `like`. */
static int sum_like(Sets sets, const int8_t *first, int like) {
    int sum = 0;
    for (int member = 0; member < set_size(sets); member++) {
        int code = like > 0 ? first[set_member(sets, member)] : -first[set_member(sets, member)];
        sum += code > 0 ? code : 0;
    }
    return sum;
}

void fit_sets(Sets sets, int8_t *codes, int64_t count) {
    for (int64_t at = 0; sets.steps && at < count; at = next_set(sets, at)) {
        int sums[] = {sum_like(sets, codes + at, -1), sum_like(sets, codes + at, 1)};
        for (int i = 0; max_int(sums[0], sums[1]) > SET_LIMIT && i < set_size(sets); i++) {
            int8_t *code = &codes[at + set_member(sets, i)];
            *code = (int8_t)((int64_t)*code * SET_LIMIT / max_int(sums[*code > 0], SET_LIMIT));
        }
    }
}

Node *fitted_sets(const QParams *qparams, Node *codes) {
    int axis = !qparams->output_axis;
    const Shape *shape = &codes->type.shape;
    Expr stride = shape_count_after(shape, axis), steps = fixed(qparams->short_steps);
    Expr blocks = expr_div(shape_count(shape), expr_mul(stride, expr_times(steps, STEP_CODES)));
    Node *sets = op_reshape(codes, SHAPE(blocks, steps, fixed(2), fixed(2), stride));
    Node *zero = op_like(sets, 0), *limit = op_like(sets, SET_LIMIT);
    Node *above = op_reduce(OP_sum, op_binary(OP_maximum, sets, zero), AXIS(1) | AXIS(3));
    Node *below = op_reduce(OP_sum, op_binary(OP_minimum, sets, zero), AXIS(1) | AXIS(3));
    Node *sum = op_where(op_binary(OP_lt, zero, sets), above, op_unary(OP_neg, below));
    /* Half a unit keeps a whole quotient whole, on a device whose division is not exact. */
    Node *size = op_add(op_mul(op_unary(OP_abs, sets), limit), op_like(sets, 0.5));
    size = op_unary(OP_floor, op_div(size, op_binary(OP_maximum, sum, limit)));
    return op_reshape(op_binary(OP_copysign, size, sets), *shape);
}

int code_that_fits(Sets sets, const int8_t *codes, int64_t at, int code) {
    int own = codes[at] * code > 0 ? abs(codes[at]) : 0;
    if (abs(code) <= own)
        return code;
    int room = SET_LIMIT + own - sum_like(sets, codes + set_around(sets, at), code);
    return abs(code) <= room ? code : code > 0 ? room : -room;
}
