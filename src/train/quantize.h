/* Quantizing a model, in the order of use:
 *
 *     Quantizer *quantizer = quantizer_create(arena, model, &options);
 *     Split split = split_samples(arena, quantizer, &compile, &wanted);
 *     Calibration *calibration = calibration_start(arena, quantizer, &compile, &split.calibration);
 *     while (calibration_advance(calibration)) ...           unless quantizer_needs_data says no
 *     calibrated = convert_before_training(arena, quantizer);
 *     loop_options.train.quantizer = quantizer;              to train: an ordinary loop or trainer
 *     Quantized result = quantize_finish(arena, &trial, trainer, calibrated);
 */
#ifndef TAPER_TRAIN_QUANTIZE_H
#define TAPER_TRAIN_QUANTIZE_H

#include "train/calibrate.h"
#include "train/compare.h"
#include "train/schedule.h"

/* Good defaults for quantization-aware training, which starts from a trained model. */
Optimizer default_qat_optimizer(OptimizerKind kind);
RateSchedule default_qat_schedule(OptimizerKind kind);

/* What calibration alone would give, for training to beat; or NULL if there is to be no contest. */
const Conversion *convert_before_training(Arena *arena, Quantizer *quantizer);

typedef struct {
    /* In eval mode, with the model's inputs, outputs and symbols, and no batch norm. Each quantized
     * operand is a dequantize node. It reads the model's weights and the trainer's, so both must
     * outlive it. pass_relax cannot take it. */
    const Graph *graph;
    Candidate candidate;
    LayerRecords layers;   /* in the order in which they run; they have no result_snr yet */
    Difference difference; /* without samples, all NaN */
    const char *setback;   /* if training is given up for the calibration: what the user is told */
} Quantized;

/* `trainer` is the one that trained with the trial's quantizer, or NULL. Unless the options turn
 * the check off, it rejects a model that is past their bounds. It also rejects a quantizer that
 * needs data and has seen none. */
Quantized quantize_finish(Arena *arena, const Trial *trial, const Trainer *trainer,
                          const Conversion *calibrated);

#endif
