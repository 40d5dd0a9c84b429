/* The built-in losses, of one output and its labels. The arithmetic is PyTorch's. */
#ifndef TAPER_STEP_LOSS_H
#define TAPER_STEP_LOSS_H

#include "graph/graph.h"

typedef enum {
    LOSS_CROSS_ENTROPY,
    LOSS_MSE,
    LOSS_BCE, /* with logits */
    LOSS_L1,
    LOSS_COSINE,
    /* These two are an objective's, and nothing below takes them. */
    LOSS_OUTPUT,
    LOSS_MODULE,
} LossKind;

/* Among three axes or more of scores. */
typedef enum { CLASSES_UNKNOWN, CLASSES_SECOND, CLASSES_LAST } ClassPlace;

enum { DEFAULT_IGNORE_INDEX = -100 };

typedef struct {
    LossKind kind;
    int64_t ignore_index; /* a label that counts for nothing */
    double smoothing;
    bool shifts;          /* each position is scored by the next one's label */
    ClassPlace classes;   /* as loss_class_place gives it for the model */
    Tensor class_weights; /* a vector of float32, if it has data */
} Loss;

/* With PyTorch's defaults. Any name but a built-in loss's, or "output", is a module's file. */
Loss loss_named(const char *name);
const char *loss_name(const Loss *loss);

/* A loss is a mean: this is its sum, and what that is divided by. */
typedef struct {
    Node *total, *weight;
} Mean;

/* ---- loss.c ---- */

/* `axis` is that of the classes. The labels are int64, or else shaped like the scores. */
Mean loss_term(const Loss *loss, Node *scores, Node *labels, int axis);
/* The same against a teacher's scores. For classes that is the KL divergence at the temperature,
 * times its square, and it leaves out the positions of ignored `labels`, which may be NULL. */
Mean loss_teacher_term(const Loss *loss, Node *scores, Node *teacher, double temperature,
                       Node *labels, int axis);
/* int64 labels as each position is scored by them, with -1 for those that are ignored. */
Node *loss_class_labels(const Loss *loss, Node *labels, int axis);
Node *sum_of_all(Node *x);
/* Along the last axis, which stays with an extent of 1. */
Node *cosine_similarity(Node *a, Node *b);

/* ---- labels.c ---- */

/* Rejects labels that do not fit the scores, whose data is not read: cross-entropy takes int64
 * labels shaped like them less their class axis, or probabilities of their own type, and the others
 * values of that type. If the labels have data, it checks that too. */
void loss_check_labels(Arena *arena, const Loss *loss, const Tensor *scores, const Tensor *labels);
/* The weight of the term for those labels, which may be NULL for a teacher's. */
double loss_weigh(const Loss *loss, const Tensor *scores, const Tensor *labels);
/* Where the first line along the axis starts that has a negative value or does not add up to 1; or
 * -1. */
int64_t find_improbable(const Tensor *labels, int axis);
/* The first value outside 0 to 1, or -1. */
int64_t find_outside_unit(const Tensor *labels);

/* ---- class_axis.c ---- */

/* What the graph shows of these scores: by which axis is dynamic, or by their last layer. */
ClassPlace loss_class_place(const Node *scores);
/* For cross-entropy: the last axis, or axis 1, as of a segmentation; -1 if neither fits. Rejects a
 * sequence's labels that fit both, unless the loss knows which is meant. */
int loss_class_axis(const Loss *loss, const Tensor *output, const Tensor *labels);
/* The one of those two that is tried first, and along which soft labels must add up to 1. */
int loss_likely_axis(const Loss *loss, int rank);

#endif
