/* Checks a data set against a model and a loss, before any time is spent on it. */
#ifndef TAPER_TRAIN_FITTING_H
#define TAPER_TRAIN_FITTING_H

#include "autograd/method.h"
#include "compile/mode.h"
#include "data/sampling.h"

typedef struct {
    const Graph *graph; /* the model's, or one relaxed from it */
    int64_t *sizes;     /* of its symbols */
    Tensor output;      /* the first, without data */
} Fit;

/* For batches of that many rows. Rejects samples that the graph cannot take. */
Fit fit_batch(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows);
bool batch_fits(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows);
/* A static export's own batch. Otherwise `wanted`, unless the data set is smaller, or the graph
 * takes only its example's. */
int64_t choose_batch(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t wanted);
/* Rejects a batch of other sizes than the export fixed, unless the user `resizes` it. */
void require_batch(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows,
                   bool resizes);
/* How many samples inference can take in batches of that many rows: all, less a short last batch
 * that the graph neither takes nor can have filled up without a change to its first output. */
int64_t samples_that_fit(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows,
                         Mode mode);
/* Rejects a graph that would take a batch's samples for the steps of one sequence. */
void require_batch_first(Arena *arena, const Graph *graph, const Dataset *dataset, int64_t rows);

/* Makes the labels read as the loss takes them, and checks every one. `output` is for a batch of
 * that many rows. Returns the number of classes, or 0 if the loss has none. */
int64_t fit_labels(Arena *arena, Dataset *dataset, const Loss *loss, const Tensor *output,
                   int64_t rows);

/* The first element that is a NaN or an infinity, or -1. */
int64_t find_not_finite(const Tensor *tensor);
/* Names a sample of a batch, on any rank, whose arrays hold such a value. NULL if none does. */
const char *describe_not_finite(Arena *arena, const Sampling *sampling, int64_t number);

#endif
