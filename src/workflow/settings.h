/* From the options to what each layer below takes. The workflows and taper.h's handles share it. */
#ifndef TAPER_WORKFLOW_SETTINGS_H
#define TAPER_WORKFLOW_SETTINGS_H

#include "passes/fit.h"
#include "quant/options.h"
#include "train/schedule.h"
#include "train/trainer.h"
#include "workflow/options.h"

/* The choices of the option `stage`. */
enum { STAGE_NONE = -1, STAGE_GRAPH, STAGE_KERNELS, STAGE_LOOPS, STAGE_SOURCE, STAGE_BINARY };

/* For dynamic sizes. Each result may point into the options. */
CompileOptions compile_options(const Options *options, const Device *device, Ranks *ranks);
/* To `input_shapes`. Without them, its sizes are NULL. */
Fit fit_wanted_shapes(Arena *arena, const Options *options, const Model *model);
Preprocessing preprocessing(const Options *options);

/* Loads the loss's module and the teacher, and settles it. */
Objective objective_open(Arena *arena, const Options *options, const Model *model,
                         const CompileOptions *compile);
void objective_set_teacher(Arena *arena, Objective *objective, const Options *options,
                           const Model *teacher, const CompileOptions *compile);

/* With `is_qat`, each has the defaults of quantization-aware training. */
QuantOptions quant_options(const Options *options, bool is_qat);
TrainOptions train_options(Arena *arena, const Options *options, const Objective *objective,
                           bool is_qat);
RateSchedule rate_schedule(const Options *options, bool is_qat);

#endif
