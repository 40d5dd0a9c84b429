/* The samples and the objective on which a float model and quantized ones are compared. */
#ifndef TAPER_QUANT_PTQ_TESTBED_H
#define TAPER_QUANT_PTQ_TESTBED_H

#include "evaluate/metrics.h"
#include "evaluate/samples.h"
#include "quant/plan.h"
#include "quant/relay.h"

/* A quantized model that could be written. */
typedef struct {
    const Map *trained; /* its weights, for pass_replace_weights; NULL for the model's own */
    const Conversion *conversion;
} Candidate;

/* What candidates are tried on. */
typedef struct {
    Quantizer *quantizer; /* that has observed */
    CompileOptions compile;
    Samples samples;
    Objective objective; /* they are scored if they have its targets */
    Metric metric;       /* to measure beside the usual ones */
    bool has_classes; /* without labels: whether the first output's second axis holds the scores of
                         some */
    bool names_flags; /* in messages, and not the options of taper.h */
    Watcher watcher;
} Testbed;

/* Whether the samples have labels for this built-in loss. */
static inline bool testbed_has_labels(const Testbed *testbed, LossKind kind) {
    return testbed->samples.count && testbed->samples.target_count &&
           testbed->objective.loss.kind == kind;
}

/* Whether each batch's results depend on those before, so that samples must go in their order. */
bool is_stream(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile);
/* Whether no batch leaves anything for the next, so that the graph can be cut. */
bool runs_start_afresh(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile);
/* Where to cut a float graph that runs on those samples, so that a large model is never whole in
 * memory. `gives_early` is as in a Workload. */
Cuts testbed_cuts(Arena *arena, const Testbed *testbed, const Samples *samples, const Graph *graph,
                  bool gives_early);

/* A copy of the quantizer's graph for inputs of these shapes, which the caller may change. */
Graph *graph_for_inputs(Arena *arena, const Quantizer *quantizer, int count, const Tensor *inputs);
/* The same with a float output for each of those that integers are made from, as the scores behind
 * an argmax, and for those of a language model's earlier tokens. Those come last, and *origins
 * gives for every output the model's that it stands for. An output whose rows a selection chooses
 * is treated as integers are, and has UNLIKE_ROWS there. If that would hide a layer, the graph
 * selects as the float model does instead (choices.h). */
enum { UNLIKE_ROWS = -1 };
Graph *graph_to_compare(Arena *arena, const Quantizer *quantizer, int count, const Tensor *inputs,
                        int **origins);
bool is_compared(const Graph *graph, const int *origins, int output);
/* Of such a graph's outputs, the one that would have a language model's scores. */
int output_of_predictions(const Graph *graph, const int *origins);
/* A copy with a candidate's weights. Its state is still the file's. */
Graph *with_trained_weights(Arena *arena, const Map *trained, const Graph *graph);

/* The rows of a batch, at most as many as the samples have, for which the results of all layers
 * take little memory. Sets *batches to how many such would still take little. */
int64_t rows_that_fit(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile,
                      const Samples *samples, int64_t *batches);

#endif
