/* Calibration: runs the float model on samples, for a quantizer's observers. */
#ifndef TAPER_QUANT_PTQ_CALIBRATE_H
#define TAPER_QUANT_PTQ_CALIBRATE_H

#include "quant/ptq/testbed.h"

typedef struct {
    const Objective *objective;
    const Dataset *dataset;
    int64_t batch, rows; /* of one process, which ranks take in turn to calibrate; and of a shard */
    int64_t limit;       /* how many samples to calibrate on, or 0 for the default */
    bool trains, has_validation, keeps_order;
} SplitRequest;

typedef struct {
    Samples calibration, judged;
    bool is_held_out; /* whether no sample is in both */
} Split;

/* Both are spread over the data set, which may be sorted by class; a stream's begin at its start,
 * as do those that are to keep their order. */
Split split_samples(Arena *arena, const Quantizer *quantizer, const CompileOptions *compile,
                    const SplitRequest *request);

/* How many of so many samples to calibrate on. */
int64_t samples_to_observe(const SplitRequest *request, int64_t count, bool streams);
/* Whether so many that were not calibrated on are enough to judge by. */
bool enough_are_held_out(int64_t count);

typedef struct Calibration Calibration;

/* For a caller that has batches of its own, of any shapes that the model takes; and about so many
 * samples, or 0 if that is not known. */
Calibration *calibration_create(Arena *arena, Quantizer *quantizer, const CompileOptions *compile,
                                int64_t expected);
/* Rejects a NaN or an infinity, and the quantizer is then as it was. A full batch has that many
 * rows. With compile->ranks each gives its shard, and quantizer_gather must follow the last. */
void calibration_add(Arena *scratch, Calibration *calibration, const Batch *batch,
                     int64_t full_rows);

/* For samples of a data set. It needs no labels. With compile->ranks, they take batches in turn,
 * and all end with the ranges that one process would. */
Calibration *calibration_start(Arena *arena, Quantizer *quantizer, const CompileOptions *compile,
                               const Samples *samples);
/* Does one batch, and says whether more remain. Rejects a NaN or an infinity. */
bool calibration_advance(Calibration *calibration);
/* How many samples it has observed. */
int64_t calibration_progress(const Calibration *calibration);

#endif
