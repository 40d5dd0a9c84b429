/* A trainer's state in a file, with text that says what it was trained with and how far.
 * docs/training.md has the format. */
#ifndef TAPER_TRAIN_CHECKPOINT_H
#define TAPER_TRAIN_CHECKPOINT_H

#include "train/settings.h"

typedef struct {
    const char *path;
    TensorList tensors;
    PropertyList properties;
    const Tensor *roster; /* among the tensors, if the run's data is pictures (roster.h) */
} Checkpoint;

/* Leaves `path` as it was or complete. `roster` may be NULL. */
void checkpoint_write(Arena *arena, const char *path, const Trainer *trainer,
                      PropertyList properties, const Tensor *roster);
/* Rejects another kind of file, another version, and damage. */
Checkpoint checkpoint_read(Arena *arena, const char *path);
/* Whether the file is a sound checkpoint of a run that went on to write its result. */
bool checkpoint_is_finished(Arena *arena, const char *path);

/* A sum over its tensors and other properties, since a safetensors file keeps no order. */
uint32_t checkpoint_checksum(const Checkpoint *checkpoint);

/* Each rejects a checkpoint that lacks the key. */
const char *checkpoint_text(const Checkpoint *checkpoint, const char *key);
int64_t checkpoint_count(const Checkpoint *checkpoint, const char *key);
double checkpoint_real(const Checkpoint *checkpoint, const char *key);

/* Rejects a checkpoint that was written with other settings, and names the first. */
void checkpoint_require(const Checkpoint *checkpoint, PropertyList settings);
/* If it fails, the trainer is as it was. */
void checkpoint_restore(Arena *arena, const Checkpoint *checkpoint, Trainer *trainer);

#endif
