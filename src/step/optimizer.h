/* SGD and AdamW, in the order of operations that torch.optim uses. */
#ifndef TAPER_STEP_OPTIMIZER_H
#define TAPER_STEP_OPTIMIZER_H

#include "graph/graph.h"

typedef enum { OPTIMIZER_SGD, OPTIMIZER_ADAMW } OptimizerKind;

/* What some parameters have of their own. */
typedef struct {
    double rate_factor; /* of the step's learning rate */
    double weight_decay;
} ParameterGroup;

typedef struct {
    OptimizerKind kind;
    double momentum; /* SGD's, or AdamW's first beta */
    double beta2, epsilon;
    double weight_decay;
    double clip; /* the greatest L2 norm of all gradients together; 0 for no limit */
    LIST(ParameterGroup) groups; /* beside the usual one */
} Optimizer;

/* A weight that is trained, and the optimizer's state for it. */
typedef struct {
    const Weight *value;
    const Weight *moments[2]; /* as many as optimizer_moments says */
    const Weight *sum;        /* of the gradients since the last update, if they accumulate */
    int group;                /* from 1; 0 is the usual one */
    bool reached;             /* by a gradient, in some graph so far */
} Parameter;

/* The numbers that change from step to step, as float64. Each group's step and decay follow. */
enum { RATE_MEAN, RATE_STEP, RATE_DECAY, RATE_CORRECTION, RATE_SCALE, RATE_GROUPS };

int optimizer_moments(const Optimizer *optimizer);
int optimizer_rate_count(const Optimizer *optimizer);
/* Sets the optimizer's own rates, for update number `step`, counted from 1. */
void optimizer_rates(const Optimizer *optimizer, double learning_rate, int64_t step, double *rates);
/* `value` is what the forward pass has left in the parameter. */
void optimizer_update(const Optimizer *optimizer, const Parameter *parameter, Node *value,
                      Node *gradient, Node *rates, Node *taken);
/* Writes `value` to the weight if `taken`, and returns what the weight then holds. */
Node *update_if(Node *taken, Node *weight, Node *value);
Node *rate_of(Node *rates, int which, DType dtype);

#endif
