/* What came of quantizing a model, and its report in each form. */
#ifndef TAPER_WORKFLOW_QUANT_SUMMARY_H
#define TAPER_WORKFLOW_QUANT_SUMMARY_H

#include "quant/options.h"
#include "quant/ptq/widen.h"
#include "quant/record.h"
#include "workflow/train.h"

/* The float model or the quantized one. What was not measured is NaN. */
typedef struct {
    const Model *model;
    const char *label; /* "float", "int8" */
    Score score;
    double file_bytes, weight_bytes, median_ms;
} Side;

typedef struct {
    const Job *job;
    const TrainingRun *training;
    QuantOptions options;
    int64_t calibration_samples, steps;
    LayerRecords layers;
    int64_t layer_samples; /* behind the layers' signal-to-noise ratios */
    Side before, after;
    const char *data; /* what the two were compared on, or NULL */
    bool is_validation,
        held_out;           /* whether that is --val; and whether calibration saw none of it */
    bool keeps_calibration; /* since training ended worse */
    const Part *weakest;    /* or NULL */
    double agreement, snr, cosine, divergence;
    Attempts attempts;
    const char *timed_inputs; /* their types */
    int threads;
    const char *warning; /* or NULL */
} QuantSummary;

/* quant_summary.c */
/* Fills in the speed and the sizes, but for the new file's. `data` may be NULL. */
void summary_measure(QuantSummary *summary, Job *job, const Data *data);

/* quant_summary_report.c */
void summary_add_table(Text *text, const QuantSummary *summary);
void summary_add_json(Text *json, const QuantSummary *summary);

/* One thing that was measured of both sides. */
typedef struct {
    const char *name;
    double values[2];
    const char *texts[2], *change;
} Measure;
typedef LIST(Measure) Measures;

/* The wording that the table and the page share. */
Measures summary_measures(Arena *arena, const QuantSummary *summary);
const char *describe_method(Arena *arena, const QuantSummary *summary);
const char *describe_comparison(Arena *arena, const QuantSummary *summary);
const char *describe_timing(Arena *arena, const QuantSummary *summary);
const char *describe_layer(Arena *arena, const LayerRecord *layer);   /* "conv+batch_norm+relu" */
const char *describe_input(Arena *arena, const Coding *coding);       /* "uint8 by token" */
const char *describe_weights(Arena *arena, const LayerRecord *layer); /* the same, or "" */
const char *describe_range(Arena *arena, const Coding *coding);
const char *describe_decibels(Arena *arena, double snr);
const char *layer_name(const LayerRecord *layer);

/* quant_summary_page.c */
/* One HTML page that needs no other file, no script and no network. */
Text summary_page(Arena *arena, const QuantSummary *summary);

#endif
