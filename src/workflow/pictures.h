/* How pictures go into one input of a model. */
#ifndef TAPER_WORKFLOW_PICTURES_H
#define TAPER_WORKFLOW_PICTURES_H

#include "workflow/job.h"

typedef struct {
    Tensor tensor;
    int64_t batch; /* how many pictures it holds */
    PictureLayout layout;
} PictureSlots;

/* Reads the layout from the input's shape, the options and what the model stores, and tells the
 * user in a note. Rejects an input that cannot be a picture. */
PictureLayout pictures_layout(const Job *job, const Port *input);
/* The same, with a tensor for as few pictures as the input takes. */
PictureSlots pictures_plan(const Job *job, const Port *input);

/* Puts the picture in each slot from `first` up to, and not including, `end`. */
void pictures_fill(Arena *arena, Picture picture, const PictureLayout *layout, Tensor *tensor,
                   int64_t first, int64_t end);

#endif
