/* A model on its way to integers: what is to be quantized, and the ranges observed so far. */
#ifndef TAPER_QUANT_QUANTIZER_H
#define TAPER_QUANT_QUANTIZER_H

#include "graph/model.h"
#include "quant/options.h"
#include "quant/record.h"
#include "ranks/ranks.h"

typedef struct Quantizer Quantizer;

/* Rejects a model with nothing to quantize. The model must outlive it, and the options need not. */
Quantizer *quantizer_create(Arena *arena, const Model *model, const QuantOptions *options);
const QuantOptions *quantizer_options(const Quantizer *quantizer);
/* In the order in which they run, and as yet without any numbers. */
LayerRecords quantizer_records(Arena *arena, const Quantizer *quantizer);
/* Whether a calibration would do any good. */
bool quantizer_uses_data(const Quantizer *quantizer, bool trains);

/* Whether it has a KV cache, or gives a vocabulary's scores for integers. */
bool is_language_model(Arena *arena, const Graph *graph);

/* The model's graph, which tracks its nodes. Each function below takes a copy of it, which may have
 * been resized or given other weights, and makes its result in that copy's arena. */
const Graph *quantizer_graph(const Quantizer *quantizer);

/* ---- Calibration: observe.c ---- */

/* The float model, whose outputs are the tensors to observe. */
typedef struct {
    const Graph *graph;
    int count;          /* of the first outputs, which are whole activations; statistics follow */
    const int *qparams; /* for each of those */
    struct Readings *readings;
} Probe;

/* For a calibration on about so many samples. */
Probe quantizer_probe(const Quantizer *quantizer, const Graph *graph, int64_t samples);
/* Takes one batch's outputs. Rejects a NaN or an infinity, and is then as it was. With ranks,
 * each gives a batch or else NULL, and all end as if they had taken every batch in turn. */
void quantizer_observe(Quantizer *quantizer, const Probe *probe, const Tensor *outputs,
                       Ranks *ranks);
/* But for the histograms' counts and the statistics, which this adds up after the last batch. */
void quantizer_gather(Quantizer *quantizer, Ranks *ranks);
/* Brings the ranges up to date with what was observed. Rejects a quantizer that has seen nothing.
 */
void quantizer_settle(Quantizer *quantizer);

/* ---- Quantization-aware training: fake.c ---- */

typedef enum {
    RANGES_MOVE,          /* read and written where they lie */
    RANGES_MOVE_TOGETHER, /* the same, by what all ranks have seen */
    RANGES_STAY,          /* read where they lie */
    RANGES_COPIED,        /* as they are when a program is made */
} RangeUse;

/* The model with fake quantization, in float. Its batch norms keep their mode and their constants.
 */
Graph *quantizer_fake(const Quantizer *quantizer, const Graph *graph, RangeUse use);
/* Gives every observer its first range. `graph` has the weights that training starts from. */
void quantizer_start_training(Quantizer *quantizer, const Graph *graph);
/* Calls visit() for each tensor that training moves, under a name of its own. */
void quantizer_visit_state(Quantizer *quantizer,
                           void (*visit)(void *context, const char *name, Tensor tensor),
                           void *context);
/* The same for those of them that are parameters, each of which is live. */
void quantizer_visit_parameters(Quantizer *quantizer,
                                void (*visit)(void *context, const Weight *parameter),
                                void *context);

/* ---- Converting: convert.c and deploy.c ---- */

typedef struct Conversion Conversion;

/* Folds the norms and rounds the weights of `graph`, keeping the results in `arena`. With
 * `takes_histograms`, any that there are give the ranges, whatever the observer is. */
Conversion *conversion_create(Arena *arena, const Quantizer *quantizer, const Graph *graph,
                              bool takes_histograms);
/* In eval mode, with no batch norm. */
Graph *conversion_apply(const Conversion *conversion, const Graph *graph);

/* One that a conversion was made with, and whose records it has. */
const Quantizer *conversion_quantizer(const Conversion *conversion);
/* They have no result_snr yet. */
LayerRecords conversion_records(Arena *arena, const Conversion *conversion);
/* Replaces the outputs of a float graph by the first, and then each record's result.
 */
void quantizer_expose_results(const Quantizer *quantizer, Graph *graph);

#endif
