/* A training step as one graph: forward, objective, backward, all-reduce and update. */
#ifndef TAPER_STEP_STEP_H
#define TAPER_STEP_STEP_H

#include "step/optimizer.h"
#include "step/sharing.h"

typedef struct {
    Optimizer optimizer;
    bool accumulates;
    bool scales_loss;       /* by RATE_SCALE, for the gradients, which are then scaled back */
    bool is_shared;         /* by several ranks */
    bool recomputes_scores; /* as in a GradientRequest */
    LIST(Parameter *) parameters;
    Map by_value; /* the parameters, by the address of their weight */
    Map buffers;  /* the weights that a step may write, by name */
} Method;

/* `forward` is in train mode, and its last output is the objective's total. The step's inputs are
 * its own, a key for each dropout, and the rates. The outputs are the mean loss, as a float64, and
 * whether the step was taken: nothing is written if the loss or a scaled gradient is not finite,
 * and no parameter if the norm of clipped gradients is not. If gradients accumulate, it only adds
 * to their sums. With `sharing`, which may be NULL, the inputs are one rank's shard, and the loss
 * and the gradients are summed over all ranks. */
Graph *step_graph(const Graph *forward, Method *method, const Sharing *sharing);
/* Updates from the sums, and clears them. The input is the rates, and the outputs are the same. */
Graph *update_graph(Arena *arena, const Method *method);

#endif
