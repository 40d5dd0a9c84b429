/* The defaults of training, and its options as a checkpoint's text. */
#ifndef TAPER_TRAIN_SETTINGS_H
#define TAPER_TRAIN_SETTINGS_H

#include "base/sha256.h"
#include "data/arrays.h"
#include "train/schedule.h"
#include "train/trainer.h"

/* By OptimizerKind. */
extern const char *const optimizer_names[2];

/* PyTorch's. */
Optimizer default_optimizer(OptimizerKind kind);
/* Good defaults for quantization-aware training (QAT), which starts from a trained model. */
Optimizer default_qat_optimizer(OptimizerKind kind);
RateSchedule default_qat_schedule(OptimizerKind kind);

/* Of its graph and its weights. */
Digest model_digest(Arena *arena, const Model *model);

void add_integer(Arena *arena, PropertyList *properties, const char *key, int64_t value);
void add_real(Arena *arena, PropertyList *properties, const char *key, double value);

/* All that makes two trainers differ. It reads every weight, for a digest of the model. */
PropertyList trainer_settings(Arena *arena, const Model *model, const TrainOptions *options,
                              Autocast autocast);

/* A .safetensors file if the name ends so, and otherwise a .pt2. */
bool names_weights_file(const char *path);
/* `weights` has one for each of the model's. */
void save_weights(Arena *arena, const Model *model, const Weight *const *weights,
                  const ModelMetadata *metadata, const char *path);

#endif
