/* Changes the extent of an axis throughout a program's JSON. */
#ifndef TAPER_PT2_RESIZE_AXIS_H
#define TAPER_PT2_RESIZE_AXIS_H

#include "base/json.h"
#include "pt2/damaged.h"

typedef struct {
    const char *weight;
    int axis;
} WeightAxis;

/* Gives these axes, whose extent is `before`, the extent `after`, and so too each axis that is
 * computed from one of them. Some of that is guessing: only importing the result tells whether
 * every recorded type is right. */
void program_resize_axis(Arena *arena, Json *program, int count, const WeightAxis *axes,
                         int64_t before, int64_t after);

#endif
