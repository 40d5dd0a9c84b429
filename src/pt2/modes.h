/* A written file is in eval mode. So that it can be trained again as its source was, a call records
 * what its arguments do not show in its custom metadata, which PyTorch loads and saves untouched:
 * {"taper_training": false}, {"taper_dropout_p": 0.1} or {"taper_lost_gradient": "why"}. */
#ifndef TAPER_PT2_MODES_H
#define TAPER_PT2_MODES_H

#include "base/json.h"
#include "graph/ops.h"

typedef struct {
    SourceMode mode;
    double dropout_rate;       /* attention's */
    const char *lost_gradient; /* why the gradient of its result is not known, or NULL */
} CallModes;

/* Records the one that is not zero, if any, in a call that is being written. */
void modes_record(Arena *arena, Json *node, CallModes modes);
/* Whether a dropout layer or an RNN is in training mode. At a rate of 0 the imported graph keeps no
 * sign of that, though it shows that the layers in eval mode were put there on purpose. */
bool modes_show_training(Arena *arena, Json *graph);
/* Whether a call has a mode, or the export may have dropped one that has. */
bool modes_may_matter(Arena *arena, Json *graph);
/* Zeros where nothing is recorded, unless the call is off in a file that `shows_training`. */
CallModes modes_read(Arena *arena, Json *node, bool shows_training);

#endif
