/* What the files of gradient rules share. */
#ifndef TAPER_AUTOGRAD_RULES_H
#define TAPER_AUTOGRAD_RULES_H

#include "graph/build.h"

#define NO_LOOP_GRADIENT \
    "no gradient passes through a loop, but for a short scan or map of a fixed length"

typedef struct Tape Tape;

/* One node's step of backpropagation. Its rule gives each input that wants one a share of
 * `gradient`. */
typedef struct {
    Tape *tape;
    Node *node, *gradient;
    Node **in;
    const Attributes *at;
} Backward;

bool wants(const Backward *step, const Node *x);
/* `x` is an input, or what an input is a view of. */
void contribute(const Backward *step, const Node *x, Node *gradient);
/* The gradient is worked out only if it is wanted. */
#define GIVE(step, x, gradient) (wants(step, x) ? contribute(step, x, gradient) : (void)0)

void elementwise_rule(const Backward *step);
void movement_rule(const Backward *step);
void rows_rule(const Backward *step);
void matmul_rule(const Backward *step);
void attention_rule(const Backward *step);
void conv_rule(const Backward *step);
void pool_rule(const Backward *step);
void rnn_rule(const Backward *step);

static inline Node *zeros_like(const Node *x) {
    return op_broadcast(op_integer(x->graph, dtype_of(x), 0), x->type.shape);
}

static inline Node *only_where(Node *condition, Node *x) {
    return op_where(condition, x, op_like(x, 0));
}

static inline Node *compare_with(Op op, Node *x, double number) {
    return op_binary(op, x, op_like(x, number));
}

static inline Node *exceeds(Node *x, double number) {
    return op_binary(OP_lt, op_like(x, number), x);
}

static inline Node *scaled_by(Node *x, double factor) {
    return op_mul(x, op_like(x, factor));
}

static inline Node *taken_from(double number, Node *x) {
    return op_sub(op_like(x, number), x);
}

#endif
