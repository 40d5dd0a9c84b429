/* What is measured of a model's scores beside the loss. Kernels do the sums over a batch. */
#ifndef TAPER_EVALUATE_METRICS_H
#define TAPER_EVALUATE_METRICS_H

#include "ranks/ranks.h"
#include "step/objective.h"

typedef enum {
    METRIC_LOSS,
    METRIC_ACCURACY,
    METRIC_TOP5,
    METRIC_PERPLEXITY,
    METRIC_MEAN_IOU,
    METRIC_AGREEMENT,
    METRIC_COSINE,
    METRIC_MAE,
    METRIC_RMSE,
    METRIC_COUNT
} Metric;

typedef struct {
    const char *key;   /* in JSON, and as the option has it */
    const char *title; /* in text */
    bool is_share;     /* it is shown as a percentage */
    bool rises;        /* as the model gets better */
} MetricInfo;

extern const MetricInfo metric_info[METRIC_COUNT];

/* What is not measured is NaN. */
typedef struct {
    int64_t samples;
    union {
        double values[METRIC_COUNT];
        struct {
            double loss, accuracy;
        };
    };
} Score;

Score no_score(void);

/* How the scores are compared with a reference: the labels, or a teacher's scores. */
typedef struct {
    enum { COMPARES_NOTHING, COMPARES_CLASSES, COMPARES_FLAGS, COMPARES_VALUES } form;
    unsigned wanted; /* a bit for each Metric */
    int axis;        /* of the classes */
    Tensor reference;
} MetricPlan;

/* Those that fit the task, and `asked`. Rejects that if it cannot be measured. */
MetricPlan metrics_plan(Arena *arena, const Objective *objective, const Operands *operands,
                        Metric asked);
/* Adds an input for the reference, if the plan has one, and outputs for metrics_add. */
void metrics_attach(const MetricPlan *plan, const Objective *objective, Node *scores);

typedef struct {
    int64_t label, class; /* the right one, and the model's */
} Guess;

typedef LIST(Guess) Guesses;
typedef struct MetricSums MetricSums;

/* `scores` gives the number of classes. */
MetricSums *metrics_start(Arena *arena, const MetricPlan *plan, const Tensor *scores);
void metrics_add_loss(MetricSums *sums, double total, double weight);
/* A second mean, which is added to the loss. */
void metrics_add_term(MetricSums *sums, double total, double weight);
/* Returns a guess for each class label that counts, until the next call. */
Guesses metrics_add(MetricSums *sums, const Tensor *results);
/* Of all the ranks' sums. */
Score metrics_finish(const MetricSums *sums, int64_t samples, Ranks *ranks);

#endif
