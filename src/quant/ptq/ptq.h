/* Post-training quantization (PTQ), which is also where quantization-aware training (QAT) starts
 * and ends. In the order of use:
 *
 *     Quantizer *quantizer = quantizer_create(arena, model, &options);
 *     Split split = split_samples(arena, quantizer, &compile, &wanted);
 *     Calibration *calibration = calibration_start(arena, quantizer, &compile, &split.calibration);
 *     while (calibration_advance(calibration)) ...           unless quantizer_uses_data says no
 *     QatStart start = qat_start(arena, &testbed, NULL);
 *     loop_options.train.quantizer = start.quantizer;        to train: an ordinary loop or trainer
 *     Quantized result = quantize_finish(arena, &testbed, trained, &start);
 */
#ifndef TAPER_QUANT_PTQ_PTQ_H
#define TAPER_QUANT_PTQ_PTQ_H

#include "quant/ptq/calibrate.h"
#include "quant/ptq/widen.h"

typedef struct {
    Calibrated calibrated; /* for training to beat; without a conversion if there is no contest */
    Quantizer *quantizer;  /* to train with */
} QatStart;

/* `plan_text` is that of a checkpoint that will be resumed, or NULL. */
QatStart qat_start(Arena *arena, const Testbed *testbed, const char *plan_text);

typedef struct {
    /* In eval mode, with the model's inputs, outputs and symbols, and no batch norm. Each quantized
     * operand is a dequantize node. It reads the model's weights and the trainer's, so both must
     * outlive it. It cannot be resized. */
    const Graph *graph;
    Candidate candidate;
    LayerRecords layers;   /* in the order in which they run; they have no result_snr yet */
    Difference difference; /* without samples, all NaN */
    Attempts attempts;
    const char *setback; /* if training is given up for the calibration: what the user is told */
} Quantized;

/* `trained` has the weights that training from `start` gave, or both are NULL. Unless the options
 * turn the check off, it rejects a model that is past their bounds. It also rejects a quantizer
 * that needs data and has seen none. */
Quantized quantize_finish(Arena *arena, const Testbed *testbed, const Map *trained,
                          const QatStart *start);

#endif
