/* How to train: the loss and the optimizer. The arithmetic is PyTorch's. */
#ifndef TAPER_AUTOGRAD_METHOD_H
#define TAPER_AUTOGRAD_METHOD_H

#include "graph/graph.h"

typedef enum { LOSS_CROSS_ENTROPY, LOSS_MSE } LossKind;

/* Among three axes or more of scores. */
typedef enum { CLASSES_UNKNOWN, CLASSES_SECOND, CLASSES_LAST } ClassPlace;

/* A mean over the labels, of the model's first output. */
typedef struct {
    LossKind kind;
    int64_t ignore_index; /* a label that counts for nothing */
    double smoothing;
    bool shifts;        /* each position is scored by the next one's label */
    bool is_soft;       /* the labels of the step being built are probabilities */
    ClassPlace classes; /* as loss_class_place gives it for the model */
} Loss;

typedef enum { OPTIMIZER_SGD, OPTIMIZER_ADAMW } OptimizerKind;

typedef struct {
    OptimizerKind kind;
    double momentum; /* SGD's, or AdamW's first beta */
    double beta2, epsilon;
    double weight_decay;
    double clip; /* the greatest L2 norm of all gradients together; 0 for no limit */
} Optimizer;

/* Checks labels against the output that they go with, whose data is not read. Cross-entropy takes
 * int64 labels shaped like the output less its class axis, or probabilities of the output's own
 * type, and MSE any values of that type. Rejects any others, and a label out of range. Returns how
 * many labels count. */
int64_t loss_check_labels(Arena *arena, const Loss *loss, const Tensor *output,
                          const Tensor *labels);
/* What the graph shows of its first output: by which axis is dynamic, or by its last layer. */
ClassPlace loss_class_place(const Graph *model);
/* For cross-entropy: the last axis, or axis 1, as of a segmentation; -1 if neither fits. Rejects a
 * sequence's labels that fit both, unless the loss knows which is meant. */
int loss_class_axis(const Loss *loss, const Tensor *output, const Tensor *labels);
/* The one of those two that is tried first, and along which soft labels must add up to 1. */
int loss_likely_axis(const Loss *loss, int rank);
bool loss_labels_are_like(const Tensor *output, const Tensor *labels);
/* How many of those labels count. */
int64_t loss_count_labels(const Loss *loss, const Tensor *labels);
/* Where the first line along the axis starts that has a negative value or does not add up to 1; or
 * -1. */
int64_t find_improbable(const Tensor *labels, int axis);

#endif
