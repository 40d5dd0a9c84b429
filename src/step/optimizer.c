#include "step/optimizer.h"

#include "autograd/rules.h"

#include <math.h>

int optimizer_moments(const Optimizer *optimizer) {
    return optimizer->kind == OPTIMIZER_ADAMW ? 2 : optimizer->momentum != 0;
}

int optimizer_rate_count(const Optimizer *optimizer) {
    return RATE_GROUPS + 2 * optimizer->groups.count;
}

static ParameterGroup group_at(const Optimizer *optimizer, int group) {
    return group ? optimizer->groups.items[group - 1]
                 : (ParameterGroup){1, optimizer->weight_decay};
}

/* Where a group's step is among the rates. Its decay comes next. */
static int place_of(int group) {
    return group ? RATE_GROUPS + 2 * (group - 1) : RATE_STEP;
}

void optimizer_rates(const Optimizer *optimizer, double learning_rate, int64_t step,
                     double *rates) {
    bool adam = optimizer->kind == OPTIMIZER_ADAMW;
    for (int i = 0; i <= optimizer->groups.count; i++) {
        ParameterGroup group = group_at(optimizer, i);
        double rate = learning_rate * group.rate_factor;
        rates[place_of(i)] = adam ? rate / (1 - pow(optimizer->momentum, (double)step)) : rate;
        rates[place_of(i) + 1] = 1 - rate * group.weight_decay;
    }
    if (adam)
        rates[RATE_CORRECTION] = sqrt(1 - pow(optimizer->beta2, (double)step));
}

Node *rate_of(Node *rates, int which, DType dtype) {
    return op_select(op_cast(rates, dtype), 0, fixed(which));
}

Node *update_if(Node *taken, Node *weight, Node *value) {
    value = op_where(taken, op_cast(value, dtype_of(weight)), weight);
    graph_add_update(weight->graph, weight, value);
    return value;
}

static Node *sgd_direction(const Optimizer *optimizer, const Parameter *parameter, Node *value,
                           Node *g, Node *taken) {
    double decay = group_at(optimizer, parameter->group).weight_decay;
    if (decay != 0)
        g = op_add(g, scaled_by(value, decay));
    if (!parameter->moments[0])
        return g;
    Node *velocity = op_weight(g->graph, parameter->moments[0]);
    return update_if(taken, velocity, op_add(scaled_by(velocity, optimizer->momentum), g));
}

static Node *adam_direction(const Optimizer *optimizer, const Parameter *parameter, Node *g,
                            Node *rates, Node *taken) {
    Node *mean = op_weight(g->graph, parameter->moments[0]),
         *square = op_weight(g->graph, parameter->moments[1]);
    mean =
        update_if(taken, mean, op_add(mean, scaled_by(op_sub(g, mean), 1 - optimizer->momentum)));
    square = update_if(
        taken, square,
        op_add(scaled_by(square, optimizer->beta2), op_mul(scaled_by(g, 1 - optimizer->beta2), g)));
    Node *spread = op_div(op_unary(OP_sqrt, square), rate_of(rates, RATE_CORRECTION, dtype_of(g)));
    return op_div(mean, op_add(spread, op_like(g, optimizer->epsilon)));
}

void optimizer_update(const Optimizer *optimizer, const Parameter *parameter, Node *value,
                      Node *gradient, Node *rates, Node *taken) {
    Node *weight = op_weight(gradient->graph, parameter->value);
    DType dtype = dtype_of(weight);
    bool adam = optimizer->kind == OPTIMIZER_ADAMW;
    Node *direction = adam ? adam_direction(optimizer, parameter, gradient, rates, taken)
                           : sgd_direction(optimizer, parameter, value, gradient, taken);
    int place = place_of(parameter->group);
    Node *decayed = adam ? op_mul(value, rate_of(rates, place + 1, dtype)) : value;
    update_if(taken, weight, op_sub(decayed, op_mul(direction, rate_of(rates, place, dtype))));
}
