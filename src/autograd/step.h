/* A training step as one graph: forward, loss, backward and update. */
#ifndef TAPER_AUTOGRAD_STEP_H
#define TAPER_AUTOGRAD_STEP_H

#include "autograd/method.h"
#include "autograd/sharing.h"

/* A weight that is trained, and the optimizer's state for it. */
typedef struct {
    const Weight *value;
    const Weight *moments[2]; /* as many as optimizer_moments says */
    const Weight *sum;        /* of the gradients since the last update, if they accumulate */
    bool reached;             /* by a gradient, in some graph so far */
} Parameter;

typedef struct {
    Loss loss;
    Optimizer optimizer;
    bool accumulates, freezes_norms;
    bool scales_loss; /* by RATE_SCALE, for the gradients, which are then scaled back */
    bool is_shared;   /* by several ranks */
    LIST(Parameter *) parameters;
    Map by_value; /* the parameters, by the address of their weight */
    Map buffers;  /* the weights that a step may write, by name */
} Method;

/* The numbers that change from step to step: a graph's last input, as float64[RATE_COUNT]. */
enum { RATE_MEAN, RATE_STEP, RATE_DECAY, RATE_CORRECTION, RATE_SCALE, RATE_COUNT };

/* The inputs are the model's, a key for each dropout, the labels and the rates. The outputs are the
 * mean loss, as a float64, and whether the step was taken: nothing is written if the loss or a
 * scaled gradient is not finite, and no parameter if the norm of clipped gradients is not. If
 * gradients accumulate, it only adds to their sums. With `sharing`, which may be NULL, the inputs
 * are one rank's shard, and the loss and the gradients are summed over all ranks. */
Graph *step_graph(const Graph *model, Method *method, int class_axis, const Sharing *sharing);
/* Updates from the sums, and clears them. The input is the rates, and the outputs are the same. */
Graph *update_graph(Arena *arena, const Method *method);

/* loss.c: the sum over the labels. */
Node *loss_total(const Loss *loss, Node *output, Node *labels, int class_axis);

/* optimizer.c */
int optimizer_moments(const Optimizer *optimizer);
/* Sets the optimizer's own rates, for update number `step`, counted from 1. */
void optimizer_rates(const Optimizer *optimizer, double learning_rate, int64_t step, double *rates);
/* `value` is what the forward pass has left in the parameter. */
void optimizer_update(const Optimizer *optimizer, const Parameter *parameter, Node *value,
                      Node *gradient, Node *rates, Node *taken);
/* Writes `value` to the weight if `taken`, and returns what the weight then holds. */
Node *update_if(Node *taken, Node *weight, Node *value);
Node *rate_of(Node *rates, int which, DType dtype);

#endif
