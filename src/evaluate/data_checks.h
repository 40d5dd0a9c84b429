/* Checks a data set against a model and an objective, before any time is spent on it. */
#ifndef TAPER_EVALUATE_DATA_CHECKS_H
#define TAPER_EVALUATE_DATA_CHECKS_H

#include "compile/mode.h"
#include "passes/fit.h"
#include "step/objective.h"

/* Without data. */
Tensor *output_shapes(Arena *arena, const Graph *graph, const int64_t *sizes);

/* A tensor of a batch that copies filled up, less their rows if those can be told. */
static inline Tensor trim_rows(Tensor tensor, int64_t filled, int64_t rows) {
    if (tensor.rank && tensor.shape[0] == filled)
        tensor.shape[0] = rows;
    return tensor;
}

/* For batches of that many rows. Rejects samples that the graph cannot take. */
Fit fit_batch(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows);
bool batch_fits(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows);
/* A static export's own batch. Otherwise `wanted`, unless the data set is smaller, or the graph
 * takes only its example's. */
int64_t choose_batch(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t wanted);
/* Rejects a batch of other sizes than the export fixed, unless the user `resizes` it. */
void require_batch(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows,
                   bool resizes);
/* Whether copies can fill up a short batch without a change to the graph's first `outputs`. */
bool batch_can_be_filled(Arena *arena, const Fit *fit, int outputs, Mode mode);
/* Rejects a batch that the graph does not take when it is filled up to that many rows, or whose
 * outputs and targets the objective does not take. */
void require_objective(Arena *arena, const Objective *objective, const Batch *batch,
                       const Graph *graph, int64_t filled);
/* How many samples inference can take in batches of that many rows: all, less a short last batch
 * that the graph neither takes nor can have filled up, or that the objective does not take. */
int64_t samples_that_fit(Arena *arena, const Objective *objective, const Dataset *dataset,
                         int64_t rows, Mode mode);
/* Rejects a graph that would take a batch's samples for the steps of one sequence. */
void require_batch_first(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows);

/* Makes the labels read as the loss takes them, and checks every one. `output` is for a batch of
 * that many rows. Returns the number of classes, or 0 if the loss has none. */
int64_t fit_labels(Arena *arena, Dataset *dataset, const Loss *loss, const Tensor *output,
                   int64_t rows);

/* label_kinds.c. For a loss that the user did not choose: rejects labels that repeat an input's
 * tokens, and for mse those that are probabilities. */
void require_plain_labels(const Loss *loss, int input_count, const Tensor *inputs,
                          const Tensor *labels);
/* The same for a data set, by its first samples. It has been through fit_labels. */
void require_plain_label_column(Arena *arena, const Loss *loss, const Dataset *dataset);

/* The first element that is a NaN or an infinity, or -1. */
int64_t find_not_finite(const Tensor *tensor);
/* Names a sample of a batch, on any rank, whose arrays hold such a value. NULL if none does. */
const char *describe_not_finite(Arena *arena, const Sampling *sampling, int64_t number);

#endif
