/* A trainer's state in a file, with text that says what it was trained with and how far.
 * docs/training.md has the format. */
#ifndef TAPER_TRAIN_CHECKPOINT_H
#define TAPER_TRAIN_CHECKPOINT_H

#include "train/settings.h"

/* Beside the state, a run may keep these (picture_list.h and best.h). */
#define PICTURE_LIST_NAME "data/pictures"
#define BEST_PREFIX "best/"

typedef struct {
    const char *path;
    TensorList tensors;
    PropertyList properties;
    Map by_name; /* its tensors */
    int version;
} Checkpoint;

/* Leaves `path` as it was or complete. */
void checkpoint_write(Arena *arena, const char *path, const Trainer *trainer,
                      PropertyList properties, TensorList extras);
/* Rejects another kind of file, another version, and damage. */
Checkpoint checkpoint_read(Arena *arena, const char *path);
/* Whether the file is a sound checkpoint of a run that went on to write its result. */
bool checkpoint_is_finished(Arena *arena, const char *path);

/* A sum over its tensors and other properties, since a safetensors file keeps no order. */
uint32_t checkpoint_checksum(const Checkpoint *checkpoint);

bool checkpoint_has(const Checkpoint *checkpoint, const char *key);
/* NULL if it has none of that name. */
const Tensor *checkpoint_tensor(const Checkpoint *checkpoint, const char *name);
/* Each rejects a checkpoint that lacks the key. */
const char *checkpoint_text(const Checkpoint *checkpoint, const char *key);
int64_t checkpoint_count(const Checkpoint *checkpoint, const char *key);
double checkpoint_real(const Checkpoint *checkpoint, const char *key);

/* Rejects a checkpoint that was written with other settings, and names the first. */
void checkpoint_require(const Checkpoint *checkpoint, PropertyList settings);
/* If it fails, the trainer is as it was. */
void checkpoint_restore(Arena *arena, const Checkpoint *checkpoint, Trainer *trainer);

#endif
