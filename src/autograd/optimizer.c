/* SGD and AdamW, in the order of operations that torch.optim uses. */
#include "autograd/rules.h"
#include "autograd/step.h"

#include <math.h>

int optimizer_moments(const Optimizer *optimizer) {
    return optimizer->kind == OPTIMIZER_ADAMW ? 2 : optimizer->momentum != 0;
}

void optimizer_rates(const Optimizer *optimizer, double learning_rate, int64_t step,
                     double *rates) {
    rates[RATE_STEP] = learning_rate;
    rates[RATE_DECAY] = 1 - learning_rate * optimizer->weight_decay;
    if (optimizer->kind == OPTIMIZER_ADAMW) {
        rates[RATE_STEP] /= 1 - pow(optimizer->momentum, (double)step);
        rates[RATE_CORRECTION] = sqrt(1 - pow(optimizer->beta2, (double)step));
    }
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
    if (optimizer->weight_decay != 0)
        g = op_add(g, scaled_by(value, optimizer->weight_decay));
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
    Node *decayed = adam ? op_mul(value, rate_of(rates, RATE_DECAY, dtype)) : value;
    update_if(taken, weight, op_sub(decayed, op_mul(direction, rate_of(rates, RATE_STEP, dtype))));
}
