/* A written file is in eval mode. So that it can be trained again as its source was, each call that
 * has a mode records the source's in its custom metadata, which PyTorch loads and saves untouched:
 * {"taper_training": false} or {"taper_dropout_p": 0.1}. */
#ifndef TAPER_PT2_MODES_H
#define TAPER_PT2_MODES_H

#include "base/json.h"
#include "graph/ops.h"

typedef struct {
    SourceMode mode;
    double dropout_rate; /* attention's */
} CallModes;

/* Records what the arguments of a call in a training export say, before they are changed. */
void modes_record(Arena *arena, Json *node);
/* Zeros where nothing is recorded. */
CallModes modes_read(Arena *arena, Json *node);

#endif
