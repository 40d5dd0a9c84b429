/* Connectionist temporal classification (CTC), one state at a time. */
#include "graph/interpret_ops.h"

#include <inttypes.h>
#include <math.h>

static double log_add(double a, double b) {
    if (a == b || isnan(a) || isnan(b))
        return (a + b) / 2 + M_LN2;
    return fmax(a, b) + log1p(exp(-fabs(a - b)));
}

/* All the ways into a state from the row before. */
static double arrivals(const Scalar *before, int64_t state, double skip_cost) {
    double sum = before[state].real;
    sum = state >= 1 ? log_add(sum, before[state - 1].real) : sum;
    return state >= 2 ? log_add(sum, before[state - 2].real + skip_cost) : sum;
}

void interpret_trellis(const Step *step) {
    const Value *scores = &step->inputs[0], *costs = &step->inputs[1];
    Scalar *paths = step->result->data;
    int64_t states = scores->shape[2], width = costs->count;
    for (int64_t i = 0; i < width; i++)
        paths[i].real = i % states ? -INFINITY : 0;
    for (int64_t i = 0; i < scores->count; i++)
        paths[i + width].real = scores->data[i].real + arrivals(paths + i - i % states, i % states,
                                                                costs->data[i % width].real);
}

static double likelihood(const Step *step, int64_t sample, Scalar *paths) {
    const Value *scores = &step->inputs[0], *targets = &step->inputs[1];
    const Scalar *target = targets->data + sample * targets->shape[1];
    int64_t steps = step->inputs[2].data[sample].integer, classes = scores->shape[2];
    int64_t length = step->inputs[3].data[sample].integer;
    if (steps < 0 || steps > scores->shape[0] || length < 0 || length > targets->shape[1])
        reject("a length is out of range");
    for (int64_t state = 0; state <= 2 * length; state++)
        paths[state].real = state ? -INFINITY : 0;
    for (int64_t t = 0; t < steps; t++) {
        const Scalar *row = scores->data + (t * scores->shape[1] + sample) * classes;
        for (int64_t state = 2 * length; state >= 0; state--) {
            int64_t label = state % 2 ? target[state / 2].integer : step->at->ctc.blank;
            if (label < 0 || label >= classes)
                reject("the target %" PRId64 " is out of range", label);
            bool skips = state % 2 && state > 1 && label != target[state / 2 - 1].integer;
            paths[state].real = row[label].real + arrivals(paths, state, skips ? 0 : -INFINITY);
        }
    }
    return arrivals(paths, 2 * length, -INFINITY);
}

void interpret_ctc_loss(const Step *step) {
    Scalar *paths = NEW_ARRAY(step->scratch, Scalar, 2 * step->inputs[1].shape[1] + 1);
    for (int64_t sample = 0; sample < step->result->count; sample++) {
        double loss = -likelihood(step, sample, paths);
        step->result->data[sample].real =
            step->at->ctc.zero_infinity && loss == INFINITY ? 0 : loss;
    }
}
