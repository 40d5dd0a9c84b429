/* What the files of `taper quantize` share. */
#ifndef TAPER_WORKFLOW_QUANTIZE_H
#define TAPER_WORKFLOW_QUANTIZE_H

#include "quant/ptq/ptq.h"
#include "workflow/chain.h"
#include "workflow/quant_summary.h"

typedef struct {
    TrainingRun run; /* without a loop, unless it trains */
    bool trains;
    Models models;      /* to write */
    const Chain *chain; /* if they are several */
    QuantSummary summary;
    Testbed testbed;
    QatStart start; /* if it trains */
} Quantizing;

/* calibrate.c: observes some of the data, and settles the testbed that will judge the model. */
void quantizing_calibrate(Quantizing *quantizing);

#endif
