/* The defaults of training, and its options as text. The command and the library share both. */
#ifndef TAPER_TRAIN_SETTINGS_H
#define TAPER_TRAIN_SETTINGS_H

#include "base/sha256.h"
#include "data/arrays.h"
#include "train/trainer.h"

enum { DEFAULT_IGNORE_INDEX = -100 };

/* By LossKind, and then the shifted cross-entropy; and by OptimizerKind. */
extern const char *const loss_names[3], *const optimizer_names[2];

/* By its place among those names, with PyTorch's defaults. */
Loss named_loss(int place);
const char *loss_name(const Loss *loss);

/* PyTorch's. */
Optimizer default_optimizer(OptimizerKind kind);

/* Of its graph and its weights. */
Digest model_digest(Arena *arena, const Model *model);

void add_integer(Arena *arena, PropertyList *properties, const char *key, int64_t value);
void add_real(Arena *arena, PropertyList *properties, const char *key, double value);

/* All that makes two trainers differ. It reads every weight, for a digest of the model. */
PropertyList trainer_settings(Arena *arena, const Model *model, const TrainOptions *options,
                              Autocast autocast);

/* A .safetensors file if the name ends so, and otherwise a .pt2. */
bool names_weights_file(const char *path);
void trainer_save(Arena *arena, const Trainer *trainer, const Model *model, const DataFacts *facts,
                  const char *path);

#endif
