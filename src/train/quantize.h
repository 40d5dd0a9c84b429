/* Quantizing a model, in the order of use:
 *
 *     Quantizer *quantizer = quantizer_create(arena, model, &options);
 *     Calibration *calibration = calibration_start(arena, quantizer, &compile, dataset, rows, 0);
 *     while (calibration_advance(calibration)) ...           unless quantizer_needs_data says no
 *     loop_options.train.quantizer = quantizer;              to train: an ordinary loop or trainer
 *     Quantized result = quantize_finish(arena, quantizer, trainer, &compile, dataset);
 */
#ifndef TAPER_TRAIN_QUANTIZE_H
#define TAPER_TRAIN_QUANTIZE_H

#include "data/dataset.h"
#include "quant/quantizer.h"
#include "train/schedule.h"
#include "train/trainer.h"

/* Good defaults for quantization-aware training, which starts from a trained model. */
Optimizer default_qat_optimizer(OptimizerKind kind);
RateSchedule default_qat_schedule(OptimizerKind kind);

/* How many samples a calibration takes by default: alone, and ahead of training. */
enum { CALIBRATION_SAMPLES = 1024, CALIBRATION_SAMPLES_FOR_TRAINING = 256 };

typedef struct Calibration Calibration;

/* For a caller that has batches of its own, of any shapes that the model takes. */
Calibration *calibration_create(Arena *arena, Quantizer *quantizer, const CompileOptions *compile);
/* Rejects a NaN or an infinity, and the quantizer is then as it was. */
void calibration_add(Calibration *calibration, int count, const Tensor *inputs);

/* Observes at most `limit` samples (0 for CALIBRATION_SAMPLES), spread over the data set, in
 * batches of at most `rows`. It needs no labels. With compile->ranks, they take such batches in
 * turn, and all end with the ranges that one process would. */
Calibration *calibration_start(Arena *arena, Quantizer *quantizer, const CompileOptions *compile,
                               const Dataset *dataset, int64_t rows, int64_t limit);
/* Does one batch, and says whether more remain. Rejects a NaN or an infinity. */
bool calibration_advance(Calibration *calibration);
/* How many samples it has observed, and through *total how many it will. */
int64_t calibration_progress(const Calibration *calibration, int64_t *total);

typedef struct {
    /* In eval mode, with the model's inputs, outputs and symbols, and no batch norm. Each quantized
     * operand is a dequantize node. It reads the model's weights and the trainer's, so both must
     * outlive it. pass_relax cannot take it. */
    const Graph *graph;
    LayerRecords layers; /* in the order in which they run */
    double output_snr;   /* of the first output, as a layer's result_snr */
    int64_t snr_samples;
} Quantized;

/* `trainer` is the one that trained with this quantizer, or NULL. With a data set, it measures the
 * layers' results on a few samples, on rank 0. Rejects a quantizer that needs data and has seen
 * none. */
Quantized quantize_finish(Arena *arena, Quantizer *quantizer, const Trainer *trainer,
                          const CompileOptions *compile, const Dataset *dataset);

#endif
